"""Reverse-mode differentiation: replaces each `gradient` op with the ops that compute it.

Gradient ops take the placement and origin of the op that they differentiate. The rule of a leaf
op is handed in from outside as a graph; calls, loops, branches and collectives are handled here.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ipusim.ir.editing import Emitter, clone, map_subgraphs, rewrite
from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Graph, Op, Section, Settings, Tensor, is_differentiable
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.training.collective_gradients import COLLECTIVE_GRADIENTS
from ipusim.ir.transforms.simplify.prune import prune

GRADIENT_PREFIX = "Gradient___"
Mask = tuple[bool, ...]

# Given an op, which of its operands want a gradient and which of its results have one: a graph
# from the operands, the results and the gradients that there are, to the gradients wanted.
LeafRule = Callable[[Op, Mask, Mask], Graph]


@dataclass(frozen=True)
class Autodiff(Pass):
    rule: LeafRule = field(repr=False)

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            if any(op.kind == "gradient" for op in graph.ops):
                self._expand(graph)

    def _expand(self, graph: Graph) -> None:
        def expand(e: Emitter, op: Op) -> list[Tensor] | None:
            if op.kind != "gradient":
                return None
            loss, seed, *wrt = op.inputs
            found = backward(e, list(graph.ops), {loss: seed}, wrt, self.rule)
            for position in op.attrs["required"]:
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


def dependents(ops: Iterable[Op], sources: Iterable[Tensor]) -> set[Tensor]:
    """The tensors that vary differentiably with `sources`."""
    active = {x for x in sources if is_differentiable(x.dtype)}
    for op in ops:
        if op.kind == "stop_gradient" or active.isdisjoint(op.inputs):
            continue
        varies: Iterable[bool] = [True] * len(op.outputs)
        mask = tuple(x in active for x in op.inputs)
        if op.kind == "loop":
            varies = _varying_outputs(op.attrs["body"], _loop_activity(op, mask))
        elif op.kind == "call" and not op.attrs["derivative"]:
            varies = _varying_outputs(op.attrs["body"], mask)
        elif op.kind == "if":
            by_branch = (_varying_outputs(g, mask[1:]) for g in op.attrs["branches"])
            varies = map(any, zip(*by_branch, strict=True))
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
        with e.like(op, **_BACKWARD):
            partials = _op_gradients(e, op, wanted, given, rule)
            # Each partial joins a running sum at once, so that it need not stay live.
            for x, partial in zip(_chosen(op.inputs, wanted), partials, strict=True):
                if partial is not None:
                    gradients[x] = e.op("add", gradients[x], partial) if x in gradients else partial
    return gradients


_BACKWARD = {"section": Section.BACKWARD, "recompute": None, "recomputed": False}


def _chosen(values: Iterable[Tensor], mask: Iterable[object]) -> list[Tensor]:
    return [value for value, keep in zip(values, mask, strict=True) if keep]


def _varying_outputs(graph: Graph, mask: Mask) -> Mask:
    active = dependents(graph.ops, _chosen(graph.inputs, mask))
    return tuple(y in active for y in graph.outputs)


def _op_gradients(
    e: Emitter, op: Op, wanted: Mask, given: Sequence[Tensor | None], rule: LeafRule
) -> Sequence[Tensor | None]:
    """The gradients of the operands that are `wanted`."""
    cotangents = [x for x in given if x]
    has = tuple(x is not None for x in given)
    if op.kind in ("identity", "ipu_copy", "tile_copy"):
        return [x for x, keep in zip(given, wanted, strict=True) if keep]
    if op.kind in COLLECTIVE_GRADIENTS:
        triples = zip(op.inputs, op.outputs, given, strict=True)
        rules = COLLECTIVE_GRADIENTS[op.kind]
        return [
            dy and rules(e, op, x, y, dy)
            for (x, y, dy), keep in zip(triples, wanted, strict=True)
            if keep
        ]
    if op.kind == "loop":
        return _loop_gradients(e, op, wanted, given, rule)
    if op.kind == "if":
        branches = tuple(_reverse(g, wanted[1:], has, rule, op) for g in op.attrs["branches"])
        return e.emit("if", [*op.inputs, *cotangents], branches=branches).outputs
    if op.kind == "call" and not op.attrs["derivative"]:
        body = _reverse(op.attrs["body"], wanted, has, rule, op)
        return e.emit("call", [*op.inputs, *cotangents], body=body).outputs
    template = rule(op, wanted, has)
    mapping = dict(zip(template.inputs, [*op.inputs, *op.outputs, *cotangents], strict=True))

    def adopt(new: Op) -> None:
        new.settings, new.origin = e.settings, e.origin
        map_subgraphs(new, lambda graph: _placed(clone(graph), e.settings))

    e.copy_ops(template.ops, mapping, adopt)
    return [mapping.get(x, x) for x in template.outputs]


def _placed(graph: Graph, settings: Settings) -> Graph:
    for op in (op for each in graph.graphs() for op in each.ops):
        op.settings = settings
    return graph


def _reverse(graph: Graph, wanted: Mask, has: Mask, rule: LeafRule, site: Op) -> Graph:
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
        if op.kind == "host_load" and op.output in read:
            raise GraphError(
                f"Cannot differentiate through {op}, which would load twice. "
                "Load outside the subgraph, and pass the value in."
            )
    rewrite(graph, lambda _, op: op.outputs if op.kind == "host_load" else None)
    prune(graph)


def _loop_activity(op: Op, mask: Mask) -> Mask:
    """Which inputs of the body vary on any trip."""
    carried = op.attrs["carried"]
    while True:
        varies = _varying_outputs(op.attrs["body"], mask)[:carried]
        wider = (*map(bool.__or__, mask[:carried], varies), *mask[carried:])
        if wider == mask:
            return mask
        mask = wider


def _loop_gradients(
    e: Emitter, op: Op, wanted: Mask, given: Sequence[Tensor | None], rule: LeafRule
) -> list[Tensor]:
    """Runs the trips backwards. Each starts from the carried values that the forward loop is
    made to stack, and adds into the gradients of the operands that all trips share."""
    attrs = op.attrs
    if attrs["count"] is None:
        raise GraphError(
            f"Cannot differentiate {op}: its trip count is unknown. Use a counted loop, such as "
            "lax.scan, or put stop_gradient on its results."
        )
    body: Graph = attrs["body"]
    carried, end = attrs["carried"], attrs["carried"] + attrs["sliced"]
    active = _loop_activity(op, wanted)
    has = (*active[:carried], *(x is not None for x in given[carried:]))
    reverse = _reverse(body, active, has, rule, op)

    finals = zip(op.outputs[:carried], given, active, strict=False)
    state = [dy or e.full(y.spec) for y, dy, keep in finals if keep]
    totals = [e.full(x.spec) for x in _chosen(op.inputs[end:], active[end:])]
    rows = [*_stack_carried(op), *op.inputs[carried:end], *(x for x in given[carried:] if x)]

    step = Emitter(Graph(reverse.name))
    step.settings, step.origin = e.settings, e.origin
    own_state = [step.parameter(x.spec) for x in state]
    own_totals = [step.parameter(x.spec) for x in totals]
    own_rows = [step.parameter(x.spec._replace(shape=x.shape[1:])) for x in rows]
    shared = [step.parameter(x.spec) for x in op.inputs[end:]]
    results = step.inline(reverse, [*own_rows[:end], *shared, *own_state, *own_rows[end:]])
    first_total = len(results) - len(totals)
    sums = [step.op("add", a, b) for a, b in zip(own_totals, results[first_total:], strict=True)]
    step.graph.outputs = [*results[: len(state)], *sums, *results[len(state) : first_total]]

    outputs = e.emit(
        "loop",
        [*state, *totals, *rows, *op.inputs[end:]],
        body=step.graph,
        count=attrs["count"],
        carried=len(state) + len(totals),
        sliced=len(rows),
        reverse=not attrs["reverse"],
        unroll=attrs["unroll"],
    ).outputs
    split = len(state) + len(totals)
    in_operand_order = [*outputs[: len(state)], *outputs[split:], *outputs[len(state) : split]]
    return _chosen(in_operand_order, (keep for keep, on in zip(wanted, active, strict=True) if on))


def _stack_carried(op: Op) -> list[Tensor]:
    """Make a loop also return what it carried into each trip."""
    body = op.attrs["body"] = clone(op.attrs["body"])
    entering = body.inputs[: op.attrs["carried"]]
    stacks = [Tensor((op.attrs["count"], *x.shape), x.dtype) for x in entering]
    body.outputs += entering
    op.outputs = [*op.outputs, *stacks]
    return stacks
