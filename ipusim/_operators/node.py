"""What an operator may ask of the evaluator, through its first argument."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from ipusim._operators import limits
from ipusim._operators.errors import describe_node
from ipusim._operators.provenance import Provenance
from ipusim._operators.typing_rules import DeclaredTypes
from ipusim._operators.values import Tensor, Value, device_dtype, numpy_dtype, on_host
from ipusim.ir.errors import Error

SMALL = 1024
"""Host tensors of up to this many elements are folded without being asked for."""

Check = tuple[str, Tensor]
"""A problem, and a traced scalar that is true unless it has occurred."""


class TooBigToFold(Exception):
    """Sends an operator that was running on the host to the device."""


@dataclass(frozen=True)
class Frame:
    """The surroundings of the nodes of one graph or function body."""

    opsets: Mapping[str, int]
    scope: Mapping[str, Value]
    key: jax.Array | None
    depth: int = 0
    checks: list[Check] | None = None
    """Collects the conditions that only a run can test. None where they are not tested."""
    named: bool = True
    """The nodes are the user's, and not part of the definition of a standard operator."""


class Evaluation(Protocol):
    """The part of an `Evaluator` that operators use."""

    provenance: Provenance
    declared_types: DeclaredTypes
    draws: int
    training: bool

    def evaluate(
        self, graph: onnx.GraphProto, given: Mapping[str, Value], frame: Frame
    ) -> Mapping[str, Value]: ...

    def apply(
        self, proto: onnx.NodeProto, inputs: Sequence[Value], frame: Frame
    ) -> list[Value]: ...


@dataclass(frozen=True)
class Node:
    proto: onnx.NodeProto
    opset: int
    evaluator: Evaluation
    frame: Frame
    xp: Any = jnp
    """NumPy while the operator is being folded on the host, else `jax.numpy`."""
    fold_limit: int = SMALL

    @property
    def op_type(self) -> str:
        return self.proto.op_type

    def wants(self, index: int) -> bool:
        """Whether the optional output `index` is asked for."""
        return index < len(self.proto.output) and bool(self.proto.output[index])

    def dtype(self, element_type: int) -> np.dtype:
        """The type in which `xp` holds an ONNX element type."""
        dtype = numpy_dtype(element_type)
        return dtype if self.xp is np else device_dtype(dtype)

    def allocate(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Announces a result that may be much larger than the operands, and returns its shape."""
        if any(size < 0 for size in shape):
            raise Error(f"the shape {list(shape)} has a negative size")
        if self.xp is np and math.prod(shape) > self.fold_limit:
            raise TooBigToFold
        check_shape(shape)
        return tuple(shape)

    def allocate_on_host(self, *shape: int) -> None:
        """Announces a table that the operator builds with NumPy, such as resampling weights."""
        if math.prod(shape) > limits.FOLDED_ELEMENTS:
            raise Error(
                f"it needs a table of {math.prod(shape):,} elements, past the limit of "
                f"{limits.FOLDED_ELEMENTS:,} that constant folding may allocate"
            )

    def host_value(self, value: Value) -> Value:
        """`value` as NumPy arrays. Raises `DataDependentError` if it is not known yet."""
        return self.evaluator.provenance.host_value(value)

    def can_require(self, operand: Tensor) -> bool:
        """Whether `require` would look at a condition on `operand`."""
        return on_host(operand) or self.frame.checks is not None

    def require(self, holds: Tensor, problem: str) -> None:
        """Makes it an error, now or when the program runs, unless `holds` is true everywhere."""
        if on_host(holds):
            if not holds.all():
                raise Error(problem)
        elif self.frame.checks is not None:
            self.frame.checks.append((f"{describe_node(self.proto)}: {problem}", holds.all()))

    def key(self, seed: float | None = None) -> jax.Array:
        """A fresh PRNG key, which also depends on the node's `seed` attribute."""
        if self.frame.key is None:
            raise Error("it draws random numbers, and no PRNG key was given")
        self.evaluator.draws += 1
        key = jax.random.fold_in(self.frame.key, self.evaluator.draws)
        return key if seed is None else jax.random.fold_in(key, np.float32(seed).view(np.uint32))

    def run(
        self,
        graph: onnx.GraphProto,
        arguments: Sequence[Value],
        *,
        staged: bool = False,
        iteration: Tensor | None = None,
    ) -> list[Value]:
        """Evaluates a subgraph, which sees the names around this node, and gives its outputs.

        Args:
            staged: The call is made inside `lax` control flow that carries no checks out.
            iteration: The traced counter of a loop, so that each pass draws other numbers.
        """
        if len(arguments) != len(graph.input):
            raise Error(f"its body takes {len(graph.input)} inputs, not {len(arguments)}")
        key = self.frame.key
        if key is not None and iteration is not None:
            key = jax.random.fold_in(key, iteration)
        checks = None if staged else self.frame.checks
        frame = dataclasses.replace(self.frame, key=key, depth=self.frame.depth + 1, checks=checks)
        given = {info.name: value for info, value in zip(graph.input, arguments, strict=True)}
        values = self.evaluator.evaluate(graph, given, frame)
        return [values[info.name] for info in graph.output]


def check_shape(shape: Sequence[int]) -> None:
    if len(shape) > limits.RANK:
        raise Error(f"a tensor has {len(shape)} axes, past the limit of {limits.RANK}")
    if any(size > limits.AXIS_LENGTH for size in shape) or math.prod(filter(None, shape)) >= 2**59:
        raise Error(
            f"the shape {list(shape)} is past the limit of {limits.AXIS_LENGTH:,} elements "
            "along an axis and 2**59 in all"
        )
