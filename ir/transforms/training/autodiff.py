"""Reverse-mode differentiation: replaces each `gradient` op with the ops that compute it.

Gradient ops take the placement and origin of the op that they differentiate. The rule of a leaf
op is handed in from outside as a graph; calls, loops, branches and collectives are handled here.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ipusim.ir.editing import Emitter, clone, rewrite
from ipusim.ir.errors import GraphError
from ipusim.ir.graph import (
    Graph,
    Op,
    Purpose,
    Section,
    Settings,
    Spec,
    Tensor,
    Trait,
    is_differentiable,
)
from ipusim.ir.ops.control import Branch, Call, Control, Loop, Parts
from ipusim.ir.ops.exchange import HostLoad
from ipusim.ir.ops.markers import Gradient
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.simplify.prune import prune
from ipusim.ir.transforms.training.collective_gradients import COLLECTIVE_GRADIENTS

GRADIENT_PREFIX = "Gradient___"
Mask = tuple[bool, ...]

# Given an op, which of its operands want a gradient and which of its results have one: a graph
# from the operands, the results and the gradients that there are, to the gradients wanted.
LeafRule = Callable[[Op, Mask, Mask], Graph]


@dataclass(frozen=True)
class Autodiff(Pass):
    rule: LeafRule = field(repr=False)

    follows = ("PlaceOps",)  # gradient ops inherit the places of their forward ops
    precedes = ("MainLoops",)

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            if any(isinstance(op, Gradient) for op in graph.ops):
                self._expand(graph)

    def _expand(self, graph: Graph) -> None:
        def expand(e: Emitter, op: Op) -> list[Tensor] | None:
            if not isinstance(op, Gradient):
                return None
            loss, seed, *wrt = op.inputs
            found = backward(e, list(graph.ops), {loss: seed}, wrt, self.rule)
            for position in op.required:
                if wrt[position] not in found:
                    raise GraphError(
                        f"{wrt[position].name!r} exists, but its gradient is never computed: the "
                        "loss does not depend on it through anything differentiable. Anchor the "
                        "tensor itself, or the gradient of one that leads to the loss."
                    )
            with e.like(section=Section.BACKWARD):
                results = [found.get(x) or e.full(x.spec) for x in wrt]
            taken = {tensor.name for tensor in graph.tensors()}
            for x, result in zip(wrt, results, strict=True):
                name = GRADIENT_PREFIX + x.name
                if x.name and not result.name and not result.is_constant and name not in taken:
                    result.name = name
                    taken.add(name)
            return results

        rewrite(graph, expand)


def has_own_derivative(op: Op) -> bool:
    return isinstance(op, Call) and op.derivative is not None


def dependents(ops: Iterable[Op], sources: Iterable[Tensor]) -> set[Tensor]:
    """The tensors that vary differentiably with `sources`."""
    active = {x for x in sources if is_differentiable(x.dtype)}
    for op in ops:
        if op.kind == "stop_gradient" or active.isdisjoint(op.inputs):
            continue
        varies: Iterable[bool] = [True] * len(op.outputs)
        mask = tuple(x in active for x in op.inputs)
        if isinstance(op, Control) and not has_own_derivative(op):
            inside = _loop_activity(op, mask) if isinstance(op, Loop) else op.selection(mask)[1]
            by_body = (_varying_outputs(body, inside) for body in op.bodies)
            varies = map(any, zip(*by_body, strict=True))
        active.update(y for y in _chosen(op.outputs, varies) if is_differentiable(y.dtype))
    return active


def backward(
    e: Emitter,
    forward: Sequence[Op],
    seeds: dict[Tensor, Tensor],
    wrt: Sequence[Tensor],
    rule: LeafRule,
) -> dict[Tensor, Tensor]:
    """Emit the backward pass of `forward`, which `e`'s graph already holds, from the gradients
    `seeds`. Returns the gradient of each tensor on a path from `wrt` to a seed."""
    active = dependents(forward, wrt)
    gradients = {x: seed for x, seed in seeds.items() if x in active}
    for op in reversed(forward):
        given = [gradients.get(y) for y in op.outputs]
        wanted = tuple(x in active for x in op.inputs)
        if not any(given) or not any(wanted) or op.kind == "stop_gradient":
            continue
        start = len(e.graph.ops)
        with e.like(op, **_BACKWARD):
            partials = _op_gradients(e, op, wanted, given, rule)
            # Each partial joins a running sum at once, so that it need not stay live.
            for x, partial in zip(_chosen(op.inputs, wanted), partials, strict=True):
                if partial is not None:
                    gradients[x] = e.op("add", gradients[x], partial) if x in gradients else partial
        found = {gradients.get(x) for x in op.inputs}
        for y in (y for new in e.graph.ops[start:] for y in new.outputs if y in found):
            y.purpose = Purpose.GRADIENT
    return gradients


_BACKWARD = {"section": Section.BACKWARD, "recompute": None, "recomputed": False}


def _chosen(values: Iterable[Tensor], mask: Iterable[object]) -> list[Tensor]:
    return [value for value, keep in zip(values, mask, strict=True) if keep]


def _varying_outputs(graph: Graph, mask: Sequence[bool]) -> Mask:
    active = dependents(graph.ops, _chosen(graph.inputs, mask))
    return tuple(y in active for y in graph.outputs)


def _op_gradients(
    e: Emitter, op: Op, wanted: Mask, given: Sequence[Tensor | None], rule: LeafRule
) -> Sequence[Tensor | None]:
    """The gradients of the operands that are `wanted`."""
    cotangents = [x for x in given if x]
    has = tuple(x is not None for x in given)
    if op.has(Trait.UNCHANGED):
        return [x for x, keep in zip(given, wanted, strict=True) if keep]
    if op.kind in COLLECTIVE_GRADIENTS:
        triples = zip(op.inputs, op.outputs, given, strict=True)
        rules = COLLECTIVE_GRADIENTS[op.kind]
        return [
            dy and rules(e, op, x, y, dy)
            for (x, y, dy), keep in zip(triples, wanted, strict=True)
            if keep
        ]
    if isinstance(op, Loop):
        return _loop_gradients(e, op, wanted, given, rule)
    if isinstance(op, Branch):
        branches = tuple(_reverse(g, op.selection(wanted)[1], has, rule, op) for g in op.branches)
        return e.emit("if", [*op.inputs, *cotangents], branches=branches).outputs
    if isinstance(op, Call) and not op.derivative:
        body = _reverse(op.body, wanted, has, rule, op)
        return e.emit("call", [*op.inputs, *cotangents], body=body).outputs
    template = rule(op, wanted, has)
    mapping = dict(zip(template.inputs, [*op.inputs, *op.outputs, *cotangents], strict=True))

    def adopt(new: Op) -> None:
        new.settings, new.origin = e.settings, e.origin
        if isinstance(new, Control):
            new.map_subgraphs(lambda graph: _placed(clone(graph), e.settings))

    e.copy_ops(template.ops, mapping, adopt)
    return [mapping.get(x, x) for x in template.outputs]


def _placed(graph: Graph, settings: Settings) -> Graph:
    for op in (op for each in graph.graphs() for op in each.ops):
        op.settings = settings
    return graph


def _reverse(graph: Graph, wanted: Sequence[bool], has: Mask, rule: LeafRule, site: Op) -> Graph:
    """A graph from a subgraph's inputs and its outputs' gradients to its inputs' gradients.

    It computes the forward values that it needs again, so the forward op stays as it is.
    """
    reverse = clone(graph)
    reverse.name = f"{graph.name}_gradient"
    e = Emitter(reverse)
    e.settings, e.origin = dataclasses.replace(site.settings, **_BACKWARD), site.origin  # type: ignore[arg-type]
    forward, wrt = list(reverse.ops), _chosen(reverse.inputs, wanted)
    seeds: dict[Tensor, Tensor] = {}
    for y in _chosen(reverse.outputs, has):
        seed = e.parameter(y.spec)
        seeds[y] = e.op("add", seeds[y], seed) if y in seeds else seed
    found = backward(e, forward, seeds, wrt, rule)
    reverse.outputs = [found.get(x) or e.full(x.spec) for x in wrt]
    _make_repeatable(reverse, forward)
    return reverse


def _make_repeatable(graph: Graph, forward: Sequence[Op]) -> None:
    """Mark a second run of forward ops as such, and keep it from printing or storing again."""
    for op in forward:
        op.settings = dataclasses.replace(op.settings, **_BACKWARD)  # type: ignore[arg-type]
    rewrite(graph, lambda _, op: [] if not op.outputs else None)
    read = {x for op in graph.ops for x in op.inputs}
    for op in forward:
        if isinstance(op, HostLoad) and op.output in read:
            raise GraphError(
                f"Cannot differentiate through {op}, which would load twice. "
                "Load outside the subgraph, and pass the value in."
            )
    rewrite(graph, lambda _, op: op.outputs if isinstance(op, HostLoad) else None)
    prune(graph)


def _loop_activity(loop: Loop, mask: Mask) -> Mask:
    """Which inputs of the body vary on any trip."""
    while True:
        carried, scanned, captured = loop.parts(mask)
        varies = loop.result_parts(_varying_outputs(loop.body, mask)).carried
        wider = (*map(bool.__or__, carried, varies), *scanned, *captured)
        if wider == mask:
            return mask
        mask = wider


def _loop_gradients(
    e: Emitter, loop: Loop, wanted: Mask, given: Sequence[Tensor | None], rule: LeafRule
) -> list[Tensor]:
    """Runs the trips backwards. Each starts from the carried values that the forward loop is
    made to stack, and adds into the gradients of the operands that all trips share."""
    if loop.count is None:
        raise GraphError(
            f"Cannot differentiate {loop}: its trip count is unknown. Use a counted loop, such as "
            "lax.scan, or put stop_gradient on its results."
        )
    active = _loop_activity(loop, wanted)
    varies, operands = loop.parts(active), loop.operands
    of_finals, of_stacks = loop.result_parts(given)
    has = (*varies.carried, *(x is not None for x in of_stacks))
    reverse = _reverse(loop.body, active, has, rule, loop)

    finals = zip(operands.carried, of_finals, varies.carried, strict=True)
    state = [dy or e.full(y.spec) for y, dy, keep in finals if keep]
    totals = [e.full(x.spec) for x in _chosen(operands.captured, varies.captured)]
    loop.body = clone(loop.body)
    saved = [*map(loop.add_stack, loop.parameters.carried), *operands.scanned]
    cotangents = [x for x in of_stacks if x]

    step = Emitter(Graph(reverse.name))
    step.settings, step.origin = e.settings, e.origin
    own_state, own_totals = ([step.parameter(x.spec) for x in xs] for xs in (state, totals))
    own_saved, own_cotangents = (
        [step.parameter(Spec(x.shape[1:], x.dtype)) for x in xs] for xs in (saved, cotangents)
    )
    shared = [step.parameter(x.spec) for x in operands.captured]
    results = step.inline(reverse, [*own_saved, *shared, *own_state, *own_cotangents])
    earlier, rows, terms = _grouped(results, len(state), sum(varies.scanned))
    sums = [step.op("add", a, b) for a, b in zip(own_totals, terms, strict=True)]
    step.graph.outputs = [*earlier, *sums, *rows]

    parts = Parts([*state, *totals], [*saved, *cotangents], operands.captured)
    back = e.loop(step.graph, parts, count=loop.count, reverse=not loop.reverse, unroll=loop.unroll)
    of_carried, of_captured, of_scanned = _grouped(back.outputs, len(state), len(totals))
    is_wanted = (keep for keep, on in zip(wanted, active, strict=True) if on)
    return _chosen([*of_carried, *of_scanned, *of_captured], is_wanted)


def _grouped(values: list[Tensor], first: int, second: int) -> tuple[list[Tensor], ...]:
    return values[:first], values[first : first + second], values[first + second :]
