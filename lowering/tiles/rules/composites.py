"""Composite ops, costed as the few passes that PopLibs makes for each."""

from typing import NamedTuple

import numpy as np

from ipusim.ir.graph import Shape, Spec, Tensor, is_float
from ipusim.ir.ops.composites import NORMS, SOFTMAXES, Composite
from ipusim.ir.ops.exchange import AllReduce
from ipusim.lowering.tiles import constants
from ipusim.lowering.tiles.mapping import Layout, ceil_div, linear_layout, stored_itemsize
from ipusim.lowering.tiles.op_plan import Choices, OpPlan
from ipusim.lowering.tiles.phases import compute_phase, exchange_phase, loop_cycles
from ipusim.lowering.tiles.rearrange import plan_fetch
from ipusim.lowering.tiles.reduction import plan_reduction
from ipusim.lowering.tiles.rules.registry import Layouts, planner
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.tiles.transfers import plan_collective

# A worker's cycles for one vector: of four halves, and of two floats.
Rate = tuple[float, float]
_ROW, _WHOLE, _SUM, _EXP = (2, 2), (3, 3), (1, 1), (4, 6)

# Forward and backward. Halves are sourced down to "gelu_erf", and the rest are guessed.
_ACTIVATIONS: dict[str, tuple[Rate, Rate]] = {
    "relu": ((2, 2), (3, 3)),
    "sigmoid": ((4, 10), (3, 3)),
    "tanh": ((2, 10), (3, 3)),
    "swish": ((5, 12), (9, 16)),
    "gelu": ((8, 16), (15, 24)),
    "gelu_erf": ((64, 44), (80, 60)),
    "leaky_relu": ((5, 5), (5, 5)),
    "relu6": ((4, 4), (6, 6)),
    "elu": ((12, 14), (12, 14)),
    "selu": ((13, 15), (13, 15)),
    "softplus": ((14, 24), (9, 14)),
    "mish": ((20, 38), (28, 46)),
    "hard_sigmoid": ((6, 6), (6, 6)),
    "hard_swish": ((8, 8), (10, 10)),
}


class _Work(NamedTuple):
    """Passes over the whole tensor, and how often a statistic of each row is taken between them."""

    passes: tuple[Rate, ...]
    statistics: int = 0
    temporaries: int = 0  # of the tensor's size


_CENTRED = (
    _Work((_SUM, _ROW, _ROW), 1),
    # Whiten again; a product and its sum beside the gradient's; and five passes to apply them.
    _Work((_ROW, _ROW, _WHOLE, _SUM, _SUM, _ROW, _ROW, _ROW, _ROW), 1, 2),
)
_BY_ROWS: dict[str, tuple[_Work, _Work]] = {
    "softmax": (_Work((_ROW, _EXP, _ROW), 2), _Work((_WHOLE, _ROW, _WHOLE), 1, 1)),
    "log_softmax": (_Work((_ROW, _EXP, _ROW), 2, 1), _Work((_EXP, _ROW, _WHOLE), 1, 1)),
    "cross_entropy": (_Work((_ROW, _EXP, _ROW), 2), _Work((_SUM, _WHOLE, _ROW), 0, 1)),
    **dict.fromkeys(NORMS, _CENTRED),
    "rms_norm": (_Work((_ROW,), 1), _Work((_ROW, _WHOLE, _ROW, _ROW, _ROW), 1, 2)),
}
_DROPOUT = (2, 2)
_SEED_CYCLES = 176
_UNARY_START, _BINARY_START = 18, 29  # a worker's cycles before its loop


