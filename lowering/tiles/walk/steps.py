"""Turning ops into steps: where each runs, and the copies that bring its operands there."""

import dataclasses
from collections.abc import Sequence

from ipusim.ir.errors import Error
from ipusim.ir.graph import Graph, Op, Origin, Purpose, Section, Settings, Tensor, Trait
from ipusim.ir.ops.exchange import AllReduce, Grouped, IpuCopy, TileCopy, Transfer
from ipusim.ir.ops.movement import Identity, Reshape, Transpose
from ipusim.lowering.tiles import constants
from ipusim.lowering.tiles.index_wraps import index_wraps
from ipusim.lowering.tiles.mapping import Layout, linear_layout
from ipusim.lowering.tiles.op_plan import Choices, OpPlan
from ipusim.lowering.tiles.phases import exchange_phase
from ipusim.lowering.tiles.planner import plan_op
from ipusim.lowering.tiles.rearrange import plan_rearrangement
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.tiles.transfers import in_turns, plan_ipu_copy
from ipusim.lowering.tiles.walk.liveness import Spreader
from ipusim.lowering.tiles.walk.routine import Place, Reuse, Routine, Step, Storage, Value


class Machine:
    """The tiles of one replica, and what all of a program's routines share."""

    def __init__(self, target: Target, choices: Choices, io_tiles: int, ipus: int) -> None:
        if not 0 <= io_tiles < target.tiles:
            raise Error(f"{target.name} has {target.tiles} tiles, so io_tiles must be fewer.")
        self.target, self.choices, self.io_tiles, self.ipus = target, choices, io_tiles, ipus
        self._tile_sets = {"compute": target}
        if io_tiles:
            self._tile_sets["compute"] = dataclasses.replace(target, tiles=target.tiles - io_tiles)
            self._tile_sets["io"] = dataclasses.replace(target, tiles=io_tiles)
        self.constants: dict[tuple[Tensor, Place | None], Value] = {}
        self.spreader = Spreader()

    def at(self, place: Place) -> Target:
        """A target with just the tiles of this place."""
        return self._tile_sets[place.tile_set]

    def place(self, ipu: int, tile_set: str) -> Place:
        return Place(ipu, tile_set if self.io_tiles else "compute")

    def places(self, ipu: int) -> list[Place]:
        return [Place(ipu, tile_set) for tile_set in self._tile_sets]

    def constant(self, tensor: Tensor, place: Place | None) -> Value:
        """Each place that reads a constant has a copy of its own."""
        if (tensor, place) not in self.constants:
            self.constants[tensor, place] = Value(Storage(tensor, Origin(), place=place))
        return self.constants[tensor, place]

    def settle(self, storage: Storage, place: Place) -> None:
        """Map storage linearly on `place`, unless a reader has already said where it goes."""
        storage.place = storage.place or place
        if storage.layout is None:
            tensor = storage.tensor
            storage.layout = linear_layout(tensor.shape, tensor.dtype, self.at(storage.place))


def new_storage(
    tensor: Tensor, origin: Origin, layout: Layout | None = None, place: Place | None = None
) -> Storage:
    return Storage(tensor, origin, layout, place, is_stash=tensor.purpose is Purpose.STASH)


def _divisions_by_roots(graph: Graph) -> set[Op]:
    """The library takes the inverse root, and multiplies by that."""
    roots = {op.output for op in graph.ops if op.kind == "sqrt"}
    uses = graph.reads() if roots else {}
    divisions = (op for op in graph.ops if op.kind == "div" and op.inputs[1] in roots)
    return {op for op in divisions if uses[op.inputs[1]] == 1}


