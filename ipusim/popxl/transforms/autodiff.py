"""`autodiff`, and what connects a gradient graph to the calls of its forward graph."""

from collections.abc import Iterable, Mapping
from typing import Any

from ipusim._graphcore.errors import popart_exception
from ipusim.popxl._checks import check_in_graph
from ipusim.popxl._tensor import Tensor
from ipusim.popxl.graph import Graph
from ipusim.popxl.transforms._backward import Differentiator
from ipusim.popxl.transforms._grad_info import (
    ExpectedConnection,
    ExpectedConnectionType,
    GradGraphInfo,
)

__all__ = ["ExpectedConnection", "ExpectedConnectionType", "GradGraphInfo", "autodiff"]


def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    return_all_grad_graphs: bool = False,
) -> Any:
    """Build the gradient graph of `graph`, and return its `GradGraphInfo`.

    The activations that it reads become further outputs of `graph`, and of every call of it.

    Args:
        grads_provided: The outputs whose gradients it takes. By default, all.
        grads_required: The inputs whose gradients it returns. By default, all; each must have one.
        called_graphs_grad_info: Gradient graphs to use for graphs that `graph` calls.
        return_all_grad_graphs: Return such a dictionary, for `graph` and all that it calls.
    """
    provided = list(graph.outputs if grads_provided is None else grads_provided)
    required = list(graph.inputs if grads_required is None else grads_required)
    for role, tensors, allowed in (
        ("output", provided, set(graph.outputs)),
        ("input", required, set(graph.inputs)),
    ):
        for x in tensors:
            check_in_graph(graph, **{f"An {role} to differentiate": x})
            if x not in allowed:
                raise popart_exception(f"{x} is not an {role} of {graph.name}.")
    differentiator = Differentiator(called_graphs_grad_info or {}, return_all_grad_graphs)
    info = differentiator.differentiate(graph, provided, required, need_all=True)
    return {**differentiator.known, graph: info} if return_all_grad_graphs else info
