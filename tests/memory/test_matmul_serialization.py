import jax
import jax.numpy as jnp
import pytest

import ipusim
from tests.checks import assert_trees_close, normal
from tests.memory.networks import ops_of, options, trained

WEIGHTS, X = [normal(8, 10), normal(10, 3)], normal(6, 8)


def loss(weights, x):
    return jnp.sin(jnp.tanh(x @ weights[0]) @ weights[1]).sum()


def sizes(program):
    """The three lengths of each matmul, in no order, so that its gradients have the same."""
    return [{*op.inputs[0].shape, *op.inputs[1].shape} for op in ops_of(program, "matmul")]


@pytest.mark.parametrize(
    ("axis", "method", "expected"),
    [
        ("input_channels", "static", {3, 8, 10}),
        ("reducing_dim", "loop", {6, 4, 10}),
        ("output_channels", "dynamic", {6, 8, 5}),
    ],
)
def test_a_marked_matmul_and_its_gradient_are_split_alike(axis, method, expected):
    def marked(weights, x):
        with ipusim.settings(serialize_matmul=(axis, 2)):
            hidden = x @ weights[0]
        return jnp.sin(jnp.tanh(hidden) @ weights[1]).sum()

    actual, program = trained(marked, WEIGHTS, X, shard_method=method)
    assert_trees_close(actual, jax.value_and_grad(loss)(WEIGHTS, X), 1e-4)
    assert sizes(program).count(expected) == (2 if method == "loop" else 4)
    assert sizes(program).count({6, 10, 3}) == 3
    assert {6, 8, 10} not in sizes(program)


def test_the_option_splits_what_it_can_and_names_the_rest():
    f = ipusim.jit(loss, options=options(matmul_serialization=("output_channels", 2)))
    with pytest.warns(ipusim.IpusimWarning, match=r"output_channels \(3\).*left whole"):
        assert_trees_close(f(WEIGHTS, X), loss(WEIGHTS, X))
    assert sizes(f.inspect(WEIGHTS, X).program) == [{6, 8, 5}, {6, 10, 3}]


def test_working_memory_falls():
    x, w = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(1024, 1024), (1024, 8192)])
    whole, split = (
        ipusim.jit(jnp.matmul, options=options(matmul_serialization=choice)).report(x, w)
        for choice in (None, ("output_channels", 8))
    )
    assert split.peak_tile_bytes < whole.peak_tile_bytes


def test_bad_input_is_refused():
    marked = ipusim.settings(serialize_matmul=("reducing_dim", 4))(loss)
    with pytest.raises(ipusim.Error, match=r"4 does not divide the reducing_dim \(10\) of matmul"):
        ipusim.jit(marked)(WEIGHTS, X)
    with pytest.raises(ipusim.Error, match="7 does not divide"):
        ipusim.jit(loss, options=options(matmul_serialization=("reducing_dim", 7)))(WEIGHTS, X)
    with pytest.raises(ipusim.Error, match="Did you mean 'output_channels'"):
        ipusim.jit(ipusim.settings(serialize_matmul=("output_channel", 2))(loss))(WEIGHTS, X)
    b = ipusim.ir.Builder()
    with b.settings(serialize_matmul="rows"):
        b.output(b.matmul(b.stream("x", (2, 2)), b.stream("y", (2, 2))))
    with pytest.raises(ipusim.Error, match="is a pair"):
        ipusim.compile(b)
