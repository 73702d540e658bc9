"""Float16 training that stalls under rounding to nearest, and learns under stochastic rounding.

Each update is less than half the gap between a weight and the next float16, so rounding to nearest
throws it away. Stochastic rounding keeps it on average.
"""

import jax.numpy as jnp
import numpy as np

import ipusim
from ipusim.optimizers import SGD

FEATURES, SAMPLES, STEPS = 32, 256, 2000


def loss(weights, batch):
    error = batch["x"] @ weights - batch["y"]
    return jnp.mean(jnp.square(error.astype(np.float32)))


def train(batch, stochastic_rounding):
    options = ipusim.Options(numerics="ipu", stochastic_rounding=stochastic_rounding)
    trainer = ipusim.Trainer(loss, SGD(1e-3), options=options)
    state = trainer.init(np.full(FEATURES, 1.5, np.float16))
    losses = []
    for _ in range(STEPS):
        state, value = trainer.step(state, batch)
        losses.append(float(value))
    return losses[0], losses[-1]


def main():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(SAMPLES, FEATURES))
    solution = 1.5 + rng.uniform(-0.15, 0.15, FEATURES)
    batch = {"x": x.astype(np.float16), "y": (x @ solution).astype(np.float16)}
    results = {"nearest": train(batch, False), "stochastic": train(batch, True)}
    for name, (first, last) in results.items():
        print(f"{name:>10} rounding: the loss goes from {first:.4f} to {last:.4f}")
    return results


if __name__ == "__main__":
    main()
