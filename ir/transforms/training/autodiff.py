"""Reverse-mode differentiation: replaces each `gradient` op with the ops that compute it.

Gradient ops take the placement and origin of the op that they differentiate. The rule of a leaf
op is handed in from outside as a graph; calls, loops, branches and collectives are handled here.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np

from ipusim.ir.editing import Emitter, clone, free_inputs, rewrite, unshared
from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Graph, Op, Purpose, Section, Settings, Spec, Tensor, Trait
from ipusim.ir.ops.composites import Composite
from ipusim.ir.ops.control import Branch, Call, Control, Loop, Parts
from ipusim.ir.ops.markers import Gradient
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.memory.recompute.policies import repeated_in_gradient
from ipusim.ir.transforms.simplify.composites.kept import keeps_result, reading_result
from ipusim.ir.transforms.simplify.prune import prune
from ipusim.ir.transforms.training.activity import (
    Mask,
    dependents,
    has_own_derivative,
    reaching,
    varying_parameters,
)
from ipusim.ir.transforms.training.collective_gradients import COLLECTIVE_GRADIENTS
from ipusim.ir.transforms.training.replay import replay_of
from ipusim.ir.transforms.training.sums import FLOAT, sum_type
from ipusim.ir.views import zero_tensors

GRADIENT_PREFIX = "Gradient___"
_MOST_NARROW_TERMS = 8  # a longer sum of partial gradients is kept as an accumulator is

# Given an op, which of its operands want a gradient and which of its results have one: a graph
# from the operands, the results and the gradients that there are, to the gradients wanted.
LeafRule = Callable[[Op, Mask, Mask], Graph]


@dataclass(frozen=True)
class Autodiff(Pass):
    rule: LeafRule = field(repr=False)
    sums: np.dtype = FLOAT  # what long sums of narrow gradients are kept in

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
            found = backward(e, list(graph.ops), {loss: seed}, wrt, self.rule, self.sums)
            for position in op.required:
                if wrt[position] not in found and loss not in dependents(
                    graph.ops, [wrt[position]]
                ):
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


def backward(
    e: Emitter,
    forward: Sequence[Op],
    seeds: dict[Tensor, Tensor],
    wrt: Sequence[Tensor],
    rule: LeafRule,
    sums: np.dtype = FLOAT,
) -> dict[Tensor, Tensor]:
    """Emit the backward pass of `forward`, which `e`'s graph already holds, from the gradients
    `seeds`. Returns the gradient of each tensor on a path from `wrt` to a seed."""
    active, rules = dependents(forward, wrt), _Rules(rule, sums, {})
    gradients = {x: seed for x, seed in seeds.items() if x in active}
    unread = Counter(x for op in forward for x in op.inputs)
    long = {x for x in active if unread[x] > _MOST_NARROW_TERMS}
    for op in reversed(forward):
        start, operands = len(e.graph.ops), op.inputs
        given = [gradients.get(y) for y in op.outputs]
        # A gradient that is sure to be zero is not sent, since zero times infinity is NaN.
        wanted = reaching(op, [dy is not None for dy in given]) if any(given) else ()
        wanted = tuple(keep and x in active for x, keep in zip(operands, wanted, strict=False))
        if not any(wanted) and long.isdisjoint(operands):
            continue
        with e.like(op, **_BACKWARD):
            partials = _op_gradients(e, op, wanted, given, rules) if any(wanted) else ()
            # Each partial joins a running sum at once, so that it need not stay live.
            for x, partial in zip(itertools.compress(operands, wanted), partials, strict=True):
                if partial is not None:
                    term = e.cast(partial, sum_type(x.dtype, sums)) if x in long else partial
                    total = e.cast(gradients[x], term.dtype) if x in gradients else None
                    gradients[x] = e.op("add", total, term) if total else term
            for x in filter(long.__contains__, operands):
                unread[x] -= 1
                if not unread[x] and x in gradients:
                    gradients[x] = e.cast(gradients[x], x.dtype)
        found = {gradients.get(x) for x in operands}
        for y in (y for new in e.graph.ops[start:] for y in new.outputs if y in found):
            y.purpose = Purpose.GRADIENT
    return gradients


class _Rules(NamedTuple):
    leaf: LeafRule
    sums: np.dtype
    bodies: dict[Hashable, tuple[Graph, list[int]]]  # of the gradients of composite ops


_BACKWARD = {"section": Section.BACKWARD, "recompute": None, "recomputed": False}


def _chosen(values: Iterable[Tensor], mask: Iterable[object]) -> list[Tensor]:
    return [value for value, keep in zip(values, mask, strict=True) if keep]


def _op_gradients(
    e: Emitter, op: Op, wanted: Mask, given: Sequence[Tensor | None], rules: _Rules
) -> Sequence[Tensor | None]:
    """The gradients of the operands that are `wanted`."""
    cotangents = [x for x in given if x]
    has = tuple(x is not None for x in given)
    if op.has(Trait.UNCHANGED):
        return [x for x, keep in zip(given, wanted, strict=True) if keep]
    if op.kind in COLLECTIVE_GRADIENTS:
        triples = zip(op.inputs, op.outputs, given, strict=True)
        gradient = COLLECTIVE_GRADIENTS[op.kind]
        return [
            dy and gradient(e, op, x, y, dy)
            for (x, y, dy), keep in zip(triples, wanted, strict=True)
            if keep
        ]
    if isinstance(op, Loop):
        return _loop_gradients(e, op, wanted, given, rules)
    if isinstance(op, Control) and op.resources and not has_own_derivative(op):
        op = replay_of(op)
        wanted += (False,) * (len(op.inputs) - len(wanted))
    if isinstance(op, Branch):
        branches = tuple(_reverse(g, op.selection(wanted)[1], has, rules, op) for g in op.branches)
        return e.emit("if", [*op.inputs, *cotangents], branches=branches).outputs
    if isinstance(op, Composite) and not op.gradient and has[0]:
        if (key := (op.body, wanted, has)) not in rules.bodies:
            rules.bodies[key] = _library_gradient(op, wanted, has, rules)
        body, read = rules.bodies[key]
        values = [*op.inputs, *cotangents]
        values[0] = op.outputs[0] if keeps_result(op.name) else values[0]
        operands = [values[position] for position in read]
        return e.emit("composite", operands, name=op.name, body=body, gradient=True).outputs
    if isinstance(op, Composite) or (isinstance(op, Call) and not op.derivative):
        body = _reverse(op.body, wanted, has, rules, op)
        return e.emit("call", [*op.inputs, *cotangents], body=body).outputs
    template = rules.leaf(op, wanted, has)
    mapping = dict(zip(template.inputs, [*op.inputs, *op.outputs, *cotangents], strict=True))

    def adopt(new: Op) -> None:
        new.settings, new.origin = e.settings, e.origin
        if isinstance(new, Control):
            new.map_subgraphs(lambda graph: _placed(clone(graph), e.settings))

    e.copy_ops(template.ops, mapping, adopt)
    zeros = zero_tensors(template)
    return [None if x in zeros else mapping.get(x, x) for x in template.outputs]


def _library_gradient(
    op: Composite, wanted: Mask, has: Mask, rules: _Rules
) -> tuple[Graph, list[int]]:
    """Its body, and which of the op's operands and its results' gradients that reads."""
    body = _reverse(op.body, wanted, has, rules, Op("identity", [], []))
    if keeps_result(op.name):
        body = reading_result(op.name, body, 0, op.outputs[0])
    reads, first = body.reads(), len(op.inputs)
    read = [first, *(n for n, x in enumerate(body.inputs) if reads[x] and n != first)]
    body.inputs = [body.inputs[position] for position in read]
    return body, read


def _placed(graph: Graph, settings: Settings) -> Graph:
    for op in (op for each in graph.graphs() for op in each.ops):
        op.settings = settings
    return graph


def _reverse(graph: Graph, wanted: Sequence[bool], has: Mask, rules: _Rules, site: Op) -> Graph:
    """A graph from a subgraph's inputs and its outputs' gradients to its inputs' gradients.

    It computes the forward values that it needs again, so the subgraph must have no effects.
    """
    reverse, forward = _both_passes(graph, wanted, has, rules, site)
    return _repeating(reverse, forward.ops)


def _repeating(reverse: Graph, forward: Iterable[Op]) -> Graph:
    for op in forward:
        op.settings = dataclasses.replace(op.settings, **_BACKWARD)  # type: ignore[arg-type]
    prune(reverse)
    return reverse


def _both_passes(
    graph: Graph, wanted: Sequence[bool], has: Mask, rules: _Rules, site: Op
) -> tuple[Graph, Graph]:
    """A copy of a graph that goes on to its gradients, and the forward part of that copy."""
    reverse = clone(graph)
    reverse.name = f"{graph.name}_gradient"
    e = Emitter(reverse)
    e.settings, e.origin = dataclasses.replace(site.settings, **_BACKWARD), site.origin  # type: ignore[arg-type]
    forward = Graph(graph.name, list(reverse.inputs), reverse.outputs, list(reverse.ops))
    wrt = _chosen(reverse.inputs, wanted)
    seeds: dict[Tensor, Tensor] = {}
    for y in _chosen(reverse.outputs, has):
        seed = e.parameter(y.spec)
        seeds[y] = e.op("add", seeds[y], seed) if y in seeds else seed
    found = backward(e, forward.ops, seeds, wrt, rules.leaf, rules.sums)
    reverse.outputs = [found.get(x) or e.full(x.spec) for x in wrt]
    return reverse, forward


def _keep_activations(loop: Loop, reverse: Graph, forward: Graph) -> list[Tensor]:
    """Make a loop stack what its gradient's body reads, and that body take the rows first."""
    repeated = repeated_in_gradient(forward, loop.parts(forward.inputs).captured)
    once = set(forward.ops) - repeated
    body = unshared(forward)
    twins = dict(zip(forward.tensors(), body.tensors(), strict=True))
    reverse.ops = [op for op in reverse.ops if op not in once]
    for op in reverse.ops:
        op.after = tuple(earlier for earlier in op.after if earlier not in once)
    _repeating(reverse, repeated)
    kept = [x for x in free_inputs(reverse.ops, reverse.outputs) if x not in reverse.inputs]
    reverse.inputs[:0] = kept
    loop.body = body
    return [loop.add_stack(twins[x]) for x in kept]


