"""Turning graphs into routines: calls, loops and branches, and the main graph's host transfers.

A graph is planned where it is first used. Its inputs are passed by reference, so later callers
rearrange their arguments into the layouts that the first one left.
"""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Sequence

from ipusim.ir.graph import Graph, Kind, Op, Origin, Settings, Tensor, Trait
from ipusim.ir.ops.composites import Composite
from ipusim.ir.ops.control import Call, Control, Loop
from ipusim.lowering.tiles import constants
from ipusim.lowering.tiles.mapping import Layout
from ipusim.lowering.tiles.op_plan import OpPlan
from ipusim.lowering.tiles.phases import copy_phase, exchange_phase
from ipusim.lowering.tiles.transfers import plan_host_transfer
from ipusim.lowering.tiles.walk.liveness import WriteBack, find_lifetimes
from ipusim.lowering.tiles.walk.ramps import FILL_AND_FLUSH, waiting_cycles
from ipusim.lowering.tiles.walk.routine import (
    Place,
    Reuse,
    Routine,
    Step,
    Storage,
    Value,
    seen_from,
)
from ipusim.lowering.tiles.walk.stacks import (
    entry_of,
    plan_entry_fetch,
    regrouped_once,
    stacked,
    stacks_evenly,
)
from ipusim.lowering.tiles.walk.steps import Machine, StepWriter, new_storage
from ipusim.lowering.tiles.walk.timing import buffers_of, clocks_of, schedule

_NOWHERE = Origin()
_BRANCH = OpPlan(code_bytes=constants.CONTROL_CODE_BYTES)


