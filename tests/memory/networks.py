"""Small networks drawn at random, and helpers to look at what the passes made of them."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import ipusim
from ipusim.ir.views import is_view, view_bases
from tests.checks import normal

BATCH, TOKENS, WIDTH = 4, 6, 8


def options(**fields):
    return ipusim.Options(verify_passes=True, when_out_of_memory="ignore", **fields)


def ops_of(program, kind=None, **settings):
    return [
        op
        for op in program.ops()
        if kind in (None, op.kind)
        and all(getattr(op.settings, name) == value for name, value in settings.items())
    ]


def trainer(loss, **fields):
    return ipusim.Trainer(loss, optax.sgd(1.0), options=options(**fields))


def trained(loss, params, batch, **fields):
    """The loss and the gradients from the IR's own autodiff, and the program that gave them."""
    t = trainer(loss, **fields)
    state, value = t.step(t.init(params), batch)
    gradients = jax.tree.map(lambda old, new: old - np.asarray(new), params, t.params(state))
    return (value, gradients), t.inspect(params, batch).program


def jitted(loss, params, batch, **fields):
    """The same as `trained`, with JAX's autodiff."""
    f = ipusim.jit(jax.value_and_grad(loss), options=options(**fields))
    return f(params, batch), f.inspect(params, batch).program


def assert_overwrites_are_safe(program):
    for graph in program.graphs():
        bases = view_bases(graph)
        gone = set()
        for op in graph.ops:
            read = [bases.get(x, x) for x in op.inputs]
            assert is_view(op) or gone.isdisjoint(read), f"{op} reads what was overwritten"
            for result, operand in op.in_place:
                assert read.count(read[operand]) == 1 and not read[operand].is_constant
                assert read[operand].nbytes == op.outputs[result].nbytes
                gone.add(read[operand])
        assert gone.isdisjoint(bases.get(x, x) for x in graph.results)


@jax.custom_vjp
def surrogate(x, scale):
    """Its gradients are not those of what it computes."""
    return x * scale


surrogate.defvjp(
    lambda x, scale: (x * scale, x),
    lambda x, g: (jnp.tanh(x) * g, 2 * (g * x).sum((0, 1))),
)


def norm(x, axes):
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + 0.1)


def attention(w, x):
    scores = jnp.einsum("bqd,bkd->bqk", x @ w, x) / WIDTH
    return jnp.einsum("bqk,bkd->bqd", jax.nn.softmax(scores), x)


def time_major(w, x):
    rows = x.transpose(1, 0, 2).reshape(-1, WIDTH)  # the batch is now the inner part of an axis
    return jnp.tanh(rows @ w).reshape(TOKENS, -1, WIDTH).transpose(1, 0, 2)


def dropout(w, x):
    return jnp.where(jax.random.bernoulli(jax.random.key(1), 0.8, x.shape), x / 0.8, 0)


