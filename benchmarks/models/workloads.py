"""Small training workloads that run on a CPU: each gives a loss function, weights and a batch."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax


class Mlp(nn.Module):
    width: int = 512

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.relu(nn.Dense(self.width)(x))
        return nn.Dense(10)(x)


class ConvNet(nn.Module):
    width: int = 32
    stride: int = 1
    groups: int = 1

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(self.width, (3, 3))(x))
        x = nn.max_pool(x, (2, 2), (2, 2))
        for _ in range(2):
            layer = nn.Conv(2 * self.width, (3, 3), self.stride, feature_group_count=self.groups)
            x = nn.relu(layer(x))
        return nn.Dense(10)(x.mean((1, 2)))


class Transformer(nn.Module):
    width: int = 128
    layers: int = 2
    vocabulary: int = 512

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        for _ in range(self.layers):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))


def _classifier(model, x, labels):
    def loss_fn(params, batch):
        logits = model.apply(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    return loss_fn, jax.jit(model.init)(jax.random.key(0), x), (jnp.asarray(x), jnp.asarray(labels))


def _normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def mlp(batch=256, **sizes):
    return _classifier(Mlp(**sizes), _normal(batch, 256), np.arange(batch) % 10)


def conv_net(batch=32, side=32, **sizes):
    return _classifier(ConvNet(**sizes), _normal(batch, side, side, 3), np.arange(batch) % 10)


def transformer(batch=8, length=128, **sizes):
    model = Transformer(**sizes)
    tokens = np.random.default_rng(0).integers(0, model.vocabulary, (batch, length))
    return _classifier(model, tokens, np.roll(tokens, -1, 1))


def channels_first_net(batch=16, side=64, width=32):
    """A small residual network with batch statistics, laid out as PyTorch and ONNX lay it out."""
    plan = [(3, width, 1), (width, width, 1), (width, 2 * width, 2), (2 * width, 2 * width, 1)]
    params = {
        "kernels": [_normal(out, inp, 3, 3) / (9 * inp) ** 0.5 for inp, out, _ in plan],
        "scales": [np.ones(out, np.float32) for _, out, _ in plan],
        "head": _normal(2 * width, 10) / 8,
    }

    def loss_fn(params, batch):
        x = batch[0]
        for kernel, scale, (inp, out, stride) in zip(
            params["kernels"], params["scales"], plan, strict=True
        ):
            y = lax.conv(x, kernel, (stride, stride), "SAME")
            y = jax.nn.standardize(y, (0, 2, 3)) * scale[:, None, None]
            x = jax.nn.relu(x + y if inp == out else y)
            if inp == 3:
                x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")
        logits = x.mean((2, 3)) @ params["head"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    data = _normal(batch, 3, side, side), np.arange(batch) % 10
    return loss_fn, *jax.tree.map(jnp.asarray, (params, data))


def optax_step(loss_fn, optimizer):
    """The training step that one would write by hand."""

    def step(params, state, batch):
        loss, gradients = jax.value_and_grad(loss_fn)(params, batch)
        changes, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, changes), state, loss

    return step
