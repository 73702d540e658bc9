"""Works out, in NumPy, what depends on constants alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Op, Tensor, constant
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program

MAX_FOLDED_BYTES = 2**24  # a larger result is left to the run

_UFUNCS: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("abs", "floor", "ceil", "square", "sqrt", "exp")},
    **{name: getattr(np, name) for name in ("log", "sin", "cos", "tanh", "add")},
    "neg": np.negative,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _cast(x: np.ndarray, *, dtype: np.dtype) -> np.ndarray | None:
    result = x.astype(dtype)
    # Out of range, NumPy wraps a float round where XLA saturates.
    wraps = x.dtype.kind == "f" and dtype.kind in "iu" and not np.array_equal(result, np.trunc(x))
    return None if wraps else result


def _reduce(x: np.ndarray, *, axes: tuple[int, ...], op: str) -> np.ndarray | None:
    return _UFUNCS[op].reduce(x, axes) if op in _UFUNCS and x.size and x.itemsize != 2 else None


_FOLDS: dict[str, Callable[..., np.ndarray | None]] = {
    **_UFUNCS,
    "div": lambda x, y: x / y if x.dtype.kind == "f" else None,
    "integer_pow": lambda x, exponent: x**exponent if exponent >= 0 else None,
    "select": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    "cast": _cast,
    "reduce": _reduce,
    "identity": lambda x: x,
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "reverse": lambda x, axes: np.flip(x, axes),
    "slice": lambda x, starts, stops, steps: x[tuple(map(slice, starts, stops, steps))],
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
}


@dataclass(frozen=True)
class FoldConstants(Pass):
    """Broadcasts stay as they are: a constant takes tile memory for the whole run."""

    def run(self, program: Program) -> None:
        with np.errstate(all="ignore"):
            for graph in program.graphs():
                rewrite(graph, _fold)


def _fold(e: Emitter, op: Op) -> Sequence[Tensor] | None:
    if op.kind == "if" and op.inputs[0].is_constant:
        branches = op.attrs["branches"]
        which = int(np.asarray(op.inputs[0].data))
        return e.inline(branches[min(max(which, 0), len(branches) - 1)], op.inputs[1:])
    if op.kind not in _FOLDS or not all(tensor.is_constant for tensor in op.inputs):
        return None
    result = op.output
    grows = result.size > sum(tensor.size for tensor in op.inputs)
    if grows or result.nbytes > MAX_FOLDED_BYTES:
        return None
    if any(tensor.dtype.kind not in "biuf" for tensor in (*op.inputs, result)):
        return None
    value = _FOLDS[op.kind](*(tensor.data for tensor in op.inputs), **op.attrs)
    # What an overflow gives depends on the numerics that the program runs with.
    if value is None or not np.isfinite(value).all():
        return None
    return [constant(np.asarray(value).astype(result.dtype, copy=False))]
