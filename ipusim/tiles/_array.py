"""An array whose leading axis runs over tiles."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipusim.ir.errors import Error
from ipusim.lowering.tiles.targets import MAX_TILES
from ipusim.lowering.xla import compat


@dataclass(frozen=True, eq=False, init=False)
class TileShardedArray:
    """`array[i]` lives on tile `tiles[i]`. It is a pytree whose one leaf is `array`.

    Making one moves nothing; `tile_put_sharded` does. Tiles may repeat.
    """

    array: Any
    tiles: tuple[int, ...]

    def __init__(self, array: Any, tiles: Iterable[int]) -> None:
        tiles = checked_tiles(tiles)
        array = array if hasattr(array, "shape") else as_array(array)
        if array.shape[:1] != (len(tiles),):
            raise Error(
                f"Axis 0 needs one entry for each of the {len(tiles)} tiles, but the array has "
                f"shape {array.shape}. Reshape it, or copy it whole with tile_put_replicated."
            )
        object.__setattr__(self, "array", array)
        object.__setattr__(self, "tiles", tiles)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def size(self) -> int:
        return self.array.size

    @property
    def num_tiles(self) -> int:
        return len(self.tiles)

    @property
    def tile_aval(self) -> jax.ShapeDtypeStruct:
        """The shape and type of one tile's entry."""
        return jax.ShapeDtypeStruct(self.shape[1:], self.dtype)

    @property
    def tile_shape(self) -> tuple[int, ...]:
        return self.shape[1:]

    @property
    def aval(self) -> jax.ShapeDtypeStruct:
        """The shape and type of the whole array."""
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    @property
    def device_array(self) -> Any:
        return self.array

    @classmethod
    def concatenate(cls, arrays: Sequence["TileShardedArray"]) -> "TileShardedArray":
        """The entries of all the arrays in turn, each with the tile that it had."""
        check_sharded("concatenate", arrays)
        tiles = [tile for x in arrays for tile in x.tiles]
        return cls(jnp.concatenate([x.array for x in arrays]), tiles)

    def tile_reshape(self, shape: Sequence[int]) -> "TileShardedArray":
        """Give each entry this shape."""
        return self.reshape(len(self), *shape)

    def reshape(self, *shape: Any) -> "TileShardedArray":
        """The shape includes the tile axis, whose length cannot change."""
        return TileShardedArray(self.array.reshape(*shape), self.tiles)

    def squeeze(self) -> "TileShardedArray":
        """Drop the axes of length one, apart from the tile axis."""
        return self.reshape(len(self), *(size for size in self.shape[1:] if size != 1))

    def __getitem__(self, key: Any) -> "TileShardedArray":
        """An integer or slice picks tiles, and keeps the tile axis. The rest index each entry."""
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        if first is Ellipsis:
            first, rest = slice(None), [Ellipsis, *rest]
        elif isinstance(first, int | np.integer):
            index = range(len(self))[first]
            first = slice(index, index + 1)
        elif not isinstance(first, slice):
            raise Error(
                f"The tile axis takes an integer or a slice, not {first!r}. "
                "To pick entries by a list, use tile_gather."
            )
        from ipusim.tiles._map import index_on_tiles  # which is built on this class

        return index_on_tiles(self, first, tuple(rest))

    def __len__(self) -> int:
        return len(self.tiles)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array, dtype, copy=copy)

    def block_until_ready(self) -> "TileShardedArray":
        jax.block_until_ready(self.array)
        return self


def _rebuild(tiles: tuple[int, ...], leaves: Iterable[Any]) -> TileShardedArray:
    """Unchecked, since JAX rebuilds pytrees round placeholders and round stacked arrays."""
    sharded = object.__new__(TileShardedArray)
    object.__setattr__(sharded, "array", *leaves)
    object.__setattr__(sharded, "tiles", tiles)
    return sharded


jax.tree_util.register_pytree_with_keys(
    TileShardedArray, lambda x: ([(jax.tree_util.GetAttrKey("array"), x.array)], x.tiles), _rebuild
)


def as_array(value: Any) -> jax.Array:
    """A JAX array with a definite type, which a Python scalar does not have."""
    value = value.array if isinstance(value, TileShardedArray) else value
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise Error(f"Tiles hold arrays, and this is ragged or not numeric: {error}") from None
    return array.astype(array.dtype) if array.weak_type else array


def retyped(array: jax.Array, dtype: Any) -> jax.Array:
    """Ops hold a typed PRNG key as its plain words. This makes it a key again."""
    return compat.wrap_key(array, dtype) if compat.is_key(dtype) else array


def whole_numbers(what: str, values: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise Error(
            f"`{what}` must be a sequence of integers that is known while tracing, not {values!r}."
        ) from None


def checked_tiles(tiles: Iterable[int]) -> tuple[int, ...]:
    """Whether the target has them is checked once the program is compiled for one."""
    numbers = whole_numbers("tiles", tiles)
    if not numbers:
        raise Error("`tiles` is empty. Name at least one tile.")
    for tile in (min(numbers), max(numbers)):
        if not 0 <= tile < MAX_TILES:
            raise Error(f"No target has a tile {tile}. Tiles are numbered from 0.")
    return numbers


def check_sharded(caller: str, arguments: Sequence[Any]) -> None:
    if not arguments:
        raise Error(f"{caller} needs at least one TileShardedArray.")
    for position, x in enumerate(arguments):
        if not isinstance(x, TileShardedArray):
            raise Error(
                f"{caller} takes TileShardedArrays, but operand {position} is of type "
                f"{type(x).__name__}. Place it with tile_put_sharded or tile_put_replicated."
            )
        TileShardedArray(x.array, x.tiles)  # It may have been stacked or sliced as a pytree.
