"""A first look: a small Flax transformer learns to reverse sequences on the emulator."""

import flax.linen as nn
import jax
import numpy as np
import optax

import ipusim
from ipusim._core.options import Options
from ipusim._report import Report
from ipusim.lowering.tiles.targets import Target

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS, BATCH = 16, 12, 64, 4, 2, 32
_LINES_OF_PROGRESS = 6


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + nn.MultiHeadDotProductAttention(HEADS, name="attention")(nn.LayerNorm()(x))
        hidden = nn.gelu(nn.Dense(2 * WIDTH, name="up")(nn.LayerNorm()(x)))
        return x + nn.Dense(WIDTH, name="down")(hidden)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        x = x + self.param("positions", nn.initializers.normal(), (LENGTH, WIDTH))
        for _ in range(LAYERS):
            x = Block()(x)
        return nn.Dense(VOCABULARY, name="logits")(nn.LayerNorm()(x))


def reversal_loss(params: optax.Params, tokens: jax.Array) -> jax.Array:
    logits = Transformer().apply(params, tokens)  # type: ignore[arg-type]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, ::-1]).mean()


def train(steps: int, target: Target, options: Options) -> Report:
    generator = np.random.default_rng(0)
    parts = options.replicas * options.accumulation * options.device_iterations
    size = -(-BATCH // parts) * parts

    def batch() -> np.ndarray:
        return generator.integers(VOCABULARY, size=(size, LENGTH), dtype=np.int32)

    def initial(path: tuple[object, ...], like: jax.ShapeDtypeStruct) -> np.ndarray:
        # Drawn with NumPy, since compiling Flax's initialisers takes as long as the training.
        name = jax.tree_util.keystr(path[-1:], simple=True)  # type: ignore[arg-type]
        if name in ("scale", "bias"):
            return np.full(like.shape, name == "scale", like.dtype)
        return generator.normal(0, WIDTH**-0.5, like.shape).astype(like.dtype)

    shapes = jax.eval_shape(Transformer().init, jax.random.key(0), batch())
    params = jax.tree.map_with_path(initial, shapes)
    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    print(
        f"Training a transformer of {count:,} weights to reverse sequences, on an emulated", end=""
    )
    print(f" {target.name}.", flush=True)

    trainer = ipusim.Trainer(reversal_loss, optax.adam(2e-3), target=target, options=options)
    state = trainer.init(params)
    for step in range(1, steps + 1):
        state, loss = trainer.step(state, batch())
        if step in (1, steps) or step % -(-steps // _LINES_OF_PROGRESS) == 0:
            print(f"  step {step:4}  loss {np.mean(loss):.4f}", flush=True)
    return trainer.report(params, batch())
