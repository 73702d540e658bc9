"""Turns a jaxpr into a graph."""

import dataclasses
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from ipusim._tracing import collectives, module_names, scopes, shardings
from ipusim._tracing.collectives import MappedAxes, ReplicaAxis
from ipusim._tracing.primitives import TRANSLATIONS
from ipusim._tracing.values import abstract, from_ir, spec_of, to_ir
from ipusim.ir.editing import Emitter
from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Graph, Spec, Tensor, constant
from ipusim.lowering.xla import compat


class Traced(NamedTuple):
    graph: Graph
    results: Any  # the function's result, with a ShapeDtypeStruct for each of the graph's outputs
    captured: list[Any]  # tracers of an outer transformation; they are the graph's last inputs


def trace(
    function: Callable[..., Any], *args: Any, name: str = "main", axis: ReplicaAxis | None = None
) -> Traced:
    """Import a function of pytrees of arrays or shapes. The graph has one input for each leaf.

    Collectives over `axis` become collectives between replicas.
    """
    axes = [(axis.name, axis.size)] if axis else None
    with shardings.importing():
        closed, results = jax.make_jaxpr(function, axis_env=axes, return_shape=True)(*args)
    module_names.refresh()
    jaxpr, consts = compat.open_jaxpr(closed)
    emitter = Emitter(Graph(name))
    inputs = [emitter.parameter(spec_of(var.aval)) for var in jaxpr.invars]
    captured = [x for x in consts if _is_live(x)]
    extra = iter([emitter.parameter(spec_of(jax.typeof(x))) for x in captured])
    constants = [
        next(extra) if _is_live(x) else _constant(x, var.aval)
        for x, var in zip(consts, jaxpr.constvars, strict=True)
    ]
    emitter.graph.outputs = Importer(emitter, axis and axis.mapped).inline(
        closed, inputs, constants
    )
    distinguish_names(emitter.graph)
    return Traced(emitter.graph, results, captured)


def trace_flat(function: Callable[..., Any], specs: Sequence[Spec], name: str = "main") -> Graph:
    """Import a function of plain arrays that closes over no tracer."""
    return trace(function, *map(abstract, specs), name=name).graph


def distinguish_names(graph: Graph) -> None:
    """Number the later uses of a name, such as one that each layer of a network gives."""
    uses: Counter[str] = Counter()
    for tensor in graph.tensors():
        if name := tensor.name:
            while uses[tensor.name]:
                tensor.name = f"{name}.{uses[name]}"
                uses[name] += 1
            uses[tensor.name] += 1


def _is_live(value: Any) -> bool:
    return compat.is_tracer(value) or isinstance(value, jax.Ref)


def _constant(value: Any, aval: Any) -> Tensor:
    if compat.is_key(aval.dtype):
        with jax.ensure_compile_time_eval():
            return constant(jax.random.key_data(value))
    return constant(value, aval.dtype)


class Equation:
    """An equation as a function of the IR's values. Equal equations give equal functions."""

    def __init__(self, eqn: JaxprEqn) -> None:
        self.eqn = eqn
        self._avals = tuple(var.aval for var in eqn.invars)
        self._key = (eqn.primitive, self._avals, tuple(eqn.params.items()))

    def __call__(self, *operands: Any) -> list[Any]:
        typed = [from_ir(x, aval) for x, aval in zip(operands, self._avals, strict=True)]
        eqn = self.eqn
        return [to_ir(x) for x in compat.bind(eqn.primitive, eqn.params, eqn.ctx, typed)]

    @property
    def description(self) -> str:
        """The same in every process, and so fit for a hash."""
        text = re.sub(r" at 0x[0-9a-f]+", "", str(sorted(self.eqn.params.items())))
        return f"{self.eqn.primitive.name} {zlib.crc32(text.encode()):08x}"

    def __hash__(self) -> int:
        return hash(self._key[:2])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Equation) and self._key == other._key


class _While(NamedTuple):
    inputs: list[Tensor]
    body: Graph
    condition: Graph
    carried: int


