"""Replica groupings, collectives, and grouped and sharded variables."""

import numpy as np
import pytest

from ipusim import popxl
from ipusim.popxl import ops
from ipusim.popxl.ops import collectives
from tests.checks import normal
from tests.popxl.running import assert_same, evaluate, gradients, per_replica, session

ROWS = normal(4, 2, 3)
PAIRS = ROWS[[[0, 2], [1, 3], [0, 2], [1, 3]]]  # each replica's group, under a stride of 2
RANKS = [0, 0, 1, 1]


def test_groupings_follow_stride_and_size():
    ir = popxl.Ir(8)
    near, far = ir.replica_grouping(1, 2), ir.replica_grouping(2, 2)
    assert near.assignment == [0, 0, 1, 1, 2, 2, 3, 3] and far.assignment == [
        0,
        1,
        0,
        1,
        2,
        3,
        2,
        3,
    ]
    assert (far.stride, far.group_size, far.num_groups, far.const_rg) == (2, 2, 4, far)
    assert near.transpose() == ir.replica_grouping(stride=2) != popxl.Ir(8).replica_grouping(2)
    assert ir.replica_grouping(4, 1).stride == 1
    uneven = far.transpose()
    assert uneven.assignment == [0, 0, 1, 1, 0, 0, 1, 1] and not uneven.is_const
    assert (uneven.const_rg, uneven.to_device_map, uneven.to_host_map) == (
        near,
        [0, 1, 0, 1],
        [0, 1],
    )
    for mistake in [(3,), (0,), (16,), (1, 0), (1, 3), (4, 4)]:
        with pytest.raises(ValueError):
            ir.replica_grouping(*mistake)
    for assignment in ([0], [1, 0] * 4, [0] * 7 + [1]):
        with pytest.raises(ValueError):
            ir.replica_grouping_from_assignments(assignment)
    with pytest.raises(NotImplementedError):
        _ = uneven.stride
    with ir.main_graph:
        with pytest.raises(NotImplementedError):
            collectives.replicated_all_reduce(popxl.variable(1.0), group=uneven)
        with pytest.raises(ValueError, match="leading axis"):
            popxl.variable([1.0], replica_grouping=near)
        with pytest.raises(ValueError, match="does not divide"):
            collectives.replicated_slice(popxl.variable([1.0]))
        with pytest.raises(ValueError, match="shard_over"):
            popxl.replica_sharded_buffer((8,), popxl.float32, shard_over=3)


def test_reductions_over_groups():
    expected = {
        **{op: getattr(PAIRS, op)(1) for op in ("mean", "min", "max")},
        "add": PAIRS.sum(1),
        "mul": PAIRS.prod(1),
        "square_add": (PAIRS**2).sum(1),
        "and": (PAIRS > 0).all(1),
        "or": (PAIRS > 0).any(1),
    }

    def build():
        group, x, signs = popxl.gir().replica_grouping(2), per_replica(ROWS), per_replica(ROWS > 0)
        results = {
            op: collectives.replicated_all_reduce(signs if op in ("and", "or") else x, op, group)
            for op in expected
        }
        collectives.replicated_all_reduce_(x)
        return results, x

    results, overwritten = evaluate(build, replicas=4)
    for op in expected:
        assert_same(results[op], expected[op])
    assert_same(overwritten, np.stack([ROWS.sum(0)] * 4))


