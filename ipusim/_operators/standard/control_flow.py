"""If, Loop and Scan.

Each becomes `lax` control flow when it can. When shapes differ between branches or iterations, the
branch is chosen, or the loop unrolled, while compiling.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from onnx import GraphProto

from ipusim._operators import limits
from ipusim._operators.errors import DataDependentError, NodeError
from ipusim._operators.node import Node
from ipusim._operators.padding.values import whole
from ipusim._operators.registry import operator
from ipusim._operators.staging import NO_FAULT, Staging
from ipusim._operators.values import Tensor, Value, device_dtype, narrow, numpy_dtype, on_host
from ipusim.ir.errors import Error

_MOST_TRIPS = np.iinfo(np.int32).max

_STILL_TRUE = np.array(True)
"""The condition that a body is given. Getting this very array back shows that it never changes."""

_Carry = tuple[Tensor, Tensor, list[Value]]
"""The number of the iteration, the fault so far, and the values that the model carries."""


class _MayStopEarly(Exception):
    """The condition of a loop is not constant, so its trip count does not tell its length."""


@operator("If")
def branch(
    node: Node, condition: Tensor, *, then_branch: GraphProto, else_branch: GraphProto
) -> tuple[Value, ...]:
    failure: Exception | None = None
    if not on_host(condition):
        try:
            return _staged_branch(node, condition, then_branch, else_branch)
        except (TypeError, NodeError) as error:
            failure = error
    try:
        taken = node.host_value(condition).item()
    except DataDependentError as error:
        if isinstance(failure, NodeError):
            raise failure from None
        raise DataDependentError(f"its branches differ in shape or type, so {error}") from None
    return tuple(node.run(then_branch if taken else else_branch, []))


def _staged_branch(node: Node, condition: Tensor, *branches: GraphProto) -> tuple[Value, ...]:
    staging = Staging(node)

    def take(graph: GraphProto) -> tuple[list[Value], Tensor]:
        outputs, fault = staging.run(graph, [])
        return narrow(outputs), fault

    sides = (functools.partial(take, graph) for graph in branches)
    return staging.leave(*lax.cond(condition.reshape(()), *sides))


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
    staging: Staging, body: GraphProto, initial: list[Value], carry: _Carry
) -> tuple[Tensor, _Carry, list[Tensor]]:
    """One iteration: the next condition, the next carry and the rows of the stacked outputs."""
    index, fault, state = carry
    staging.enter([index, *state], [np.int64(0), *initial])
    (go_on, *results), fault = staging.run(body, [index, _STILL_TRUE, *state], fault, index)
    results = narrow(results)
    return go_on, (index + 1, fault, results[: len(state)]), results[len(state) :]


def _start(state: Sequence[Value]) -> _Carry:
    return jnp.zeros((), int), NO_FAULT, narrow(list(state))


def _counted_loop(
    node: Node, trips: Tensor, condition: Tensor, state: list[Value], body: GraphProto
) -> tuple[Value, ...]:
    count = max(trips.item(), 0) if condition.item() else 0
    if count > _MOST_TRIPS:
        raise _MayStopEarly

    staging = Staging(node)

    def step(carry: _Carry, _: None) -> tuple[_Carry, list[Tensor]]:
        go_on, after, rows = _pass(staging, body, state, carry)
        if not (on_host(go_on) and go_on.item()):
            raise _MayStopEarly
        return after, rows

    (_, fault, final), stacked = lax.scan(step, _start(state), length=count)
    return staging.leave([*final, *stacked], fault)


def _while_loop(
    node: Node, trips: Tensor, condition: Tensor, state: list[Value], body: GraphProto
) -> tuple[Value, ...]:
    limit = (trips.clip(0, _MOST_TRIPS).astype(np.int32) if on_host(trips) else trips).reshape(())
    staging = Staging(node)

    def step(before: tuple[Tensor, _Carry]) -> tuple[Tensor, _Carry]:
        go_on, after, _ = _pass(staging, body, state, before[1])
        if on_host(go_on) and go_on.item() and on_host(limit) and limit == _MOST_TRIPS:
            raise Error(
                f"its condition is always true, so it would never end, or not within the limit of "
                f"{_MOST_TRIPS:,} iterations"
            )
        return jnp.reshape(go_on, ()), after

    def continues(now: tuple[Tensor, _Carry]) -> Tensor:
        go_on, (index, fault, _) = now
        return go_on & (index < limit) & (fault == NO_FAULT)

    start = jnp.reshape(condition, ()), _start(state)
    _, (_, fault, final) = lax.while_loop(continues, step, start)
    return staging.leave(final, fault)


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
        condition, *results = node.run(body, [index, _STILL_TRUE, *state])
        rows.append(whole(node, results[len(state) :]))
        state = results[: len(state)]
    if rows:
        return *state, *(jnp.stack(narrow(list(column))) for column in zip(*rows, strict=True))
    types = [info.type.tensor_type for info in body.output[1 + len(state) :]]
    return *state, *(
        jnp.zeros((0, *(d.dim_value for d in t.shape.dim)), device_dtype(numpy_dtype(t.elem_type)))
        for t in types
    )


@operator("Scan", since=9, narrows=False)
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
    staging = Staging(node)

    def step(carry: _Carry, rows: list[Tensor]) -> tuple[_Carry, list[Tensor]]:
        index, fault, state = carry
        staging.enter([*state, *rows], operands)
        results, fault = staging.run(body, [*state, *rows], fault, index)
        return (index + 1, fault, narrow(results[:carried])), narrow(results[carried:])

    inputs = [
        jnp.moveaxis(jnp.flip(x, axis) if backwards else x, axis, 0)
        for x, axis, backwards in _oriented(
            narrow(list(operands[carried:])), scan_input_axes, scan_input_directions
        )
    ]
    (_, fault, final), stacked = lax.scan(step, _start(operands[:carried]), inputs)
    outputs = [
        jnp.moveaxis(jnp.flip(y, 0) if backwards else y, 0, axis)
        for y, axis, backwards in _oriented(stacked, scan_output_axes, scan_output_directions)
    ]
    return staging.leave([*final, *outputs], fault)


def _oriented(
    tensors: Sequence[Tensor], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Tensor, int, int]]:
    zeros = [0] * len(tensors)
    return list(zip(tensors, axes or zeros, directions or zeros, strict=True))


@operator("Scan", since=8, narrows=False)
def batched_scan(
    node: Node,
    lengths: Tensor,
    *operands: Tensor,
    directions: Sequence[int] = (),
    **attributes: Any,
) -> tuple[Tensor, ...]:
    if lengths is not None:
        raise Error("sequence_lens of opset 8 is not supported; convert the model to opset 9")

    staging = Staging(node)

    def one(*example: Tensor) -> tuple[list[Value], Tensor]:
        staging.enter(example, operands)
        return staging.call(
            lambda inner: scan(inner, *example, scan_input_directions=directions, **attributes)
        )

    outputs, faults = jax.vmap(one)(*narrow(list(operands)))
    return staging.leave(outputs, faults.max(initial=NO_FAULT))
