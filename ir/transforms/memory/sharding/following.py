"""Follows a split axis through a graph, and into its calls, loops and branches."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ipusim.ir.axes import SUM, Reduce
from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Section, Tensor, Trait, is_float
from ipusim.ir.ops.compute import ArgReduction, Reduction
from ipusim.ir.ops.control import Call, Control, Loop
from ipusim.ir.ops.markers import Gradient
from ipusim.ir.ops.movement import Broadcast, Iota
from ipusim.ir.transforms.memory.sharding.cuts import cut_from_input, cut_from_output
from ipusim.ir.transforms.memory.sharding.forms import Cut, Form, Split, flows, shard_spec
from ipusim.ir.transforms.memory.sharding.pieces import INDEX
from ipusim.ir.transforms.memory.sharding.shard import Shard
from ipusim.ir.transforms.simplify.prune import prune
from ipusim.ir.views import view_bases, zero_tensors

# Gives the `derivative` for the shards of a call that has one, or None if there is none.
DerivativeRule = Callable[["Follower", Call, Cut], Any]


@dataclasses.dataclass
class Trail:
    """Where a split axis goes in one graph."""

    forms: dict[Tensor, Form]
    cuts: dict[Op, Cut] = dataclasses.field(default_factory=dict)
    stuck: list[Op] = dataclasses.field(default_factory=list)  # need all of a split operand


@dataclasses.dataclass(frozen=True)
class Follower:
    count: int
    derivative_rule: DerivativeRule | None = None

    def follow(
        self, graph: Graph, seeds: Mapping[Tensor, Form], whole: Collection[Op] = ()
    ) -> Trail:
        """Cut every op that the seeds reach, apart from `whole` and the update section."""
        trail = Trail(dict(seeds))
        for op in graph.ops:
            forms = [trail.forms.get(tensor) for tensor in op.inputs]
            if not any(forms) or op.settings.section is Section.UPDATE:
                continue
            has_split = any(isinstance(form, Split) for form in forms)
            if op in whole:
                cut = None
            elif has_split:
                # Partial results are reduced before a sharded op reads them.
                cut = self.cut(op, [form if isinstance(form, Split) else None for form in forms])
            else:
                cut = _joining_sums(op, forms)
            if cut:
                trail.cuts[op] = cut
                trail.forms.update(zip(op.outputs, cut.outputs, strict=True))
            elif has_split and not op.has(Trait.MARKER):
                trail.stuck.append(op)
                trail.forms.update(_resumed(op, forms))
        self._draw_in_producers(graph, trail, whole)
        return trail

    def cut(self, op: Op, forms: Sequence[Form]) -> Cut | None:
        """How `op` runs on operands in these forms. It may ask for whole ones to be sliced."""
        if op.resources:
            return None
        if isinstance(op, Loop):
            return self._cut_loop(op, forms)
        if isinstance(op, Control):
            return self._cut_call(op, forms)
        for position, form in enumerate(forms):
            if isinstance(form, Split):
                cut = cut_from_input(op, position, form, self.count)
                return cut if cut and all(map(flows, forms, cut.inputs)) else None
        return linear_cut(op, forms)

    def follow_inside(self, graph: Graph, forms: Sequence[Form]) -> Trail | None:
        """The trail through a subgraph, if a shard can run all of it without the others."""
        trail = Trail(dict(zip(graph.inputs, forms, strict=True)))
        for op in graph.ops:
            operands = [trail.forms.get(tensor) for tensor in op.inputs]
            if any(operands):
                if (cut := self.cut(op, operands)) is None:
                    return None
                trail.cuts[op] = cut
                trail.forms.update(zip(op.outputs, cut.outputs, strict=True))
        self._draw_in_producers(graph, trail, ())
        return trail

    def sharded_graph(self, graph: Graph, trail: Trail, outputs: Sequence[Form]) -> Graph:
        """One shard of a subgraph. Its last input, a new one, is the shard's number."""
        emitter = Emitter(Graph(graph.name))
        index = Tensor(*INDEX)
        shard = Shard(emitter, index, self.count, zero_tensors(graph))
        for tensor in graph.inputs:
            form = trail.forms[tensor]
            spec = shard_spec(tensor.spec, form, self.count)
            shard.values[tensor, form] = emitter.parameter(spec, tensor.name)
        emitter.graph.inputs.append(index)
        shard.run(graph.ops, trail.cuts)
        with emitter.like(graph.ops[-1] if graph.ops else None):
            emitter.graph.outputs = list(map(shard.value, graph.outputs, outputs))
        return emitter.graph

    def _draw_in_producers(self, graph: Graph, trail: Trail, whole: Collection[Op]) -> None:
        """Also cut the ops whose results would only be sliced, such as the loss's gradient."""
        demands: dict[Tensor, set[Form]] = {tensor: {None} for tensor in graph.results}
        stuck, bases = {*trail.stuck, *whole}, view_bases(graph)
        for op in reversed(graph.ops):
            if op not in trail.cuts and op not in stuck and len(op.outputs) == 1:
                form, *others = demands.get(op.output, [None])
                if isinstance(form, Split) and not others:
                    cut = cut_from_output(op, form, self.count)
                    if cut and _saves_memory(op, cut, trail, bases):
                        trail.cuts[op] = cut
            wants = trail.cuts[op].inputs if op in trail.cuts else [None] * len(op.inputs)
            for tensor, want in zip(op.inputs, wants, strict=True):
                demands.setdefault(tensor, set()).add(want)

    def _cut_call(self, op: Control, forms: Sequence[Form]) -> Cut | None:
        """For a call, and for an `if`, whose branch all shards must agree on."""
        selector, arguments = op.selection(forms)
        if any(selector):
            return None
        outputs: list[Form] | None = [None] * len(op.outputs)
        trails = []
        for graph in op.subgraphs:
            trail = self.follow_inside(graph, arguments)
            if trail is None or outputs is None:
                return None
            trails.append(trail)
            outputs = _joined(outputs, [trail.forms.get(tensor) for tensor in graph.outputs])
        if outputs is None:
            return None
        pairs = zip(op.subgraphs, trails, strict=True)
        graphs = tuple(self.sharded_graph(graph, trail, outputs) for graph, trail in pairs)
        attrs: dict[str, Any] = {"branches": graphs} if selector else {"body": graphs[0]}
        cut = Cut(tuple(forms), tuple(outputs), attrs, takes_index=True)
        if isinstance(op, Call) and op.derivative is not None:
            attrs["derivative"] = self.derivative_rule and self.derivative_rule(self, op, cut)
            if attrs["derivative"] is None:
                return None
        return cut

    def _cut_loop(self, op: Loop, forms: Sequence[Form]) -> Cut | None:
        body, (state, scanned, captured) = op.body, op.parts(forms)
        if any(isinstance(form, Split) and form.axis == 0 for form in scanned):
            return None
        rest = [*(_shifted(form, -1) for form in scanned), *captured]
        # A carried value that starts whole may take on a form in the body.
        while True:
            if (trail := self.follow_inside(body, state + rest)) is None:
                return None
            following, rows = op.result_parts([trail.forms.get(y) for y in body.outputs])
            if (settled := _joined(state, following)) is None:
                return None
            if settled == state:
                break
            state = settled
        attrs = {"body": self.sharded_graph(body, trail, state + rows)}
        if condition := op.condition:
            test = self.follow_inside(condition, state + rest)
            if test is None or test.forms.get(condition.outputs[0]):
                return None
            attrs["condition"] = self.sharded_graph(condition, test, [None])
        stacks = (_shifted(form, 1) for form in rows)
        return Cut((*state, *scanned, *captured), (*state, *stacks), attrs, takes_index=True)


