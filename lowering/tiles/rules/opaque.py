"""Ops without a planner of their own, costed as the simpler ops that they would be built from."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ipusim.ir.graph import Op, Tensor
from ipusim.ir.ops.compute import ArgReduction
from ipusim.ir.ops.opaque import CALLBACKS, ELEMENTWISE_PRIMITIVES, RANDOM_BITS, Opaque
from ipusim.lowering.tiles.mapping import Layout, ceil_div, linear_layout
from ipusim.lowering.tiles.op_plan import Choices, OpPlan
from ipusim.lowering.tiles.phases import compute_phase, loop_cycles
from ipusim.lowering.tiles.rules import solvers
from ipusim.lowering.tiles.rules.elementwise import plan_elementwise
from ipusim.lowering.tiles.rules.movement import plan_move, plan_window_copy
from ipusim.lowering.tiles.rules.registry import Layouts, or_linear, planner
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.tiles.transfers import plan_host_transfer

Estimate = Callable[[Op, Target, Choices], OpPlan]

# Worker cycles for one element of work of an unknown kind, and for one comparison with its swap.
_UNKNOWN_CYCLES = 20
_COMPARE_CYCLES = 12


@planner("opaque")
def plan_unknown(op: Op, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    if isinstance(op, Opaque) and op.cycles is not None:
        return compute_phase(op.title, op.cycles, _largest(op, target).tiles_used, target)
    estimate = _ESTIMATES.get(op.primitive, _unknown) if isinstance(op, Opaque) else _unknown
    if isinstance(op, Opaque) and op.primitive in CALLBACKS:
        return _callback(op, layouts, target)
    if not all(tensor.size for tensor in op.inputs):
        estimate = _one_pass
    return estimate(op, target, choices).replace(rough=True, input_layouts=(), output_layouts=())


@planner("arg_reduce")
def _arg_reduce(op: ArgReduction, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    """Each tile scans its part of the axis; winners then meet in stages of up to 32."""
    layout = or_linear(None, op.inputs[0], target)
    plan = plan_move(layout, target).then(_per_element("arg_reduce", 6, layout, target))
    winners = ceil_div(op.inputs[0].shape[op.axis], max(1, layout.max_elements))
    while winners > 1:
        merged = linear_layout((op.output.size * winners,), np.int64, target)
        plan = plan.then(plan_move(merged, target))
        plan = plan.then(_per_element("arg_reduce", 6, merged, target))
        winners = ceil_div(winners, 32)
    return plan


def _params(op: Op) -> dict[str, Any]:
    return dict(op.params) if isinstance(op, Opaque) else {}


def _largest(op: Op, target: Target) -> Layout:
    scalar = Tensor((), np.dtype(np.float32))
    largest = max([*op.inputs, *op.outputs], key=lambda tensor: tensor.size, default=scalar)
    return linear_layout(largest.shape, largest.dtype, target)


def _axis_length(op: Op, parameter: str) -> int:
    shape = op.inputs[0].shape
    return shape[_params(op).get(parameter, -1)] if shape else 1


def _per_element(name: str, cycles: float, layout: Layout, target: Target) -> OpPlan:
    total = loop_cycles(layout.max_elements, cycles, 1, target)
    return compute_phase(name, total, layout.tiles_used, target)


def _one_pass(op: Op, target: Target, choices: Choices) -> OpPlan:
    layout = _largest(op, target)
    return plan_move(layout, target).then(_per_element(op.title, _UNKNOWN_CYCLES, layout, target))


def _unknown(op: Op, target: Target, choices: Choices) -> OpPlan:
    return _one_pass(op, target, choices).replace(unmodelled=True)


def _callback(op: Op, layouts: Layouts, target: Target) -> OpPlan:
    """The operands go to the host, and the device waits for the results."""
    sent = [or_linear(each, x, target).stored() for each, x in zip(layouts, op.inputs, strict=True)]
    plan = OpPlan(sync_cycles=target.ipu_sync_cycles)
    for layout in (*sent, *(or_linear(None, y, target) for y in op.outputs)):
        plan = plan.then(plan_host_transfer(layout, target))
    return plan.replace(output_layouts=())


def _through_reference(op: Op, target: Target, choices: Choices) -> OpPlan:
    """A read or a write of a `Ref` copies its window."""
    window = op.outputs[0] if op.outputs else op.inputs[1]
    return plan_window_copy(window, target)


def _reinterpret(op: Op, target: Target, choices: Choices) -> OpPlan:
    return _per_element("copy", 0.5, _largest(op, target), target)


def _random_bits(op: Op, target: Target, choices: Choices) -> OpPlan:
    """Drawn from each tile's own generator, which gives 64 bits a cycle, once a seed is sent."""
    layout = _largest(op, target)
    seed = linear_layout((2,), np.uint32, target)
    return plan_move(seed, target).then(_per_element("random_bits", 1, layout, target))


