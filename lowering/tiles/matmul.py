"""Matrix products."""

import math

from numpy.typing import DTypeLike

from ipusim.lowering.tiles.contraction.cost import Operand, contraction_cost
from ipusim.lowering.tiles.contraction.problem import Contraction, ContractionPlan, Precision
from ipusim.lowering.tiles.contraction.search import plan_contraction
from ipusim.lowering.tiles.mapping import Layout, Shape, stored_itemsize
from ipusim.lowering.tiles.op_plan import Choices, OpPlan
from ipusim.lowering.tiles.splits import spread
from ipusim.lowering.tiles.targets import Target

# ((contracted axes of lhs, of rhs), (batch axes of lhs, of rhs)), as in `jax.lax.dot_general`.
DotDimensions = tuple[tuple[Shape, Shape], tuple[Shape, Shape]]


def plan_matmul(
    groups: int,
    m: int,
    k: int,
    n: int,
    dtype: DTypeLike,
    target: Target,
    choices: Choices,
    result_dtype: DTypeLike | None = None,
) -> ContractionPlan:
    """The plan of `groups` products of an m x k with a k x n matrix. No size may be zero."""
    problem = Contraction(groups, m, k, n, Precision.of(dtype, result_dtype, target, choices))
    return plan_contraction(problem, target, choices.available_memory_proportion)


def plan_dot(
    shapes: tuple[Shape, Shape],
    dimensions: DotDimensions,
    dtype: DTypeLike,
    result_dtype: DTypeLike,
    layouts: tuple[Layout | None, Layout | None],
    target: Target,
    choices: Choices,
) -> OpPlan:
    """The cost of a `dot_general`. Its `detail` is the plan, which layouts do not change."""
    contracted, batch = dimensions
    free = [
        tuple(axis for axis in range(len(shape)) if axis not in (*contracted[side], *batch[side]))
        for side, shape in enumerate(shapes)
    ]

    def size(side: int, axes: Shape) -> int:
        return math.prod(shapes[side][axis] for axis in axes)

    groups, m, k, n = size(0, batch[0]), size(0, free[0]), size(0, contracted[0]), size(1, free[1])
    plan = plan_matmul(groups, m, k, n, dtype, target, choices, result_dtype)
    splits = (plan.row_split, plan.column_split)

    def operand(side: int) -> Operand:
        shape = shapes[side]
        storage = spread(
            (groups, size(side, free[side]), k),
            (plan.group_split, splits[side], plan.depth_split),
            (1, 1, plan.depth_grain),
            splits[1 - side],
            stored_itemsize(dtype),
            target,
        )
        wanted = storage.stored_in_order(shape, (*batch[side], *free[side], *contracted[side]))
        strides = tuple(math.prod(shape[a + 1 :]) for a in contracted[side] if shape[a] > 1)
        return Operand(wanted, layouts[side], strides)

    output = spread(
        (groups, m, n),
        (plan.group_split, *splits),
        (1, 1, plan.column_grain),
        plan.depth_split,
        stored_itemsize(result_dtype),
        target,
    )
    return contraction_cost(plan, operand(0), operand(1), output, target)
