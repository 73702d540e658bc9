"""The shape of a padded tensor, and arithmetic on it, which keeps a range for each number."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ipusim._operators import protos
from ipusim._operators.node import SMALL
from ipusim._operators.padding.step import Step, rule
from ipusim._operators.padding.values import Sizes, counts_of, lengths_of, plain
from ipusim._operators.registry import canonical_domain, find_operator
from ipusim._operators.values import Tensor, Value, on_host

_MOVES = ("Identity", "Gather", "Slice", "Split", "Squeeze", "Unsqueeze", "Reshape", "Transpose")
"""Of their first operand."""
_RISING = ("Concat", "Add", "Min", "Max", "ReduceMin", "ReduceMax", "ReduceSum", "Where", "Cast")
_RISING_IF_POSITIVE = ("Mul", "ReduceProd", "Div")
_WIDE_INTEGERS = (6, 7)  # ONNX's int32 and int64


@rule("Shape")
def shape_of(step: Step, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    low = [size if n is None else 0 for size, n in zip(x.shape, counts_of(x), strict=True)]
    actual = _measured(step, lengths_of(x)[start:end])
    return _sizes(step, actual, np.array(low)[start:end], np.array(x.shape)[start:end])


@rule("Size")
def size_of(step: Step, x: Value) -> Value:
    return _sizes(step, _measured(step, math.prod(lengths_of(x))), np.array(0), np.array(x.size))


def _measured(step: Step, lengths: Any) -> Tensor:
    """A tensor that names its origin if it should fix a shape after its range is lost."""
    actual, evaluator = jnp.array(lengths, int), step.node.evaluator
    evaluator.declared_types.declare(actual, np.dtype(np.int64))
    evaluator.provenance.record_source(actual, lambda: step.origin.demand(step.node), varies=True)
    return actual


def _sizes(step: Step, actual: Tensor, low: np.ndarray, high: np.ndarray) -> Value:
    return high if np.array_equal(low, high) else Sizes(actual, step.origin, low, high)


def computed(step: Step, inputs: Sequence[Value]) -> list[Value] | None:
    """The results, if their ranges follow from running the node on the ends of its operands'."""
    node, op_type = step.node, step.node.op_type
    ranged = [isinstance(x, Sizes) for x in inputs]
    if canonical_domain(node.proto.domain) or not all(
        x is None or isinstance(x, Sizes) or (on_host(x) and x.size <= SMALL) for x in inputs
    ):
        return None
    lows = [x.low if isinstance(x, Sizes) else x for x in inputs]
    highs = [x.high if isinstance(x, Sizes) else x for x in inputs]
    if op_type == "Equal":  # exporters compare a shape with -1
        is_apart = (highs[0] < lows[1]) | (highs[1] < lows[0])
        is_known = is_apart | ((lows[0] == highs[0]) & (lows[1] == highs[1]))
        return [np.asarray(~is_apart)] if is_known.all() else None
    if op_type == "Sub":
        lows[1], highs[1] = highs[1], lows[1]
    elif op_type in _RISING_IF_POSITIVE:
        factors = lows[:1] if op_type == "ReduceProd" else lows
        if any((x < 0).any() for x in factors) or (op_type == "Div" and ranged[1]):
            return None
    elif op_type not in _RISING and (op_type not in _MOVES or any(ranged[1:])):
        return None
    if protos.attributes_of(node.proto).get("to", _WIDE_INTEGERS[0]) not in _WIDE_INTEGERS:
        return None
    if op_type == "Cast" and highs[0].max() > np.iinfo(np.int32).max:
        return None
    ends = step.operate(lows), step.operate(highs)
    if not all(map(on_host, ends[1])):
        return None
    actual = step.operate([plain(x) for x in inputs])
    return [_sizes(step, *each) for each in zip(actual, *ends, strict=True)]


def fix_a_shape(step: Step, inputs: Sequence[Value]) -> bool:
    """Whether sizes reach an operand that has to be static. Elsewhere they are plain numbers."""
    node = step.node
    found = find_operator(canonical_domain(node.proto.domain), node.op_type, node.opset)
    static = found.static if found else ()
    return any(isinstance(x, Sizes) and at in static for at, x in enumerate(inputs))
