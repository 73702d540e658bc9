"""ipusim.jit beside jax.jit: training steps, their first calls, and the cost of a call itself."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ipusim
from benchmarks.harness import compare, seconds, show
from benchmarks.models import workloads

STEPS = {
    "MLP": (workloads.mlp, 1.05),
    "Convolutional": (workloads.conv_net, 1.05),
    "Transformer": (workloads.transformer, 1.0),
    "Channels-first convolutional": (workloads.channels_first_net, 0.9),
}


def training_step(name, workload, limit):
    loss_fn, params, batch = workload()
    optimizer = optax.adamw(1e-3)
    arguments = params, optimizer.init(params), batch
    ours, theirs = (jit(workloads.optax_step(loss_fn, optimizer)) for jit in (ipusim.jit, jax.jit))
    # ipusim goes first, so that it is the one to pay for filling JAX's caches.
    own, peer = seconds(lambda: ours(*arguments)), seconds(lambda: theirs(*arguments))
    detail = f"{own:.2f} s; jax.jit {peer:.2f} s"
    show(
        f"{name} first call with report, over 1.5 x jax.jit + 1 s",
        own / (1.5 * peer + 1),
        1,
        "x",
        detail,
    )
    results = (jax.tree.leaves(step(*arguments)[1:]) for step in (ours, theirs))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)
    compare(
        f"{name} training step",
        lambda: ours(*arguments),
        "jax.jit",
        lambda: theirs(*arguments),
        limit,
        21,
    )


def tiny_call():
    x = jnp.ones(4)

    def thousand_calls(jit):
        function = jit(lambda x: x + 1)
        return lambda: [function(x) for _ in range(1000)][-1]

    compare(
        "1,000 calls of a tiny function",
        thousand_calls(ipusim.jit),
        "jax.jit",
        thousand_calls(jax.jit),
        1.5,
    )


if __name__ == "__main__":
    for name, (workload, limit) in STEPS.items():
        training_step(name, workload, limit)
    tiny_call()
