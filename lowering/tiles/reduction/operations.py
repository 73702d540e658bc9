"""The eight reduction operations, and the types that a vertex reads and writes."""

from typing import Any, NamedTuple

import numpy as np

from ipusim.ir.errors import Error, suggest
from ipusim.ir.graph import is_float
from ipusim.lowering.tiles.mapping import stored_itemsize, vector_width

COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "square_add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "log_add": np.logaddexp,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}
SUMS = ("add", "square_add")
LOGICAL = ("and", "or")


def check_operation(op: str, dtype: np.dtype[Any]) -> None:
    if not isinstance(op, str) or op not in COMBINERS:
        raise Error(f"Unknown reduction {op!r}. {suggest(op, COMBINERS)}")
    if op in LOGICAL:
        allowed, wanted = dtype.kind in "biu", "booleans or integers"
    elif op == "log_add":
        allowed, wanted = is_float(dtype), "floating-point numbers"
    elif op in ("max", "min"):
        allowed, wanted = is_float(dtype) or dtype.kind in "biuc", "numbers or booleans"
    else:
        allowed, wanted = is_float(dtype) or dtype.kind in "iuc", "numbers"
    if not allowed:
        raise Error(f"The reduction {op!r} takes {wanted}, not {dtype}. Cast the input first.")


def partial_type(op: str, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Narrow floats accumulate in float32, except under max and min, which never round."""
    if is_float(dtype) and dtype.itemsize < 4 and op not in ("max", "min"):
        return np.dtype(np.float32)
    return dtype


class Element(NamedTuple):
    """What planning needs to know of a data type."""

    size: int
    floating: bool

    @classmethod
    def of(cls, dtype: np.dtype[Any]) -> "Element":
        return cls(stored_itemsize(dtype), is_float(dtype))

    @property
    def vector(self) -> int:
        return vector_width(self.size)


class Kernel(NamedTuple):
    """The job of a vertex, or of a whole stage on a tile, apart from which elements it covers."""

    op: str
    source: Element
    partial: Element
    result: Element
    # The partials lie where the user's tensor put them, so gathering them takes a copy.
    # Partials that come by exchange arrive in any order for free.
    reads_input: bool
    # Scale or update is applied.
    adjusts: bool = False

    def first_half(self) -> "Kernel":
        return self._replace(result=self.partial, adjusts=False)

    def second_half(self) -> "Kernel":
        return self._replace(op=after_squaring(self.op), source=self.partial)

    def lanes(self, element: Element) -> int:
        """Elements taken in a cycle: the accumulators add floats at twice the vector width."""
        return element.vector * (2 if self.op in SUMS and element.floating else 1)


def after_squaring(op: str) -> str:
    return "add" if op == "square_add" else op
