import jax
import jax.numpy as jnp

import ipusim


@ipusim.jit  # was jax.jit
def layer(w, x):
    return jax.nn.relu(x @ w)


w, x = jnp.ones((1024, 1024)), jnp.ones((256, 1024))
y = layer(w, x)  # what jax.jit gives
print(layer.report(w, x))  # memory on the fullest tile, cycles and where they go


import optax


def loss_fn(w, batch):
    return jnp.square(jnp.tanh(batch @ w) - batch).mean()


best, *others = ipusim.plan(loss_fn, optax.adam(1e-3), w, x, target="bow", ipus=2, trials=4)
trainer = ipusim.Trainer(loss_fn, optax.adam(1e-3), target="bow", options=best.options)
state, loss = trainer.step(trainer.init(w), x)
best.report.save("profile.html")
