import dataclasses
import jax.numpy as jnp
import numpy as np
import ipusim

small = dataclasses.replace(ipusim.target("gc200"), tiles=4)
x = np.random.default_rng(0).random((8, 4096)).astype(np.float16)
exact = x.astype(float) @ x.T.astype(float)

for partials in ("float32", "float16"):
    options = ipusim.Options(execution="tiled", partials=partials)
    product = ipusim.jit(lambda x: x @ x.T, target=small, options=options)(x)
    print(partials, abs(np.asarray(product) / exact - 1).max())


from ipusim.tiles import plan_reduction

plan = plan_reduction((16, 256, 8, 4), "float16", axes=(1, 3), op="square_add")
print(plan.cycles, plan.vertices[0])
assert (plan.run(np.ones(plan.shape, np.float16)) == 1024).all()


from jax import lax
from ipusim.tiles import ipu_cycle_count, tile_gather, tile_map, tile_put_sharded

tiles = (0, 7, 900)


@ipusim.jit
def add_neighbours(x):
    x = tile_put_sharded(x, tiles)
    neighbours = tile_gather(x, (1, 2, 0), tiles)
    x, neighbours, start = ipu_cycle_count(x, neighbours)
    total, end = ipu_cycle_count(tile_map(lax.add_p, x, neighbours))
    return total, (end.array - start.array)[:, 0]


data = np.ones((3, 1024), np.float32)
total, cycles = add_neighbours(data)
print(total.tiles, cycles)
assert add_neighbours.report(data).ipus[0].tile_bytes[900] > 8192


from ipusim.tiles import custom_vertex


@custom_vertex(cycles=lambda x, scale: 100 + 3 * x.size)
def scaled_tanh(x, scale):
    return scale * jnp.tanh(x)


print(ipusim.jit(lambda x: tile_map(scaled_tanh, x, scale=2.0)).report(total).cycles)
