"""Four replicas have a device each here, eight are folded in pairs, and five share one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ipusim
from ipusim.ir import Builder
from tests.checks import assert_trees_close, normal

GROUPS = [[0, 2], [3, 1]]


def collectives(x, groups=None):
    size, at = len(groups[0]) if groups else 4, {"axis_index_groups": groups}
    return {
        "index": lax.axis_index("i"),
        "sum": lax.psum(x, "i", **at),
        "mean": lax.pmean({"x": x}, "i", **at),
        "extremes": (lax.pmax(x, "i", **at), lax.pmin(x, "i", **at)),
        "gather": lax.all_gather(x, "i", axis=1, **at),
        "gather_tiled": lax.all_gather(x, "i", axis=1, tiled=True, **at),
        "scatter": lax.psum_scatter(x[:size], "i", **at),
        "scatter_tiled": lax.psum_scatter(x, "i", scatter_dimension=1, tiled=True, **at),
        "all_to_all": lax.all_to_all(x[:size], "i", 0, 1, **at),
        "all_to_all_tiled": lax.all_to_all(x, "i", 1, 0, tiled=True, **at),
        "permute": lax.ppermute(x, "i", [(0, 1), (1, 3)]),
    }


@pytest.mark.parametrize("groups", [None, GROUPS], ids=["all", "grouped"])
def test_collectives_equal_jax_pmap(groups):
    x = normal(4, 4, 8)
    results = (pmap(lambda x: collectives(x, groups), "i")(x) for pmap in (ipusim.pmap, jax.pmap))
    assert_trees_close(*results)


@pytest.mark.parametrize("count", [1, 5, 8, 64])
def test_folded_replicas(count):
    x = normal(count, 3)
    groups = [[r for r in range(count) if r % 2 == k] for k in (1, 0)] if count % 2 == 0 else None

    def mix(x):
        return lax.axis_index("i"), lax.psum(x, "i"), lax.pmax(x, "i", axis_index_groups=groups)

    index, total, highest = ipusim.pmap(mix, "i")(x)
    step = 2 if groups else 1
    np.testing.assert_array_equal(index, np.arange(count))
    np.testing.assert_allclose(total, np.tile(x.sum(0), (count, 1)), atol=1e-5)
    np.testing.assert_array_equal(highest, [x[r % step :: step].max(0) for r in range(count)])


def test_axes_static_arguments_and_gradients():
    def layer(w, power, batch):
        return jax.nn.relu(lax.pmean(batch["x"] @ w, "i")) ** power, w * 2

    arguments = {
        "in_axes": (None, None, {"x": 1}),
        "out_axes": (1, None),
        "static_broadcasted_argnums": 1,
    }
    ours, theirs = (pmap(layer, "i", **arguments) for pmap in (ipusim.pmap, jax.pmap))
    w, batch = normal(3, 3), {"x": normal(2, 4, 3)}
    assert_trees_close(ours(w, 2, batch), theirs(w, 2, batch))
    assert_trees_close(
        *(jax.grad(lambda w, f=f: f(w, 2, batch)[0].sum())(w) for f in (ours, theirs))
    )
    assert ours.report(w, 2, batch).link_bytes > 0


def test_many_steps_in_a_row_do_not_hang_and_results_move_between_meshes():
    step, x = ipusim.pmap(lambda x: lax.pmean(x, "i") + 1, "i"), jnp.zeros((4, 2))
    for _ in range(200):
        x = step(x)
    np.testing.assert_array_equal(step(x[:2]), np.full((2, 2), 201))


REDUCTIONS = {
    "add": lambda x: x.sum(0),
    "mean": lambda x: x.mean(0),
    "mul": lambda x: x.prod(0),
    "min": lambda x: x.min(0),
    "max": lambda x: x.max(0),
    "square_add": lambda x: (x * x).sum(0),
}


def test_every_collective_and_its_gradient_on_folded_groups():
    groups = np.array([[0, 3, 4, 7], [1, 2, 6, 5]])
    rank = np.argsort(groups.ravel())
    x, weights = normal(8, 4, 2)[:, :, :1] * np.float32([1, 2]), normal(8, 32, seed=1)
    x[3, 0, 0] = 0

    def per_replica(by_group):
        return by_group.reshape(8, *by_group.shape[2:])[rank]

    def reduced(x, how):
        return per_replica(jnp.repeat(jax.vmap(REDUCTIONS[how])(x[groups])[:, None], 4, 1))

    def scattered(x):
        flat = x[:, :3].reshape(8, 6)[groups].sum(1)
        return per_replica(jnp.pad(flat, ((0, 0), (0, 2))).reshape(2, 4, 2))

    b = Builder()
    own, w = b.stream("x", (4, 2)), b.stream("w", (32,))
    at = {"groups": groups.tolist()}
    corner = b.op("slice", own, starts=(0, 0), stops=(3, 2), steps=(1, 1))
    cases = {
        how: (b.op("all_reduce", own, op=how, **at), lambda x, how=how: reduced(x, how))
        for how in REDUCTIONS
    }
    cases["scatter"] = b.op("reduce_scatter", corner, **at), scattered
    cases["gather"] = (
        b.op("all_gather", own, **at),
        lambda x: per_replica(jnp.repeat(x[groups][:, None], 4, 1)),
    )
    cases["all_to_all"] = (
        b.op("all_to_all", own, **at),
        lambda x: per_replica(x[groups].swapaxes(1, 2)),
    )
    cases["permute"] = (
        b.op("permute", own, pairs=[(1, 6)]),
        lambda x: jnp.zeros_like(x).at[6].set(x[1]),
    )
    for name, (y, _) in cases.items():
        factors = b.op("slice", w, starts=(0,), stops=(y.size,), steps=(1,))
        b.output(y, name)
        b.output(*b.gradients(b.reduce(b.mul(b.reshape(y, (-1,)), factors)), [own]), f"d{name}")
    for how in ("and", "or"):
        b.output(b.op("all_reduce", b.op("gt", own, 0), op=how, **at), how)
    results = ipusim.compile(b, options=ipusim.Options(replicas=8)).run({"x": x, "w": weights})

    for name, (y, reference) in cases.items():
        value, pull_back = jax.vjp(jax.jit(reference), x)
        expected = value, *pull_back(weights[:, : y.size].reshape(value.shape))
        assert_trees_close((results[name], results[f"d{name}"]), expected, 1e-4)
    np.testing.assert_array_equal(results["and"], reduced(x, "min") > 0)
    np.testing.assert_array_equal(results["or"], reduced(x, "max") > 0)


def test_broadcast_streams_and_variables_that_differ():
    b = Builder()
    total = b.variable("total", [[0.0], [10.0]], per_replica=True)
    b.update(total, b.add(total, b.stream("x", (1,), broadcast=True)))
    program = ipusim.compile(b, options=ipusim.Options(replicas=2, device_iterations=3))
    program.run({"x": [[1], [2], [3]]})
    np.testing.assert_array_equal(program.read("total"), [[6], [16]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"axis_size": 3}, "x gives 4, axis_size gives 3"),
        ({"options": ipusim.Options(replicas=2)}, "options.replicas gives 2"),
        ({"options": ipusim.Options(accumulation=2)}, "Trainer"),
        ({"in_axes": 2}, "no axis 2"),
        ({"in_axes": None}, "nothing is mapped"),
        ({"in_axes": (0, 0)}, "2 entries for 1"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.pmap(lambda x: x, **arguments)(np.ones((4, 2)))


@pytest.mark.parametrize("groups", [[[0, 1, 2], [3, 4, 5]], [[0, 1, 2], [3, 4, 5, 6, 7]]])
def test_a_grouping_that_does_not_divide(groups):
    with pytest.raises(ipusim.Error, match="one size"):
        ipusim.pmap(lambda x: lax.psum(x, "i", axis_index_groups=groups), "i")(np.ones(8))
