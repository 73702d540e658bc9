"""What a planned contraction costs, given where its operands are."""

import math
from dataclasses import dataclass

from ipusim.lowering.tiles import constants
from ipusim.lowering.tiles.contraction import kernels
from ipusim.lowering.tiles.contraction.problem import ContractionPlan
from ipusim.lowering.tiles.mapping import (
    MIN_BYTES_PER_TILE,
    Layout,
    Shape,
    ceil_div,
    linear_layout,
    on_tiles,
)
from ipusim.lowering.tiles.op_plan import OpPlan
from ipusim.lowering.tiles.phases import (
    ATOM_BYTES,
    compute_phase,
    copy_phase,
    exchange_phase,
    loop_cycles,
)
from ipusim.lowering.tiles.targets import Target

_MOST_MESSAGES = 32


@dataclass(frozen=True)
class Operand:
    """Where an operand is, against where the plan would have it."""

    wanted: Layout
    # None if it has no layout yet, and so will be given the wanted one.
    actual: Layout | None
    # Row-major strides of the tensor's axes that are summed over.
    depth_strides: Shape

    @property
    def layout(self) -> Layout:
        return self.actual or self.wanted

    @property
    def as_planned(self) -> bool:
        return self.layout.rotated(0) == self.wanted

    @property
    def needs_transpose(self) -> bool:
        """Kernels read along the depth, so that axis must be the one contiguous in memory."""
        if self.as_planned or not self.depth_strides:
            return False
        return self.layout.minor_stride not in self.depth_strides


def contraction_cost(
    plan: ContractionPlan, lhs: Operand, rhs: Operand, output: Layout, target: Target
) -> OpPlan:
    prepare, prepared_bytes = _prepare(plan, lhs, rhs, target)
    step, step_bytes = _step(plan, lhs, rhs, target)
    total = prepare.then(step.repeated(plan.serial_steps))
    if plan.swapped and min(plan.problem.positions, plan.problem.columns) > 1:
        total = total.then(
            copy_phase(output.max_elements, output.itemsize, output.tiles_used, target, run=1)
        )
    temporary = prepared_bytes + on_tiles(plan.tiles_used, step_bytes, target)
    if plan.serial_steps == 1:
        # The result is written only when the operands' copies are no longer needed.
        temporary = (temporary - output.bytes_per_tile).clip(min=0)
    return total.replace(
        flops=plan.problem.flops,
        temporary_bytes=temporary,
        interleaved_bytes=plan.partial_block_bytes if plan.method == "amp" else 0,
        input_layouts=tuple(None if side.actual else side.wanted for side in (lhs, rhs)),
        output_layouts=(output,),
        detail=plan,
    )