def _prefix_scan(op: Op, target: Target, choices: Choices) -> OpPlan:
    """Scan on each tile, pass totals along in doubling steps, and add them in."""
    layout, dtype = _largest(op, target), op.inputs[0].dtype
    plan = plan_move(layout, target).then(_per_element(op.title, 4, layout, target))
    tiles_a_row = ceil_div(_axis_length(op, "axis"), layout.max_elements)
    if tiles_a_row == 1:
        return plan
    totals = linear_layout((layout.tiles_used,), dtype, target, min_elements=0, grain=1)
    step = plan_move(totals, target).then(plan_elementwise("add", dtype, totals, target))
    plan = plan.then(step.repeated(math.ceil(math.log2(tiles_a_row))))
    return plan.then(plan_elementwise("add", dtype, layout, target))


def _sort(op: Op, target: Target, choices: Choices) -> OpPlan:
    """A bitonic network, with an exchange for each step that spans tiles."""
    layout = _largest(op, target)
    length = _axis_length(op, "dimension" if op.title == "sort" else "axis")
    kept = _params(op).get("k", length)
    levels, kept_levels = (math.ceil(math.log2(max(2, size))) for size in (length, kept))
    # Choosing the top k sorts runs of k, and then merges halves that shrink as it goes.
    steps = kept_levels * (kept_levels + 1) // 2 + min(levels - kept_levels, 2) * kept_levels
    apart = max(0, levels - int(math.log2(layout.max_elements)))
    exchanges = 1 + min(apart * (apart + 1) // 2, steps + apart)
    compare = _per_element("sort", _COMPARE_CYCLES / 2 * len(op.outputs), layout, target)
    plan = plan_move(layout, target).repeated(exchanges * len(op.outputs))
    return plan.then(compare.repeated(steps)).replace(temporary_bytes=layout.bytes_per_tile)


def _fft(op: Op, target: Target, choices: Choices) -> OpPlan:
    layout = _largest(op, target)
    lengths = _params(op).get("fft_lengths") or op.inputs[0].shape[-1:]
    levels = max(1, math.ceil(math.log2(max(2, math.prod(lengths)))))
    plan = plan_move(layout, target).repeated(2 * len(lengths))
    plan = plan.then(_per_element("fft", 8, layout, target).repeated(levels))
    return plan.replace(temporary_bytes=layout.bytes_per_tile)


def _no_work(op: Op, target: Target, choices: Choices) -> OpPlan:
    return OpPlan()


_ESTIMATES: dict[str, Estimate] = {
    **dict.fromkeys(RANDOM_BITS, _random_bits),
    **dict.fromkeys(ELEMENTWISE_PRIMITIVES, _one_pass),
    **dict.fromkeys(("random_seed", "random_fold_in", "random_split"), _one_pass),
    **dict.fromkeys(("gather", "scatter", "dynamic_slice", "select_n", "concatenate"), _one_pass),
    **dict.fromkeys(("broadcast_in_dim", "transpose", "convert_element_type"), _no_work),
    **dict.fromkeys(("get", "swap", "addupdate", "new_ref", "freeze"), _through_reference),
    **dict.fromkeys(("pvary", "program_id", "num_programs", "axis_index"), _no_work),
    **dict.fromkeys(("device_put", "sharding_constraint", "reshard"), _no_work),
    # Views of random keys have no op of their own.
    **dict.fromkeys(("random_wrap", "random_unwrap", "slice", "squeeze", "reshape"), _no_work),
    **dict.fromkeys(("bitcast_convert_type", "optimization_barrier", "copy"), _reinterpret),
    **dict.fromkeys(("real", "imag", "conj", "complex", "reduce_precision"), _reinterpret),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), _prefix_scan),
    **dict.fromkeys(("sort", "top_k", "approx_top_k"), _sort),
    **dict.fromkeys(solvers.SWEEPS, solvers.plan_factorisation),
    "fft": _fft,
    "cholesky": solvers.plan_cholesky,
    "triangular_solve": solvers.plan_triangular_solve,
}
