"""Dense solvers, as the loops of slices, products and divisions that they are made of."""

import math

from ipusim.ir.graph import Op, Tensor
from ipusim.ir.ops.compute import Matmul
from ipusim.lowering.tiles.mapping import ceil_div, linear_layout, stored_itemsize
from ipusim.lowering.tiles.op_plan import Choices, OpPlan
from ipusim.lowering.tiles.phases import exchange_phase
from ipusim.lowering.tiles.rules.contractions import plan_matmul
from ipusim.lowering.tiles.rules.elementwise import plan_elementwise
from ipusim.lowering.tiles.rules.movement import plan_move
from ipusim.lowering.tiles.targets import Target

# Rows that are eliminated one by one before the rest of the matrix is updated by a matmul.
_SOLVE_BLOCK = 64
_CHOLESKY_BLOCK = 16
# Passes of elimination that each factorisation is taken to need.
SWEEPS = {"lu": 1, "geqrf": 2, "qr": 3, "householder_product": 2, "eigh": 10, "eig": 25, "svd": 20}


class _Steps:
    """The ops of a solver over a batch of matrices."""

    def __init__(self, op: Op, target: Target, choices: Choices) -> None:
        matrix = op.inputs[0]
        self.batch, self.order = math.prod(matrix.shape[:-2]), min(matrix.shape[-2:])
        self.dtype, self.target, self.choices = matrix.dtype, target, choices

    def product(self, m: int, k: int, n: int) -> OpPlan:
        lhs, rhs, out = (Tensor((self.batch, *s), self.dtype) for s in ((m, k), (n, k), (m, n)))
        op = Matmul("matmul", [lhs, rhs], [out], {"contract": ((2,), (2,)), "batch": ((0,), (0,))})
        layouts = tuple(linear_layout(x.shape, x.dtype, self.target) for x in op.inputs)
        return plan_matmul(op, layouts, self.target, self.choices)

    def apply(self, elements: int, *kinds: str) -> OpPlan:
        """Bring together this many elements of each matrix, and run elementwise ops on them."""
        layout = linear_layout((self.batch, elements), self.dtype, self.target)
        plan = plan_move(layout, self.target)
        for kind in kinds:
            plan = plan.then(plan_elementwise(kind, self.dtype, layout, self.target))
        return plan

    def substitute(self, rows: int, columns: int) -> OpPlan:
        """Solve a triangular block one row after another."""
        # The rows solved so far, on average half, are sent out from the tile that holds the block.
        solved = rows // 2 * columns * stored_itemsize(self.dtype)
        row = exchange_phase(solved, self.batch, self.target).then(self.product(1, rows, columns))
        for kind in ("sub", "div"):
            layout = linear_layout((self.batch, columns), self.dtype, self.target)
            row = row.then(plan_elementwise(kind, self.dtype, layout, self.target))
        return row.repeated(rows)

    def update(self, rows: int, depth: int, columns: int) -> OpPlan:
        return self.product(rows, depth, columns).then(self.apply(rows * columns, "sub"))


def plan_triangular_solve(op: Op, target: Target, choices: Choices) -> OpPlan:
    steps = _Steps(op, target, choices)
    columns = op.inputs[1].size // (steps.batch * steps.order)
    block = min(steps.order, _SOLVE_BLOCK)
    blocks = ceil_div(steps.order, block)
    plan = steps.substitute(block, columns).repeated(blocks)
    if blocks > 1:
        plan = plan.then(steps.update(steps.order // 2, block, columns).repeated(blocks - 1))
    return plan


def plan_cholesky(op: Op, target: Target, choices: Choices) -> OpPlan:
    steps = _Steps(op, target, choices)
    block = min(steps.order, _CHOLESKY_BLOCK)
    blocks = ceil_div(steps.order, block)
    column = steps.product(block, block, 1).then(steps.apply(1, "sub", "sqrt"))
    plan = column.then(steps.apply(block, "sub", "div")).repeated(steps.order)
    if blocks > 1:
        # On average half of the matrix lies below a diagonal block.
        below = steps.order // 2
        panel = steps.substitute(block, below).then(steps.update(below, block, below))
        plan = plan.then(panel.repeated(blocks - 1))
    return plan


def plan_factorisation(op: Op, target: Target, choices: Choices) -> OpPlan:
    """One pivot and one update of rank one for each column, in each sweep."""
    steps = _Steps(op, target, choices)
    rows, columns = op.inputs[0].shape[-2:]
    pivot = steps.product(1, rows, 1).then(steps.apply(rows, "div"))
    column = pivot.then(steps.apply(rows * columns, "mul", "sub"))
    return column.repeated(steps.order * SWEEPS[op.title])
