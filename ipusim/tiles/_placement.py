"""Putting arrays on tiles, moving them between tiles, and ordering and timing work on them."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipusim._tracing.values import to_ir
from ipusim.ir.errors import Error, IpusimWarning
from ipusim.ir.graph import Spec
from ipusim.lowering.xla import compat
from ipusim.lowering.xla.marking import MARKED_OP, as_op
from ipusim.tiles._array import (
    TileShardedArray,
    as_array,
    check_sharded,
    checked_tiles,
    retyped,
    whole_numbers,
)


def tile_put_sharded(array: Any, tiles: Iterable[int]) -> TileShardedArray:
    """Put `array[i]` on `tiles[i]`."""
    return _put(TileShardedArray(as_array(array), tiles))


def tile_put_replicated(array: Any, tiles: Iterable[int]) -> TileShardedArray:
    """Put a copy of the whole of `array` on each tile."""
    tiles = checked_tiles(tiles)
    return tile_gather(as_array(array)[None], [0] * len(tiles), tiles)


def tile_constant_sharded(data: Any, tiles: Iterable[int]) -> TileShardedArray:
    """A constant whose entry i is stored on `tiles[i]` from the start, so it needs no exchange."""
    return tile_put_sharded(_known(data), tiles)


def tile_constant_replicated(data: Any, tiles: Iterable[int]) -> TileShardedArray:
    """A constant of which each tile stores a whole copy."""
    tiles, data = checked_tiles(tiles), _known(data)
    return tile_put_sharded(np.broadcast_to(data, (len(tiles), *data.shape)), tiles)


def tile_gather(arr: Any, indices: Iterable[int], tiles: Iterable[int]) -> TileShardedArray:
    """Copy `arr[indices[i]]` to `tiles[i]`. The indices must be known while tracing."""
    tiles, indices = checked_tiles(tiles), whole_numbers("indices", indices)
    array = _put(arr).array if isinstance(arr, TileShardedArray) else as_array(arr)
    if len(indices) != len(tiles):
        raise Error(f"tile_gather needs one index a tile: got {len(indices)} for {len(tiles)}.")
    entries = array.shape[0] if array.ndim else 0
    for index in indices:
        if not 0 <= index < entries:
            raise Error(f"tile_gather: an array of shape {array.shape} has no entry {index}.")
    (gathered,) = as_op(
        "tile_gather",
        lambda x: [x[np.array(indices)]],
        [to_ir(array)],
        indices=indices,
        tiles=tiles,
    )
    return TileShardedArray(retyped(gathered, array.dtype), tiles)


def tile_data_barrier(*args: TileShardedArray) -> Any:
    """The arguments, none of which can be used until all have been computed.

    One argument comes back by itself, and several as a tuple.
    """
    check_sharded("tile_data_barrier", args)
    after = tuple(_put(x, [other for other in args if other is not x]) for x in args)
    return after if len(after) > 1 else after[0]


def ipu_cycle_count(*args: TileShardedArray) -> tuple[TileShardedArray, ...]:
    """The arguments, and then the modelled cycle count at the moment they are all ready.

    The count lies on the first argument's tiles, as two uint32 a tile: the low word, then the high.
    Subtract two counts to time the work between them. Only `ipusim.jit` and its kin model time.
    """
    check_sharded("ipu_cycle_count", args)
    tiles, spec = args[0].tiles, Spec((len(args[0]), 2), np.dtype(np.uint32))

    def without_a_model(*_: jax.Array) -> list[jax.Array]:
        message = "ipu_cycle_count gives zeros outside ipusim.jit, and directly under jax.vmap."
        warnings.warn(message, IpusimWarning, stacklevel=2)
        return [jnp.zeros(*spec)]

    # `as_op` would call the function to learn its result's shape, and so always warn.
    (words,) = MARKED_OP.bind(
        *(jax.lax.stop_gradient(to_ir(_put(x).array)) for x in args),
        kind="tile_clock",
        function=without_a_model,
        results=(spec,),
        attrs=(("tiles", tiles),),
    )
    count = TileShardedArray(words, tiles)
    return (*(_put(x, [count]) for x in args), count)


def _put(x: TileShardedArray, awaited: Sequence[TileShardedArray] = ()) -> TileShardedArray:
    operands = [to_ir(as_array(operand)) for operand in (x, *awaited)]
    (array,) = as_op("tile_put", lambda first, *_: [first], operands, tiles=x.tiles)
    return TileShardedArray(retyped(array, x.dtype), x.tiles)


def _known(data: Any) -> np.ndarray:
    if any(map(compat.is_tracer, jax.tree.leaves(data))):
        raise Error(
            "A tile constant needs data that is known while tracing, such as a NumPy array. "
            "For a computed value, use tile_put_sharded or tile_put_replicated."
        )
    with jax.ensure_compile_time_eval():
        return np.asarray(as_array(data))
