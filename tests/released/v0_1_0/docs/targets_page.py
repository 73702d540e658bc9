import dataclasses

import jax
import jax.numpy as jnp

import ipusim

small = dataclasses.replace(ipusim.target("bow"), name="small", tiles=64)
x = jax.ShapeDtypeStruct((512, 512), jnp.float16)
print(ipusim.jit(jnp.matmul, target=small).report(x, x).cycles)


from pathlib import Path

Path("wide.toml").write_text("""
version = 1
base = "bow"
tiles = 2944
bytes_per_tile = 319_488
""")
print(ipusim.jit(jnp.matmul, target="wide.toml").report(x, x).fits)
