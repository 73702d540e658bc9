"""Ops of tile programming. Entry i of a tensor's leading axis lives on `tiles[i]`."""

from dataclasses import dataclass

import numpy as np

from ipusim.ir.graph import Graph, Op, Shape, Spec, Trait
from ipusim.ir.ops.registry import define, require


@dataclass(frozen=True)
class TileWork:
    """What a `tile_map` does with one entry. Passes leave its graph alone."""

    graph: Graph
    # The author's estimate, which stands in for the cost of the graph.
    cycles: int | None = None

    def __str__(self) -> str:
        if self.cycles is not None:
            return f"<{self.cycles} cycles>"
        return f"<{' '.join(dict.fromkeys(op.kind for op in self.graph.ops))}>"


class OnTiles(Op):
    tiles: Shape


@define("tile_put", Trait.COMPUTE)
class TilePut(OnTiles):
    """The first operand, on these tiles, once the other operands have been computed."""

    def infer(self, x: Spec, *awaited: Spec) -> Spec:
        count = len(self.tiles)
        require(x.shape[:1] == (count,), f"needs one entry for each of {count} tiles")
        return x


@define("tile_gather", Trait.COMPUTE)
class TileGather(OnTiles):
    indices: Shape

    def infer(self, x: Spec) -> Spec:
        require(len(self.indices) == len(self.tiles), "needs one index a tile")
        require(all(0 <= index < x.shape[0] for index in self.indices), "an index is out of bounds")
        return Spec((len(self.tiles), *x.shape[1:]), x.dtype)


@define("tile_map", Trait.COMPUTE)
class TileMap(OnTiles):
    name: str
    work: TileWork

    def infer(self, *operands: Spec) -> list[Spec]:
        graph, count = self.work.graph, len(self.tiles)
        wanted = [Spec((count, *x.shape), x.dtype) for x in graph.inputs]
        require(list(operands) == wanted, f"{self.name} takes ({', '.join(map(str, wanted))})")
        return [Spec((count, *x.shape), x.dtype) for x in graph.outputs]


@define("tile_clock", Trait.COMPUTE)
class TileClock(OnTiles):
    """The modelled cycles since the program began, as a low and a high word on each tile."""

    def infer(self, *awaited: Spec) -> Spec:
        return Spec((len(self.tiles), 2), np.dtype(np.uint32))
