"""IO tiles: host transfers go through them, and copies join them to the compute tiles."""

import dataclasses
from dataclasses import dataclass

from ipusim.ir.editing import Emitter
from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Graph, Op, Tensor
from ipusim.ir.ops.control import Control, Loop
from ipusim.ir.ops.exchange import HostLoad, HostStore, TileCopy, Transfer
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.distribute.placement.places import busiest_first

Sides = list[str | None]  # a tile set for each tensor, or None where either will do


@dataclass(frozen=True)
class UseIoTiles(Pass):
    """If nothing is on the IO tiles yet, they get every host transfer, to make just in time."""

    count: int

    follows = ("MainLoops", "Pipeline", "InsertIpuCopies")

    def run(self, program: Program) -> None:
        ops = list(program.ops())
        on_io = [op for op in ops if op.settings.tile_set == "io" or isinstance(op, TileCopy)]
        if not self.count:
            if on_io:
                raise GraphError(f"{on_io[0]} needs IO tiles, and there are none. Set io_tiles.")
            return
        for op in on_io:
            if isinstance(op, Transfer):
                op.overlapped = True
        if not on_io:
            transfers = [op for op in ops if isinstance(op, HostLoad | HostStore)]
            for op in transfers:
                op.settings = dataclasses.replace(op.settings, tile_set="io")
            if not transfers:
                program.note(
                    "io_tiles only takes tiles away: no transfer runs beside the program. Set "
                    "accumulation or device_iterations, and overlap_io."
                )
        sides: dict[Tensor, str] = {}
        loops = {op.body: op for op in ops if isinstance(op, Loop)}
        for graph in program.graphs():
            _insert_copies(graph, sides, loops.get(graph))


def _insert_copies(graph: Graph, sides: dict[Tensor, str], loop: Loop | None) -> None:
    """`sides` says where the tensors of callees lie. An input lies with its first reader."""
    originals, graph.ops = graph.ops, []
    e = Emitter(graph)
    copies: dict[Tensor, Tensor] = {}

    def bring(x: Tensor, side: str | None) -> Tensor:
        if side is None or x.is_constant or sides.setdefault(x, side) == side:
            return x
        if x not in copies:
            with e.like(tile_set=sides[x]):
                copies[x] = e.op("tile_copy", x, destination=side)
            sides[copies[x]] = side
        return copies[x]

    for op in originals:
        e.settings, e.origin = op.settings, op.origin
        wants, results = _ends(op, sides)
        op.inputs = list(map(bring, op.inputs, wants))
        sides.update((y, side) for y, side in zip(op.outputs, results, strict=True) if side)
        graph.ops.append(op)
    makers = graph.producers()

    def return_home(old: Tensor, new: Tensor) -> Tensor:
        with e.like(makers.get(new)):
            return bring(new, sides.get(old))

    if loop:
        following = [return_home(old, new) for old, new in loop.carries(graph)]
        graph.outputs = [*following, *loop.result_parts(graph.outputs).rest]
    graph.updates = {old: return_home(old, new) for old, new in graph.updates.items()}


def _ends(op: Op, sides: dict[Tensor, str]) -> tuple[Sides, Sides]:
    """Where an op wants its operands, and where it leaves its results."""
    if isinstance(op, Control):
        graph = busiest_first(op)[0]
        predicate: Sides = [None for _ in op.selection(op.inputs)[0]]
        return [*predicate, *map(sides.get, graph.inputs)], list(map(sides.get, graph.outputs))
    own = op.settings.tile_set
    source, destination = (op.source, op.destination) if isinstance(op, TileCopy) else (own, own)
    return [source] * len(op.inputs), [destination] * len(op.outputs)
