"""Wraps the graph of one micro-batch in the loops of a whole call.

    for each step:                 (device iterations)
        for each micro-batch:      (accumulation)
            host loads, forward and backward ops, adds into accumulators, host stores
        the update section

Streams become host buffers, and each output returns as its anchor says.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ipusim.ir.editing import Emitter, extract, free_inputs, rewrite
from ipusim.ir.errors import Error
from ipusim.ir.graph import Graph, Kind, Op, Purpose, Section, Tensor, changed, constant
from ipusim.ir.ops.control import Parts
from ipusim.ir.ops.markers import Accumulate, MicroBatchIndex
from ipusim.ir.passes import Pass
from ipusim.ir.ports import Anchor, Buffer
from ipusim.ir.program import Program
from ipusim.ir.transforms.simplify.prune import prune
from ipusim.ir.transforms.training.autodiff import GRADIENT_PREFIX
from ipusim.ir.transforms.training.sums import as_term, sum_type

MICRO_BATCHES = "micro_batches"  # the roles of the two loops
STEPS = "steps"
ACCUMULATOR_PREFIX = "Accumulator___"  # before the name of the weight whose gradients it sums
_INDEX = np.dtype(np.int32)


@dataclass(frozen=True)
class MainLoops(Pass):
    steps: int = 1
    micro_batches: int = 1

    follows = ("Autodiff",)

    def run(self, program: Program) -> None:
        for name, anchor in program.anchors.items():
            if self.steps % anchor.period:
                raise Error(
                    f"{name!r} is anchored every {anchor.period} steps, which does not divide the "
                    f"{self.steps} of a call. Change the period or `device_iterations`."
                )
        if self.steps * self.micro_batches == 1:
            rewrite(program.main, _without_loops)
        else:
            _Nest(program, self.steps, self.micro_batches).build()


def _without_loops(e: Emitter, op: Op) -> list[Tensor] | None:
    if isinstance(op, Accumulate):
        return [e.cast(op.inputs[0], op.output.dtype)]
    return [constant(0, _INDEX)] if isinstance(op, MicroBatchIndex) else None


@dataclass
class _Loop:
    """Ops to repeat, and what the repetition hands on. Each dictionary maps a new tensor, which
    exists after the loop, to the tensor inside that it comes from."""

    role: str
    count: int
    index: Tensor = field(default_factory=lambda: Tensor((), _INDEX))
    ops: list[Op] = field(default_factory=list)
    variables: dict[Tensor, tuple[Tensor, Tensor]] = field(default_factory=dict)  # (old, new)
    sums: dict[Tensor, Tensor] = field(default_factory=dict)
    finals: dict[Tensor, Tensor] = field(default_factory=dict)

    def carry(self, variable: Tensor, new: Tensor) -> Tensor:
        after = Tensor(*new.spec)
        self.variables[after] = variable, new
        return after

    def total(self, x: Tensor) -> Tensor:
        after = Tensor(x.shape, sum_type(x.dtype))
        self.sums[after] = x
        return after

    def final(self, x: Tensor) -> Tensor:
        after = Tensor(*x.spec)
        self.finals[after] = x
        return after


class _Nest:
    def __init__(self, program: Program, steps: int, micro_batches: int) -> None:
        self._program, self._graph = program, program.main
        self._inner, self._outer = _Loop(MICRO_BATCHES, micro_batches), _Loop(STEPS, steps)
        self._late: set[Tensor] = set()  # the results of the update section
        self._update: list[Op] = []
        self._left: dict[Tensor, Tensor] = {}  # a micro-batch's tensor, after the last of them
        self._makers = self._graph.producers()

    def build(self) -> None:
        graph, inner, outer = self._graph, self._inner, self._outer
        self._load_streams()
        self._divide_ops()
        for variable, new in graph.updates.items():
            if new not in self._late:
                self._left[new] = inner.carry(variable, new)
        for op in self._update:
            op.inputs = list(map(self._after_micro_batches, op.inputs))
        graph.updates = {
            variable: outer.carry(variable, self._left.get(new, new))
            for variable, new in graph.updates.items()
        }
        types = self._return_outputs()
        step = Emitter(Graph(STEPS))
        _emit_loop(step, inner)
        outer.ops = [*step.graph.ops, *self._update]
        graph.ops = []
        e = Emitter(graph)
        _emit_loop(e, outer)
        graph.outputs = list(map(e.cast, graph.outputs, types))
        rewrite(graph, lambda _, op: op.inputs if op.kind == "identity" else None)
        for each in graph.graphs():
            prune(each)

    def _load_streams(self) -> None:
        graph, slots = self._graph, self._inner.count * self._outer.count
        streams = dict.fromkeys(x for x in graph.inputs if x.kind is Kind.STREAM)
        reading = [op for op in graph.ops if not streams.keys().isdisjoint(op.inputs)]
        readers, loads = Graph("", ops=reading).consumers(), Emitter(Graph("loads"))
        for stream in streams:
            if stream in readers or stream in graph.results:
                with loads.like(readers.get(stream, [None])[0], section=Section.FORWARD):
                    buffer = Buffer(stream.name, stream.shape, stream.dtype, slots)
                    loads.emit("host_load", [], buffer=buffer).outputs = [stream]
                stream.kind = Kind.ACTIVATION
        graph.inputs = [x for x in graph.inputs if x.kind is Kind.VARIABLE]
        graph.ops[:0] = loads.graph.ops
        self._makers.update(loads.graph.producers())

    def _divide_ops(self) -> None:
        late_ops: set[Op] = set()
        for op in self._graph.ops:
            follows_update = not self._late.isdisjoint(op.inputs) or late_ops.intersection(op.after)
            if isinstance(op, Accumulate):
                self._inner.sums[op.output] = op.inputs[0]
                self._late.add(op.output)
            elif op.settings.section is Section.UPDATE or follows_update:
                if op.settings.section is not Section.UPDATE:
                    op.settings = changed(op.settings, section=Section.UPDATE)
                op.after = op.after and tuple(each for each in op.after if each in late_ops)
                late_ops.add(op)
                self._update.append(op)
                self._late.update(op.outputs)
            else:
                if isinstance(op, MicroBatchIndex):
                    op.kind, op.inputs = "identity", [self._inner.index]
                self._inner.ops.append(op)

    def _after_micro_batches(self, x: Tensor) -> Tensor:
        if x in self._late or x not in self._makers:
            return x
        if x not in self._left:
            self._left[x] = self._inner.final(x)
        return self._left[x]

    def _return_outputs(self) -> list[np.dtype]:
        """Returns the type that each output has to have, which its sum may not."""
        program, graph = self._program, self._graph
        returned = {}
        for name, x in zip(program.output_names, graph.outputs, strict=True):
            anchor = program.anchors.get(name, Anchor())
            if anchor.returns == "final":
                returned[name] = self._outer.final(self._after_micro_batches(x))
            elif anchor.returns == "sum":
                returned[name] = self._outer.total(x if x in self._late else self._inner.total(x))
            else:
                self._store(name, x, anchor.period)
        types = {name: x.dtype for name, x in zip(program.output_names, graph.outputs, strict=True)}
        program.output_names, graph.outputs = list(returned), list(returned.values())
        return [types[name] for name in returned]

    def _store(self, name: str, x: Tensor, period: int) -> None:
        once_a_step = x in self._late
        slots = self._outer.count // period * (1 if once_a_step else self._inner.count)
        buffer = Buffer(name, x.shape, x.dtype, slots)
        e = Emitter(Graph("stores", ops=self._update if once_a_step else self._inner.ops))
        with e.like(self._makers.get(x)):
            if period == 1:
                e.emit("host_store", [x], buffer=buffer)
                return
            skip, store = Emitter(Graph("skip")), Emitter(Graph("store"))
            skip.parameter(x.spec)
            store.settings, store.origin = e.settings, e.origin
            store.emit("host_store", [store.parameter(x.spec)], buffer=buffer)
            phase = e.op("rem", self._outer.index, constant(period, _INDEX))
            is_last = e.op("eq", phase, constant(period - 1, _INDEX))
            e.emit("if", [is_last, x], branches=(skip.graph, store.graph))


def _emit_loop(e: Emitter, loop: _Loop) -> None:
    """Emit the loop so that its results are the tensors that `loop` promised."""
    makers = Graph("", ops=loop.ops).producers()
    if loop.count == 1:
        e.emit("identity", [constant(0, _INDEX)]).outputs = [loop.index]
        e.graph.ops += loop.ops
        sources = {after: new for after, (_, new) in loop.variables.items()}
        for after, x in {**sources, **loop.sums, **loop.finals}.items():
            with e.like(makers.get(x)):
                e.emit("identity", [e.cast(x, after.dtype)]).outputs = [after]
        return

    inside, written = Emitter(Graph(loop.role, ops=loop.ops)), len(loop.ops)
    state = [old for old, _ in loop.variables.values()]
    initial, results = list(state), [new for _, new in loop.variables.values()]
    uses, taken = Counter(x for op in loop.ops for x in op.inputs), {""}
    uses.update([*results, *loop.sums.values(), *loop.finals.values()])
    for after, x in {**loop.sums, **loop.finals}.items():
        with e.like(makers.get(x), recomputed=False):
            initial.append(e.full(after.spec))
        after.purpose = Purpose.ACCUMULATOR if after in loop.sums else None
        value = Tensor(*after.spec, purpose=after.purpose)
        state.append(value)
        for partial in gradient_terms(x, makers, uses) if after in loop.sums else ():
            with inside.like(makers.get(partial), recomputed=False):
                value = inside.op("add", value, as_term(inside, partial, after.dtype, makers))
            value.purpose = after.purpose
        if after in loop.sums and (name := _accumulator_name(x, makers)) not in taken:
            taken.add(name)
            after.name, value.name = name, name
        results.append(value if after in loop.sums else x)

    _move_up(loop.ops, written)
    read = free_inputs(loop.ops, results)
    rows = [loop.index] if loop.index in read else []
    known = {*state, *rows}
    whole = [x for x in read if x not in known]
    indices = [e.op("iota", shape=(loop.count,), dtype=_INDEX, axis=0) for _ in rows]
    body = extract(loop.role, loop.ops, [*state, *rows, *whole], results)
    op = e.loop(body, Parts(initial, indices, whole), count=loop.count, role=loop.role)
    op.outputs = [*loop.variables, *loop.sums, *loop.finals]


def _accumulator_name(term: Tensor, makers: dict[Tensor, Op]) -> str:
    while not term.name and term in makers:
        arrays = [x for x in makers[term].inputs if x.shape == term.shape and not x.is_constant]
        if len(arrays) != 1:
            break
        term = arrays[0]
    is_gradient = term.name.startswith(GRADIENT_PREFIX)
    return ACCUMULATOR_PREFIX + term.name.removeprefix(GRADIENT_PREFIX) if is_gradient else ""


def _move_up(ops: list[Op], first: int) -> None:
    """Run the ops from `first` on as soon as they can, so that gradients do not wait side by side
    for their accumulators. The scheduler would not: it cannot see that those update in place."""
    ready: dict[Tensor, int] = {}
    turns = {}
    for index, op in enumerate(ops):
        turns[op] = index if index < first else max(ready.get(x, 0) for x in op.inputs)
        ready.update(dict.fromkeys(op.outputs, turns[op]))
    ops.sort(key=turns.__getitem__)


def gradient_terms(
    total: Tensor, makers: dict[Tensor, Op], uses: Counter[Tensor]
) -> Sequence[Tensor]:
    """The terms of a gradient's sum, which can go straight into its accumulator."""
    terms, pending = [], [total]
    while pending:
        x = pending.pop()
        op = makers.get(x)
        is_sum = op and op.kind == "add" and op.settings.section is Section.BACKWARD
        if op and is_sum and uses[x] == 1 and all(term.spec == x.spec for term in op.inputs):
            pending += op.inputs[::-1]
        else:
            terms.append(x)
    return terms
