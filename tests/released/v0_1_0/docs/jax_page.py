import jax
import jax.numpy as jnp

import ipusim


@ipusim.jit(target="bow", static_argnames="layers")
def network(w, x, layers):
    for _ in range(layers):
        x = jax.nn.relu(x @ w)
    return x


w, x = jnp.eye(64), jnp.ones((8, 64))
assert network(w, x, layers=2).sum() == 512
print(network.ir(w, x, layers=2))

large = jax.ShapeDtypeStruct((16384, 16384), "float32")  # shapes are enough for a report
assert not network.report(large, large, layers=1).fits


spread = ipusim.jit(lambda w, x: x @ w, options=ipusim.Options(replicas=4), batch_argnums=1)
assert spread(w, jnp.ones((64, 64))).shape == (64, 64)