def convolution(w, x, groups=1):
    kernel = jnp.stack([w, w.T, -w])[:, : WIDTH // groups]
    axes = ("NHC", "HIO", "NHC")
    return lax.conv_general_dilated(x, kernel, (1,), "SAME", None, None, axes, groups)


def recurrent(w, x):
    def step(h, row):
        h = jnp.tanh(h @ w + row)
        return h, h

    return lax.scan(step, jnp.zeros((len(x), WIDTH)), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def scanned_layers(w, x, wrap=lambda f: f):
    def layer(h, own):
        weight, key = own
        kept = jax.random.bernoulli(key, 0.9, h.shape)
        return h + jnp.sin(jax.nn.relu(h @ weight)) * kept, None

    keys = jax.random.split(jax.random.key(2), 3)
    return lax.scan(wrap(layer), x, (jnp.stack([w, w.T, -w]), keys))[0]


def looked_up(w, x):
    return x + w[jnp.argmax(x, -1)] + jnp.take_along_axis(x, jnp.argmin(x, -1)[..., None], -1)


def windows(w, x):
    start = jnp.argmax(w[0]) % 3
    patch = lax.dynamic_slice_in_dim(x, start, 2, 1) + lax.dynamic_slice_in_dim(x, start + 1, 2, 1)
    return lax.dynamic_update_slice_in_dim(x, jnp.sin(patch), 3 - start, 1)


def halves(w, x):
    left, right = jnp.split(x, 2, -1)
    shifted = jnp.pad(left[:, ::-1], ((0, 0), (1, 0), (0, 0)))[:, :-1]
    return jnp.concatenate([right * jax.nn.sigmoid(left), shifted], -1)


SEPARABLE = {
    "dense": lambda w, x: jnp.tanh(x @ w + w[0]),
    "relu": lambda w, x: jax.nn.relu(x @ w),
    "residual": lambda w, x: x + jax.nn.gelu(x @ w) @ w.T,
    "layer_norm": lambda w, x: norm(x, -1) * w[1],
    "attention": attention,
    "time_major": time_major,
    "dropout": dropout,
    "convolution": convolution,
    "grouped_convolution": functools.partial(convolution, groups=2),
    "pool": lambda w, x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 1), (1, 1, 1), "SAME"),
    "recurrent": recurrent,
    "scanned_layers": scanned_layers,
    "scanned_checkpoints": functools.partial(scanned_layers, wrap=jax.checkpoint),
    "branch": lambda w, x: lax.cond(w[0, 0] > 0, lambda: jnp.sin(x @ w), lambda: x * w[2]),
    "checkpoint": jax.checkpoint(lambda w, x: jnp.sin(jnp.tanh(x @ w) @ w)),
    "cumulative": lambda w, x: jnp.cumsum(x, 1) / TOKENS,
    "looked_up": looked_up,
    "windows": windows,
    "halves": halves,
    "surrogate": lambda w, x: surrogate(x, w[3]),
}
MIXING = {
    "batch_norm": lambda w, x: norm(x, (0, 1)),
    "rolled": lambda w, x: x + jnp.roll(x, 1, 0),
    "running_sum": lambda w, x: jnp.cumsum(x, 0) / BATCH,
    "contrastive": lambda w, x: x * jnp.tanh(x[:, 0] @ x[:, 1].T).mean(1)[:, None, None],
    "largest": lambda w, x: x - (x @ w).max(0),
}
LAYERS = SEPARABLE | MIXING


def network(names, seed=0):
    """The loss, weights and batch of a network with these layers."""

    def loss(params, batch):
        x = batch["x"]
        for number, (name, w) in enumerate(zip(names, params, strict=True)):
            with jax.named_scope(f"layer_{number}"):
                x = LAYERS[name](w, x)
        return jnp.square(x - batch["y"]).mean()

    params = [normal(WIDTH, WIDTH, seed=seed + n) / 3 for n in range(len(names))]
    batch = {name: normal(BATCH, TOKENS, WIDTH, seed=seed + ord(name)) for name in "xy"}
    return loss, params, batch


def random_network(seed):
    draw = random.Random(seed)
    block = draw.choices(list(LAYERS), k=draw.randint(2, 3))
    return network(["dense", *block * draw.randint(1, 2)], seed)


def random_options(seed):
    draw = random.Random(-seed)
    axis = draw.choice(["input_channels", "reducing_dim", "output_channels"])
    return {
        "recompute": draw.choice(["none", "auto", "norm_only", "pipeline", "all"]),
        "batch_serialization": draw.choice([1, 2, 2, 4]),
        "batch_serialization_context": draw.choice(["backward", "forward"]),
        "shard_method": draw.choice(["loop", "loop", "static", "dynamic"]),
        "matmul_serialization": draw.choice([None, None, (axis, 2)]),
        "outline": draw.random() < 0.7,
        "in_place": draw.random() < 0.8,
    }