@planner("composite")
def _composite(op: Composite, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    whole = [x for x in (*op.inputs, *op.outputs) if x.size == op.size and x.dtype.kind != "b"]
    # A gradient that arrives in a wider type is cast, as the forward result was.
    floats = [x for x in whole if is_float(x.dtype)] or whole
    like = (min if op.gradient else max)(floats, key=lambda x: stored_itemsize(x.dtype))
    given = [each for each in layouts if each and each.size == op.size and not each.view_of]
    linear = linear_layout(like.shape, like.dtype, target)
    lightest = min((layout.max_elements for layout in given), default=0)
    home = next((each for each in given if each.max_elements <= 2 * lightest), linear)
    home = home.with_itemsize(linear.itemsize)

    if op.name == "dropout":
        # A seed repeats its mask only in one layout, so both passes copy their operand there.
        home, plan = linear, _dropout(linear, target)
    elif op.name in _ACTIVATIONS:
        start = _BINARY_START if op.gradient else _UNARY_START
        plan = _pass(op.title, _ACTIVATIONS[op.name][op.gradient], home, target, start)
    else:
        home, plan = _by_rows(op, like, home, target)
    if op.name in (*SOFTMAXES, "dropout"):
        for each in given:
            is_linear = len(each.shape) == 1 and not each.transposes
            if not is_linear and each.with_itemsize(home.itemsize) != home:
                plan = _unpacking(home, target).then(plan)
    for spec, group_size, stride in collectives_in(op):
        statistics = linear_layout(*spec, target)
        plan = plan.then(plan_collective("all_reduce", statistics, group_size, target, stride))
    # Beside a gradient and what was kept for it, a whole operand is a mask or a term to add.
    further = len({x for x in op.inputs if x.size == op.size}) - 1 - op.gradient
    further += any(x.dtype.kind == "b" and 1 < x.size < op.size for x in op.inputs)
    if further > 0 and op.name != "dropout":
        plan = plan.then(_pass("add", _WHOLE, home, target).repeated(further))

    def beside(x: Tensor) -> Layout | None:
        return home.with_itemsize(stored_itemsize(x.dtype)) if x.size == op.size else None

    wishes = list(map(beside, op.inputs))
    for index, view in enumerate(layouts):
        if view and view.view_of and (wish := wishes[index]):  # read where it lies, not copied
            plan, wishes[index] = plan_fetch(view.view_of, wish, target).then(plan), None
    return plan.replace(
        flops=op.size * max(1, len(_BY_ROWS.get(op.name, _CENTRED)[0].passes) * bool(op.rows)),
        input_layouts=tuple(wishes),
        output_layouts=tuple(
            beside(y) or linear_layout(y.shape, y.dtype, target) for y in op.outputs
        ),
    )


def collectives_in(op: Composite) -> tuple[tuple[Spec, int, int], ...]:
    """Where devices share its rows: the type of each statistic, its group's size and its stride."""
    groups = [
        (each.output.spec, each.groups[0]) for each in op.body.ops if isinstance(each, AllReduce)
    ]
    return tuple((spec, len(group), group[1] - group[0]) for spec, group in groups)


def _pass(
    name: str, rate: Rate, layout: Layout, target: Target, start: int = _BINARY_START
) -> OpPlan:
    is_float = layout.itemsize > 2
    cycles = loop_cycles(layout.max_elements, rate[is_float], 2 if is_float else 4, target, start)
    return compute_phase(f"{name}_{layout.itemsize}", cycles, layout.tiles_used, target)


def _unpacking(layout: Layout, target: Target) -> OpPlan:
    """The strided copies that follow the exchange into a layout on which a kernel insists."""
    cycles = constants.COPY_START_CYCLES + constants.UNPACK_CYCLES * layout.max_elements
    return compute_phase("strided_copy", cycles, layout.tiles_used, target)


def _dropout(layout: Layout, target: Target) -> OpPlan:
    """The generators' state is saved, seeded on every tile, and restored afterwards."""
    tiles = layout.tiles_used
    seed = exchange_phase(8, tiles, target).then(compute_phase("seed", _SEED_CYCLES, tiles, target))
    return seed.then(_pass("dropout", _DROPOUT, layout, target))


def _by_rows(op: Composite, like: Tensor, home: Layout, target: Target) -> tuple[Layout, OpPlan]:
    """Where the op runs, and its cost there."""
    shape, axes = op.rows or (like.shape, (like.rank - 1,))
    work = _BY_ROWS[op.name][op.gradient]
    small = sum(1 < x.size < op.size for x in op.inputs) if op.name in NORMS else 0
    parameters = min(small, 1 if op.gradient else 2)
    sums = op.gradient and any(1 < y.size < op.size for y in op.outputs)

    def cost(layout: Layout, statistic: OpPlan) -> OpPlan:
        plan = OpPlan()
        for rate in (*work.passes, *[_ROW] * parameters):
            plan = plan.then(_pass(f"{op.name}_{rate}", rate, layout, target))
        for _ in range(work.statistics):
            plan = plan.then(statistic)
        if parameters:
            plan = plan.then(plan_fetch(op.inputs[-1].size, layout, target))
        if sums:
            kept = tuple(axis for axis in range(len(shape)) if axis not in axes)
            over = axes if op.name == "batch_norm" or not kept else kept
            plan = plan.then(_pass("product", _WHOLE, layout, target))
            plan = plan.then(_pass("sum", _SUM, layout, target))
            plan = plan.then(_reduction(shape, over, like.dtype, layout, target))
        held = work.temporaries * layout.bytes_per_tile
        return plan.replace(temporary_bytes=plan.temporary_bytes + held)

    # The library gathers each row of a softmax on one tile, unless that leaves most tiles idle.
    rows = _whole_rows(shape, axes, home.itemsize, target)
    if op.name in SOFTMAXES and rows.max_elements <= 2 * home.max_elements:
        return rows, cost(rows, _local_statistic(rows, target))
    return home, cost(home, _statistic(shape, axes, like.dtype, home, target))


def _reduction(shape: Shape, axes: Shape, dtype: np.dtype, home: Layout, target: Target) -> OpPlan:
    stored = np.dtype(np.float32 if stored_itemsize(dtype) > 2 else np.float16)
    return plan_reduction(shape, stored, axes, target=target, layout=home).cost.replace(detail=None)


def _statistic(shape: Shape, axes: Shape, dtype: np.dtype, home: Layout, target: Target) -> OpPlan:
    """A reduction of each row, a little arithmetic on its results, and their way back."""
    count = home.size // int(np.prod([shape[axis] for axis in axes]))
    results = linear_layout((count,), np.float32, target)
    plan = _reduction(shape, axes, dtype, home, target)
    plan = plan.then(_pass("statistics", (10, 10), results, target))
    return plan.then(plan_fetch(max(2, count), home, target))


def _whole_rows(shape: Shape, axes: Shape, itemsize: int, target: Target) -> Layout:
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    count, length = (int(np.prod([shape[axis] for axis in each])) for each in (kept, axes))
    tiles = ceil_div(count, ceil_div(count, target.tiles))
    storage = Layout((count, length), (tiles, 1), (1, 1), itemsize, target.tiles)
    return storage.stored_in_order(shape, (*kept, *axes))


def _local_statistic(rows: Layout, target: Target) -> OpPlan:
    """Workers share a tile's rows, and then its results."""
    length = rows.shape[1]
    count = rows.max_elements // length
    each = 12 + ceil_div(length * rows.itemsize, 8)
    cycles = target.workers * (17 + ceil_div(count, target.workers) * each)
    cycles += constants.REDUCTION_START_CYCLES + loop_cycles(count, 10, 2, target)
    return compute_phase("row_statistics", cycles, rows.tiles_used, target, vertices=2)