class Walker:
    """Plans every graph of one program."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.routines: dict[Hashable, Routine] = {}  # callees before their callers
        self._computed_inputs: set[Tensor] = set()

    def main(self, graph: Graph) -> Routine:
        self._computed_inputs = _computed_inputs(graph)
        parameters = [Value(new_storage(tensor, _NOWHERE)) for tensor in graph.inputs]
        writer = StepWriter(self.machine, graph, parameters, None)
        self._write_ops(writer, graph)
        homes = [writer.value(variable) for variable in graph.updates]
        write_backs = self._write_back(writer, homes, list(graph.updates.values()), None)
        for value in parameters:
            self.machine.settle(value.storage, Place())

        steps = writer.routine.steps
        streams = [value for value in parameters if value.storage.tensor.kind is Kind.STREAM]
        steps[:0] = [self._host_transfer(writer, "host_input", value) for value in streams]
        updated = set(graph.updates.values())
        outputs = [writer.value(x) for x in dict.fromkeys(graph.outputs) if x not in updated]
        steps += [self._host_transfer(writer, "host_output", value) for value in outputs]
        return self._finish(writer, graph, [value.storage for value in outputs], write_backs)

    def _host_transfer(self, writer: StepWriter, kind: str, value: Value) -> Step:
        storage = value.storage
        self.machine.settle(storage, Place())
        assert storage.place is not None and value.layout is not None
        plan = plan_host_transfer(value.layout.stored(), self.machine.at(storage.place))
        plan = writer.merged(plan, (storage.place.ipu, kind))
        step = Step(kind, plan, storage.place, storage.origin, Settings())
        step.clock = Place(storage.place.ipu)
        (step.makes if kind == "host_input" else step.reads).append(storage)
        return step

    def _write_ops(self, writer: StepWriter, graph: Graph) -> None:
        for op in graph.ops:
            if isinstance(op, Loop):
                self._loop(writer, op)
            elif isinstance(op, Control) and not isinstance(op, Composite):
                self._call(writer, op)
            else:
                writer.write(op)
            for tensor in op.inputs:
                # An input is known by the line that first reads it.
                if not tensor.is_constant and writer.values[tensor].storage.origin is _NOWHERE:
                    writer.values[tensor].storage.origin = op.origin
        writer.routine.results = [writer.value(tensor) for tensor in graph.outputs]

    def _finish(
        self, writer: StepWriter, key: Hashable, kept: list[Storage], write_backs: list[WriteBack]
    ) -> Routine:
        routine = self.routines[key] = writer.routine
        find_lifetimes(routine, kept, write_backs)
        for step in routine.steps:
            routine.clocks.update(dict.fromkeys(clocks_of(step)))
            routine.buffers.update(dict.fromkeys(buffers_of(step)))
            routine.work += step.plan.cycles + sum(c.work * runs for c, runs in step.callees)
        return routine

    def _write_back(
        self, writer: StepWriter, homes: Sequence[Value], news: Sequence[Tensor], op: Op | None
    ) -> list[WriteBack]:
        """Move the next value of each variable or carried value to where the old one is."""
        write_backs = []
        for home, tensor in zip(homes, news, strict=True):
            new = writer.value(tensor)
            if new.storage is not home.storage:
                self.machine.settle(new.storage, home.storage.place or Place(writer.ipu or 0))
                home.storage.place = place = home.storage.place or new.storage.place
                assert place is not None and new.layout is not None
                if home.layout is None and place.tile_set == new.storage.place.tile_set:  # type: ignore[union-attr]
                    home.lay_out(new.layout)
                self.machine.settle(home.storage, place)
                # The copy goes straight into its home, and does not keep its source live.
                steps = len(writer.routine.steps)
                writer.bring(new, tensor, home.layout, place, op)
                for step in writer.routine.steps[steps:]:
                    step.reads, step.makes = [], []
                    step.plan = step.plan.replace(temporary_bytes=0)
            write_backs.append((home.storage, new.storage))
        return write_backs

    # Calls and branches.

    def _enter(
        self, caller: StepWriter, op: Op, graph: Graph, arguments: Sequence[Value | None]
    ) -> StepWriter:
        """A writer for a subgraph whose inputs lie as these arguments do."""
        parameters = []
        for tensor, argument in zip(graph.inputs, arguments, strict=True):
            storage = new_storage(tensor, _NOWHERE)
            # A view that stands for a computed tensor, such as a first sum of zero, is filled in.
            is_view = argument and argument.layout and argument.layout.view_of
            if argument is not None and not (is_view and tensor in self._computed_inputs):
                storage.layout, storage.place = argument.layout, argument.storage.place
                storage.origin = _NOWHERE if isinstance(op, Call) else argument.storage.origin
            parameters.append(Value(storage))
        return StepWriter(self.machine, graph, parameters, _ipu_of(caller, op))

    def _callee(self, caller: StepWriter, op: Op, graph: Graph, arguments: list[Value]) -> Routine:
        key = (graph, _ipu_of(caller, op))
        if key not in self.routines:
            writer = self._enter(caller, op, graph, arguments)
            self._write_ops(writer, graph)
            self._finish(writer, key, [value.storage for value in writer.routine.results], [])
        return self.routines[key]

    def _pass(
        self, writer: StepWriter, step: Step, tensor: Tensor, argument: Value, parameter: Storage
    ) -> Value:
        """An argument, where and as the subgraph expects it."""
        if argument.storage.origin is _NOWHERE:
            argument.storage.origin = seen_from(step, parameter.origin)
        if parameter.place is None:
            return argument
        return writer.bring(argument, tensor, parameter.layout, parameter.place, step.op)

    def _call(self, writer: StepWriter, op: Control) -> None:
        selector, tensors = op.selection(op.inputs)
        arguments = [writer.value(tensor) for tensor in tensors]
        step = _control_step(writer, op)
        if isinstance(op, Call) and op.origins:
            step.origins = dict(zip((id(x.origin) for x in op.body.ops), op.origins, strict=False))
        passed = {}
        for graph in op.subgraphs:
            callee = self._callee(writer, op, graph, arguments)
            passed[callee] = [
                self._pass(writer, step, tensor, argument, parameter.storage)
                for tensor, argument, parameter in zip(
                    tensors, arguments, callee.parameters, strict=True
                )
            ]
            step.reads += [value.storage for value in passed[callee]]
        timed = max(passed, key=lambda callee: callee.work)
        step.callees = tuple((callee, int(callee is timed)) for callee in passed)
        if selector:
            step.reads += [writer.value(x).storage for x in selector]
            step.plan = self._decision(step.place)
        self._return(writer, step, op, timed, passed[timed])
        writer.routine.steps.append(step)

    def _return(
        self, writer: StepWriter, step: Step, op: Op, callee: Routine, arguments: list[Value]
    ) -> None:
        """Give the caller a value for each of a subgraph's results."""
        given = {p.storage: x for p, x in zip(callee.parameters, arguments, strict=True)}
        returned: dict[Storage, Storage] = {}
        for tensor, result in zip(op.outputs, callee.results, strict=True):
            inner = result.storage
            if inner in given:
                argument = given[inner]
                view = result.view and Value(argument.storage, result.view, result.transposes)
                writer.values[tensor] = view or argument.transposed(result.transposes)
                continue
            if inner.tensor.is_constant:
                writer.values[tensor] = result
                continue
            if inner not in returned:
                named = tensor if tensor.size == inner.tensor.size and tensor.name else inner.tensor
                outer = returned[inner] = new_storage(
                    named, seen_from(step, inner.origin), inner.layout, inner.place
                )
                outer.is_stash |= inner.is_stash
                outer.made_by, outer.returned_from = inner.made_by, inner
                if inner.root in given:
                    step.makes.append(outer)
                    step.reuses.append(Reuse(outer, given[inner.root].storage, True))
                else:
                    step.receives.append(outer)
            writer.values[tensor] = Value(returned[inner], result.view, result.transposes)

    def _decision(self, place: Place) -> OpPlan:
        """Telling every tile which way to branch."""
        target = self.machine.at(place)
        return _BRANCH.then(exchange_phase(4, target.tiles, target))

    # Loops.

    def _loop(self, writer: StepWriter, op: Loop) -> None:
        count = op.expected_trips
        here, sliced = writer.place_of(op), op.operands.scanned
        arguments = [writer.value(x, here if x in sliced else None) for x in op.inputs]
        body = self._body(writer, op, arguments, count)
        step = _control_step(writer, op)
        step.callees = ((body, count),)

        scanned = set(op.parts(body.parameters).scanned)
        for index, (tensor, value) in enumerate(zip(op.inputs, body.parameters, strict=True)):
            parameter = value.storage
            if value in scanned and parameter.layout and parameter.place:
                target, have = self.machine.at(parameter.place), arguments[index].layout
                stack: Layout | None = stacked(parameter.layout, tensor, target)
                if have and have != stack and (fetch := plan_entry_fetch(have, count, target)):
                    step.plan, stack = step.plan.then(fetch), None
                parameter = dataclasses.replace(parameter, layout=stack)
            arguments[index] = self._pass(writer, step, tensor, arguments[index], parameter)
        step.reads = [value.storage for value in arguments]
        uses = Counter(step.reads)

        def make(tensor: Tensor, entry: Value, layout: Layout | None) -> Storage:
            storage = new_storage(tensor, entry.storage.origin, layout, entry.storage.place)
            storage.is_stash |= entry.storage.is_stash
            storage.made_by = entry.storage.made_by
            self.machine.settle(storage, step.place)
            step.makes.append(storage)
            writer.values[tensor] = Value(storage)
            return storage

        finals, stacks = op.result_parts(list(zip(op.outputs, body.results, strict=True)))
        given = op.parts(list(zip(arguments, body.parameters, strict=True))).carried
        for (tensor, result), (argument, entry) in zip(finals, given, strict=True):
            if result.storage is entry.storage and not entry.layout:
                writer.values[tensor] = argument  # no trip touches it
                continue
            storage = make(tensor, entry, entry.layout)
            if result.storage.made_by:
                storage.made_by, storage.origin = result.storage.made_by, result.storage.origin
            self.machine.settle(argument.storage, step.place)
            if uses[argument.storage] == 1:
                step.reuses.append(Reuse(storage, argument.storage))
        overwritten = {op.outputs[result]: arguments[operand] for result, operand in op.in_place}
        for tensor, row in stacks:
            layout, place = row.layout, row.storage.place
            if layout and place:
                layout = stacked(layout.stored(), tensor, self.machine.at(place))
            storage = make(tensor, row, layout)
            if tensor in overwritten:
                step.reuses.append(Reuse(storage, overwritten[tensor].storage, True))
        if op.condition is not None:
            condition = self._callee(writer, op, op.condition, arguments)
            step.callees += ((condition, count + 1),)
            step.plan = self._decision(step.place).repeated(count + 1)
        if op.ramp:
            schedules = schedule(self.routines.values(), lambda each: each.plan.cycles)
            wait = OpPlan(sync_cycles=waiting_cycles(op, body, schedules))
            writer.routine.steps.append(Step(FILL_AND_FLUSH, wait, here, op.origin, op.settings))
        writer.routine.steps.append(step)

    def _body(self, caller: StepWriter, op: Loop, arguments: list[Value], count: int) -> Routine:
        graph = op.body
        key = (graph, _ipu_of(caller, op), op.carried, op.sliced)
        if key in self.routines:
            return self.routines[key]

        carried, scanned, captured = op.parts(arguments)
        hoisted = regrouped_once(op, self.machine.target)
        whole = [
            None if x in hoisted else y
            for x, y in zip(op.parameters.captured, captured, strict=True)
        ]
        entries = [*map(_first_value, carried), *(_row(x, count) for x in scanned), *whole]
        writer = self._enter(caller, op, graph, entries)
        self._write_ops(writer, graph)
        routine = writer.routine
        homes, following = (
            op.parts(routine.parameters).carried,
            op.result_parts(graph.outputs).carried,
        )
        write_backs = self._write_back(writer, homes, following, op)
        for row in op.result_parts(routine.results).rest:
            self.machine.settle(row.storage, caller.place_of(op))
        self._add_row_copies(op, routine)
        return self._finish(writer, key, [], write_backs)

    def _add_row_copies(self, op: Loop, body: Routine) -> None:
        """Slice each entry just before its first use, and stack each as soon as it is made."""
        inputs = {row.storage: row for row in op.parts(body.parameters).scanned}
        outputs: dict[Storage, list[Value]] = {}
        for row in op.result_parts(body.results).rest:
            outputs.setdefault(row.storage, []).append(row)
        steps = []
        for step in body.steps:
            for storage in filter(inputs.__contains__, step.reads):
                row = inputs.pop(storage)
                steps += [self._row_copy(op, "loop_slice", row)] if row.layout else []
            steps.append(step)
            for storage in (*step.makes, *step.receives):
                steps += [self._row_copy(op, "loop_stack", x) for x in outputs.pop(storage, ())]
        steps += [self._row_copy(op, "loop_slice", row) for row in inputs.values() if row.layout]
        steps += [
            self._row_copy(op, "loop_stack", row) for rows in outputs.values() for row in rows
        ]
        body.steps = steps

    def _row_copy(self, op: Loop, kind: str, row: Value) -> Step:
        """Copying one trip's entry out of a stack, or into one."""
        layout, place = row.layout, row.storage.place
        assert layout is not None and place is not None
        target = self.machine.at(place)
        plan = copy_phase(layout.max_elements, layout.itemsize, layout.tiles_used, target)
        if not stacks_evenly(layout, op.trips, target):
            plan = exchange_phase(layout.max_bytes, layout.tiles_used, target).then(plan)
        step = Step(kind, plan, place, op.origin, op.settings)
        (step.makes if kind == "loop_slice" else step.reads).append(row.storage)
        return step


