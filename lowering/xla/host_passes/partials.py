"""Half partials for matmuls and convolutions that run whole.

The depth is cut as the op's plan cuts it over tiles. Each piece sums one grain of products at a
time in float and stores its running total as half; then the pieces are added in float.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Op, Spec, Tensor, Trait
from ipusim.ir.ops.compute import Conv, Matmul
from ipusim.ir.ops.numerics import FP8_FORMATS
from ipusim.ir.ops.registry import define, infer
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.lowering.tiles.contraction.problem import ContractionPlan
from ipusim.lowering.tiles.op_plan import Choices
from ipusim.lowering.tiles.planner import plan_op
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla.numerics.rounding import round_to
from ipusim.lowering.xla.rules import RULES, rule

_HALF, _FLOAT = np.dtype(np.float16), np.dtype(np.float32)
_Grains = tuple[Array, Array, Callable[[Array, Array], Array]]


@define("half_partials", Trait.COMPUTE, Trait.ARITHMETIC)
class InHalves(Op):
    """The op `name`, which has the remaining attributes."""

    name: str
    pieces: int
    grain: int
    overflow: str

    is_wrapper = True

    @property
    def title(self) -> str:
        return self.name

    @property
    def wrapped(self) -> Op:
        attrs = {key: value for key, value in self.attrs.items() if key not in self.attributes}
        return Op(self.name, self.inputs, self.outputs, attrs)

    def infer(self, lhs: Spec, rhs: Spec) -> Sequence[Spec]:
        return infer(self.wrapped)


@dataclass(frozen=True)
class HalfPartials(Pass):
    """Leaves `settings.partials` at "float16" only on ops that tiled execution will so run."""

    target: Target
    choices: Choices
    overflow: str
    tiled: bool

    precedes = ("RoundResults",)

    def is_asked_for(self, program: Program) -> bool:
        return any(op.has(Trait.PRODUCT) and self._asks(op) for op in program.ops())

    def _asks(self, op: Op) -> bool:
        partials = op.settings.partials or self.choices.partials
        return partials == "float16" and op.inputs[0].dtype == _HALF

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            rewrite(graph, self._split)

    def _split(self, emitter: Emitter, op: Op) -> Sequence[Tensor] | None:
        if not op.has(Trait.PRODUCT):
            return None
        plan = self._plan_with_half_partials(op)
        op.settings = dataclasses.replace(op.settings, partials="float16" if plan else "float32")
        if plan is None or self.tiled:
            return None
        return emitter.emit(
            "half_partials",
            op.inputs,
            name=op.kind,
            pieces=plan.depth_split,
            grain=32 if plan.problem.precision.operand == 1 else 16,
            overflow=self.overflow,
            **op.attrs,
        ).outputs

    def _plan_with_half_partials(self, op: Op) -> ContractionPlan | None:
        if op.inputs[0].dtype not in FP8_FORMATS.values() and not self._asks(op):
            return None
        plan = plan_op(op, [None, None], self.target, self.choices).detail
        return plan if isinstance(plan, ContractionPlan) and plan.partial_dtype == _HALF else None


@rule("half_partials")
def _run(op: InHalves, lhs: Array, rhs: Array) -> Array:
    cut: Any = _matmul_grains if isinstance(op.wrapped, Matmul) else _conv_grains
    operands = jnp.asarray(lhs, _FLOAT), jnp.asarray(rhs, _FLOAT)
    lhs_grains, rhs_grains, product = cut(op, op.wrapped, *operands)
    zeros = jnp.zeros(op.output.shape, _FLOAT)

    def stored(partial: Array) -> Array:
        if op.output.dtype == _FLOAT:  # an FP8 product, whose scale is yet to be applied
            return lax.reduce_precision(partial, 8, 10)
        return round_to(partial, None, _HALF, op.overflow, False).astype(_FLOAT)

    def add_grain(partial: Array, grain: tuple[Array, Array]) -> tuple[Array, None]:
        return stored(partial + product(*grain)), None

    def add_piece(total: Array, piece: tuple[Array, Array]) -> tuple[Array, None]:
        return total + lax.scan(add_grain, zeros, piece)[0], None

    return lax.scan(add_piece, zeros, (lhs_grains, rhs_grains))[0].astype(op.output.dtype)


def _into_grains(op: InHalves, x: Array, axis: int) -> Array:
    """`x` with two new leading axes, of pieces and of their grains, taken out of `axis`."""
    grain = min(op.grain, x.shape[axis])
    grains = math.ceil(x.shape[axis] / grain)
    steps = math.ceil(grains / op.pieces)
    pieces = math.ceil(grains / steps)
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, pieces * steps * grain - x.shape[axis])
    x = jnp.pad(x, padding).reshape(*x.shape[:axis], pieces, steps, grain, *x.shape[axis + 1 :])
    return jnp.moveaxis(x, (axis, axis + 1), (0, 1))


def _matmul_grains(op: InHalves, matmul: Matmul, lhs: Array, rhs: Array) -> _Grains:
    def grains(x: Array, batch: tuple[int, ...], contract: tuple[int, ...]) -> Array:
        free = [axis for axis in range(x.ndim) if axis not in batch + contract]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, contract)]
        return _into_grains(op, x.transpose(*batch, *free, *contract).reshape(sizes), 2)

    def product(left: Array, right: Array) -> Array:
        return jnp.einsum("gmk,gnk->gmn", left, right).reshape(op.output.shape)

    left, right = map(grains, (lhs, rhs), matmul.batch, matmul.contract)
    return left, right, product


def _conv_grains(op: InHalves, conv: Conv, lhs: Array, rhs: Array) -> _Grains:
    channel, groups = conv.lhs_spec[1], conv.feature_groups
    before, after = lhs.shape[:channel], lhs.shape[channel + 1 :]
    in_float = dataclasses.replace(conv, attrs=conv.attrs | {"dtype": _FLOAT})

    def product(left: Array, right: Array) -> Array:
        return RULES["conv"](in_float, left.reshape(*before, -1, *after), right)

    left = _into_grains(op, lhs.reshape(*before, groups, -1, *after), channel + 1)
    return left, _into_grains(op, rhs, conv.rhs_spec[1]), product