def _joined(first: Sequence[Form], second: Sequence[Form]) -> list[Form] | None:
    """The forms that both lists can take, if there are any."""
    joined = []
    for one, other in zip(first, second, strict=True):
        form = one or other
        if one != other and ((one and other) or not (isinstance(form, Split) or form == SUM)):
            return None
        joined.append(form)
    return joined


def _shifted(form: Form, by: int) -> Form:
    return Split(form.axis + by, form.groups) if isinstance(form, Split) else form


def unshare_fills(graph: Graph) -> None:
    """Give each reader its own broadcast or count, so that none has to suit them all."""
    made = {op.output: op for op in graph.ops if isinstance(op, Broadcast | Iota)}

    def own(e: Emitter, x: Tensor) -> Tensor:
        if x not in made:
            return x
        with e.like(made[x]):
            return e.op(made[x].kind, *(own(e, y) for y in made[x].inputs), **made[x].attrs)

    def rule(e: Emitter, op: Op) -> None:
        if not isinstance(op, Gradient) and op not in fills:
            copies = {x: own(e, x) for x in dict.fromkeys(op.inputs)}
            op.inputs = [copies[x] for x in op.inputs]

    # A tensor has a gradient only if its readers go on reading it.
    for op in graph.ops:
        if isinstance(op, Gradient):
            for tensor in op.wrt:
                made.pop(tensor, None)
    fills = set(made.values())
    rewrite(graph, rule)
    prune(graph)