class StepWriter:
    """Writes the steps of one routine."""

    def __init__(
        self, machine: Machine, graph: Graph, parameters: list[Value], ipu: int | None
    ) -> None:
        self.machine, self.ipu = machine, ipu
        self.routine = Routine(graph.name, parameters)
        self.values = dict(zip(graph.inputs, parameters, strict=True))
        self._index_wraps = index_wraps(graph)
        self._by_roots = set() if machine.choices.as_written else _divisions_by_roots(graph)
        self._open_exchanges: set[tuple[object, ...]] = set()

    def value(self, tensor: Tensor, place: Place | None = None) -> Value:
        if tensor.is_constant:
            return self.machine.constant(tensor, place)
        return self.values[tensor]

    def place_of(self, op: Op) -> Place:
        """Where an op is placed, or else where its caller is, or else beside its operands."""
        ipu = op.source if isinstance(op, IpuCopy) else op.settings.ipu
        if ipu is None:
            ipu = self.ipu
        if ipu is None:
            places = (self.value(x).storage.place for x in op.inputs if not x.is_constant)
            ipu = next((place.ipu for place in places if place), 0)
        if isinstance(op, TileCopy):
            return self.machine.place(ipu, op.source)
        return self.machine.place(ipu, op.settings.tile_set)

    def write(self, op: Op) -> None:
        """Add the steps of an op that has no subgraph."""
        place = self.place_of(op)
        operands = [self.value(tensor, place) for tensor in op.inputs]
        if isinstance(op, Identity | Reshape):
            self.values[op.output] = operands[0]
            return
        if isinstance(op, Transpose):
            turn = (op.inputs[0].shape, op.permutation)
            self.values[op.output] = operands[0].transposed((turn,))
            return
        if op.has(Trait.VIEW):
            place = operands[0].storage.place or place

        operands = [
            self.bring(value, tensor, None, place, op)
            for value, tensor in zip(operands, op.inputs, strict=True)
        ]
        layouts = [value.layout for value in operands]
        costed = dataclasses.replace(op, kind="mul") if op in self._by_roots else self._on_ipus(op)
        plan = plan_op(costed, layouts, self.machine.at(place), self.machine.choices)
        # An optimizer's state is a clone of its weight, so an update's operands lie alike.
        lie_alike = op.settings.section is Section.UPDATE and op.has(Trait.ELEMENTWISE)
        for index, wish in enumerate(plan.input_layouts):
            if (
                wish is not None
                and wish is not layouts[index]
                and not (lie_alike and layouts[index])
            ):
                operands[index] = self.bring(operands[index], op.inputs[index], wish, place, op)
        if plan.is_view:
            self.values[op.output] = Value(operands[0].storage, plan.output_layouts[0])
            return

        if op in self._index_wraps:  # the cost of the lookup that follows covers it
            plan = plan.replace(compute_cycles=0, exchange_cycles=0, sync_cycles=0)
        if isinstance(op, Grouped):
            plan = in_turns(plan, self.machine.ipus)
        reads = [value.storage for value in operands]
        step = Step(op.kind, plan, place, op.origin, op.settings, reads, op=op)
        self._make_results(step, op)
        if isinstance(op, Transfer) and op.merged is not None:
            step.plan = self.merged(plan, (place, op.buffer.space, op.merged))
        if isinstance(op, Transfer) and op.overlapped:
            step.clock = self.machine.place(place.ipu, "io")
        elif op.has(Trait.EXCHANGE):
            step.clock = Place(place.ipu)  # the compute tiles wait, wherever the data lies
        self.routine.steps.append(step)

    def _make_results(self, step: Step, op: Op) -> None:
        place = step.place
        layouts: Sequence[Layout] = step.plan.output_layouts
        if isinstance(op, IpuCopy):
            place = Place(op.destination, place.tile_set)
        elif isinstance(op, TileCopy):
            place = self.machine.place(place.ipu, op.destination)
            source, sent = self.machine.at(step.place), sum(x.max_bytes for x in layouts)
            layouts = [linear_layout(x.shape, x.dtype, self.machine.at(place)) for x in op.outputs]
            received = sum(x.max_bytes for x in layouts)
            step.plan = exchange_phase(max(sent, received), source.tiles, source)
        for tensor, layout in zip(op.outputs, layouts, strict=False):
            storage = new_storage(tensor, op.origin, layout.stored(), place)
            storage.made_by = op
            step.makes.append(storage)
            self.values[tensor] = Value(storage)
        if op.in_place:
            step.reuses = [
                Reuse(step.makes[new], step.reads[old], True) for new, old in op.in_place
            ]
        elif isinstance(op, AllReduce):
            step.reuses = list(map(Reuse, step.makes, step.reads))

    def _on_ipus(self, op: Op) -> Op:
        """A collective among replicas, as one among the IPUs that do this part of each."""
        ipus = self.machine.ipus
        if ipus == 1 or not isinstance(op, Grouped):
            return op
        groups = tuple(tuple(ipus * replica for replica in group) for group in op.groups)
        return dataclasses.replace(op, attrs={**op.attrs, "groups": groups})

    def merged(self, plan: OpPlan, exchange: tuple[object, ...]) -> OpPlan:
        """Of the transfers in one exchange, only the first pays the sync and the latency."""
        if exchange not in self._open_exchanges:
            self._open_exchanges.add(exchange)
            return plan
        latency = self.machine.target.cycles(constants.STREAMING_LATENCY_SECONDS)
        return plan.replace(
            sync_cycles=0,
            exchange_cycles=max(0, plan.exchange_cycles - latency),
            host_seconds=max(0.0, plan.host_seconds - constants.HOST_LATENCY_SECONDS),
        )

    def bring(
        self, value: Value, tensor: Tensor, want: Layout | None, place: Place, reader: Op | None
    ) -> Value:
        """`value` on `place`, and in layout `want` if one is given. It is copied if need be."""
        storage = value.storage
        if storage.place is None:
            storage.place = place
        if storage.place == place and want is None:
            return value
        if storage.layout is None:
            if storage.place == place and want is not None:
                value.lay_out(want)
                return value
            self.machine.settle(storage, place)
        have = value.layout
        assert have is not None
        if storage.place == place and have == want:
            return value

        target = self.machine.at(place)
        if want is None:
            same_tiles = have.tiles == target.tiles
            want = have if same_tiles else linear_layout(tensor.shape, tensor.dtype, target)
        is_everywhere = storage.tensor.is_constant or storage.tensor.size <= 1
        if storage.place != place and is_everywhere and (want.view_of or want.size <= 1):
            return Value(storage, want)
        plan = self._plan_copy(have, want.stored(), storage, place)
        if not plan.cycles:
            return Value(storage, want)
        origin, settings = (
            (reader.origin, reader.settings) if reader else (storage.origin, Settings())
        )
        copy = Storage(tensor, origin, want.stored(), place, is_stash=storage.is_stash)
        self.routine.steps.append(
            Step("rearrange", plan, place, origin, settings, [storage], [copy])
        )
        return Value(copy)

    def _plan_copy(self, have: Layout, want: Layout, storage: Storage, place: Place) -> OpPlan:
        assert storage.place is not None
        target = self.machine.at(place)
        if have.tiles != want.tiles or storage.place.tile_set != place.tile_set:
            plan = exchange_phase(max(have.max_bytes, want.max_bytes), want.tiles_used, target)
        else:
            plan = plan_rearrangement(have, want, target)
        hops = abs(storage.place.ipu - place.ipu)
        if hops and not storage.tensor.is_constant and storage.tensor.size > 1:
            plan = plan_ipu_copy(want, target, hops).then(plan)
        return plan
