"""Ops of tile programming. Entry i of a tensor's leading axis lives on `tiles[i]`."""

from dataclasses import dataclass

import numpy as np

from ipusim.ir.graph import Graph, Shape, Spec
from ipusim.ir.ops.registry import Family, define, require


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


@define("tile_put", Family.COMPUTE)
def _tile_put(x: Spec, *awaited: Spec, tiles: Shape) -> Spec:
    """The first operand, on these tiles, once the other operands have been computed."""
    require(x.shape[:1] == (len(tiles),), f"needs one entry for each of {len(tiles)} tiles")
    return x


@define("tile_gather", Family.COMPUTE)
def _tile_gather(x: Spec, *, indices: Shape, tiles: Shape) -> Spec:
    require(len(indices) == len(tiles), "needs one index a tile")
    require(all(0 <= index < x.shape[0] for index in indices), "an index is out of bounds")
    return Spec((len(tiles), *x.shape[1:]), x.dtype)


@define("tile_map", Family.COMPUTE)
def _tile_map(*operands: Spec, name: str, tiles: Shape, work: TileWork) -> list[Spec]:
    wanted = [Spec((len(tiles), *x.shape), x.dtype) for x in work.graph.inputs]
    require(list(operands) == wanted, f"{name} takes ({', '.join(map(str, wanted))})")
    return [Spec((len(tiles), *x.shape), x.dtype) for x in work.graph.outputs]


@define("tile_clock", Family.COMPUTE)
def _tile_clock(*awaited: Spec, tiles: Shape) -> Spec:
    """The modelled cycles since the program began, as a low and a high word on each tile."""
    return Spec((len(tiles), 2), np.dtype(np.uint32))
