"""Finds the host value of a traced tensor, for operands that fix a shape.

Tracing records how each tensor was made. When an operator needs a value, the steps behind it are
replayed on the host from the weights and inputs. The inputs that were consulted are the ones that
the program must be compiled again for when they change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from ipusim._operators import limits
from ipusim._operators.errors import DataDependentError
from ipusim._operators.values import Tensor, Value, on_host
from ipusim.ir.errors import Error


@dataclass(frozen=True)
class _Step:
    replay: Callable[[Sequence[Value]], Sequence[Value]]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    varies: bool = False


class Provenance:
    """Tensors are told apart by identity; the steps keep them alive, so no id is used twice."""

    def __init__(self) -> None:
        self._steps: dict[int, _Step] = {}
        self._values: dict[int, np.ndarray] = {}

    def record_source(
        self, tensor: Tensor, read: Callable[[], np.ndarray], *, varies: bool = False
    ) -> None:
        """`read()` gives the value that the traced `tensor` stands for. An input `varies`."""
        self._steps[id(tensor)] = _Step(lambda _: [read()], (), [tensor], varies)

    def record(
        self,
        replay: Callable[[Sequence[Value]], Sequence[Value]],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
    ) -> None:
        step = _Step(replay, inputs, outputs)
        passed_through = {id(tensor) for tensor in _traced(inputs)}
        for tensor in _traced(outputs):
            if id(tensor) not in passed_through:
                self._steps.setdefault(id(tensor), step)

    def is_constant(self, value: Value) -> bool:
        """Whether `value` follows from weights and shapes, and from no input's values."""
        pending, seen = _traced(value), set()
        while pending:
            tensor = pending.pop()
            if id(tensor) in seen:
                continue
            seen.add(id(tensor))
            if step := self._steps.get(id(tensor)):
                if step.varies or tensor.size > limits.FOLDED_ELEMENTS:
                    return False
                pending += _traced(step.inputs)
            elif isinstance(tensor, jax.core.Tracer) or not isinstance(tensor, jax.Array):
                return False
        return True

    def host_value(self, value: Value) -> Value:
        pending = _traced(value)
        while pending:
            tensor = pending[-1]
            if id(tensor) in self._values:
                pending.pop()
                continue
            step = self._step_of(tensor)
            if missing := [x for x in _traced(step.inputs) if id(x) not in self._values]:
                pending += missing
                continue
            results = step.replay(self._known(step.inputs))
            for output, result in zip(*map(jax.tree.leaves, (step.outputs, results)), strict=False):
                self._values[id(output)] = np.asarray(result)
        return self._known(value)

    def _known(self, value: Value) -> Value:
        return jax.tree.map(lambda x: x if on_host(x) else self._values[id(x)], value)

    def _step_of(self, tensor: Tensor) -> _Step:
        if tensor.size > limits.FOLDED_ELEMENTS:
            raise Error(
                f"a shape depends on a tensor of {tensor.size:,} elements, past the limit of "
                f"{limits.FOLDED_ELEMENTS:,} that constant folding may allocate"
            )
        if id(tensor) not in self._steps:
            if isinstance(tensor, jax.core.Tracer):
                raise DataDependentError(
                    "its output has a data-dependent shape, and an IPU needs static shapes"
                )
            self.record_source(tensor, lambda: np.asarray(tensor))
        return self._steps[id(tensor)]


def _traced(value: Value) -> list[Tensor]:
    return [leaf for leaf in jax.tree.leaves(value) if not on_host(leaf)]