class Importer:
    def __init__(self, emitter: Emitter, axis: MappedAxes | None) -> None:
        self._emitter = emitter
        self._axis = axis
        self._policy: Callable[..., Any] | None = None  # of the jax.checkpoint being imported

    def inline(
        self, closed: Any, operands: Sequence[Tensor], constants: Sequence[Tensor] | None = None
    ) -> list[Tensor]:
        jaxpr, consts = compat.open_jaxpr(closed)
        if constants is None:
            constants = [_constant(x, v.aval) for x, v in zip(consts, jaxpr.constvars, strict=True)]
        tensors = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

        def read(atoms: Sequence[Any]) -> list[Tensor]:
            return [_constant(a.val, a.aval) if type(a) is Literal else tensors[a] for a in atoms]

        e = self._emitter
        around = e.settings, e.origin
        for eqn in jaxpr.eqns:
            e.settings, e.origin = scopes.locate(eqn, *around)
            tensors.update(zip(eqn.outvars, self._equation(eqn, read(eqn.invars)), strict=True))
        e.settings, e.origin = around
        return read(jaxpr.outvars)

    def _equation(self, eqn: JaxprEqn, operands: list[Tensor]) -> Sequence[Tensor]:
        e, name = self._emitter, eqn.primitive.name
        results: Sequence[Tensor] | None
        if name in ("jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "composite"):
            operands = self._constrained(operands, eqn.params.get("in_shardings"))
            results = self.inline(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], operands)
            return self._constrained(results, eqn.params.get("out_shardings"))
        if name in ("sharding_constraint", "reshard", "mesh_cast"):
            given = eqn.params.get("sharding") or eqn.params["dst_sharding"]
            return self._constrained(operands, [given], eqn.params.get("unconstrained_dims", ()))
        if name in ("random_wrap", "random_unwrap", "random_clone") or compat.is_fence(eqn):
            return operands
        if self._policy and name not in STRUCTURED and compat.policy_saves(self._policy, eqn):
            e.settings = dataclasses.replace(e.settings, recompute="keep")
        if self._axis and self._axis.is_used_by(eqn.params):
            return collectives.translate(e, name, operands, eqn.params, self._axis)
        if name in STRUCTURED and not _uses_references(eqn):
            results = STRUCTURED[name](self, eqn, operands)
        else:
            results = self._translate(eqn, operands)
        results = self._opaque(eqn, operands) if results is None else results
        if eqn.params.get("out_sharding") and (
            own := shardings.explicit_sharding(eqn.outvars[0].aval)
        ):
            return [e.op("sharding", y, mesh=own.mesh, spec=own.spec) for y in results]
        return results

    def _constrained(
        self,
        tensors: Sequence[Tensor],
        given: Sequence[Any] | None,
        open_axes: Collection[int] = (),
    ) -> list[Tensor]:
        results = list(tensors)
        for position, (x, each) in enumerate(zip(tensors, given or (), strict=False)):
            if own := shardings.sharding_of(each, x.rank):
                spec = tuple(None if n in open_axes else names for n, names in enumerate(own.spec))
                results[position] = self._emitter.op("sharding", x, mesh=own.mesh, spec=spec)
        return results

    def _translate(self, eqn: JaxprEqn, operands: list[Tensor]) -> Sequence[Tensor] | None:
        """The equation as ops of the IR, if they say exactly the same."""
        translation = TRANSLATIONS.get(eqn.primitive.name)
        if not translation or not all(_is_plain(v.aval) for v in (*eqn.invars, *eqn.outvars)):
            return None
        ops = self._emitter.graph.ops
        start = len(ops)
        params = {key: value for key, value in eqn.params.items() if not compat.is_unset(value)}
        try:
            results = translation(self._emitter, *operands, **params)
        except (TypeError, GraphError):  # a parameter or a form that the IR's op lacks
            if eqn.primitive.name == "ipusim_op":
                raise
            results = None
        results = [results] if isinstance(results, Tensor) else results
        if results is None or [x.spec for x in results] != [spec_of(v.aval) for v in eqn.outvars]:
            del ops[start:]
            return None
        return results

    def _opaque(self, eqn: JaxprEqn, operands: list[Tensor]) -> Sequence[Tensor]:
        plain = tuple(
            (key, value)
            for key, value in eqn.params.items()
            if isinstance(value, int | float | str)
            or (isinstance(value, tuple) and all(type(v) is int for v in value))
        )
        return self._emitter.emit(
            "opaque",
            operands,
            name=eqn.primitive.name,
            function=Equation(eqn),
            results=tuple(spec_of(var.aval) for var in eqn.outvars),
            params=plain,
            effects=compat.has_effects(eqn) or _uses_references(eqn),
        ).outputs

    def _subgraph(
        self, name: str, closed: Any, specs: Sequence[Spec], positions: Sequence[int]
    ) -> Graph:
        """A graph with inputs of `specs`, of which the jaxpr takes those at `positions`."""
        emitter = Emitter(Graph(name))
        # The op that holds the graph is recomputed as a whole, or not at all.
        emitter.settings = dataclasses.replace(
            self._emitter.settings, recompute=None, recomputed=False
        )
        emitter.origin = self._emitter.origin
        inputs = [emitter.parameter(spec) for spec in specs]
        arguments = [inputs[position] for position in positions]
        emitter.graph.outputs = type(self)(emitter, self._axis).inline(closed, arguments)
        distinguish_names(emitter.graph)
        return emitter.graph

    def _scan(self, eqn: JaxprEqn, operands: list[Tensor]) -> list[Tensor] | None:
        if (counts := compat.scan_counts(eqn)) is None:
            return None
        whole, carried = counts
        params, total = eqn.params, len(operands)
        specs = [spec_of(var.aval) for var in compat.open_jaxpr(params["jaxpr"])[0].invars]
        positions = [*range(total - whole, total), *range(total - whole)]
        return self._emitter.emit(
            "loop",
            [*operands[whole:], *operands[:whole]],
            body=self._subgraph("scan", params["jaxpr"], specs[whole:] + specs[:whole], positions),
            carried=carried,
            sliced=total - whole - carried,
            count=int(params["length"]),
            reverse=params["reverse"],
            unroll=params["unroll"] or max(int(params["length"]), 1),
        ).outputs

    def _while(self, eqn: JaxprEqn, operands: list[Tensor]) -> list[Tensor] | None:
        loop = self._while_graphs(eqn, operands)
        # vmap may have given each element its own trip count.
        return None if loop.condition.outputs[0].shape else self._emit_while(loop)

    def _while_graphs(self, eqn: JaxprEqn, operands: list[Tensor]) -> _While:
        params = eqn.params
        tested, whole = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        inputs, carried = [*operands[whole:], *operands[:whole]], len(operands) - whole
        specs = [tensor.spec for tensor in inputs]
        positions = [*range(carried, carried + tested), *range(carried)]
        condition = self._subgraph("until", params["cond_jaxpr"], specs, positions)
        positions = [*range(carried + tested, len(inputs)), *range(carried)]
        body = self._subgraph("while", params["body_jaxpr"], specs, positions)
        return _While(inputs, body, condition, carried)

    def _emit_while(self, loop: _While) -> list[Tensor]:
        return self._emitter.emit(
            "loop", loop.inputs, body=loop.body, condition=loop.condition, carried=loop.carried
        ).outputs

    def _cond(self, eqn: JaxprEqn, operands: list[Tensor]) -> list[Tensor] | None:
        if eqn.params.get("branches_platforms"):  # some branches do not lower on this platform
            return None
        specs = [tensor.spec for tensor in operands[1:]]
        branches = tuple(
            self._subgraph("branch", branch, specs, range(len(specs)))
            for branch in eqn.params["branches"]
        )
        return self._emitter.emit("if", operands, branches=branches).outputs

    def _custom_derivative(self, eqn: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
        specs = [tensor.spec for tensor in operands]
        body = self._subgraph("custom", eqn.params["call_jaxpr"], specs, range(len(specs)))
        return self._emitter.emit("call", operands, body=body, derivative=Equation(eqn)).outputs

    def _checkpoint(self, eqn: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
        e = self._emitter
        if eqn.params["differentiated"]:
            return self.inline(eqn.params["jaxpr"], operands)
        start, outer_policy = len(e.graph.ops), self._policy
        self._policy = eqn.params["policy"]
        with e.like(recompute="checkpoint"):
            results = self.inline(eqn.params["jaxpr"], operands)
        self._policy = outer_policy
        for op in e.graph.ops[start:]:
            if any(tensor in results for tensor in op.outputs):
                op.settings = dataclasses.replace(op.settings, recompute=e.settings.recompute)
        return results


STRUCTURED: dict[str, Callable[[Importer, JaxprEqn, list[Tensor]], list[Tensor] | None]] = {
    "scan": Importer._scan,
    "while": Importer._while,
    "cond": Importer._cond,
    "custom_jvp_call": Importer._custom_derivative,
    "custom_vjp_call": Importer._custom_derivative,
    "remat2": Importer._checkpoint,
    "checkpoint": Importer._checkpoint,
}


def _is_plain(aval: Any) -> bool:
    is_array = isinstance(aval, jax.core.ShapedArray) and isinstance(aval.dtype, np.dtype)
    return is_array and aval.dtype != jax.dtypes.float0


def _uses_references(eqn: JaxprEqn) -> bool:
    """True if the equation touches something other than arrays, such as a `jax.Ref`."""
    return not all(isinstance(v.aval, jax.core.ShapedArray) for v in (*eqn.invars, *eqn.outvars))
