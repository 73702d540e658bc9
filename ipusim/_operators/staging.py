"""Evaluates subgraphs inside `lax` control flow, which nothing leaves except as a result."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from onnx import GraphProto

from ipusim._operators.node import Check, Node
from ipusim._operators.padding.values import whole
from ipusim._operators.values import Tensor, Value

NO_FAULT = np.int32(0)


class Staging:
    """Carries a node's run-time checks, and its 64-bit types, out of its branches or its body.

    The checks travel as a fault: the number, from 1, of the first one that failed.
    Padding cannot leave `lax` control flow, so only a node that uses none `passes_padding`.
    """

    def __init__(self, node: Node, *, passes_padding: bool = False) -> None:
        self._node, self._passes_padding = node, passes_padding
        self._problems: list[str] = []
        self._output_types: list[list[np.dtype]] = []

    def run(
        self,
        graph: GraphProto,
        arguments: Sequence[Value],
        fault: Tensor = NO_FAULT,
        iteration: Tensor | None = None,
    ) -> tuple[list[Value], Tensor]:
        """The outputs of `graph`, and the fault after it."""
        return self.call(lambda node: node.run(graph, arguments, iteration=iteration), fault)

    def call(
        self, evaluate: Callable[[Node], Sequence[Value]], fault: Tensor = NO_FAULT
    ) -> tuple[list[Value], Tensor]:
        """The outputs of `evaluate(node)`, and the fault after it."""
        checks: list[Check] | None = None if self._node.frame.checks is None else []
        frame = dataclasses.replace(self._node.frame, checks=checks)
        outputs = list(evaluate(dataclasses.replace(self._node, frame=frame)))
        if not self._passes_padding:
            outputs = whole(self._node, outputs)
        for problem, holds in checks or ():
            self._problems.append(problem)
            fault = jnp.where(holds | (fault != NO_FAULT), fault, len(self._problems))
        declared = self._node.evaluator.declared_types.of
        self._output_types = [[declared(x) for x in jax.tree.leaves(each)] for each in outputs]
        return outputs, fault

    def enter(self, carried: Sequence[Value], initial: Sequence[Value]) -> None:
        """Gives the values that a body receives the declared types of those they come from."""
        types = self._node.evaluator.declared_types
        for inner, outer in zip(jax.tree.leaves(carried), jax.tree.leaves(initial), strict=True):
            types.declare(inner, types.of(outer))

    def leave(self, results: Sequence[Value], fault: Tensor) -> tuple[Value, ...]:
        """The node's outputs, which stand for the last outputs of the subgraph."""
        if (checks := self._node.frame.checks) is not None:
            checks.extend((each, fault != number) for number, each in enumerate(self._problems, 1))
        for value, dtypes in zip(reversed(results), reversed(self._output_types), strict=False):
            for tensor, dtype in zip(jax.tree.leaves(value), dtypes, strict=True):
                self._node.evaluator.declared_types.declare(tensor, dtype)
        return tuple(results)
