"""Ways in which people write each library op. Each takes a tensor, two vectors and a key."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import lax

GROUPS = 4


def _softmax_by_division(x):
    e = jnp.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def _softmax_by_reciprocal(x):
    e = jnp.exp(x - lax.stop_gradient(x.max(-1))[..., None])
    return e * (1 / e.sum(-1))[..., None]


def _log_softmax(x):
    shifted = x - lax.stop_gradient(x.max(-1, keepdims=True))
    return shifted - jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))


def _gelu(x):
    return 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3.0)))


UNARY = {
    "relu": [
        jax.nn.relu,
        lambda x: jnp.maximum(x, 0),
        lambda x: jnp.where(x > 0, x, 0),
        lambda x: x * (x > 0),
        lambda x: jnp.clip(x, 0),
        lambda x: (x + abs(x)) / 2,
    ],
    "leaky_relu": [jax.nn.leaky_relu, lambda x: jnp.maximum(x, 0.2 * x)],
    "relu6": [jax.nn.relu6, lambda x: jnp.clip(x, 0, 6)],
    "sigmoid": [
        jax.nn.sigmoid,
        lambda x: 1 / (1 + jnp.exp(-x)),
        lambda x: jnp.tanh(x / 2) / 2 + 0.5,
    ],
    "tanh": [jnp.tanh, lambda x: 2 * jax.nn.sigmoid(2 * x) - 1],
    "swish": [
        jax.nn.silu,
        lambda x: x / (1 + jnp.exp(-x)),
        lambda x: x * jax.nn.sigmoid(1.702 * x),
    ],
    "gelu": [
        jax.nn.gelu,
        _gelu,
        lambda x: x / 2 * (1 + jnp.tanh(0.7978845608 * x * (1 + 0.044715 * x * x))),
    ],
    "gelu_erf": [
        lambda x: jax.nn.gelu(x, approximate=False),
        lambda x: x * (1 + lax.erf(x / math.sqrt(2))) / 2,
    ],
    "elu": [jax.nn.elu, lambda x: jnp.where(x > 0, x, jnp.exp(x) - 1)],
    "selu": [jax.nn.selu],
    "softplus": [jax.nn.softplus, lambda x: jnp.log(1 + jnp.exp(x))],
    "mish": [jax.nn.mish],
    "hard_sigmoid": [jax.nn.hard_sigmoid],
    "hard_swish": [jax.nn.hard_swish],
    "softmax": [
        jax.nn.softmax,
        _softmax_by_division,
        _softmax_by_reciprocal,
        lambda x: jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True),
        lambda x: jnp.exp(jax.nn.log_softmax(x)),
        lambda x: jnp.exp(x - jax.nn.logsumexp(x, -1, keepdims=True)),
        lambda x: jax.nn.softmax(x.astype("float32")).astype(x.dtype),
        jax.vmap(jax.nn.softmax),
    ],
    "log_softmax": [
        jax.nn.log_softmax,
        _log_softmax,
        lambda x: x - jax.nn.logsumexp(x, -1, keepdims=True),
    ],
}


def _centred(x, scale, shift, axes=-1):
    x = x - x.mean(axes, keepdims=True)
    return x * lax.rsqrt((x * x).mean(axes, keepdims=True) + 1e-5) * scale + shift


def _by_variance(x, scale, shift, axes=-1):
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    return scale * (x - mean) / jnp.sqrt(variance + 1e-5) + shift


def _grouped(x, scale, shift):
    groups = x.reshape(len(x), -1, GROUPS, x.shape[-1] // GROUPS)
    return _centred(groups, 1, 0, (1, 3)).reshape(x.shape) * scale + shift


def _flax(module, x, **parameters):
    return module(dtype=x.dtype).apply({"params": parameters}, x)


def _flax_batch_norm(x, scale, shift):
    running = {"mean": jnp.zeros(scale.shape), "var": jnp.ones(scale.shape)}
    variables = {"params": {"scale": scale, "bias": shift}, "batch_stats": running}
    return nn.BatchNorm(False, dtype=x.dtype).apply(variables, x, mutable=["batch_stats"])[0]


NORMS = {
    "layer_norm": [
        _centred,
        _by_variance,
        lambda x, a, b: a * (x - x.mean(-1)[..., None]) / (x.std(-1)[..., None] + 1e-6) + b,
        lambda x, a, b: jax.nn.standardize(x) * a + b,
        lambda x, a, b: _flax(nn.LayerNorm, x, scale=a, bias=b),
        lambda x, a, b: jax.vmap(jax.vmap(lambda row: _by_variance(row, a, b)))(x),
    ],
    "rms_norm": [
        lambda x, a, b: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * a,
        lambda x, a, b: a * (x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)),
        lambda x, a, b: x * (jnp.mean(x**2.0, -1, keepdims=True) + 1e-6) ** -0.5 * (1 + a),
        lambda x, a, b: _flax(nn.RMSNorm, x, scale=a),
    ],
    "batch_norm": [
        lambda x, a, b: _centred(x, a, b, (0, 1)),
        lambda x, a, b: _by_variance(x, a, b, (0, 1)),
        _flax_batch_norm,
    ],
    "group_norm": [
        _grouped,
        lambda x, a, b: _flax(lambda dtype: nn.GroupNorm(GROUPS, dtype=dtype), x, scale=a, bias=b),
    ],
}

DROPOUT = [
    lambda x, key: jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0),
    lambda x, key: x * jax.random.bernoulli(key, 0.9, x.shape) / 0.9,
    lambda x, key: x * (jax.random.uniform(key, x.shape) > 0.1).astype(x.dtype) * (1 / 0.9),
    lambda x, key: x * (jax.random.bernoulli(key, 0.9, x.shape) / 0.9).astype(x.dtype),
    lambda x, key: nn.Dropout(0.1, deterministic=False).apply({}, x, rngs={"dropout": key}),
]


def _picked(values, labels):
    return jnp.take_along_axis(values, labels[..., None], -1)[..., 0]


def _one_hot(x, labels):
    return jax.nn.one_hot(labels, x.shape[-1], dtype=x.dtype)


CROSS_ENTROPY = [
    lambda x, labels: -_picked(jax.nn.log_softmax(x), labels),
    optax.softmax_cross_entropy_with_integer_labels,
    lambda x, labels: optax.softmax_cross_entropy(x, _one_hot(x, labels)),
    lambda x, labels: -(jax.nn.log_softmax(x) * _one_hot(x, labels)).sum(-1),
    lambda x, labels: jax.nn.logsumexp(x, -1) - _picked(x, labels),
    lambda x, labels: -jnp.log(_picked(jax.nn.softmax(x), labels)),
]


def _taking(spellings, *names):
    return [lambda x, p, f=f: f(x, *(p[name] for name in names)) for f in spellings]


# Each as a function of the tensor and of a dictionary with everything else.
FAMILIES = {
    **{name: _taking(spellings) for name, spellings in UNARY.items()},
    **{name: _taking(spellings, "scale", "shift") for name, spellings in NORMS.items()},
    "dropout": _taking(DROPOUT, "key"),
    "cross_entropy": _taking(CROSS_ENTROPY, "labels"),
}
