"""Operators that reach the host while a program runs, and the call of a subgraph."""

import sys

import jax
import numpy as np
from onnx import GraphProto

from ipusim._operators.graphcore.domain import graphcore
from ipusim._operators.node import Node
from ipusim._operators.values import Tensor, Value
from ipusim.ir.errors import Error

ABORTED = "the model ran its Abort operator"
_FLOAT_FORMATS = ("g", "f", "e", "")  # automatic, fixed, scientific, none


@graphcore("Call", narrows=False)
def call(node: Node, *arguments: Value, callee: GraphProto) -> tuple[Value, ...]:
    return tuple(node.run(callee, arguments))


@graphcore("Abort")
def abort(node: Node, condition: Tensor = True) -> tuple[()]:
    def check(value: Tensor) -> None:
        if np.any(value):
            raise Error(ABORTED)

    jax.debug.callback(check, condition)
    return ()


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
    code = _FLOAT_FORMATS[floatFormat] and f".{digits}{_FLOAT_FORMATS[floatFormat]}"
    marks = {0: separator, ord("["): openBracket, ord("]"): closeBracket}

    def show(label: str, value: Tensor) -> Tensor:
        def write(array: Tensor) -> None:
            text = np.array2string(
                np.asarray(array),
                max_line_width=maxLineWidth or sys.maxsize,
                threshold=summariseThreshold or sys.maxsize,
                edgeitems=edgeItems,
                separator="\0",
                formatter={"float_kind": lambda number: format(number, code)},
            )
            print(f"{label}: {text.translate(marks)}", file=sys.stderr, flush=True)

        jax.debug.callback(write, value)
        return value

    name = node.proto.input[0]
    show(title or name, x)
    if not print_gradient:
        return x
    watched = jax.custom_vjp(lambda x: x)
    label = f"{title}_gradient" if title else f"Gradient___{name}"
    watched.defvjp(lambda x: (x, None), lambda _, dy: (show(label, dy),))
    return watched(x)
