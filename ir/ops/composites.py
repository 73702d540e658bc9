"""Ops that Graphcore's libraries run as one, such as a softmax, however they were spelt."""

from collections.abc import Hashable
from typing import Any

from ipusim.ir.graph import NO_RESOURCES, Graph, Spec, Trait
from ipusim.ir.ops.compute import Reduction
from ipusim.ir.ops.control import Control, results_of
from ipusim.ir.ops.registry import define, require

ACTIVATIONS = (
    *("relu", "leaky_relu", "relu6", "sigmoid", "tanh", "swish", "gelu", "gelu_erf"),
    *("elu", "selu", "softplus", "mish", "hard_sigmoid", "hard_swish"),
)
SOFTMAXES = ("softmax", "log_softmax", "cross_entropy")
NORMS = ("layer_norm", "rms_norm", "group_norm", "batch_norm")
NAMES = (*ACTIVATIONS, *SOFTMAXES, *NORMS, "dropout")


@define("composite", Trait.HOLDS_GRAPHS, Trait.COMPUTE)
class Composite(Control):
    """`body` gives the values, and the library's op of this `name` the cost.

    The first operand is the tensor that it works on, or that tensor's gradient. The ops of the
    body have no settings and no origins of their own, so that equal bodies can be one graph.
    """

    name: str
    body: Graph
    gradient: bool = False  # it is the backward pass of that op

    @property
    def title(self) -> str:
        return f"{self.name}_grad" if self.gradient else self.name

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.attrs["body"],)

    @property
    def resources(self) -> frozenset[Hashable]:
        return NO_RESOURCES

    @property
    def size(self) -> int:
        """How many elements it works on."""
        return max(x.size for x in (*self.inputs, *self.outputs))

    @property
    def rows(self) -> tuple[Any, ...]:
        """The shape and the axes over which it takes statistics, if it takes any."""
        reductions = [
            (op.inputs[0].shape, op.axes)
            for graph in self.body.graphs()
            for op in graph.ops
            if isinstance(op, Reduction) and op.op != "max" and op.inputs[0].size == self.size
        ]
        return reductions[0] if reductions else ()

    def infer(self, *operands: Spec) -> list[Spec]:
        require(self.name in NAMES, f"name must be one of {NAMES}")
        return results_of(self.body, operands)

    def overwritable(self) -> list[tuple[int, int]]:
        x, y = self.inputs[0], self.outputs[0]
        return [(0, 0)] if (x.size, x.dtype.itemsize) == (y.size, y.dtype.itemsize) else []
