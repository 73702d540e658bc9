import ipusim

ipusim.hosts.use_cpu_devices(4)  # optional, and only before JAX computes anything

import jax
import jax.numpy as jnp

centre = ipusim.pmap(lambda x: x - jax.lax.pmean(x, "i"), "i")
x = jnp.arange(64.0)
assert centre(x)[0] == -31.5
print(centre.report(x))


import optax


def peak(**options):
    loss = lambda w, x: (x @ w).mean()
    trainer = ipusim.Trainer(loss, optax.adam(0.1), options=ipusim.Options(replicas=8, **options))
    return trainer.report(jnp.zeros((2048, 2048)), jnp.zeros((8, 2048))).peak_tile_bytes


assert peak(shard_optimizer_state=True) < peak()
