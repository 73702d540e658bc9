"""Printing tensors while a program runs."""

from ipusim._graphcore.errors import BadValue
from ipusim._operators.graphcore.effects import FLOAT_FORMATS, printed
from ipusim.popxl._checks import check_operands, one_of
from ipusim.popxl._kernels import compute
from ipusim.popxl._nodes import GradientRequest
from ipusim.popxl._tensor import Tensor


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
    one_of("float_format", float_format, FLOAT_FORMATS)
    marks = (separator, open_bracket, close_bracket)
    if any(len(mark) != 1 for mark in marks):
        raise BadValue(f"The separator and the brackets are single characters, not {marks}.")
    title = f"print_{t.name}" if title is None else title
    layout = (summarise_threshold, edge_items, max_line_width, digits)

    def gradient(request: GradientRequest) -> list[Tensor]:
        (dy,) = request.given
        assert dy is not None
        name = f"{title}_gradient"
        return [print_tensor(dy, name, print_gradient, False, *layout, float_format, *marks)]

    style = (*layout, FLOAT_FORMATS.index(float_format), *marks)
    function = printed if print_self else lambda x, title, style: x
    return compute("PrintTensor", function, t, title=title, style=style, gradient=gradient)
