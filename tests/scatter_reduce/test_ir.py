"""Scatter-reduce as one op of the IR, and the faster forms that it is given."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipusim
from ipusim._tracing.importer import trace
from ipusim.ir import Program, verify
from ipusim.ir.transforms.simplify.vectorise_indices import VectoriseIndices
from ipusim.lowering.xla.scatter_reduce import buckets

SRC = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
INDEX = np.int32([2, 0, 2, 1, 7, 0])


def largest(src, index):
    return ipusim.scatter_reduce(src, index, size=3, reduction="max")


def index_shapes(function, *args):
    graph = trace(function, *args).graph
    for position, tensor in enumerate(graph.inputs):
        tensor.name = f"input{position}"
    program = Program(graph, ["result"])
    VectoriseIndices().run(program)
    verify(program)
    return [op.inputs[1].shape for op in program.ops() if op.kind == "scatter_reduce"]


def test_it_is_one_op_also_under_grad():
    assert [op.kind for op in trace(largest, SRC, INDEX[:, None]).graph.ops] == ["scatter_reduce"]
    gradient = jax.grad(lambda src, index: largest(src, index).sum())
    assert index_shapes(gradient, SRC, INDEX) == [(6, 1)]


def in_a_loop(src, index):
    wide = jnp.broadcast_to(index[:, None], src.shape)
    return jax.lax.fori_loop(0, 2, lambda i, total: total + largest(src, wide), jnp.zeros((3, 4)))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x, i: largest(x, jnp.broadcast_to(i[:, None], x.shape)), (6, 1)),
        (lambda x, i: largest(x, jnp.broadcast_to(i, (4, 6)).T.astype(np.int16) - 1), (6, 1)),
        (lambda x, i: largest(x, jnp.repeat(i, 4).reshape(6, 4)), (6, 1)),
        (lambda x, i: largest(x, np.tile(INDEX[:, None], 4)), (6, 1)),
        (in_a_loop, (6, 1)),
        (lambda x, i: largest(x, jnp.broadcast_to(i, (4, 6)).reshape(6, 4)), (6, 4)),
        (lambda x, i: largest(x, i[:, None] + jnp.arange(4)), (6, 4)),
    ],
)
def test_a_broadcast_index_becomes_a_vector_and_no_other_does(function, shape):
    assert index_shapes(function, SRC, INDEX) == [shape]
    np.testing.assert_array_equal(ipusim.jit(function)(SRC, INDEX), jax.jit(function)(SRC, INDEX))


@pytest.mark.parametrize(("reduction", "initial"), [("max", None), ("min", 1.0)])
def test_buckets_equal_the_scatter(monkeypatch, reduction, initial):
    rng = np.random.default_rng(0)
    index = rng.permutation(np.repeat([-1, 0, 2, 3, 5, 8, 12], [3, 1, 2, 5, 40, 5, 2]))
    src = rng.normal(size=(len(index), 2)).astype(np.float32)
    src[index == 3, 0] = [1, 2, np.nan, 4, 5]

    def scatter(x):
        return ipusim.scatter_reduce(x, index, size=12, reduction=reduction, initial=initial)

    asked, expected = [], scatter(src)
    monkeypatch.setattr(buckets, "pays_off", lambda *shape: not asked.append(shape))
    np.testing.assert_array_equal(ipusim.jit(scatter)(src), expected)
    assert asked == [src.shape]


@pytest.mark.parametrize("reduction", ["min", "mean", "none"])
def test_a_constant_index_gives_the_same_values(reduction):
    def scatter(src, index=INDEX):
        return ipusim.scatter_reduce(src, index, size=4, reduction=reduction)

    np.testing.assert_allclose(ipusim.jit(scatter)(SRC), jax.jit(scatter)(SRC, INDEX), rtol=1e-6)


def test_the_report_plans_the_op_and_its_gradient():
    def loss(src, index):
        return ipusim.scatter_reduce(src, index, size=1000, reduction="max").sum()

    def cycles(function, rows):
        operands = np.zeros((rows, 64), np.float32), np.zeros(rows, np.int32)
        return ipusim.jit(function).report(*operands).cycles

    assert cycles(loss, 1000) < cycles(loss, 50_000) < cycles(jax.grad(loss), 50_000)


def test_the_choice_of_buckets_follows_from_the_shape_alone():
    assert buckets.pays_off(1 << 20, 16) == (jax.default_backend() == "cpu")
    assert not buckets.pays_off(100, 16)


@pytest.mark.parametrize("reduction", ["max", pytest.param("mul", marks=pytest.mark.slow)])
def test_the_trainer_uses_the_same_gradients(reduction):
    def loss(params, index):
        wide = jnp.broadcast_to(index[:, None], SRC.shape)
        result = ipusim.scatter_reduce(
            params["src"], wide, initial=params["start"], reduction=reduction
        )
        return jnp.sum(result * SRC[:3])

    params = {"src": np.round(SRC), "start": np.ones((3, 4), np.float32)}
    trainer = ipusim.Trainer(loss, optax.sgd(1.0))
    state, _ = trainer.step(trainer.init(params), INDEX)
    for name, gradient in jax.jit(jax.grad(loss))(params, INDEX).items():
        np.testing.assert_allclose(params[name] - trainer.params(state)[name], gradient, atol=1e-5)
