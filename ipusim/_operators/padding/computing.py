"""The rules for nodes that compute. Most fill the padding with what changes no result."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from onnx import GraphProto

from ipusim._operators.padding import shapes
from ipusim._operators.padding.step import Step, rule
from ipusim._operators.padding.values import Padded, counts_of, filled, lengths_of, plain
from ipusim._operators.staging import Staging
from ipusim._operators.standard import elementwise
from ipusim._operators.standard.reductions import REDUCTIONS, reduce, reduced_axes
from ipusim._operators.values import (
    Tensor,
    Value,
    extreme_value,
    is_integer,
    narrow,
    normalize_axis,
    widened,
)


@rule(*elementwise.UNARY, *elementwise.BINARY, *elementwise.ACTIVATIONS)
@rule("Div", "Mod", "Pow", "BitShift", "Where", "Sum", "Mean", "Max", "Min", "Clip", "IsInf")
@rule("Erf", "PRelu", "Cast", "Identity", "QuantizeLinear", "DequantizeLinear")
def each_element(step: Step, *inputs: Value, **attributes: Any) -> list[Value]:
    # Such an operand is laid along an axis that the node names, and is not broadcast.
    names_an_axis = attributes.get("broadcast") or step.node.op_type.endswith("Linear")
    if names_an_axis and any(x is not None and x.size > 1 for x in inputs[1:]):
        step.refuse()
    operands = list(inputs)
    counts = shapes.broadcast_counts(step, operands)
    return step.run(counts, *(filled(x, 1) for x in operands))  # a one trips no check


@rule("CastLike")
def cast_like(step: Step, x: Value, like: Value, **attributes: Any) -> list[Value]:
    return step.run(counts_of(x), filled(x, 0), like)


@rule("MatMul", "Gemm", "Conv", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
def each_row(step: Step, x: Value, *others: Value, **attributes: Any) -> list[Value]:
    count, *inner = counts_of(x)
    is_product = step.node.op_type in ("MatMul", "Gemm")
    if (
        any(each is not None for each in inner)
        or any(isinstance(each, Padded) for each in others)
        or (is_product and (x.ndim < 2 or others[0].ndim != 2 or attributes.get("transA")))
    ):
        step.refuse()
    return step.run([count, *inner], filled(x, 0), *others)


@rule("LayerNormalization", "RMSNormalization")
def norm(step: Step, x: Value, *others: Value, axis: int = -1, **attributes: Any) -> list[Value]:
    is_across = any(n is not None for n in counts_of(x)[axis:])
    if is_across or any(isinstance(each, Padded) for each in others):
        step.refuse()
    return step.run(counts_of(x), filled(x, 0), *others)


@rule("RoiAlign")
def each_region(step: Step, x: Value, *regions: Value, **attributes: Any) -> list[Value]:
    operands = list(regions)
    count = step.agreed(operands, {0: 0, 1: 0})
    if isinstance(x, Padded) or counts_of(operands[0])[1] is not None:
        step.refuse()
    return step.run([count, None, None, None], x, *(filled(each, 0) for each in operands))


@rule("Softmax", "LogSoftmax")
def softmax(step: Step, x: Value, *, axis: int | None = None) -> list[Value]:
    # A row that is all -inf gives NaN, so the padding is that low only beside a masked element.
    lowest = jnp.finfo(x.dtype).min
    return step.run(
        counts_of(x), filled(x, jnp.where(jnp.any(filled(x, 0) <= lowest), -jnp.inf, lowest))
    )


@rule("CumSum")
def running_total(step: Step, x: Value, axis: Value, **attributes: Any) -> list[Value]:
    return step.run(counts_of(x), filled(x, 0), np.array(step.static(axis)))


def _remaining(x: Value, axes: Sequence[int], keepdims: int) -> list[Tensor | None]:
    kept = [(axis, n) for axis, n in enumerate(counts_of(x)) if keepdims or axis not in axes]
    return [None if axis in axes else n for axis, n in kept]


@rule(*REDUCTIONS)
def reduction(
    step: Step, x: Value, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    op_type = step.node.op_type
    over = reduced_axes(x, None if axes is None else step.static(axes), noop_with_empty_axes)
    counts, terms = _remaining(x, over, keepdims), math.prod(lengths_of(x)[axis] for axis in over)
    if op_type == "ReduceMean":
        if is_integer(x.dtype):
            step.refuse()
        total = reduce("ReduceSum", widened(filled(x, 0)), over, keepdims)
        return step.padded((total / jnp.maximum(terms, 1)).astype(x.dtype), counts)
    if op_type in ("ReduceMax", "ReduceMin", "ReduceLogSumExp"):
        neutral = extreme_value(x.dtype, highest=op_type == "ReduceMin")
        if is_integer(x.dtype) and step.node.evaluator.declared_types.of(x) != x.dtype:
            step.require(terms > 0, "it gives the extreme of a 64-bit type, which an IPU lacks")
    else:
        neutral = np.array(op_type == "ReduceProd")
    return step.run(counts, filled(x, neutral), *([] if isinstance(axes, list | None) else [axes]))


@rule("ArgMax", "ArgMin")
def search(
    step: Step, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    axis = normalize_axis(axis, x.ndim)
    if (count := counts_of(x)[axis]) is not None:
        others = [n for each, n in enumerate(lengths_of(x)) if each != axis]
        if select_last_index:
            step.refuse()
        step.require((count > 0) | (math.prod(others) == 0), "it has no elements")
    worst = extreme_value(x.dtype, highest=step.node.op_type == "ArgMin")
    return step.run(_remaining(x, [axis], keepdims), filled(x, worst))


@rule("TopK")
def top_k(
    step: Step, x: Value, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Value:
    axis, counts = normalize_axis(axis, x.ndim), counts_of(x)
    (most,), (counts[axis],) = step.sizes(k)
    wanted = most if counts[axis] is None else counts[axis]
    step.require(wanted <= lengths_of(x)[axis], "it has fewer than k elements")
    # Of equal values the first is taken, so a real one always comes before the padding.
    if is_integer(x.dtype):
        x = filled(x, extreme_value(x.dtype, highest=not largest))
    else:
        x = filled(x, -np.nan if largest else np.nan)  # which lie beyond the infinities
    return step.run(
        counts, x, *([] if isinstance(k, int) else [np.array([min(most, x.shape[axis])])])
    )


@rule("NonZero", "NonMaxSuppression", "Compress")
def selection(step: Step, *inputs: Value, **attributes: Any) -> Value:
    """Padding is filled with what the operator passes over."""
    operands = list(inputs)
    if step.node.op_type == "NonMaxSuppression":
        step.agreed(operands, {0: 1, 1: 2})
        operands[1] = filled(operands[1], np.nan)
    elif step.node.op_type == "NonZero":
        operands[0] = filled(operands[0], 0)
    else:
        x, condition = operands
        axis = normalize_axis(attributes.get("axis", 0), x.ndim)
        if any(n is not None and each != axis for each, n in enumerate(counts_of(x))):
            step.refuse()
        stride = 1 if "axis" in attributes else math.prod(x.shape[1:])
        inside = jnp.arange(condition.size) < lengths_of(x)[axis] * stride
        operands[1] = filled(condition, False) & inside
    (y,) = step.operate([plain(x) for x in operands])
    return step.padded(plain(y), counts_of(y))


@rule("If")
def branch(
    step: Step, condition: Value, *, then_branch: GraphProto, else_branch: GraphProto
) -> list[Value]:
    """Both branches run, since only their results tell how far the shorter must be padded."""
    if isinstance(condition, Padded):
        step.refuse()
    staging, taken = Staging(step.node, passes_padding=True), plain(condition).reshape(())
    (first, fault), (second, other_fault) = (staging.run(g, []) for g in (then_branch, else_branch))

    def chosen(a: Value, b: Value) -> Value:
        if isinstance(a, list | None) or isinstance(b, list | None) or a.ndim != b.ndim:
            step.refuse()
        counts = [
            None
            if m is n is None and a.shape[axis] == b.shape[axis]
            else jnp.where(taken, lengths_of(a)[axis], lengths_of(b)[axis])
            for axis, (m, n) in enumerate(zip(counts_of(a), counts_of(b), strict=True))
        ]
        shape = np.maximum(a.shape, b.shape)
        sides = (shapes.grown(narrow(plain(x)), shape) for x in (a, b))
        return step.padded(jnp.where(taken, *sides), counts)

    results = [chosen(a, b) for a, b in zip(first, second, strict=True)]
    return list(staging.leave(results, jnp.where(taken, fault, other_fault)))
