"""Heat spreading round a ring, with a stretch of the ring on each tile.

Every step, each tile fetches one cell from either neighbour and then updates its own cells. More
tiles shorten the update but not the exchanges, so the speed-up levels off.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

import ipusim
from ipusim.tiles import custom_vertex, ipu_cycle_count, tile_gather, tile_map, tile_put_sharded

CELLS, STEPS, RATE = 32_768, 20, 0.25


# Say that a hand-written kernel takes 200 cycles to start, and then two for each cell.
@custom_vertex(cycles=lambda left, cells, right: 200 + 2 * cells.size)
def diffuse(left, cells, right):
    row = jnp.concatenate([left, cells, right])
    return cells + RATE * (row[:-2] - 2 * cells + row[2:])


@ipusim.jit(static_argnums=1)
def simulate(heat, tile_count):
    tiles = np.arange(tile_count)

    def step(cells, _):
        left = tile_gather(cells[:, -1:], np.roll(tiles, 1), tiles)
        right = tile_gather(cells[:, :1], np.roll(tiles, -1), tiles)
        return tile_map(diffuse, left, cells, right), None

    cells, start = ipu_cycle_count(tile_put_sharded(heat.reshape(tile_count, -1), tiles))
    cells, end = ipu_cycle_count(lax.scan(step, cells, length=STEPS)[0])
    return cells.array.ravel(), (end.array - start.array)[0, 0]


def main():
    heat = expected = np.random.default_rng(0).random(CELLS, np.float32)
    for _ in range(STEPS):
        expected = expected + RATE * (np.roll(expected, 1) - 2 * expected + np.roll(expected, -1))
    print("tiles  modelled cycles a step  fullest tile, bytes")
    for tile_count in (4, 64, 1024):
        result, cycles = simulate(heat, tile_count)
        np.testing.assert_allclose(result, expected, atol=1e-5)
        peak = simulate.report(heat, tile_count).peak_tile_bytes
        print(f"{tile_count:5}  {int(cycles) // STEPS:22,}  {peak:19,}")


if __name__ == "__main__":
    main()
