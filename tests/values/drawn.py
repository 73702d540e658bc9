"""Programs and stacks of options drawn at random, from what has given wrong values."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.checks import normal
from tests.memory.networks import SEPARABLE, TOKENS, WIDTH

SEEN = []  # the sizes of the arrays that effects were given
OFFLOADABLE = ("weights", "optimizer_state", "accumulators", "activations")


def steps(cell, start, x):
    carry, rows = lax.scan(cell, start, x.swapaxes(0, 1))
    return carry, rows.swapaxes(0, 1)


def unread_carry(w, x):
    """The norm of a padded row has no gradient, and is only logged."""

    def cell(carry, row):
        h = jnp.tanh(carry[0] @ w + row)
        return (h, carry[1] + jnp.linalg.norm(h * 0, axis=-1)), h

    return steps(cell, (x[:, 0] * 0, x[:, 0, 0] * 0), x)[1]


def _with_a_pole(w, x):
    y = jnp.tanh(x @ w)
    return y, jnp.sqrt(y * 0)


def unread_branch(w, x):
    return lax.cond(w[0, 0] > 0, _with_a_pole, lambda w, x: _with_a_pole(w.T, x), w, x)[0]


def unread_inner_loop(w, x):
    def outer(h, _):
        (y, _), _ = lax.scan(lambda c, _: (_with_a_pole(w, c[0]), None), (h, h), length=2)
        return y + h, jnp.log(y * 0)

    return lax.scan(outer, x, length=2)[0] / 2


def masked_rows(w, x):
    """The first token attends to nothing."""
    allowed = np.tri(TOKENS, k=-1, dtype=bool)
    scores = jnp.einsum("bqd,bkd->bqk", x @ w, x) / WIDTH
    return x + jnp.einsum("bqk,bkd->bqd", jax.nn.softmax(scores, where=allowed), x)


def unit_rows(w, x):
    """Of which the last is padding."""
    y = (x @ w) * (np.arange(TOKENS) < TOKENS - 1)[:, None].astype(x.dtype)
    squares = (y * y).sum(-1, keepdims=True)
    return jnp.where(squares > 0, y * lax.rsqrt(jnp.where(squares > 0, squares + 0.1, 1)), 0)


def observed(w, x):
    def cell(h, row):
        jax.debug.callback(lambda row: SEEN.append(row.size), row)
        h = jnp.tanh(h @ w + row)
        return h, h

    return steps(cell, x[:, 0] * 0, x)[1]


def observed_branch(w, x):
    return lax.cond(w[0, 0] > 0, observed, lambda w, x: observed(-w, x), w, x)


def noisy(w, x):
    """A draw for each sample, and one for all."""
    own, shared = jax.random.split(jax.random.key(3))
    noise = jax.random.normal(own, (TOKENS, len(x), WIDTH)).swapaxes(0, 1)
    return x @ (w + 0.1 * jax.random.normal(shared, w.shape)) + 0.3 * noise


SINGULAR = {
    "unread_carry": unread_carry,
    "unread_branch": unread_branch,
    "unread_call": lambda w, x: jax.jit(_with_a_pole)(w, x)[0],
    "unread_checkpoint": lambda w, x: jax.checkpoint(_with_a_pole)(w, x)[0],
    "unread_inner_loop": unread_inner_loop,
    "masked_rows": masked_rows,
    "unit_rows": unit_rows,
}
OBSERVED = {"observed": observed, "observed_branch": observed_branch}
SMOOTH = {
    "noisy": noisy,
    "memory": lambda w, x: jax.nn.softmax(x @ w.T) @ w,
    "stacked": lambda w, x: lax.scan(lambda h, row: (h + jnp.sin(h * row) / 4, None), x, w)[0],
    **{
        name: SEPARABLE[name]
        for name in ("dense", "layer_norm", "attention", "dropout", "recurrent", "checkpoint")
    },
}
# Where rounding picks another side of a kink, 16 bits and 32 differ by more than rounding.
KINKED = {name: SEPARABLE[name] for name in ("looked_up", "scanned_layers", "time_major")}
LAYERS = SINGULAR | OBSERVED | SMOOTH | KINKED


@dataclasses.dataclass(frozen=True)
class Drawn:
    seed: int
    layers: tuple[str, ...]
    dtype: str
    samples: int
    trains: bool

    def arguments(self):
        """Weights and samples. The samples have a mean, so that their gradients add up."""
        weights = [normal(WIDTH, WIDTH, seed=self.seed + n) / 3 for n in range(len(self.layers))]
        x = 0.5 + normal(self.samples, TOKENS, WIDTH, seed=self.seed + 9) / 2
        return jax.tree.map(lambda a: jnp.asarray(a, self.dtype), (weights, x))

    def forward(self, weights, x):
        for name, w in zip(self.layers, weights, strict=True):
            x = LAYERS[name](w, x).astype(x.dtype)
        return x

    def loss(self, weights, x):
        return jnp.square(self.forward(weights, x).astype(np.float32) + 2).mean()

    @property
    def elements_observed(self):
        return sum(name in OBSERVED for name in self.layers) * self.samples * TOKENS * WIDTH


def program(seed):
    draw = random.Random(seed)
    dtype, trains = draw.choice(["float32", "float32", "float16", "bfloat16"]), seed % 3 > 0
    is_long = trains and dtype != "float32" and draw.random() < 0.6
    names = [
        name
        for name in LAYERS
        if not (name in KINKED and dtype != "float32") and not (name in OBSERVED and is_long)
    ]
    # A short batch is as long as every weight.
    layers = "dense", *draw.choices(names, k=draw.randint(1, 2))
    return Drawn(seed, layers, dtype, 1024 if is_long else WIDTH, trains)


def options(drawn, seed):
    draw = random.Random(f"{drawn.seed} {seed}")
    replicas = draw.choice([1, 1, 2, 4])
    most = drawn.samples // replicas
    accumulation = draw.choice([most, most // 2, max(1, most // 4)])
    chosen = {"replicas": replicas, "accumulation": accumulation}
    if not drawn.trains and accumulation > 1 and draw.random() < 0.3:
        chosen |= {"accumulation": accumulation // 2, "device_iterations": 2}
    elif draw.random() < 0.3:
        chosen |= {"ipus_per_replica": 2, "pipeline": accumulation > 1 and draw.random() < 0.6}
    extras = {
        "offload": tuple(draw.sample(OFFLOADABLE, draw.randint(1, 4))),
        "recompute": draw.choice(["auto", "pipeline", "all"]),
        "batch_serialization": min(2, most // accumulation),
        "batch_serialization_context": "forward",
        "shard_method": draw.choice(["static", "dynamic"]),
        "matmul_serialization": (draw.choice(["output_channels", "reducing_dim"]), 2),
        "shard_optimizer_state": drawn.trains and replicas > 1,
        "merge_collectives": True,
        "merge_updates": "all",
        "outline": False,
        "patterns": draw.choice(["none", "all"]),
    }
    return chosen | {name: value for name, value in extras.items() if draw.random() < 0.25}
