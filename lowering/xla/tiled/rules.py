"""The tiled rule of each op kind: it puts the operands in the form that the op's plan is about."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from ipusim.ir.graph import Op, is_float
from ipusim.ir.ops.compute import Conv, Matmul
from ipusim.ir.ops.elementwise import BINARY, COMPARISONS, UNARY
from ipusim.ir.ops.lookups import Gather, Scatter, ScatterReduce
from ipusim.lowering.tiles.contraction.problem import ContractionPlan
from ipusim.lowering.tiles.coverage import runs_whole
from ipusim.lowering.tiles.op_plan import OpPlan
from ipusim.lowering.tiles.reduction import ReductionPlan
from ipusim.lowering.tiles.slicing import SlicePlan
from ipusim.lowering.xla.rules import RULES, Rule, apply
from ipusim.lowering.xla.scatter_reduce.rows import finished, neutral
from ipusim.lowering.xla.scatter_reduce.tensors import Matrices, restored
from ipusim.lowering.xla.tiled import contraction, lookups
from ipusim.lowering.xla.tiled.lookups import NO_ROW, RowForm
from ipusim.lowering.xla.tiled.reduction import run_reduction
from ipusim.lowering.xla.tiled.tile_axis import Devices

Rounding = Callable[[Array], Array]


def tiled_rules(
    plans: Mapping[Op, OpPlan], mesh: Mesh | None, to_half: Rounding
) -> dict[str, Rule]:
    """Overrides for the whole-tensor rules. Tiles are shared out along the mesh's tile axis.

    `to_half` stores half partials, and so decides what becomes of an overflow.
    """
    devices = Devices(mesh)
    tiles = _Tiles(devices, to_half)
    runners: dict[str, Rule] = {
        "reduce": tiles.reduce,
        "matmul": tiles.contract,
        "conv": tiles.contract,
        "gather": tiles.gather,
        "scatter": tiles.scatter,
        "scatter_reduce": tiles.scatter_reduce,
    }

    def planned(op: Op, *operands: Array) -> Any:
        if op not in plans or runs_whole(op, plans[op]):
            return RULES[op.kind](op, *operands)
        operands = tuple(devices.written(jnp.asarray(x)) for x in operands)
        result = devices.written(runners[op.kind](op, plans[op].detail, *operands))
        dtype = jax.dtypes.canonicalize_dtype(op.output.dtype)
        return left_on_tiles(op, result.astype(dtype).reshape(op.output.shape))

    def left_on_tiles(op: Op, y: Array) -> Array:
        used = plans[op].output_layouts[0].tiles_used if op in plans else 0
        return devices.sharded(y, range(y.ndim)) if devices.would_share(y.size, used) else y

    def elementwise(op: Op, *operands: Array) -> Array:
        """There are no partials, so each device can work on whatever part it holds."""
        return left_on_tiles(op, jnp.asarray(RULES[op.kind](op, *operands)))

    def tile_program(op: Op, *operands: Array) -> list[Array]:
        return [devices.sharded(y, [0]) for y in apply(RULES[op.kind], op, operands)]

    pointwise = (*UNARY, *BINARY, *COMPARISONS, "select", "clamp", "cast", "pow", "integer_pow")
    return {
        **dict.fromkeys(runners, planned),
        **dict.fromkeys(pointwise, elementwise),
        **dict.fromkeys(("tile_put", "tile_gather", "tile_map"), tile_program),
    }


class _Tiles:
    def __init__(self, devices: Devices, to_half: Rounding) -> None:
        self.devices, self.to_half = devices, to_half

    def reduce(self, op: Op, plan: ReductionPlan, x: Array) -> Array:
        return run_reduction(plan, x, self.devices)

    def contract(self, op: Matmul | Conv, plan: ContractionPlan, lhs: Array, rhs: Array) -> Array:
        result = jax.dtypes.canonicalize_dtype(op.output.dtype)
        wide = next((t for t in (result, lhs.dtype, rhs.dtype) if t.itemsize == 8), None)
        if wide is None:
            floating = any(map(is_float, (result, lhs.dtype, rhs.dtype)))
            wide = np.dtype(np.float32 if floating else np.int32)

        def stored(sums: Array) -> Array:
            if plan.problem.precision.partial >= 4:
                return sums
            if lhs.dtype.itemsize == 1 or lhs.dtype == jnp.bfloat16:
                # An FP8 product is yet to be scaled, and bfloat16 has the range of float32.
                return lax.reduce_precision(sums, exponent_bits=8, mantissa_bits=10)
            return self.to_half(sums).astype(wide)

        arithmetic = contraction.Arithmetic(wide, stored, op.precision, self.devices)
        if isinstance(op, Matmul):
            return contraction.run_matmul(plan, lhs, rhs, op, arithmetic)
        return contraction.run_convolution(plan, lhs, rhs, op, arithmetic)

    def gather(self, op: Gather, plan: SlicePlan, table: Array, indices: Array) -> Array:
        form = RowForm(op)
        fills = op.mode == "fill"
        rows = form.rows(indices, clip=not fills)
        found = lookups.gather_rows(plan, form.table_rows(table), rows, self.devices)
        if fills:
            # What JAX itself gives out of bounds, which by default depends on the type.
            nothing = jnp.zeros(1, table.dtype).at[np.array([1])]
            fill = nothing.get(mode="fill", fill_value=op.fill_value)
            found = jnp.where((rows == NO_ROW)[..., None], fill, found)
        return form.as_slices(found)

    def scatter(
        self, op: Scatter, plan: SlicePlan, table: Array, indices: Array, updates: Array
    ) -> Array:
        form = RowForm(op)
        rows = form.rows(indices, clip=op.mode == "clip")
        combine = op.op
        if combine == "sub":
            combine, updates = "add", -updates
        operands = (form.table_rows(table), rows, form.slice_rows(updates))
        return form.as_table(lookups.scatter_rows(plan, combine, *operands, self.devices))

    def scatter_reduce(
        self, op: ScatterReduce, plan: SlicePlan, src: Array, index: Array, *initial: Array
    ) -> Array:
        size, combine = op.size, op.combination
        matrices = Matrices(src.shape, index.shape, op.axis, size)
        order, groups, _, features = matrices.form
        wide = src.dtype
        if wide.itemsize < 4:
            wide = np.dtype(np.float32 if is_float(wide) else np.int32)

        def by_group(x: Array) -> Array:
            return matrices.matrix(x).reshape(groups, -1, features).astype(wide)

        slots = matrices.slots(index)
        rows = jnp.where(slots < matrices.table_size, slots % size, NO_ROW).reshape(groups, -1)
        blank = jnp.full((groups, size, features), neutral(combine, wide), wide)
        start = by_group(*initial) if initial else blank
        table = lookups.scatter_rows(plan, combine, start, rows, by_group(src), self.devices)
        table = finished(table.reshape(-1, features), slots, op.reduction, bool(initial))
        return restored(table, op.output.shape, order)
