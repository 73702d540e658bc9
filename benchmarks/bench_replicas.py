"""Replicas on devices of their own, beside a hand-written jax.pmap step."""

import jax
import jax.numpy as jnp
import optax

import ipusim
from benchmarks.harness import compare
from benchmarks.models import workloads

OPTIMIZER = optax.sgd(0.01)


def chained(step, state):
    """Each call starts from the last one's state, which then already lies on the devices."""

    def call():
        nonlocal state
        state, loss = step(state)
        return state, loss

    return call


def measure(name, replicas, loss_fn, params, batch):
    def by_hand(params, batch):
        loss, gradients = jax.lax.pmean(jax.value_and_grad(loss_fn)(params, batch), "i")
        return optax.apply_updates(
            params, OPTIMIZER.update(gradients, OPTIMIZER.init(params))[0]
        ), loss

    def mapped(pmap):
        step = pmap(by_hand, "i")
        copies = jax.tree.map(lambda w: jnp.stack([w] * replicas), params)
        parts = jax.tree.map(lambda x: x.reshape(replicas, -1, *x.shape[1:]), batch)
        return chained(lambda params: step(params, parts), copies)

    trainer = ipusim.Trainer(loss_fn, OPTIMIZER, options=ipusim.Options(replicas=replicas))
    training = chained(lambda state: trainer.step(state, batch), trainer.init(params))
    peer = mapped(jax.pmap)
    compare(f"Trainer, {name}, {replicas} replicas", training, "jax.pmap", peer, 1.15)
    compare(
        f"ipusim.pmap, {name}, {replicas} replicas", mapped(ipusim.pmap), "jax.pmap", peer, 1.15
    )


if __name__ == "__main__":
    ipusim.hosts.use_cpu_devices(64)
    for replicas in (4, 64):
        measure("MLP", replicas, *workloads.mlp(32 * replicas))
        measure("transformer", replicas, *workloads.transformer(2 * replicas, 32))
