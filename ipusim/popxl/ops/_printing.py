"""Printing tensors while a program runs."""

import sys
from typing import Any

import jax
import numpy as np
from jax import Array

from ipusim._graphcore.errors import BadValue
from ipusim.popxl._checks import check_operands, one_of
from ipusim.popxl._kernels import compute
from ipusim.popxl._nodes import GradientRequest
from ipusim.popxl._tensor import Tensor

_FLOAT_FORMATS = {"auto": "g", "fixed": "f", "scientific": "e", "none": ""}


def print_tensor(
    t: Tensor,
    title: str | None = None,
    print_self: bool = True,
    print_gradient: bool = False,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 75,
    digits: int = 8,
    float_format: str = "auto",
    separator: str = " ",
    open_bracket: str = "[",
    close_bracket: str = "]",
) -> Tensor:
    """Print `t`, or its gradient, to stderr on each run, and pass it on.

    A threshold or a line width of 0 means no limit.
    """
    check_operands("PrintTensor", [t])
    one_of("float_format", float_format, tuple(_FLOAT_FORMATS))
    marks = (separator, open_bracket, close_bracket)
    if any(len(mark) != 1 for mark in marks):
        raise BadValue(f"The separator and the brackets are single characters, not {marks}.")
    title = f"print_{t.name}" if title is None else title
    style = (summarise_threshold, edge_items, max_line_width, digits, float_format, *marks)

    def gradient(request: GradientRequest) -> list[Tensor]:
        (dy,) = request.given
        assert dy is not None
        return [print_tensor(dy, f"{title}_gradient", print_gradient, False, *style)]

    shown = title if print_self else None
    return compute("PrintTensor", _printed, t, title=shown, style=style, gradient=gradient)


def _printed(x: Array, title: str | None, style: tuple[Any, ...]) -> Array:
    def show(value: Array) -> None:
        print(f"{title}: {_text(np.asarray(value), *style)}", file=sys.stderr, flush=True)

    if title is not None:
        jax.debug.callback(show, x)
    return x


def _text(
    x: np.ndarray, threshold: int, edge: int, width: int, digits: int, format: str, *marks: str
) -> str:
    separator, *brackets = marks
    code = _FLOAT_FORMATS[format] and f".{digits}{_FLOAT_FORMATS[format]}"
    text = np.array2string(
        x if x.dtype.kind in "biufc" else x.astype(np.float32),
        max_line_width=width or sys.maxsize,
        threshold=threshold or sys.maxsize,
        edgeitems=edge,
        separator="\0",
        formatter={"float_kind": lambda value: f"{value:{code}}" if code else str(value)},
    )
    return text.translate(str.maketrans("\0[]", "".join([separator, *brackets])))
