"""Recurrent layers, on ONNX's operators, which are scans over time."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ipusim._operators.standard import recurrent
from ipusim._torch.aten.random import Draw
from ipusim._torch.aten.random import dropout as drop
from ipusim._torch.aten.registry import aten
from ipusim.ir.errors import Error

# Each layer's operator, and the positions of PyTorch's gates in ONNX's order.
_LAYERS: dict[str, tuple[Any, tuple[int, ...]]] = {
    "lstm": (recurrent.lstm, (0, 3, 1, 2)),
    "gru": (functools.partial(recurrent.gru, linear_before_reset=1), (1, 0, 2)),
    "rnn_tanh": (recurrent.rnn, (0,)),
    "rnn_relu": (
        lambda *xs, direction: recurrent.rnn(
            *xs, direction=direction, activations=["Relu"] * len(xs[1])
        ),
        (0,),
    ),
}


def _stack(
    kind: str,
    x: Array,
    hx: Any,
    params: Sequence[Array],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    draw: Draw,
    lengths: Any = None,
) -> tuple[Array, ...]:
    layer, order = _LAYERS[kind]
    states = list(hx) if kind == "lstm" else [hx]
    ways, each = 1 + bidirectional, 4 if has_biases else 2
    stride = len(params) // (num_layers * ways)  # one more than `each` with a projection

    def gathered(first: int) -> Array:
        """One kind of parameter, for both directions."""
        gates = (jnp.split(params[first + way * stride], len(order)) for way in range(ways))
        return jnp.stack([jnp.concatenate([own[n] for n in order]) for own in gates]).astype(
            x.dtype
        )

    y, finals = x.swapaxes(0, 1) if batch_first else x, []
    for number in range(num_layers):
        first = number * ways * stride
        w, r, *biases = (gathered(first + n) for n in range(each))
        if stride > each:
            projections = params[first + each : first + ways * stride : stride]
            layer = functools.partial(_projected, jnp.stack(projections).astype(x.dtype))
        initial = (state[number * ways : (number + 1) * ways].astype(x.dtype) for state in states)
        y, *final = layer(
            drop(y, dropout, train and number > 0, draw),
            *(w, r, jnp.concatenate(biases, 1) if biases else None, lengths, *initial),
            direction="bidirectional" if bidirectional else "forward",
        )
        y = y.swapaxes(1, 2).reshape(y.shape[0], y.shape[2], -1)
        finals.append(final)
    return y.swapaxes(0, 1) if batch_first else y, *map(jnp.concatenate, zip(*finals, strict=True))


def _projected(
    projections: Array,
    x: Array,
    w: Array,
    r: Array,
    bias: Any,
    lengths: Any,
    *initial: Array,
    direction: str,
) -> list[Array]:
    """An LSTM whose output is projected before it is fed back, which ONNX lacks."""

    def run(way: int) -> tuple[Array, ...]:
        def step(state: Any, now: Any) -> tuple[Any, Array]:
            write, read, keep, candidate = jnp.split(now[1] + state[0] @ r[way].T, 4, -1)
            c = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(write) * jnp.tanh(candidate)
            h = (jax.nn.sigmoid(read) * jnp.tanh(c)) @ projections[way].T
            if lengths is None:
                return (h, c), h
            is_live = (now[0] < lengths)[:, None]
            return (jnp.where(is_live, h, state[0]), jnp.where(is_live, c, state[1])), h

        inputs = x @ w[way].T + (0 if bias is None else sum(jnp.split(bias[way], 2)))
        start = initial[0][way], initial[1][way]
        final, y = jax.lax.scan(step, start, (jnp.arange(len(x)), inputs), reverse=way == 1)
        return y, *final

    y, h, c = zip(*map(run, range(1 + (direction == "bidirectional"))), strict=True)
    return [jnp.stack(y, 1), jnp.stack(h), jnp.stack(c)]


def _known(x: Any) -> np.ndarray:
    if x.known is None:
        raise Error(
            "The lengths of packed sequences must be constants, since they decide shapes. Run the "
            "padded sequences, and mask the results."
        )
    return x.known.numpy()


def _packed_places(batch_sizes: np.ndarray) -> tuple[np.ndarray, ...]:
    """The step and the sample of each row of a packed sequence."""
    return np.nonzero(np.arange(batch_sizes[0]) < batch_sizes[:, None])


def _packed(
    kind: str,
    x: Array,
    batch_sizes: Array,
    hx: Any,
    params: Sequence[Array],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    draw: Draw,
    torch_arguments: Any,
) -> tuple[Array, ...]:
    sizes = _known(torch_arguments["batch_sizes"])
    places = _packed_places(sizes)
    padded = jnp.zeros((len(sizes), sizes[0], x.shape[1]), x.dtype).at[places].set(x)
    layout = has_biases, num_layers, dropout, train, bidirectional, False
    lengths = jnp.asarray(np.bincount(places[1]))
    y, *finals = _stack(kind, padded, hx, params, *layout, draw, lengths)
    return y[places], *finals


for _kind in _LAYERS:
    aten(_kind, is_typed=False)(functools.partial(_stack, _kind))
    aten(f"{_kind}.data", is_typed=False)(functools.partial(_packed, _kind))