def _first_value(argument: Value) -> Value | None:
    """A view or a constant is filled in before the loop, however the body wants it."""
    layout = argument.layout
    return None if layout and (layout.view_of or argument.storage.tensor.is_constant) else argument


def _row(stack: Value, count: int) -> Value:
    entry = stack.layout and entry_of(stack.layout, count)
    place = stack.storage.place if entry else None
    return Value(dataclasses.replace(stack.storage, layout=entry, place=place))


def _computed_inputs(main: Graph) -> set[Tensor]:
    """The inputs of called graphs for which some call passes a tensor that an op computes."""
    found: set[Tensor] = set()
    for graph in main.graphs():
        calls = [op for op in graph.ops if isinstance(op, Call)]
        makers = graph.producers() if calls else {}
        for call in calls:
            found.update(call.parts(call.body.inputs).carried)
            for inner, outer in zip(call.body.inputs, call.inputs, strict=True):
                if outer in makers and not makers[outer].has(Trait.VIEW):
                    found.add(inner)
    return found


def _ipu_of(caller: StepWriter, op: Op) -> int | None:
    return caller.ipu if op.settings.ipu is None else op.settings.ipu


def _control_step(writer: StepWriter, op: Op) -> Step:
    return Step(op.kind, _BRANCH, writer.place_of(op), op.origin, op.settings, op=op)
