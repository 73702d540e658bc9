"""Each workload of kernels.csv as a JAX function and the shapes of its arguments."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shaped
from jax import lax

import ipusim
from benchmarks.calibration.rows import Row

Program = tuple[Callable[..., Any], list[tuple[int, ...] | Shaped]]

_DTYPES = {"half": jnp.float16, "float": jnp.float32}
_LEARNING_RATE = 0.01


class Errors(NamedTuple):
    """Predicted over published, less one."""

    cycles: float
    memory: float | None


def errors(row: Row) -> Errors:
    predicted = report(row)
    memory = predicted.total_bytes
    if row.settings.get("code_counted") == "no":
        memory -= predicted.code_bytes
    published = row.cells.get("total_memory_bytes")
    cycles = predicted.cycles / float(row["cycles"]) - 1
    return Errors(cycles, memory / float(published) - 1 if published else None)


def report(row: Row) -> ipusim.Report:
    function, shapes = WORKLOADS[row["workload"]](row)
    # The newest JAX has no half-precision solvers, and the rows' cycles hardly depend on the type.
    is_solver = row["workload"] in ("cholesky", "triangular_solve")
    dtype = jnp.float32 if is_solver else _DTYPES[row["dtype"]]
    arguments = [shape if isinstance(shape, Shaped) else Shaped(shape, dtype) for shape in shapes]
    settings = row.settings
    proportion = settings.get("amp", "default")
    options = ipusim.Options(
        partials="float16" if settings.get("partials") == "half" else "float32",
        available_memory_proportion=0.6 if proportion == "default" else float(proportion),
        input_layout="linear" if settings.get("input") == "linear_mapping" else "planned",
        when_out_of_memory="ignore",
    )
    target = dataclasses.replace(row.target, tiles=int(row["tiles"]))
    return ipusim.jit(function, target=target, options=options).report(*arguments)


def _training(layer: Callable[..., Any], x: tuple[int, ...], *weights: tuple[int, ...]) -> Program:
    """The forward pass, the gradient of the input, and a step of gradient descent."""

    def step(gradient: jax.Array, x: jax.Array, *weights: jax.Array) -> Any:
        y, pull_back = jax.vjp(layer, x, *weights)
        dx, *changes = pull_back(gradient)
        return y, dx, [w - _LEARNING_RATE * dw for w, dw in zip(weights, changes, strict=True)]

    y = jax.eval_shape(layer, *(Shaped(shape, jnp.float32) for shape in (x, *weights)))
    return step, [y.shape, x, *weights]


def _matmul_plus_c(row: Row) -> Program:
    m, k, n = row.numbers("m", "k", "n")
    return lambda a, b, c: a @ b + c, [(m, k), (k, n), (m, n)]


def _fc_train(row: Row) -> Program:
    groups, batch, inputs, outputs = row.numbers(
        "num_groups", "batch_size", "input_size", "output_size"
    )
    return _training(jnp.matmul, (groups, batch, inputs), (groups, inputs, outputs))


def _padding(row: Row, rank: int) -> list[tuple[int, int]]:
    both, lower, upper = (row.sizes(f"padding{end}", 0, rank) for end in ("", "_lower", "_upper"))
    return [(pad + low, pad + high) for pad, low, high in zip(both, lower, upper, strict=True)]


def _conv_train(row: Row) -> Program:
    batch, groups, inputs, outputs = row.numbers(
        "batch_size", "conv_groups", "input_channels", "output_channels"
    )
    layer = functools.partial(
        lax.conv_general_dilated,
        window_strides=row.sizes("stride", 1, 2),
        padding=_padding(row, 2),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )
    x = (batch, *row.sizes("field", rank=2), groups * inputs)
    return _training(layer, x, (*row.sizes("kernel_size", rank=2), inputs, groups * outputs))


def _maxpool(row: Row) -> Program:
    batch, channels = row.numbers("batch_size", "channels")
    window, strides = (1, *row.sizes("kernel_size", rank=2), 1), (1, *row.sizes("stride", 1, 2), 1)
    padding = [(0, 0), *_padding(row, 2), (0, 0)]
    return _training(
        lambda x: lax.reduce_window(x, -jnp.inf, lax.max, window, strides, padding),
        (batch, *row.sizes("field", rank=2), channels),
    )


def _reduce(row: Row) -> Program:
    axes = row.sizes("dims")
    functions = {
        "ADD": lambda x: x.sum(axes),
        "SQUARE_ADD": lambda x: jnp.square(x).sum(axes),
        "MAX": lambda x: x.max(axes),
    }
    return functions[row.settings["operation"]], [row.sizes("shape")]


def _gather(row: Row) -> Program:
    rows, features, lookups = row.numbers("rows", "features", "num_indices")
    return lambda table, indices: table[indices], [(rows, features), Shaped((lookups,), jnp.int32)]


def _scatter_add(row: Row) -> Program:
    rows, features, lookups = row.numbers("rows", "features", "num_indices")
    function = functools.partial(jax.ops.segment_sum, num_segments=rows)
    return function, [(lookups, features), Shaped((lookups,), jnp.int32)]


def _embedding(row: Row) -> Program:
    (rows, features), (lookups,) = row.sizes("shape"), row.numbers("num_indices")

    def step(table: jax.Array, indices: jax.Array, gradient: jax.Array) -> Any:
        return table[indices], table.at[indices].add(gradient)

    return step, [(rows, features), Shaped((lookups,), jnp.int32), (lookups, features)]


def _lstm(inputs: jax.Array, weights: jax.Array) -> jax.Array:
    def cell(state: Any, x: jax.Array) -> Any:
        h, c = state
        enter, forget, leave, candidate = jnp.split(jnp.concatenate([x, h], 1) @ weights, 4, 1)
        c = jax.nn.sigmoid(forget) * c + jax.nn.sigmoid(enter) * jnp.tanh(candidate)
        h = jax.nn.sigmoid(leave) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((inputs.shape[1], weights.shape[1] // 4), inputs.dtype)
    return lax.scan(cell, (zeros, zeros), inputs)[1]


def _gru(inputs: jax.Array, gate_weights: jax.Array, candidate_weights: jax.Array) -> jax.Array:
    def cell(h: jax.Array, x: jax.Array) -> Any:
        gates = jax.nn.sigmoid(jnp.concatenate([x, h], 1) @ gate_weights)
        reset, update = jnp.split(gates, 2, 1)
        candidate = jnp.tanh(jnp.concatenate([x, reset * h], 1) @ candidate_weights)
        h = update * h + (1 - update) * candidate
        return h, h

    zeros = jnp.zeros((inputs.shape[1], candidate_weights.shape[1]), inputs.dtype)
    return lax.scan(cell, zeros, inputs)[1]


def _recurrent(row: Row) -> Program:
    batch, steps, inputs, outputs = row.numbers(
        "batch_size", "sequence_size", "input_size", "output_size"
    )
    if row["workload"].startswith("lstm"):
        layer, weights = _lstm, [(inputs + outputs, 4 * outputs)]
    else:
        layer, weights = _gru, [(inputs + outputs, 2 * outputs), (inputs + outputs, outputs)]
    shapes = [(steps, batch, inputs), *weights]
    return _training(layer, *shapes) if row["workload"].endswith("train") else (layer, [*shapes])


def _cholesky(row: Row) -> Program:
    batch, order = row.numbers("batches", "a_rank")
    return functools.partial(lax.linalg.cholesky, symmetrize_input=False), [(batch, order, order)]


def _triangular_solve(row: Row) -> Program:
    batch, order, others = row.numbers("batches", "a_rank", "b_rank")
    left = row.settings["left_side"] == "true"
    function = functools.partial(lax.linalg.triangular_solve, left_side=left, lower=True)
    return function, [
        (batch, order, order),
        (batch, order, others) if left else (batch, others, order),
    ]


WORKLOADS: dict[str, Callable[[Row], Program]] = {
    "matmul_plus_c": _matmul_plus_c,
    "fc_train": _fc_train,
    "conv_train": _conv_train,
    "maxpool_fwd_bwd": _maxpool,
    "reduce": _reduce,
    "gather": _gather,
    "scatter_add": _scatter_add,
    "embedding_gather_then_scatter_add": _embedding,
    **dict.fromkeys(("lstm_fwd", "lstm_train", "gru_fwd", "gru_train"), _recurrent),
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
}