def test_scatters_slices_and_gathers():
    def build():
        group, x = popxl.gir().replica_grouping(2), per_replica(ROWS)
        shard = collectives.replicated_reduce_scatter(x, "add", None, True)
        assert (shard + 1).meta_shape == collectives.replica_sharded_slice(x).meta_shape == (2, 3)
        return {
            "shard": shard,
            "whole": collectives.replicated_all_gather(shard),
            "own shard": collectives.replica_sharded_slice(x, group),
            "stacked": collectives.replicated_all_gather(x, 0, group, "new_axis"),
            "joined": gradients(
                lambda x: collectives.replicated_all_gather(x, 1, group), [x], np.arange(6.0)
            ),
            "row": gradients(lambda x: collectives.replicated_slice(x, 0, group), [x], ROWS[0, 0]),
        }

    found = evaluate(build, replicas=4)
    assert_same(found["shard"], np.pad(ROWS.sum(0).ravel(), (0, 2)).reshape(4, 2))
    assert_same(found["whole"], np.stack([ROWS.sum(0)] * 4))
    assert_same(found["own shard"], ROWS[range(4), RANKS])
    assert_same(found["stacked"], PAIRS)
    assert_same(found["joined"][0], np.concatenate(PAIRS.swapaxes(0, 1), 2))
    assert_same(found["joined"][1][0], np.arange(6.0).reshape(2, 1, 3).repeat(2, 1)[RANKS])
    assert_same(found["row"][0], ROWS[range(4), RANKS])
    assert_same(found["row"][1][0], np.broadcast_to(ROWS[0, 0], ROWS.shape))


@pytest.mark.parametrize(
    ("op", "value", "slopes"),
    [
        (collectives.all_reduce, 5, (1, 1)),
        (collectives.all_reduce_identical_inputs, 2, (1, 1)),
        (collectives.all_reduce_identical_grad_inputs, 5, (1, 0)),
    ],
)
def test_reductions_across_ipus(op, value, slopes):
    def build():
        operands = [popxl.variable(2.0), popxl.variable(3.0)]
        y, (first, second) = gradients(lambda *xs: op(xs, [0, 1]), operands, 1)
        return y, (first, second.copy_to_ipu(0))

    assert evaluate(build) == (value, slopes)


def test_variables_are_dealt_to_groups_and_fetched_from_them():
    ir = popxl.Ir(4)
    uneven = ir.replica_grouping_from_assignments([0, 1, 1, 0])
    with ir.main_graph, popxl.in_sequence():
        grouped = popxl.variable([10.0, 20], replica_grouping=uneven)
        every = popxl.variable([10.0, 20], replica_grouping=uneven, retrieval_mode="all_replicas")
        index = per_replica(np.arange(4.0))
        grouped += index
        every += index
    assert (grouped.shape, grouped.shape_on_host) == ((), (2,))
    with session(ir) as running:
        assert_same(running.get_tensor_data(every), [10.0, 20, 20, 10])
        running.run()
        with pytest.raises(NotImplementedError):
            running.write_variable_data(every, [0, 0])
    assert_same(running.get_tensor_data(grouped), [10.0, 21])
    assert_same(running.get_tensor_data(every), [10.0, 21, 22, 13])


@pytest.mark.parametrize(("stride", "shard_over"), [(1, None), (1, 2), (2, None)])
def test_sharded_variables_round_trip(stride, shard_over):
    ir = popxl.Ir(4)
    grouping = ir.replica_grouping(stride)
    circle = ir.replica_grouping(stride, shard_over)
    data = ROWS[:stride, 0].squeeze()
    with ir.main_graph, popxl.in_sequence():
        w, shard = popxl.replica_sharded_variable(data, None, "w", True, grouping, shard_over)
        buffer = popxl.remote_buffer(shard.shape, w.dtype, 2)
        remote = popxl.remote_replica_sharded_variable(data, buffer, 1, replica_grouping=grouping)
        whole = collectives.replicated_all_gather(ops.remote_load(buffer, 1), group=circle)
        shard += collectives.replica_sharded_slice(whole * [1, 2, 3], circle)
        ops.remote_store(buffer, 1, -shard)
        with pytest.raises(ValueError, match="holds shards"):
            popxl.remote_replica_sharded_variable(np.ones(4), buffer)
    assert (shard.shape, shard.meta_shape) == ((-(-3 // circle.group_size),), (3,))
    with session(ir) as running:
        running.run()
    assert_same(running.get_tensor_data(w), data * [2, 3, 4])
    assert_same(running.get_tensor_data(remote), data * [-2, -3, -4])
