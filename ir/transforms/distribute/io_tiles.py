"""IO tiles: host transfers go through them, and copies join them to the compute tiles."""

import dataclasses
from dataclasses import dataclass

from ipusim.ir.editing import Emitter
from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Graph, Op, Tensor
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.distribute.placement.places import busiest_first

Sides = list[str | None]  # a tile set for each tensor, or None where either will do


@dataclass(frozen=True)
class UseIoTiles(Pass):
    """If nothing is on the IO tiles yet, they get every host transfer, to make just in time."""

    count: int

    def run(self, program: Program) -> None:
        ops = list(program.ops())
        on_io = [op for op in ops if op.settings.tile_set == "io" or op.kind == "tile_copy"]
        if not self.count:
            if on_io:
                raise GraphError(f"{on_io[0]} needs IO tiles, and there are none. Set io_tiles.")
            return
        for op in on_io:
            if "buffer" in op.attrs:
                op.attrs["overlapped"] = True
        if not on_io:
            transfers = [op for op in ops if op.kind in ("host_load", "host_store")]
            for op in transfers:
                op.settings = dataclasses.replace(op.settings, tile_set="io")
            if not transfers:
                program.note(
                    "io_tiles only takes tiles away: no transfer runs beside the program. Set "
                    "accumulation or device_iterations, and overlap_io."
                )
        sides: dict[Tensor, str] = {}
        carried = {
            op.attrs["body"]: op.attrs["carried"] for op in program.ops() if op.kind == "loop"
        }
        for graph in program.graphs():
            _insert_copies(graph, sides, carried.get(graph, 0))


def _insert_copies(graph: Graph, sides: dict[Tensor, str], carried: int) -> None:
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

    graph.outputs[:carried] = map(return_home, graph.inputs[:carried], graph.outputs)
    graph.updates = {old: return_home(old, new) for old, new in graph.updates.items()}


def _ends(op: Op, sides: dict[Tensor, str]) -> tuple[Sides, Sides]:
    """Where an op wants its operands, and where it leaves its results."""
    if op.subgraphs:
        graph = busiest_first(op)[0]
        predicate: Sides = [None] * (op.kind == "if")
        return [*predicate, *map(sides.get, graph.inputs)], list(map(sides.get, graph.outputs))
    source = destination = op.settings.tile_set
    if op.kind == "tile_copy":
        destination = op.attrs["destination"]
        source = "io" if destination == "compute" else "compute"
    return [source] * len(op.inputs), [destination] * len(op.outputs)
