"""A Llama-style decoder in Flax NNX. It trains small, split over eight IPUs, and then plans large.

Nothing in the model speaks of IPUs or of shardings.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import ipusim


class Size(NamedTuple):
    width: int
    depth: int
    heads: int
    kv_heads: int
    hidden: int
    vocabulary: int
    sequence: int
    dtype: str


SMALL = Size(32, 4, 4, 2, 64, 16, 8, "float32")
LARGE = Size(2048, 24, 32, 8, 5632, 32_000, 1024, "float16")  # 1.2 billion weights


def rotated(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def linear(inputs, outputs, size, rngs):
    return nnx.Linear(inputs, outputs, use_bias=False, param_dtype=size.dtype, rngs=rngs)


def norm(size, rngs):
    return nnx.RMSNorm(size.width, param_dtype=size.dtype, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, size, rngs):
        self.head_width, self.group = size.width // size.heads, size.heads // size.kv_heads
        self.before_attention, self.before_mlp = norm(size, rngs), norm(size, rngs)
        self.q = linear(size.width, size.width, size, rngs)
        self.k = linear(size.width, size.width // self.group, size, rngs)
        self.v = linear(size.width, size.width // self.group, size, rngs)
        self.out = linear(size.width, size.width, size, rngs)
        self.gate = linear(size.width, size.hidden, size, rngs)
        self.up = linear(size.width, size.hidden, size, rngs)
        self.down = linear(size.hidden, size.width, size, rngs)

    def __call__(self, x):
        y = self.before_attention(x)
        q, k, v = (
            f(y).reshape(*x.shape[:2], -1, self.head_width) for f in (self.q, self.k, self.v)
        )
        k, v = jnp.repeat(rotated(k), self.group, 2), jnp.repeat(v, self.group, 2)
        scores = jnp.einsum("bqhc,bkhc->bhqk", rotated(q), k) * self.head_width**-0.5
        positions = jnp.arange(x.shape[1])
        weights = jax.nn.softmax(jnp.where(positions[:, None] >= positions, scores, -1e4))
        x = x + self.out(jnp.einsum("bhqk,bkhc->bqhc", weights, v).reshape(x.shape))
        y = self.before_mlp(x)
        return x + self.down(jax.nn.silu(self.gate(y)) * self.up(y))


class Decoder(nnx.Module):
    def __init__(self, size, rngs):
        self.tokens = nnx.Embed(size.vocabulary, size.width, param_dtype=size.dtype, rngs=rngs)
        keys = jax.random.split(rngs.params(), size.depth)
        self.blocks = nnx.vmap(lambda key: Block(size, nnx.Rngs(key)))(keys)
        self.norm = norm(size, rngs)
        self.head = linear(size.width, size.vocabulary, size, rngs)

    def __call__(self, tokens):
        structure, stacked = nnx.split(self.blocks)

        @jax.checkpoint
        def layer(x, weights):
            return nnx.merge(structure, weights)(x), None

        return self.head(self.norm(jax.lax.scan(layer, self.tokens(tokens), stacked)[0]))


def loss_and_params(model):
    structure, params = nnx.split(model)

    def loss_fn(params, tokens):
        logits = nnx.merge(structure, params)(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return loss_fn, params


def train(steps=30):
    """The language counts upwards, so each token follows from the one before."""
    loss_fn, params = loss_and_params(Decoder(SMALL, nnx.Rngs(0)))
    options = ipusim.Options(
        replicas=2,
        shard_weights=True,
        tensor_parallel=2,
        ipus_per_replica=2,
        pipeline=True,
        accumulation=4,
    )
    trainer = ipusim.Trainer(loss_fn, optax.adam(0.01), target="bow-pod16", options=options)
    state, rng = trainer.init(params), np.random.default_rng(0)
    for step in range(steps):
        tokens = rng.integers(0, SMALL.vocabulary, (16, 1)) + np.arange(SMALL.sequence + 1)
        state, loss = trainer.step(state, jnp.int32(tokens % SMALL.vocabulary))
        if step % 10 == 0:
            print(f"step {step:2}  loss {loss:.3f}")
    return float(loss)


def plan(size=LARGE, batch=256, trials=None):
    """From shapes alone: no weight is ever made."""
    loss_fn, params = loss_and_params(nnx.eval_shape(lambda: Decoder(size, nnx.Rngs(0))))
    tokens = jax.ShapeDtypeStruct((batch, size.sequence + 1), "int32")
    optimizer = ipusim.optimizers.AdamW(1e-4)
    return ipusim.plan(loss_fn, optimizer, params, tokens, target="bow-pod16", trials=trials)[0]


if __name__ == "__main__":
    print(f"final loss {train():.3f}")
    best = plan()
    print(best.options, best.report, sep="\n")
