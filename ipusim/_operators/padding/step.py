"""What a rule for padded operands is given, and the table of those rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import numpy as np
from jax import lax

from ipusim._operators.node import Node
from ipusim._operators.padding.values import (
    Bounded,
    Counts,
    Origin,
    Padded,
    Sizes,
    counts_of,
    lengths_of,
    padded,
    plain,
)
from ipusim._operators.registry import Function
from ipusim._operators.values import Tensor, Value, ints

RULES: dict[str, Callable[..., Any]] = {}


def rule(*op_types: str) -> Callable[[Function], Function]:
    """Registers `function(step, *inputs, **attributes)`, which gives a value or a list of them."""

    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


@dataclass(frozen=True)
class Step:
    """A node, some of whose operands are `Bounded`."""

    node: Node
    origin: Origin
    operate: Callable[[Sequence[Value]], list[Value]]

    def refuse(self) -> NoReturn:
        self.origin.refuse(self.node)

    def run(self, counts: Counts, *operands: Value) -> list[Value]:
        """The operator itself, on padding and all. Each result has these `counts`."""
        results = self.operate([plain(x) for x in operands])
        return [y if y is None else self.padded(y, counts) for y in results]

    def padded(self, data: Tensor, counts: Counts) -> Value:
        return padded(data, counts, self.origin)

    def require(self, holds: Tensor, problem: str) -> None:
        holds = holds if isinstance(holds, jax.Array) else np.asarray(holds)
        self.node.require(holds, f"{problem}, given how much {self.origin.name} selected")

    def static(self, value: Any) -> list[int]:
        """An attribute, or an operand that must be known while compiling."""
        if isinstance(value, Bounded):
            self.refuse()
        return ints(self.node.host_value(value) if isinstance(value, jax.Array) else value)

    def sizes(self, value: Any) -> tuple[list[int], list[Tensor | None]]:
        """The largest value of each element, and the actual one of those that vary."""
        if not isinstance(value, Sizes):
            fixed = self.static(value)
            return fixed, [None] * len(fixed)
        varies, actual = np.ravel(value.low != value.high), value.data.ravel()
        return ints(value.high), [actual[at] if each else None for at, each in enumerate(varies)]

    def agreed(self, operands: list[Value], axes: dict[int, int]) -> Tensor | None:
        """The count of axes that must be equally long, given by the index of their operand.

        If their bounds differ, the longer operands are cut, in place.
        """
        counts = [counts_of(operands[at])[axis] for at, axis in axes.items()]
        count = next((each for each in counts if each is not None), None)
        if count is None:
            return None
        bound = min(operands[at].shape[axis] for at, axis in axes.items())
        for at, axis in axes.items():
            x = operands[at]
            if (length := lengths_of(x)[axis]) is not count:
                self.require(length == count, "the shapes of its inputs differ")
            if x.shape[axis] > bound:
                if counts_of(x)[axis] is None:
                    self.refuse()
                cut = lax.slice_in_dim(x.data, 0, bound, axis=axis)
                operands[at] = Padded(cut, x.origin, x.counts)
        return count
