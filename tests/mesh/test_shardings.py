"""Shardings and maps that the user wrote. Values are compared with JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import NamedSharding, P
from jax import ShapeDtypeStruct as Shaped
from jax.sharding import AbstractMesh, AxisType, Mesh

import ipusim
from benchmarks.models import random_like
from tests.mesh import against_xla
from tests.mesh.decoders import assert_close

X, A, B = random_like([Shaped(shape, "float32") for shape in [(8, 16), (16, 32), (32, 16)]])


def mlp(x, a, b):
    return jax.nn.relu(x @ a) @ b


def mesh_of(**sizes):
    return Mesh(np.reshape(jax.devices()[:4], tuple(sizes.values())), tuple(sizes))


def collectives(function, *arguments):
    ops = function.inspect(*arguments).program.ops()
    return [op.kind for op in ops if op.has(ipusim.ir.Trait.COLLECTIVE) and op.inputs]


def test_an_abstract_mesh_needs_no_devices():
    mesh = AbstractMesh((8, 16), ("data", "model"), (AxisType.Auto,) * 2)
    shapes = [(1024, 4096), (4096, 16384), (16384, 4096)]
    specs = P("data"), P(None, "model"), P("model")
    arguments = [
        Shaped(shape, "float16", sharding=NamedSharding(mesh, spec))
        for shape, spec in zip(shapes, specs, strict=True)
    ]
    split = ipusim.jit(mlp, target="bow").report(*arguments)
    whole = ipusim.jit(mlp, target="bow").report(*(Shaped(each, "float16") for each in shapes))
    assert split.flops == pytest.approx(whole.flops / 128, rel=0.01)
    assert [tuple(axis) for axis in split.mesh] == [
        ("data", 8, 16, "gateways"),
        ("model", 16, 1, "IPU-Links"),
    ]
    assert "model: 16 devices" in str(split)


def test_arguments_bring_their_shardings():
    mesh, split = mesh_of(model=4), ipusim.jit(mlp)
    a, b = (
        jax.device_put(x, NamedSharding(mesh, s))
        for x, s in [(A, P(None, "model")), (B, P("model"))]
    )
    assert_close(split(X, a, b), mlp(X, A, B))
    assert collectives(split, X, a, b) == ["all_reduce"]
    assert collectives(split, X, A, B) == []


def test_a_constraint_alone_splits_what_is_around_it():
    hidden = NamedSharding(mesh_of(model=4), P(None, "model"))
    split = ipusim.jit(lambda x, a, b: jax.lax.with_sharding_constraint(x @ a, hidden) @ b)
    assert_close(split(X, A, B), X @ A @ B)
    products = [op for op in split.inspect(X, A, B).program.ops() if op.kind == "matmul"]
    assert [op.inputs[0].size * op.output.shape[1] for op in products] == [8 * 16 * 32 // 4] * 2


def test_explicit_mode_keeps_its_types():
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)

    def function(x, a, b):
        return jnp.dot(jax.nn.relu(x @ a), b, out_sharding=P("data"))

    with jax.set_mesh(mesh):
        given = list(map(jax.device_put, (X, A, B), (P("data"), P(None, "model"), P("model"))))
        y, expected = ipusim.jit(function)(*given), jax.jit(function)(*given)
        assert jax.typeof(y) == jax.typeof(expected)
        assert collectives(ipusim.jit(function), *given) == ["all_reduce"]
    assert_close(y, expected)


def mapped_mlp(mesh):
    return jax.shard_map(
        lambda x, a, b: jax.lax.psum(mlp(x, a, b), "model"),
        mesh=mesh,
        in_specs=(P("data"), P(None, "model"), P("model")),
        out_specs=P("data"),
    )


def test_a_shard_map_is_one_devices_program():
    split = ipusim.jit(mapped_mlp(mesh_of(data=2, model=2)))
    assert_close(split(X, A, B), mlp(X, A, B))
    assert collectives(split, X, A, B) == ["all_reduce"]
    assert split.report(X, A, B).replicas == 4


def test_a_trainer_differentiates_a_shard_map():
    def loss(model):
        return lambda weights, x: jnp.square(model(x, *weights)).sum()

    trainer = ipusim.Trainer(loss(mapped_mlp(mesh_of(data=2, model=2))), optax.sgd(1.0))
    state, _ = trainer.step(trainer.init((A, B)), X)
    assert_close(state.params, jax.tree.map(jnp.subtract, (A, B), jax.grad(loss(mlp))((A, B), X)))


def ring_against_the_meshs_order(x):
    return jax.lax.ppermute(x, ("b", "a"), [(n, (n + 1) % 4) for n in range(4)])


def solved(x):
    return jax.lax.custom_linear_solve(lambda y: jax.lax.psum(1.0 + 0 * y, "a") * y, x, halved)


def halved(_, x):
    return x / jax.lax.psum(1.0 + 0 * x, "a")


@pytest.mark.parametrize(
    ("body", "x"), [(ring_against_the_meshs_order, X), (solved, X), (jnp.sin, X[:, :0])]
)
def test_odd_maps_give_jaxs_values(body, x):
    both = P(("a", "b"))
    mapped = jax.shard_map(
        body, mesh=mesh_of(a=2, b=2), in_specs=both, out_specs=both, check_vma=False
    )
    try:
        expected = jax.jit(mapped)(x)
    except RuntimeError:
        pytest.skip("This JAX refuses a ppermute against the mesh's order.")
    assert_close(ipusim.jit(mapped)(x), expected)


def test_nested_pmaps_are_one_mesh():
    def centre(x):
        return x - jax.lax.pmean(x, "inner") + jax.lax.pmax(x, ("outer", "inner"))

    x, nested = X.reshape(2, 4, 16), ipusim.pmap(ipusim.pmap(centre, "inner"), "outer")
    assert_close(nested(x), x - x.mean(1, keepdims=True) + x.max((0, 1)))
    assert nested.report(x).replicas == 8


@pytest.mark.parametrize(
    ("before", "after", "kinds"),
    [
        (P("a"), P("b"), ["permute"]),
        (P("a", "b"), P("b", "a"), ["permute"]),
        (P(("a", "b")), P(), ["all_gather"]),
        (P("b", "a"), P(), ["all_gather"]),
    ],
)
def test_a_change_along_two_axes_is_one_collective(before, after, kinds):
    before, after = (NamedSharding(mesh_of(a=2, b=2), spec) for spec in (before, after))
    moved = ipusim.jit(lambda x: x + 1, in_shardings=before, out_shardings=after)
    assert_close(moved(X), X + 1)
    assert collectives(moved, X) == kinds


def test_random_shardings_move_no_more_than_xlas():
    seeds = [seed for seed in range(12) if seed % 3 < 2]  # the rest need eight devices
    ours, theirs = np.sum([against_xla.compare(seed) for seed in seeds], 0)
    assert 0 < ours <= theirs
