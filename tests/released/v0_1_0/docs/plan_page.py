import jax
import jax.numpy as jnp
import optax
import ipusim


def loss_fn(params, x):
    for weights in params:
        x = jnp.tanh(x @ weights)
    return jnp.mean(x**2)


params = [jax.ShapeDtypeStruct((2048, 2048), jnp.float32)] * 3
batch = jax.ShapeDtypeStruct((65536, 2048), jnp.float32)
plans = ipusim.plan(loss_fn, optax.adam(1e-3), params, batch, target="bow", ipus=4, trials=12)
print(plans)

trainer = ipusim.Trainer(loss_fn, optax.adam(1e-3), target="bow", options=plans[0].options)
assert trainer.report(params, batch) == plans[0].report
