"""The JAX rules of tile programming, which is tiled however the rest of a program runs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ipusim.ir.graph import Graph, Op
from ipusim.ir.ops.tile_programs import TileGather, TileMap
from ipusim.lowering.xla.evaluate import Evaluator
from ipusim.lowering.xla.rules import rule


@rule("tile_put")
def _put(op: Op, x: Array, *awaited: Array) -> Array:
    return x


@rule("tile_gather")
def _gather(op: TileGather, x: Array) -> Array:
    return jnp.asarray(x)[np.array(op.indices)]


@rule("tile_map")
def _map(op: TileMap, *operands: Array) -> list[Array]:
    return on_every_tile(op.work.graph, *operands)


def on_every_tile(graph: Graph, *operands: Array) -> list[Array]:
    return jax.vmap(lambda *entries: Evaluator().run(graph, entries))(*operands)
