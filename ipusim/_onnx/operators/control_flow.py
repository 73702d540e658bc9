"""If, Loop and Scan.

Each becomes `lax` control flow when it can. When shapes differ between branches or iterations, the
branch is chosen, or the loop unrolled, while compiling.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from onnx import GraphProto

from ipusim._onnx import limits
from ipusim._onnx.errors import DataDependentError, NodeError
from ipusim._onnx.node import Node
from ipusim._onnx.registry import operator
from ipusim._onnx.values import Tensor, Value, device_dtype, narrow, numpy_dtype, on_host
from ipusim.ir.errors import Error

_MOST_TRIPS = np.iinfo(np.int32).max

_STILL_TRUE = np.array(True)
"""The condition that a body is given. Getting this very array back shows that it never changes."""


class _MayStopEarly(Exception):
    """The condition of a loop is not constant, so its trip count does not tell its length."""


@operator("If")
def branch(
    node: Node, condition: Tensor, *, then_branch: GraphProto, else_branch: GraphProto
) -> tuple[Value, ...]:
    failure: Exception | None = None
    if not on_host(condition):
        try:
            return lax.cond(
                condition.reshape(()),
                lambda: tuple(narrow(node.run(then_branch, [], staged=True))),
                lambda: tuple(narrow(node.run(else_branch, [], staged=True))),
            )
        except (TypeError, NodeError) as error:
            failure = error
    try:
        taken = node.host_value(condition).item()
    except DataDependentError as error:
        if isinstance(failure, NodeError):
            raise failure from None
        raise DataDependentError(f"its branches differ in shape or type, so {error}") from None
    return tuple(node.run(then_branch if taken else else_branch, []))


@operator("Loop", narrows=False)
def loop(
    node: Node, trips: Tensor = None, condition: Tensor = None, *state: Value, body: GraphProto
) -> tuple[Value, ...]:
    stacks = len(body.output) - 1 - len(state)
    if stacks < 0:
        raise Error(f"its body has too few outputs for {len(state)} carried values")
    # As in ONNX Runtime, the body's condition counts even when the loop was given none.
    condition = np.array(True) if condition is None else condition
    trips = np.array(_MOST_TRIPS + 1) if trips is None else trips
    if stacks:  # the number of iterations is then a shape
        trips, condition = node.host_value([trips, condition])
    failure: NodeError | None = None
    try:
        with contextlib.suppress(_MayStopEarly):
            if on_host(trips) and on_host(condition):
                return _counted_loop(node, trips, condition, list(state), body)
        if not stacks:
            return _while_loop(node, trips, condition, list(state), body)
    except NodeError as error:
        failure = error
    except TypeError:
        pass  # a carried value changes its shape
    try:
        return _unrolled_loop(node, trips, condition, list(state), body)
    except DataDependentError:
        if failure:
            raise failure from None
        raise


def _pass(
    node: Node, body: GraphProto, index: Tensor, state: list[Value], *, staged: bool
) -> tuple[Tensor, list[Value], list[Tensor]]:
    """One iteration: the next condition, the next state and the rows of the stacked outputs."""
    node.evaluator.declared_types.declare(index, np.dtype(np.int64))
    arguments = [index, _STILL_TRUE, *state]
    go_on, *results = node.run(body, arguments, staged=staged, iteration=index if staged else None)
    return go_on, results[: len(state)], results[len(state) :]


def _counted_loop(
    node: Node, trips: Tensor, condition: Tensor, state: list[Value], body: GraphProto
) -> tuple[Value, ...]:
    count = max(trips.item(), 0) if condition.item() else 0
    if count > _MOST_TRIPS:
        raise _MayStopEarly

    def step(carry: tuple[Tensor, list[Value]], _: None) -> tuple[Any, list[Tensor]]:
        go_on, after, rows = _pass(node, body, *carry, staged=True)
        if not (on_host(go_on) and go_on.item()):
            raise _MayStopEarly
        return (carry[0] + 1, narrow(after)), narrow(rows)

    (_, final), stacked = lax.scan(step, (jnp.zeros((), int), narrow(state)), length=count)
    return *final, *stacked


def _while_loop(
    node: Node, trips: Tensor, condition: Tensor, state: list[Value], body: GraphProto
) -> tuple[Value, ...]:
    limit = (trips.clip(0, _MOST_TRIPS).astype(np.int32) if on_host(trips) else trips).reshape(())

    def step(carry: tuple[Tensor, Tensor, list[Value]]) -> tuple[Tensor, Tensor, list[Value]]:
        index, _, before = carry
        go_on, after, _ = _pass(node, body, index, before, staged=True)
        if on_host(go_on) and go_on.item() and on_host(limit) and limit == _MOST_TRIPS:
            raise Error(
                f"its condition is always true, so it would never end, or not within the limit of "
                f"{_MOST_TRIPS:,} iterations"
            )
        return index + 1, jnp.reshape(go_on, ()), narrow(after)

    start = (jnp.zeros((), int), jnp.reshape(condition, ()), narrow(state))
    return tuple(lax.while_loop(lambda carry: carry[1] & (carry[0] < limit), step, start)[2])


def _unrolled_loop(
    node: Node, trips: Tensor, condition: Tensor, state: list[Value], body: GraphProto
) -> tuple[Value, ...]:
    count = node.host_value(trips).item()
    rows: list[list[Tensor]] = []
    while len(rows) < count and node.host_value(condition).item():
        least = count if condition is _STILL_TRUE else len(rows) + 1
        if least > limits.UNROLLED_ITERATIONS:
            raise Error(
                f"it has to be unrolled, and runs past the limit of {limits.UNROLLED_ITERATIONS:,} "
                "iterations"
            )
        index = np.array(len(rows), np.int64)
        condition, state, row = _pass(node, body, index, state, staged=False)
        rows.append(row)
    if rows:
        return *state, *(jnp.stack(narrow(list(column))) for column in zip(*rows, strict=True))
    types = [info.type.tensor_type for info in body.output[1 + len(state) :]]
    return *state, *(
        jnp.zeros((0, *(d.dim_value for d in t.shape.dim)), device_dtype(numpy_dtype(t.elem_type)))
        for t in types
    )


@operator("Scan", since=9)
def scan(
    node: Node,
    *operands: Tensor,
    body: GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    if not 0 < num_scan_inputs <= len(operands):
        raise Error(f"it cannot scan {num_scan_inputs} of its {len(operands)} inputs")
    carried = len(operands) - num_scan_inputs

    def step(carry: tuple[Tensor, list[Tensor]], rows: list[Tensor]) -> tuple[Any, list[Tensor]]:
        index, state = carry
        results = narrow(node.run(body, [*state, *rows], staged=True, iteration=index))
        return (index + 1, results[:carried]), results[carried:]

    inputs = [
        jnp.moveaxis(jnp.flip(x, axis) if backwards else x, axis, 0)
        for x, axis, backwards in _oriented(
            operands[carried:], scan_input_axes, scan_input_directions
        )
    ]
    (_, final), stacked = lax.scan(step, (0, list(operands[:carried])), inputs)
    return *final, *(
        jnp.moveaxis(jnp.flip(y, 0) if backwards else y, 0, axis)
        for y, axis, backwards in _oriented(stacked, scan_output_axes, scan_output_directions)
    )


def _oriented(
    tensors: Sequence[Tensor], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Tensor, int, int]]:
    zeros = [0] * len(tensors)
    return list(zip(tensors, axes or zeros, directions or zeros, strict=True))


@operator("Scan", since=8)
def batched_scan(
    node: Node,
    lengths: Tensor,
    *operands: Tensor,
    directions: Sequence[int] = (),
    **attributes: Any,
) -> tuple[Tensor, ...]:
    if lengths is not None:
        raise Error("sequence_lens of opset 8 is not supported; convert the model to opset 9")

    def one(*example: Tensor) -> tuple[Tensor, ...]:
        return scan(node, *example, scan_input_directions=directions, **attributes)

    return jax.vmap(one)(*operands)
