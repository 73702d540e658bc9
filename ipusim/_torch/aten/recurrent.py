"""Recurrent layers, on ONNX's operators, which are scans over time."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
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
) -> tuple[Array, ...]:
    layer, order = _LAYERS[kind]
    states = list(hx) if kind == "lstm" else [hx]
    ways, each = 1 + bidirectional, 4 if has_biases else 2
    if len(params) != num_layers * ways * each:
        raise Error("An LSTM with proj_size is not supported. Write the projection with LSTMCell.")

    def gathered(first: int) -> Array:
        """One kind of parameter, for both directions."""
        gates = (jnp.split(params[first + way * each], len(order)) for way in range(ways))
        return jnp.stack([jnp.concatenate([own[n] for n in order]) for own in gates]).astype(
            x.dtype
        )

    y, finals = x.swapaxes(0, 1) if batch_first else x, []
    for number in range(num_layers):
        w, r, *biases = (gathered(number * ways * each + n) for n in range(each))
        initial = (state[number * ways : (number + 1) * ways].astype(x.dtype) for state in states)
        y, *final = layer(
            drop(y, dropout, train and number > 0, draw),
            *(w, r, jnp.concatenate(biases, 1) if biases else None, None, *initial),
            direction="bidirectional" if bidirectional else "forward",
        )
        y = y.swapaxes(1, 2).reshape(y.shape[0], y.shape[2], -1)
        finals.append(final)
    return y.swapaxes(0, 1) if batch_first else y, *map(jnp.concatenate, zip(*finals, strict=True))


for _kind in _LAYERS:
    aten(_kind, is_typed=False)(functools.partial(_stack, _kind))
