"""Graphs that do the work of primitives with bodies, which JAX runs and the IR holds unopened.

A stand-in has the ops of the body, at their sizes and as often as they run. It is costed and never
run, so its values mean nothing.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from ipusim._tracing.importer import STRUCTURED, Equation, Importer
from ipusim._tracing.values import spec_of
from ipusim.ir.editing import Emitter, clone, rewrite
from ipusim.ir.graph import Graph, Op, Spec, Tensor, constant
from ipusim.ir.ops.control import Parts
from ipusim.ir.ops.opaque import Opaque
from ipusim.ir.passes import Pass, PassManager
from ipusim.ir.program import Program
from ipusim.lowering.xla import compat

Results = Sequence[Tensor] | None


def has_body(op: Op) -> bool:
    is_equation = isinstance(op, Opaque) and isinstance(op.function, Equation)
    return is_equation and op.title in (*_OPENERS, *STRUCTURED)


@dataclass(frozen=True)
class UseStandIns(Pass):
    simplify: PassManager  # what the rest of the program has been through

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            if any(map(has_body, graph.ops)):
                rewrite(graph, lambda e, op: self._replace(program, e, op))

    def _replace(self, program: Program, e: Emitter, op: Op) -> Results:
        if not has_body(op):
            return None
        assert isinstance(op, Opaque) and isinstance(op.function, Equation)
        inner = Emitter(Graph(op.title))
        inner.settings, inner.origin = op.settings, op.origin
        operands = [inner.parameter(x.spec) for x in op.inputs]
        results = _Opener(inner, None).opened(op.function.eqn, operands)
        if results is None:
            return None
        inner.graph.outputs = list(results)
        own = Program(clone(inner.graph))
        self.simplify.run(own)
        if op.title == "shard_map" and (count := _shards(op.function.eqn)) > 1:
            program.note(f"The {count} shards of {op} are costed one after another, on one IPU.")
        return e.emit("call", op.inputs, body=own.main).outputs


class _Opener(Importer):
    """To it, a `Ref` is a tensor like any other."""

    def _opaque(self, eqn: JaxprEqn, operands: list[Tensor]) -> Sequence[Tensor]:
        results = self.opened(eqn, operands)
        return super()._opaque(eqn, operands) if results is None else results

    def opened(self, eqn: JaxprEqn, operands: list[Tensor]) -> Results:
        opener = _OPENERS.get(eqn.primitive.name) or STRUCTURED.get(eqn.primitive.name)
        results = opener(self, eqn, operands) if opener else None
        if results is None:
            return None
        pairs = zip(results, eqn.outvars, strict=False)
        return [_fitted(self._emitter, x, spec_of(var.aval)) for x, var in pairs]

    def _repeated(
        self, jaxpr: Any, operands: list[Tensor], count: int, carried: Sequence[Spec] = ()
    ) -> list[Tensor]:
        """A loop whose trips each run `jaxpr` on a part of every operand. Its results are the
        `carried` tensors, if there are any, which the next inputs of `jaxpr` are parts of."""
        outer, e = self._emitter, Emitter(Graph("parts"))
        e.settings, e.origin = outer.settings, outer.origin
        totals = [e.parameter(spec) for spec in carried]
        wholes = [*(e.parameter(x.spec) for x in operands), *totals]
        specs = [spec_of(var.aval) for var in compat.open_jaxpr(jaxpr)[0].invars]
        parts = [_fitted(e, x, spec) for x, spec in zip(wholes, specs, strict=False)]
        parts += map(e.full, specs[len(parts) :])  # scratch space
        rows = _Opener(e, None).inline(jaxpr, parts)
        written = zip(totals, parts[len(operands) :], strict=False)
        e.graph.outputs = [*(_with_part(e, total, part) for total, part in written), *rows]
        starts = [outer.full(spec) for spec in carried]
        return outer.loop(e.graph, Parts(starts, [], operands), count=count).outputs

    def _shard_map(self, eqn: JaxprEqn, operands: list[Tensor]) -> Results:
        if (count := _shards(eqn)) == 1:
            return self.inline(eqn.params["jaxpr"], operands)
        return self._repeated(eqn.params["jaxpr"], operands, count)

    def _pallas_call(self, eqn: JaxprEqn, operands: list[Tensor]) -> Results:
        grid = eqn.params["grid_mapping"].grid
        if not all(isinstance(size, int) for size in grid):
            return None
        results = [spec_of(var.aval) for var in eqn.outvars]
        return self._repeated(eqn.params["jaxpr"], operands, math.prod(grid), results)

    def _linear_solve(self, eqn: JaxprEqn, operands: list[Tensor]) -> Results:
        counts = eqn.params["const_lengths"]
        first = counts.matvec + counts.vecmat
        own = [*operands[first : first + counts.solve], *operands[sum(counts) :]]
        return self.inline(eqn.params["jaxprs"].solve, own)

    def _any_while(self, eqn: JaxprEqn, operands: list[Tensor]) -> Results:
        """Also one that `vmap` has given a condition for each element."""
        loop = self._while_graphs(eqn, operands)
        e = Emitter(loop.condition)
        e.graph.outputs = [_fitted(e, e.graph.outputs[0], Spec((), np.dtype(bool)))]
        return self._emit_while(loop)

    def _any_cond(self, eqn: JaxprEqn, operands: list[Tensor]) -> Results:
        if eqn.params.get("branches_platforms"):  # the last is for any other platform
            return self.inline(eqn.params["branches"][-1], operands[1:])
        return self._cond(eqn, operands)

    def _plain_call(self, eqn: JaxprEqn, operands: list[Tensor]) -> Results:
        return self.inline(eqn.params["call"], operands)

    def _run_state(self, eqn: JaxprEqn, operands: list[Tensor]) -> Results:
        if len(operands) != len(eqn.outvars):
            return None
        self.inline(eqn.params["jaxpr"], operands)
        return operands


_OPENERS: dict[str, Callable[[_Opener, JaxprEqn, list[Tensor]], Results]] = {
    "shard_map": _Opener._shard_map,
    "pallas_call": _Opener._pallas_call,
    "custom_linear_solve": _Opener._linear_solve,
    "while": _Opener._any_while,
    "cond": _Opener._any_cond,
    "custom_vmap_call": _Opener._plain_call,
    "custom_partitioning": _Opener._plain_call,
    "run_state": _Opener._run_state,
}


def _shards(eqn: JaxprEqn) -> int:
    sizes = eqn.params["mesh"].shape
    return math.prod(sizes[axis] for axis in compat.mapped_axes(eqn))


def _fitted(e: Emitter, x: Tensor, spec: Spec) -> Tensor:
    """Some elements of `x`, or all of them over and over."""
    size = math.prod(spec.shape)
    if x.size < size:
        return e.full(spec)
    if x.size > size:
        x = e.slice_axis(e.reshape(x, (x.size,)), 0, 0, size)
    return e.cast(e.reshape(x, spec.shape), spec.dtype)


def _with_part(e: Emitter, total: Tensor, part: Tensor) -> Tensor:
    flat = _fitted(e, part, Spec((min(part.size, total.size),), total.dtype))
    whole = e.op("dynamic_update", e.reshape(total, (total.size,)), flat, constant(0, np.int32))
    return e.reshape(whole, total.shape)