def linear_cut(op: Op, forms: Sequence[Form]) -> Cut | None:
    """The cut of an op that can work on the terms of a sum, one by one."""
    if any(form not in (None, SUM) for form in forms):
        return None
    if op.kind in ("add", "sub", "concat", "pad"):
        return Cut((SUM,) * len(forms), (SUM,))
    if op.kind == "dynamic_update" and not any(forms[2:]):
        return Cut((SUM, SUM, *forms[2:]), (SUM,))
    if op.kind == "select" and forms[0] is None:
        return Cut((None, *[SUM] * (len(forms) - 1)), (SUM,))
    is_linear = (
        op.has(Trait.VIEW)
        or op.kind == "neg"
        or (isinstance(op, Reduction) and op.op == "add")
        or (op.kind == "cast" and is_float(op.inputs[0].dtype) and is_float(op.output.dtype))
        or (op.kind in ("mul", "matmul") and None in forms)
        or (op.kind == "div" and forms[1] is None and is_float(op.output.dtype))
    )
    return Cut(tuple(forms), (SUM,)) if is_linear else None


def _joining_sums(op: Op, forms: Sequence[Form]) -> Cut | None:
    """Sums that are only added up later, as a shared weight's gradients are, need one total."""
    is_join = op.kind in ("add", "transpose", "reshape") and all(form == SUM for form in forms)
    return Cut(tuple(forms), (SUM,)) if is_join else None


def _resumed(op: Op, forms: Sequence[Form]) -> dict[Tensor, Form]:
    """The results of an op that runs whole which seem to keep the axis where it was.

    A wrong guess costs memory at worst, since every cut is exact along any axis.
    """
    found: dict[Tensor, Form] = {}
    for operand, form in zip(op.inputs, forms, strict=True):
        if isinstance(form, Split) and not isinstance(op, Reduction | ArgReduction):
            for result in op.outputs:
                if result.shape[: form.axis + 1] == operand.shape[: form.axis + 1]:
                    found.setdefault(result, form)
    return found


def _saves_memory(op: Op, cut: Cut, trail: Trail, bases: Mapping[Tensor, Tensor]) -> bool:
    """False where the operands outweigh the result, as random bits outweigh a dropout mask."""
    if any(isinstance(trail.forms.get(tensor), Reduce) for tensor in op.inputs):
        return False
    sliced = [x for x, form in zip(op.inputs, cut.inputs, strict=True) if form]
    return all(min(x.nbytes, bases.get(x, x).nbytes) <= op.output.nbytes for x in sliced)
