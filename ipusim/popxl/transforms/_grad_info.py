"""What the inputs and outputs of a gradient graph stand for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ipusim._graphcore import internals
from ipusim._graphcore.errors import BadType
from ipusim._graphcore.internals import ExpectedConnectionType as ExpectedConnectionType
from ipusim.popxl._bindings import GraphView
from ipusim.popxl._tensor import Tensor
from ipusim.popxl.graph import Graph
from ipusim.popxl.ops.call import CallSiteInfo


@dataclass(frozen=True)
class ExpectedConnection:
    connection_type: ExpectedConnectionType
    fwd_tensor: Tensor

    @classmethod
    def _from_pb(cls, graph: GraphView, each: internals.ExpectedConnection) -> ExpectedConnection:
        return cls(each.type, graph.graph.get_tensor(each.fwdId))

    @property
    def _pb_ec(self) -> internals.ExpectedConnection:
        return internals.ExpectedConnection(self.fwd_tensor.id, self.connection_type)


class GradGraphInfo:
    """A gradient graph, with the forward tensor behind each of its inputs and outputs."""

    graph: Graph
    forward_graph: Graph
    expected_inputs: tuple[ExpectedConnection, ...]
    expected_outputs: tuple[ExpectedConnection, ...]

    def __init__(self) -> None:
        raise BadType("A GradGraphInfo cannot be constructed. Use popxl.transforms.autodiff.")

    @classmethod
    def _create(
        cls,
        graph: Graph,
        forward_graph: Graph,
        provided: Sequence[Tensor],
        values: Sequence[Tensor],
        found: Sequence[Tensor],
    ) -> GradGraphInfo:
        self = object.__new__(cls)
        self.graph, self.forward_graph = graph, forward_graph
        value, gradient = ExpectedConnectionType.Fwd, ExpectedConnectionType.FwdGrad
        self.expected_inputs = (
            *(ExpectedConnection(gradient, y) for y in provided),
            *(ExpectedConnection(value, x) for x in values),
        )
        self.expected_outputs = tuple(ExpectedConnection(gradient, x) for x in found)
        return self

    @classmethod
    def _from_pb(cls, ir: Any, forward: GraphView, info: internals.BwdGraphInfo) -> GradGraphInfo:
        self = object.__new__(cls)
        self.graph = next(view.graph for view in ir.getAllGraphs() if view.id == info.bwdGraphId)
        self.forward_graph = forward.graph
        self.expected_inputs, self.expected_outputs = (
            tuple(ExpectedConnection._from_pb(forward, each) for each in connections)
            for connections in (info.expectedInputs, info.expectedOutputs)
        )
        return self

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """Tensors of the forward graph."""
        return tuple(connection.fwd_tensor for connection in self.expected_inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """Tensors of the forward graph."""
        return tuple(connection.fwd_tensor for connection in self.expected_outputs)

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """The forward values for a call of the gradient graph. Pass the gradients by position."""
        _require_call_of(self.forward_graph, fwd_call_info)
        return {
            x: fwd_call_info.graph_to_parent(connection.fwd_tensor)
            for x, connection in zip(self.graph.inputs, self.expected_inputs, strict=False)
            if connection.connection_type is ExpectedConnectionType.Fwd
        }

    def fwd_graph_ins_to_grad_parent_outs(
        self, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """For each input of the forward graph, its gradient in the caller."""
        _require_call_of(self.graph, grad_call_info)
        return dict(zip(self.outputs, grad_call_info.outputs, strict=False))

    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """For each operand of the forward call, its gradient in the caller."""
        _require_call_of(self.forward_graph, fwd_call_info)
        gradients = self.fwd_graph_ins_to_grad_parent_outs(grad_call_info)
        return {fwd_call_info.graph_to_parent(x): dx for x, dx in gradients.items()}

    def __repr__(self) -> str:
        fields = ("graph", "forward_graph", "expected_inputs", "expected_outputs")
        return f"GradGraphInfo[{', '.join(f'{key}={getattr(self, key)}' for key in fields)}]"


def _require_call_of(graph: Graph, site: CallSiteInfo) -> None:
    if site.called_graph is not graph:
        raise BadType(f"The call site is one of {site.called_graph}, and not of {graph}.")
