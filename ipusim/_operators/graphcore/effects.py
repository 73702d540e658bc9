"""Operators that reach the host while a program runs, and the call of a subgraph."""

import sys
from typing import Any

import jax
import numpy as np
from onnx import GraphProto

from ipusim._operators.graphcore.domain import graphcore
from ipusim._operators.node import Node
from ipusim._operators.values import Tensor, Value
from ipusim.ir.errors import Error

FLOAT_FORMATS = ("auto", "fixed", "scientific", "none")  # a style holds the position of one

ABORTED = "the model ran its Abort operator"
_FLOAT_FORMATS = ("g", "f", "e", "")  # automatic, fixed, scientific, none


@graphcore("Call", narrows=False)
def call(node: Node, *arguments: Value, callee: GraphProto) -> tuple[Value, ...]:
    return tuple(node.run(callee, arguments))


@graphcore("Abort")
def abort(condition: Tensor = True) -> tuple[()]:
    def check(value: Tensor) -> None:
        if np.any(value):
            raise Error(ABORTED)

    jax.debug.callback(check, condition)
    return ()


def printed(x: Tensor, title: str, style: tuple[Any, ...]) -> Tensor:
    """Writes `x` to stderr on each run. `style` holds PrintTensor's last eight attributes."""
    threshold, edge_items, width, digits, float_format, *marks = style
    code = _FLOAT_FORMATS[float_format] and f".{digits}{_FLOAT_FORMATS[float_format]}"

    def write(value: Tensor) -> None:
        array = np.asarray(value)
        text = np.array2string(
            array if array.dtype.kind in "biufc" else array.astype(np.float32),
            max_line_width=width or sys.maxsize,
            threshold=threshold or sys.maxsize,
            edgeitems=edge_items,
            separator="\0",
            formatter={"float_kind": lambda number: format(number, code) if code else str(number)},
        )
        text = text.translate(str.maketrans("\0[]", "".join(marks)))
        print(f"{title}: {text}", file=sys.stderr, flush=True)

    jax.debug.callback(write, x)
    return x


@graphcore("PrintTensor")
def print_tensor(
    node: Node,
    x: Tensor,
    *,
    print_gradient: int = 1,
    title: str = "",
    summariseThreshold: int = 1000,
    edgeItems: int = 3,
    maxLineWidth: int = 75,
    digits: int = 8,
    floatFormat: int = 0,
    separator: int = ord(" "),
    openBracket: int = ord("["),
    closeBracket: int = ord("]"),
) -> Tensor:
    marks = map(chr, (separator, openBracket, closeBracket))
    style = (summariseThreshold, edgeItems, maxLineWidth, digits, floatFormat, *marks)
    name = node.proto.input[0]
    label = f"{title}_gradient" if title else f"Gradient___{name}"
    return watched(x, title or name, label if print_gradient else None, style)


def watched(x: Tensor, title: str, gradient_title: str | None, style: tuple[Any, ...]) -> Tensor:
    """`printed`, and its gradient too if that has a title."""
    printed(x, title, style)
    if gradient_title is None:
        return x
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, dy: (printed(dy, gradient_title, style),))
    return same(x)