def _loop_gradients(
    e: Emitter, loop: Loop, wanted: Mask, given: Sequence[Tensor | None], rules: _Rules
) -> list[Tensor]:
    """Runs the trips backwards. Each reads what the forward loop is made to stack, and adds into
    the gradients of the operands that all trips share. A loop that a pass made to save memory, or
    one with effects, stacks only what it carries."""
    if loop.count is None:
        raise GraphError(
            f"Cannot differentiate {loop}: its trip count is unknown. Use a counted loop, such as "
            "lax.scan, or put stop_gradient on its results."
        )
    of_finals, of_stacks = loop.result_parts(given)
    needed = reaching(loop, [dy is not None for dy in given])
    active = tuple(map(bool.__and__, varying_parameters(loop, wanted), needed))
    varies, original = loop.parts(active), loop
    if loop.resources:
        loop = cast(Loop, replay_of(loop))
    operands = loop.operands
    unvarying = [False] * (len(operands.scanned) - len(varies.scanned))
    mask = [*varies.carried, *varies.scanned, *unvarying, *varies.captured]
    has = (*varies.carried, *(x is not None for x in of_stacks))
    reverse, forward = _both_passes(loop.body, mask, has, rules, loop)
    if original.role or original.resources:
        original.body, saved = clone(original.body), []
        _repeating(reverse, forward.ops)
    else:
        saved = _keep_activations(original, reverse, forward)

    finals = zip(operands.carried, of_finals, varies.carried, strict=True)
    state = [dy or e.full(y.spec) for y, dy, keep in finals if keep]
    summed = _chosen(operands.captured, varies.captured)
    totals = [e.full(Spec(x.shape, sum_type(x.dtype, rules.sums))) for x in summed]
    saved += [*map(original.add_stack, original.parameters.carried), *operands.scanned]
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
    sums = [
        step.op("add", a, step.cast(b, a.dtype)) for a, b in zip(own_totals, terms, strict=True)
    ]
    step.graph.outputs = [*earlier, *sums, *rows]

    parts = Parts([*state, *totals], [*saved, *cotangents], operands.captured)
    back = e.loop(step.graph, parts, count=loop.count, reverse=not loop.reverse, unroll=loop.unroll)
    of_carried, of_captured, of_scanned = _grouped(back.outputs, len(state), len(totals))
    for total in of_captured:
        total.purpose = Purpose.ACCUMULATOR
    of_captured = [e.cast(total, x.dtype) for total, x in zip(of_captured, summed, strict=True)]
    is_wanted = (keep for keep, on in zip(wanted, active, strict=True) if on)
    return _chosen([*of_carried, *of_scanned, *of_captured], is_wanted)


def _grouped(values: list[Tensor], first: int, second: int) -> tuple[list[Tensor], ...]:
    return values[:first], values[first : first + second], values[first + second :]
