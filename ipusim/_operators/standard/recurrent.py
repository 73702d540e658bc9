"""RNN, GRU and LSTM layers, each a scan over time."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ipusim._operators.registry import operator
from ipusim._operators.standard.elementwise import ACTIVATIONS
from ipusim._operators.values import Tensor
from ipusim.ir.errors import Error, suggest

State = tuple[Tensor, ...]
Activation = Callable[[Tensor], Tensor]
Cell = Callable[[int, Sequence[Activation], Tensor, State, Tensor, Tensor], State]
"""From the direction, its activations, the projected input, the state and the recurrent weights
and bias, to the next state."""

_ACTIVATIONS = {
    **ACTIVATIONS,
    "Affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "ScaledTanh": lambda x, alpha=1.0, beta=1.0: alpha * jnp.tanh(beta * x),
}


@operator("RNN")
def rnn(*operands: Tensor, **attributes: Any) -> State:
    def cell(
        _: int, f: Sequence[Activation], x: Tensor, state: State, r: Tensor, b: Tensor
    ) -> State:
        return (f[0](x + state[0] @ r.T + b),)

    return _layer(cell, ["Tanh"], 1, operands, **attributes)


@operator("GRU")
def gru(*operands: Tensor, linear_before_reset: int = 0, **attributes: Any) -> State:
    def cell(
        _: int, f: Sequence[Activation], x: Tensor, state: State, r: Tensor, b: Tensor
    ) -> State:
        (h,) = state
        gates = 2 * h.shape[-1]
        update, reset = jnp.split(f[0](x[:, :gates] + h @ r[:gates].T + b[:gates]), 2, -1)
        if linear_before_reset:
            recalled = reset * (h @ r[gates:].T + b[gates:])
        else:
            recalled = (reset * h) @ r[gates:].T + b[gates:]
        return ((1 - update) * f[1](x[:, gates:] + recalled) + update * h,)

    return _layer(cell, ["Sigmoid", "Tanh"], 1, operands, **attributes)


@operator("LSTM")
def lstm(*operands: Tensor, input_forget: int = 0, **attributes: Any) -> State:
    peepholes = operands[7] if len(operands) > 7 else None

    def cell(
        direction: int, f: Sequence[Activation], x: Tensor, state: State, r: Tensor, b: Tensor
    ) -> State:
        h, c = state
        write, read, keep, candidate = jnp.split(x + h @ r.T + b, 4, -1)
        if peepholes is not None:
            to_write, to_read, to_keep = jnp.split(peepholes[direction], 3)
            write, keep = write + to_write * c, keep + to_keep * c
        write = f[0](write)
        c = (1 - write if input_forget else f[0](keep)) * c + write * f[1](candidate)
        if peepholes is not None:
            read = read + to_read * c
        return f[0](read) * f[2](c), c

    return _layer(cell, ["Sigmoid", "Tanh", "Tanh"], 2, operands[:7], **attributes)


def _layer(
    cell: Cell,
    defaults: list[str],
    state_count: int,
    operands: Sequence[Tensor],
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    output_sequence: int = 0,
) -> State:
    padded: list[Tensor] = [*operands, *[None] * (5 + state_count - len(operands))]
    x, w, r, bias, lengths, *initial = padded
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    if layout:
        x, *initial = (None if each is None else each.swapaxes(0, 1) for each in (x, *initial))
    (steps, batch), hidden = x.shape[:2], r.shape[-1]
    if len(w) != len(backwards) or hidden_size not in (None, hidden):
        raise Error(f"weights of shape {r.shape} do not suit its direction and hidden_size")
    bias = jnp.zeros((len(w), 2 * w.shape[1]), x.dtype) if bias is None else bias
    constants = {"alpha": iter(activation_alpha), "beta": iter(activation_beta)}
    functions = [
        # The third function of an LSTM reads the cell, which is not clipped.
        _activation(name, constants, None if index % len(defaults) == 2 else clip)
        for index, name in enumerate(activations or defaults * len(w))
    ]

    def run(index: int) -> State:
        own = functions[index * len(defaults) : (index + 1) * len(defaults)]
        input_bias, recurrent_bias = jnp.split(bias[index], 2)
        weights = jnp.asarray(r[index])

        def step(state: State, now: tuple[Tensor, Tensor]) -> tuple[State, Tensor]:
            time, projected = now
            new = cell(index, own, projected, state, weights, recurrent_bias)
            if lengths is None:
                return new, new[0]
            live = (time < lengths)[:, None]
            kept = tuple(jnp.where(live, a, b) for a, b in zip(new, state, strict=True))
            return kept, jnp.where(live, new[0], 0)

        start = tuple(
            jnp.zeros((batch, hidden), x.dtype) if s is None else s[index] for s in initial
        )
        inputs = jnp.arange(steps), jnp.matmul(x, w[index].T) + input_bias
        final, outputs = lax.scan(step, start, inputs, reverse=backwards[index])
        if lengths is not None:
            final = tuple(jnp.where((lengths > 0)[:, None], each, 0) for each in final)
        return outputs, *final

    outputs, *finals = zip(*map(run, range(len(w))), strict=True)
    y = jnp.stack(outputs, 1)
    return jnp.moveaxis(y, 2, 0) if layout else y, *(jnp.stack(each, layout) for each in finals)


def _activation(name: str, constants: dict[str, Iterator[float]], clip: float | None) -> Activation:
    """Each function takes from the lists of alphas and betas only those that it has a use for."""
    by_lower_case = {known.lower(): function for known, function in _ACTIVATIONS.items()}
    if name.lower() not in by_lower_case:
        raise Error(f"{name!r} is not an activation. {suggest(name, _ACTIVATIONS)}")
    function = by_lower_case[name.lower()]
    for parameter in constants.keys() & inspect.signature(function).parameters:
        if (value := next(constants[parameter], None)) is not None:
            function = functools.partial(function, **{parameter: value})
    return function if clip is None else lambda x: function(jnp.clip(x, -clip, clip))
