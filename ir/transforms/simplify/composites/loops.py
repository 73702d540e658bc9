"""Library ops in a scan that JAX has differentiated, whose insides it stacks for a second scan.

The backward scan gets a copy of each such op in place of those stacks. Its gradient can then be
found there, as in any one graph, and what is left of the copy is pruned.
"""

import dataclasses
from collections.abc import Iterable

from ipusim.ir.editing import Emitter, free_inputs, unshared
from ipusim.ir.graph import Graph, Op, Section, Tensor
from ipusim.ir.ops.control import Loop, Parts
from ipusim.ir.transforms.simplify.composites.forward import Finder, residuals
from ipusim.ir.transforms.simplify.composites.regions import Region, Survey, is_backward


def return_fills(graph: Graph) -> None:
    """JAX takes constants out of a scan that it differentiates. Each body gets its own again."""
    loops = [op for op in graph.ops if isinstance(op, Loop) and op.count]
    survey = Survey(graph) if loops else None
    for loop in loops:
        assert survey is not None
        if not any(map(survey.is_fixed, loop.operands.captured)):
            continue
        loop.body = unshared(loop.body)
        (carried, scanned, captured), given = loop.parameters, loop.bindings
        fills = [x for x in captured if survey.is_fixed(given[x])]
        e, copies = Emitter(Graph("fills")), dict[Tensor, Tensor]()
        e.copy_ops(survey.ancestry([given[x] for x in fills], lambda op: False), copies)
        own = {x: copies.get(given[x], given[x]) for x in fills}
        for op in e.graph.ops:
            op.settings = dataclasses.replace(op.settings, section=loop.settings.section)
        for op in loop.body.ops:
            op.inputs = [own.get(x, x) for x in op.inputs]
        loop.body.ops[:0], loop.body.outputs = (
            e.graph.ops,
            [own.get(x, x) for x in loop.body.outputs],
        )
        loop.rebind(Parts(carried, scanned, [x for x in captured if x not in own]), given)


def repeat_in_backward_loops(graphs: Iterable[Graph], finder: Finder) -> dict[Tensor, Tensor]:
    """Returns, for the result of each copy, the row that holds the forward scan's own."""
    stacked: dict[Tensor, Tensor] = {}
    for graph in graphs:
        loops = [op for op in graph.ops if isinstance(op, Loop) and op.count]
        stackers = {y: op for op in loops if not is_backward(op) for y in op.stacks}
        for backward in filter(is_backward, loops):
            assert isinstance(backward, Loop)
            sources = [stackers[x] for x in backward.operands.scanned if x in stackers]
            for forward in dict.fromkeys(sources):
                if forward.reverse != backward.reverse:
                    survey, pair = Survey(forward.body), _Pair(forward, backward)
                    for region in finder.regions(survey, is_final=False):
                        stacked |= pair.repeat(region, residuals(survey, region), survey)
    return stacked


class _Pair:
    def __init__(self, forward: Loop, backward: Loop) -> None:
        self._forward, self._backward = forward, backward
        entries, given = forward.stacks, backward.bindings
        self._rows: dict[Tensor, list[Tensor]] = {}  # by the forward tensor that they hold
        for row in backward.parameters.scanned:
            if given[row] in entries:
                self._rows.setdefault(entries[given[row]], []).append(row)

    def repeat(self, region: Region, beside: list[Op], survey: Survey) -> dict[Tensor, Tensor]:
        ops = sorted({*region.ops, *beside}, key=survey.position.__getitem__)
        insides = [y for op in ops for y in op.outputs if y is not region.result]
        kept = [*insides, region.result] if region.name == "softmax" else insides
        if not any(y in self._rows for y in kept):
            return {}
        body = self._backward.body
        copies = {x: self._brought(x) for x in free_inputs(ops)}
        e = Emitter(Graph(body.name))
        e.copy_ops(ops, copies, _as_repeated)
        replaced = {row: copies[y] for y in insides for row in self._rows.get(y, ())}
        for op in body.ops:
            op.inputs = [replaced.get(x, x) for x in op.inputs]
        body.ops[:0] = e.graph.ops
        return {copies[region.result]: self._brought(region.result)}

    def _brought(self, x: Tensor) -> Tensor:
        """An input of the backward body that holds a tensor of the forward one."""
        if x in self._rows:
            return self._rows[x][0]
        forward, backward = self._forward, self._backward
        own, (carried, scanned, captured) = forward.parameters, backward.parameters
        is_given = x in own.scanned or x in own.captured
        operand = forward.bindings[x] if is_given else forward.add_stack(x)
        bindings, part = backward.bindings, captured if x in own.captured else scanned
        row = next((each for each in part if bindings[each] is operand), None)
        if row is None:
            part.append(row := Tensor(*x.spec))
            backward.rebind(Parts(carried, scanned, captured), bindings | {row: operand})
        self._rows[x] = [row]
        return row


def _as_repeated(op: Op) -> None:
    op.settings = dataclasses.replace(op.settings, section=Section.BACKWARD, recomputed=True)
