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
from ipusim.ir.graph import Op, Spec, Tensor
from ipusim.ir.ops import Family, define, infer
from ipusim.ir.ops.numerics import FP8_FORMATS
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


@define("half_partials", Family.COMPUTE)
def _half_partials(
    lhs: Spec, rhs: Spec, *, name: str, pieces: int, grain: int, overflow: str, **attrs: Any
) -> Sequence[Spec]:
    """The op `name`, which has the remaining attributes."""
    return infer(name, [Tensor(*lhs), Tensor(*rhs)], attrs)


@dataclass(frozen=True)
class HalfPartials(Pass):
    """Leaves `settings.partials` at "float16" only on ops that tiled execution will so run."""

    target: Target
    choices: Choices
    overflow: str
    tiled: bool

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            rewrite(graph, self._split)

    def _split(self, emitter: Emitter, op: Op) -> Sequence[Tensor] | None:
        if op.kind not in ("matmul", "conv"):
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
        operand = op.inputs[0].dtype
        asked = (op.settings.partials or self.choices.partials) == "float16"
        if not (operand in FP8_FORMATS.values() or (asked and operand == _HALF)):
            return None
        plan = plan_op(op, [None, None], self.target, self.choices).detail
        return plan if isinstance(plan, ContractionPlan) and plan.partial_dtype == _HALF else None


@rule("half_partials")
def _run(op: Op, lhs: Array, rhs: Array) -> Array:
    cut = _matmul_grains if op.attrs["name"] == "matmul" else _conv_grains
    lhs_grains, rhs_grains, product = cut(op, jnp.asarray(lhs, _FLOAT), jnp.asarray(rhs, _FLOAT))
    zeros = jnp.zeros(op.output.shape, _FLOAT)

    def stored(partial: Array) -> Array:
        if op.output.dtype == _FLOAT:  # an FP8 product, whose scale is yet to be applied
            return lax.reduce_precision(partial, 8, 10)
        return round_to(partial, None, _HALF, op.attrs["overflow"], False).astype(_FLOAT)

    def add_grain(partial: Array, grain: tuple[Array, Array]) -> tuple[Array, None]:
        return stored(partial + product(*grain)), None

    def add_piece(total: Array, piece: tuple[Array, Array]) -> tuple[Array, None]:
        return total + lax.scan(add_grain, zeros, piece)[0], None

    return lax.scan(add_piece, zeros, (lhs_grains, rhs_grains))[0].astype(op.output.dtype)


def _into_grains(op: Op, x: Array, axis: int) -> Array:
    """`x` with two new leading axes, of pieces and of their grains, taken out of `axis`."""
    grain = min(op.attrs["grain"], x.shape[axis])
    grains = math.ceil(x.shape[axis] / grain)
    steps = math.ceil(grains / op.attrs["pieces"])
    pieces = math.ceil(grains / steps)
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, pieces * steps * grain - x.shape[axis])
    x = jnp.pad(x, padding).reshape(*x.shape[:axis], pieces, steps, grain, *x.shape[axis + 1 :])
    return jnp.moveaxis(x, (axis, axis + 1), (0, 1))


def _matmul_grains(op: Op, lhs: Array, rhs: Array) -> _Grains:
    def grains(x: Array, batch: tuple[int, ...], contract: tuple[int, ...]) -> Array:
        free = [axis for axis in range(x.ndim) if axis not in batch + contract]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, contract)]
        return _into_grains(op, x.transpose(*batch, *free, *contract).reshape(sizes), 2)

    def product(left: Array, right: Array) -> Array:
        return jnp.einsum("gmk,gnk->gmn", left, right).reshape(op.output.shape)

    left, right = map(grains, (lhs, rhs), op.attrs["batch"], op.attrs["contract"])
    return left, right, product


def _conv_grains(op: Op, lhs: Array, rhs: Array) -> _Grains:
    channel, groups = op.attrs["lhs_spec"][1], op.attrs["feature_groups"]
    before, after = lhs.shape[:channel], lhs.shape[channel + 1 :]
    in_float = dataclasses.replace(op, kind="conv", attrs=op.attrs | {"dtype": _FLOAT})

    def product(left: Array, right: Array) -> Array:
        return RULES["conv"](in_float, left.reshape(*before, -1, *after), right)

    left = _into_grains(op, lhs.reshape(*before, groups, -1, *after), channel + 1)
    return left, _into_grains(op, rhs, op.attrs["rhs_spec"][1]), product
