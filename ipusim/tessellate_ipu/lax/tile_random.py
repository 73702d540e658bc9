"""Each tile's random number generator.

Its seeds outlive a program, so the host keeps them, and a program fetches them by a callback.
The numbers come from JAX's Threefry, and are not those of hardware.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from numpy.typing import DTypeLike

from ipusim.ir.errors import Error
from ipusim.tessellate_ipu import _chip
from ipusim.tessellate_ipu._primitives import Kernel
from ipusim.tessellate_ipu.core import TileShardedArray, tile_map, tile_put_sharded
from ipusim.tiles import custom_vertex
from ipusim.tiles._array import check_sharded, checked_tiles

_WORDS = 4  # of one worker's seed
# Guesses: an instruction of a tile gives 64 bits, and a second one scales and stores them.
_START_CYCLES, _BYTES_A_CYCLE = 100, 4

_seeds: dict[tuple[int, int], np.ndarray] = {}  # by tile and number of workers


def get_ipu_num_worker_contexts() -> int:
    return _chip.current().workers


def tile_get_hw_seeds(tiles: Iterable[int]) -> TileShardedArray:
    """Four uint32 for each worker of each tile."""
    tiles, workers = checked_tiles(tiles), get_ipu_num_worker_contexts()
    return _fetch(lambda tile: _seeds_of(tile, workers), tiles, (workers, _WORDS))


def tile_set_hw_seeds(seeds: TileShardedArray) -> TileShardedArray:
    """Seed the tiles that `seeds` lies on, and return it. Equal seeds give equal draws."""
    check_sharded("tile_set_hw_seeds", [seeds])
    tiles, workers = seeds.tiles, get_ipu_num_worker_contexts()
    if seeds.tile_shape != (workers, _WORDS) or seeds.dtype != np.uint32:
        raise Error(
            f"A tile's seeds are uint32 of shape {(workers, _WORDS)}, "
            f"not {seeds.dtype} of shape {seeds.tile_shape}."
        )

    def store(words: Any) -> np.ndarray:
        words = np.array(words)
        _seeds.update(((tile, workers), entry) for tile, entry in zip(tiles, words, strict=True))
        return words

    result = jax.ShapeDtypeStruct(seeds.shape, np.uint32)
    return tile_put_sharded(io_callback(store, result, seeds.array, ordered=True), tiles)


def tile_random_uniform(
    tiles: Iterable[int], size: int, dtype: DTypeLike, offset: float = 0.0, scale: float = 1.0
) -> TileShardedArray:
    """`size` values a tile: floats within `scale / 2` of `offset`, or `scale` integers from it."""
    dtype = np.dtype(dtype)

    def uniform(key: jax.Array) -> jax.Array:
        if jnp.issubdtype(dtype, jnp.integer):
            return jax.random.randint(key, (size,), int(offset), int(offset + scale), dtype)
        return offset + scale * jax.random.uniform(key, (size,), np.float32, -0.5, 0.5)

    if jnp.issubdtype(dtype, jnp.integer) and scale < 1:
        raise Error(f"For integers, `scale` is how many values can be drawn, so not {scale}.")
    return _draw(uniform, tiles, size, dtype)


def tile_random_normal(
    tiles: Iterable[int], size: int, dtype: DTypeLike, mean: float = 0.0, stddev: float = 1.0
) -> TileShardedArray:
    """`size` normally distributed floats on each tile."""

    def normal(key: jax.Array) -> jax.Array:
        return mean + stddev * jax.random.normal(key, (size,), np.float32)

    if not jnp.issubdtype(np.dtype(dtype), jnp.floating):
        raise Error(f"tile_random_normal draws floats, not {np.dtype(dtype)}.")
    return _draw(normal, tiles, size, np.dtype(dtype))


def _draw(
    sample: Callable[[jax.Array], jax.Array], tiles: Iterable[int], size: int, dtype: np.dtype[Any]
) -> TileShardedArray:
    workers = get_ipu_num_worker_contexts()

    def next_key(tile: int) -> np.ndarray:
        words = _stirred(_seeds_of(tile, workers), workers * _WORDS + 2)
        _seeds[tile, workers] = words[2:].reshape(workers, _WORDS)
        return words[:2]

    def on_tile(words: jax.Array) -> jax.Array:
        return sample(jax.random.wrap_key_data(words, impl="threefry2x32")).astype(dtype)

    cycles = _START_CYCLES + size * dtype.itemsize / _BYTES_A_CYCLE
    vertex = custom_vertex(Kernel(f"random_{sample.__name__}", on_tile), cycles=cycles)
    return tile_map(vertex, _fetch(next_key, checked_tiles(tiles), (2,)))


def _fetch(
    read: Callable[[int], np.ndarray], tiles: tuple[int, ...], shape: tuple[int, ...]
) -> TileShardedArray:
    result = jax.ShapeDtypeStruct((len(tiles), *shape), np.uint32)
    words = io_callback(lambda: np.stack([read(tile) for tile in tiles]), result, ordered=True)
    return tile_put_sharded(words, tiles)


def _seeds_of(tile: int, workers: int) -> np.ndarray:
    if (tile, workers) not in _seeds:
        _seeds[tile, workers] = _stirred(tile, workers * _WORDS).reshape(workers, _WORDS)
    return _seeds[tile, workers]


def _stirred(entropy: Any, count: int) -> np.ndarray:
    return np.random.SeedSequence(np.ravel(entropy).tolist()).generate_state(count)