def _prepare(
    plan: ContractionPlan, lhs: Operand, rhs: Operand, target: Target
) -> tuple[OpPlan, int]:
    """Regroup operands and unroll windows. Also returns the bytes that a tile then holds."""
    problem, itemsize = plan.problem, plan.problem.precision.operand
    unrolled = problem.expanded(plan.expanded)
    edges = OpPlan(compute_cycles=round(constants.REGROUP_START_CYCLES))
    cost, held = OpPlan(), 0
    for operand in (lhs, rhs):
        even = linear_layout((operand.wanted.size,), f"V{itemsize}", target)
        if problem.precision.of_integers:
            cycles = loop_cycles(even.max_elements, 3, 1, target)
            cost = cost.then(compute_phase("cast_bytes", cycles, even.tiles_used, target))
        copy = _regrouping(plan, operand, even, target)
        if copy is not None:
            busiest = max(even.max_elements, operand.layout.max_elements) * itemsize
            cost = cost.then(exchange_phase(busiest, even.tiles_used, target, messages=4))
            cost, held = cost.then(copy).then(edges), held + even.max_bytes
    if unrolled.depth > problem.depth:
        elements, tiles = ceil_div(unrolled.lhs_size, target.tiles), target.tiles
        messages = min(unrolled.depth // problem.depth, _MOST_MESSAGES)
        cost = cost.then(exchange_phase(elements * itemsize, tiles, target, messages=messages))
        cost = cost.then(copy_phase(elements, itemsize, tiles, target, problem.depth)).then(edges)
        held += elements * itemsize // (plan.serial_depth * plan.serial_rows)
    return cost, held


def _regrouping(
    plan: ContractionPlan, operand: Operand, even: Layout, target: Target
) -> OpPlan | None:
    """The copy that puts an operand into contiguous, whole grains of depth, if it needs one."""
    if operand.as_planned or plan.method == "groupwise":
        return None
    depth, elements, tiles = plan.problem.depth, even.max_elements, even.tiles_used
    # Unrolling windows copies the left operand anyway, and pads it on the way.
    padded = depth % plan.depth_grain and plan.problem.expanded(plan.expanded).depth == depth
    if padded and depth > plan.depth_grain and depth * even.itemsize % ATOM_BYTES:
        # Rows that end within a word start out of step with the padded rows.
        cycles = constants.COPY_START_CYCLES + elements * constants.UNALIGNED_COPY_CYCLES
        return compute_phase("unaligned_copy", cycles, tiles, target)
    if operand.needs_transpose:
        return copy_phase(elements, even.itemsize, tiles, target, run=1)
    # A small matrix goes straight to the tiles that multiply it.
    is_small = not plan.problem.windows and even.nbytes < MIN_BYTES_PER_TILE * target.tiles
    if is_small and not padded:
        return None
    return copy_phase(
        elements, even.itemsize, tiles, target, run=depth if padded else plan.depth_grain
    )


def _step(plan: ContractionPlan, lhs: Operand, rhs: Operand, target: Target) -> tuple[OpPlan, int]:
    """One serial step, and the temporary bytes that it needs on a tile."""
    precision, tiles = plan.problem.precision, plan.tiles_used
    received = on_bus = messages = 0
    sent = 0.0
    sides = (
        (lhs, plan.lhs_block_bytes, plan.column_split, not plan.swapped),
        (rhs, plan.rhs_block_bytes, plan.position_split, plan.swapped),
    )
    for operand, nbytes, readers, streamed in sides:
        has_halo = operand is lhs and plan.problem.taps > 1
        if operand.as_planned and readers == 1 and not has_halo:
            continue
        received += nbytes
        on_bus += nbytes // 2 if streamed and readers % 2 == 0 else nbytes
        sent += operand.layout.max_bytes / plan.serial_steps
        messages += min(readers, ceil_div(nbytes, max(1, operand.layout.max_bytes)), _MOST_MESSAGES)

    step = OpPlan()
    if plan.serial_steps > 1:
        sliced = ceil_div((lhs if plan.swapped else rhs).wanted.max_elements, plan.serial_steps)
        step = copy_phase(sliced, precision.operand, tiles, target)
    if received:
        step = step.then(exchange_phase(max(on_bus, sent), tiles, target, messages=messages))
    name = f"{plan.method}_{'window' if plan.field_splits else 'matmul'}_{precision.operand}"
    step = step.then(
        compute_phase(
            f"{name}_{precision.partial}",
            plan.kernel_cycles,
            tiles,
            target,
            vertices=2,
            kernel_bytes=constants.LARGE_KERNEL_BYTES,
        )
    )

    outputs = math.prod(plan.block) // plan.block[2]
    for fan_in in plan.reduction_fan_ins:
        outputs = ceil_div(outputs, fan_in)
        nbytes = outputs * (fan_in - 1) * precision.partial
        cycles = kernels.reduction_cycles(outputs, fan_in, precision.partial, target)
        step = step.then(exchange_phase(nbytes, tiles, target, messages=fan_in - 1))
        step = step.then(compute_phase("add_partials", cycles, tiles, target))
    if not plan.reduction_fan_ins and precision.partial != precision.result:
        cycles = kernels.cast_cycles(outputs, precision, target)
        step = step.then(compute_phase("cast", cycles, tiles, target))
    if plan.serial_depth > 1:
        step = step.then(compute_phase("add", loop_cycles(outputs, 3, 2, target), tiles, target))
    if plan.serial_steps > 1:
        step = step.then(copy_phase(outputs, precision.result, tiles, target))

    afterwards = plan.partial_block_bytes if plan.reduction_fan_ins else outputs * precision.result
    return step, plan.partial_block_bytes + max(received, afterwards)
