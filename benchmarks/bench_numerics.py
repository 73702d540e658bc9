"""What stochastic rounding adds to a float16 training step."""

import jax
import jax.numpy as jnp
import optax

import ipusim
from benchmarks import harness
from benchmarks.models import layers
from benchmarks.models.gpt import Gpt


def mlp():
    def loss(params, x):
        for layer in params:
            x = jax.nn.relu(layers.dense(layer, x))
        return jnp.mean(jnp.square(x.astype(jnp.float32)))

    params = [layers.dense_params(1024, 1024, jnp.float16)] * 3
    return loss, params, jax.ShapeDtypeStruct((256, 1024), jnp.float16)


def transformer():
    model = Gpt(depth=2, sequence=128, dtype=jnp.float16)
    return model.loss, model.params(), model.batch(8)


def stepper(loss, params, batch, **options):
    trainer = ipusim.Trainer(loss, optax.sgd(1e-3), options=ipusim.Options(**options))
    state, batch = (
        trainer.init(layers.random_like(params)),
        jax.device_put(layers.random_like(batch)),
    )

    def step():
        nonlocal state
        state, value = trainer.step(state, batch)
        return state, value

    return step


def main():
    for name, model in (("MLP", mlp()), ("transformer", transformer())):
        stochastic = stepper(*model, numerics="ipu", stochastic_rounding=True)
        label = f"stochastic rounding, float16 {name} step"
        harness.compare(label, stochastic, "to nearest", stepper(*model, numerics="ipu"), 1.3)
        harness.compare(label, stochastic, "host numerics", stepper(*model), 1.3)


if __name__ == "__main__":
    main()
