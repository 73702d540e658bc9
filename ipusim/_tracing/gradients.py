"""The gradient rule of each leaf op: JAX's own VJP of the op's lowering, imported as a graph."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import jax

from ipusim._tracing.importer import trace_flat
from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Graph, Op, Tensor
from ipusim.ir.ops.compute import Conv
from ipusim.ir.ops.control import Call
from ipusim.ir.ops.opaque import Opaque
from ipusim.ir.transforms.simplify.merge_duplicates import signature
from ipusim.ir.transforms.simplify.prune import prune
from ipusim.ir.transforms.training.activity import Mask
from ipusim.ir.transforms.training.replay import Replayed
from ipusim.lowering.xla.convolution import convolve
from ipusim.lowering.xla.evaluate import Evaluator


@dataclass(frozen=True)
class _Request:
    key: Hashable
    wanted: Mask
    has: Mask
    op: Op = field(compare=False)


def vjp_rule(op: Op, wanted: Mask, has: Mask) -> Graph:
    """A `LeafRule`. Ops that differ only in their operands' values share one graph."""
    specs = tuple(x.spec for x in op.inputs)
    derivative = op.derivative if isinstance(op, Call) else None
    # The cache gets a bare copy, so that it keeps no constant of the op alive.
    operands, results = ([Tensor(*x.spec) for x in xs] for xs in (op.inputs, op.outputs))
    bare = Op(op.kind, operands, results, dict(op.attrs))
    request = _Request((derivative or signature(op), specs), wanted, has, bare)
    try:
        # A user's function may hold on to large arrays, so its rule is not kept.
        return (_build if derivative or isinstance(op, Opaque) else _cached)(request)
    except (NotImplementedError, ValueError) as error:
        raise GraphError(
            f"Cannot differentiate {op}: {error} Give it a jax.custom_vjp, or put stop_gradient "
            "on its operands."
        ) from error


def _build(request: _Request) -> Graph:
    op, wanted, has = request.op, request.wanted, request.has
    operands, results = len(op.inputs), len(op.outputs)

    def pull_back(*values: Any) -> Any:
        def forward(*varying: Any) -> list[Any]:
            fresh = iter(varying)
            inputs = [next(fresh) if keep else x for x, keep in zip(values, wanted, strict=False)]
            return [y for y, keep in zip(_run(op, inputs), has, strict=True) if keep]

        varying = [x for x, keep in zip(values, wanted, strict=False) if keep]
        return jax.vjp(forward, *varying)[1](list(values[operands + results :]))

    given = [y for y, keep in zip(op.outputs, has, strict=True) if keep]
    graph = trace_flat(pull_back, [x.spec for x in (*op.inputs, *op.outputs, *given)])
    own = signature(op)

    def reuse_forward(_: Emitter, other: Op) -> list[Tensor] | None:
        is_same = other.inputs == graph.inputs[:operands] and signature(other) == own
        return graph.inputs[operands : operands + results] if is_same else None

    rewrite(graph, reuse_forward)
    if op.resources or isinstance(op.attrs.get("derivative"), Replayed):
        # The op itself has printed what its forward rule would.
        for each in graph.graphs():
            rewrite(each, lambda _, o: None if o.outputs or o.settings.section != "forward" else [])
    prune(graph)
    return graph


_cached = functools.lru_cache(maxsize=4096)(_build)


def _run(op: Op, operands: list[Any]) -> Any:
    if not isinstance(op, Conv):
        return Evaluator().apply(op, operands)
    # In the op's own layout, so that its gradients are two convolutions and no transposes.
    return [convolve(operands[0], operands[1], op)]
