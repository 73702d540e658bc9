import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ipusim
from ipusim.ir import Builder
from tests.checks import assert_trees_close, normal
from tests.memory.networks import assert_overwrites_are_safe, ops_of, options, trained


def start():
    b = Builder()
    return b, b.op("exp", b.variable("x", np.ones((4, 4))))


def overwriting(b):
    program = ipusim.compile(b, options=options(patterns="none")).inspect().program
    assert_overwrites_are_safe(program)
    return [op.kind for op in program.ops() if op.in_place]


def test_only_the_last_reader_overwrites_and_views_count_as_readers():
    b, h = start()
    view = b.transpose(h)
    b.output(b.matmul(b.op("sin", h), view))
    assert overwriting(b) == []
    b, h = start()
    b.output(b.op("cos", b.transpose(b.op("sin", h))))
    assert overwriting(b) == ["sin", "cos"]


def test_what_is_never_overwritten():
    b, anchored = start()
    b.output(b.reshape(anchored, [16]))
    b.output(b.op("sin", anchored))
    b.output(b.add(b.constant(np.ones((4, 4))), b.variable("frozen", np.ones((4, 4)))))
    aliased = b.op("cos", anchored)
    b.output(b.sub(aliased, b.transpose(aliased)))
    row = b.reduce(anchored, [0])
    b.output(b.op("tanh", b.op("broadcast", row, shape=(4, 4), axes=(1,))))
    b.output(b.op("cast", b.op("log", anchored), dtype="float16"))
    assert overwriting(b) == []


def test_a_variable_gives_way_to_its_next_value_only():
    b, h = start()
    w = b.variable("w", np.ones((4, 4)))
    b.update(w, b.sub(h, w))
    (op,) = ops_of(ipusim.compile(b).inspect().program, "sub")
    assert op.in_place == ((0, 1),)


@pytest.mark.parametrize(
    ("priorities", "winner"),
    [((0, 0), ["cos"]), ((1, 0), ["sin"]), ((2, 1), ["sin"]), ((0, -1), [])],
)
def test_priority_decides_between_two_readers(priorities, winner):
    b, h = start()
    for kind, priority in zip(("sin", "cos"), priorities, strict=True):
        with b.settings(in_place_priority=priority):
            b.output(b.op(kind, h))
    assert overwriting(b) == winner


def test_priority_does_not_override_a_dependency():
    b, h = start()
    with b.settings(in_place_priority=5):
        wave = b.op("sin", h)
    b.output(b.matmul(h, wave))
    assert overwriting(b) == []


def test_the_peak_falls():
    x = jax.ShapeDtypeStruct((4096, 4096), "float32")
    on, off = (
        ipusim.jit(lambda x: x + jnp.cos(jnp.sin(x)), options=options(in_place=v))
        for v in (True, False)
    )
    assert "overwrites" in on.ir(x) and "overwrites" not in off.ir(x)
    assert on.report(x).peak_tile_bytes < off.report(x).peak_tile_bytes


def test_gradients_of_dynamic_slices_and_lookups_accumulate_in_place():
    def loss(table, batch):
        windows = [lax.dynamic_slice_in_dim(table, batch[0] + n, 2) for n in range(3)]
        return jnp.sin(sum(windows)).sum() + jnp.cos(table[batch]).sum()

    table, batch = normal(9, 3), np.int32([1, 5, 3, 3])
    actual, program = trained(loss, table, batch, accumulation=2)
    parts = [jax.value_and_grad(loss)(table, part) for part in batch.reshape(2, 2)]
    assert_trees_close(actual, jax.tree.map(lambda a, b: (a + b) / 2, *parts))
    writes = [*ops_of(program, "dynamic_update"), *ops_of(program, "scatter")]
    assert len(writes) == 4 and all(op.in_place for op in writes)
    assert not [op for op in ops_of(program, "add", section="backward") if op.output.size == 27]
