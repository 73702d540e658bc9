"""A graph as PopXL shows it: named tensors, and one node for each op that the user added."""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ipusim._graphcore.errors import BadState, BadType, BadValue, popart_exception
from ipusim._graphcore.internals import Op
from ipusim.popxl._bindings import GraphView
from ipusim.popxl._nodes import Call, Node
from ipusim.popxl._tensor import Constant, Tensor
from ipusim.popxl._variables import Variable
from ipusim.popxl.context import get_current_context

if TYPE_CHECKING:
    from ipusim.popxl.context import Ir

__all__ = ["Graph"]


class Graph:
    """Ops made inside `with graph:` are added to it."""

    _ir: Ir
    _id: str
    _nodes: list[Node]
    _tensors: dict[str, Tensor]  # by id
    _inputs: list[Tensor]
    _outputs: list[Tensor]
    _by_ref_inputs: set[Tensor]
    _call_sites: list[Call]
    _hooks: dict[int, Callable[[Op], Any]]
    _pb_graph: GraphView
    _has_own_gradient = False  # which a caller's autodiff must be given
    _handles = itertools.count(1)

    def __init__(self) -> None:
        raise BadType("A Graph cannot be constructed. Use ir.main_graph or ir.create_graph.")

    @classmethod
    def _create(cls, ir: Ir, id: str) -> Graph:
        self = object.__new__(cls)
        self._ir, self._id, self._tensors, self._hooks = ir, id, {}, {}
        self._nodes, self._inputs, self._outputs, self._call_sites = [], [], [], []
        self._by_ref_inputs, self._pb_graph = set(), GraphView(self)
        return self

    @property
    def id(self) -> str:
        """The scope of its tensors' ids. The main graph's is empty."""
        return self._id

    @property
    def name(self) -> str:
        return self._id or "main"

    @property
    def ir(self) -> Ir:
        return self._ir

    @property
    def main_graph(self) -> Graph:
        return self._ir.main_graph

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(self._inputs)

    @property
    def inputs_by_name(self) -> dict[str, Tensor]:
        return {t.name: t for t in self._inputs}

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self._outputs)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(self._tensors.values())

    @property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(t for t in self._tensors.values() if isinstance(t, Variable))

    @property
    def constants(self) -> tuple[Constant, ...]:
        return tuple(t for t in self._tensors.values() if isinstance(t, Constant))

    @property
    def called_graphs(self) -> tuple[Graph, ...]:
        return tuple(dict.fromkeys(graph for node in self._nodes for graph in node.callees))

    def get_tensor(self, tensor_id: str) -> Tensor:
        if tensor_id not in self._tensors:
            raise popart_exception(f"Graph {self.name} has no tensor with the id {tensor_id!r}.")
        return self._tensors[tensor_id]

    def register_op_created_hook(self, fn: Callable[[Op], Any]) -> int:
        """Call `fn` with each op that is added to this graph. Returns a handle."""
        handle = next(self._handles)
        self._hooks[handle] = fn
        return handle

    def remove_op_created_hook(self, handle: int) -> None:
        if self._hooks.pop(handle, None) is None:
            raise BadValue(f"Graph {self.name} has no hook with the handle {handle!r}.")

    @classmethod
    def _from_pb(cls, view: GraphView) -> Graph:
        return view.graph

    def _create_tensor_id(self, name: str | None = None) -> str:
        """An id that no tensor has yet."""
        return self._unused_id("/".join([*get_current_context().name_scopes, name or "t"]))

    def _unused_id(self, name: str) -> str:
        id = stem = self._scope + name
        while id in self._tensors:
            id = f"{stem}__t{next(self._ir._name_clashes)}"
        return id

    @property
    def _scope(self) -> str:
        return f"{self._id}/" if self._id else ""

    def _add_tensor(self, tensor: Tensor, name: str) -> None:
        self._enter(tensor, self._create_tensor_id(name))

    def _rename(self, tensor: Tensor, id: str) -> None:
        del self._tensors[tensor._id]
        self._enter(tensor, self._unused_id(id.removeprefix(self._scope)))

    def _enter(self, tensor: Tensor, id: str) -> None:
        tensor._graph, tensor._name, tensor._id = self, id.removeprefix(self._scope), id
        self._tensors[id] = tensor

    def _restore_order(self) -> None:
        """Put each op after those that it needs, moving as few as will do."""
        needs = {
            node: [*node.predecessors, *(x._producer for x in node.inputs if x._graph is self)]
            for node in self._nodes
        }
        latest = {node: position for position, node in enumerate(self._nodes)}
        try:
            order = list(filter(None, graphlib.TopologicalSorter(needs).static_order()))
        except graphlib.CycleError as error:
            raise popart_exception(f"These ops wait for each other: {error.args[1]}.") from None
        for node in order:
            latest[node] = max(latest[x] for x in (node, *filter(None, needs[node])))
        rank = {node: (latest[node], position) for position, node in enumerate(order)}
        self._nodes.sort(key=rank.__getitem__)

    def _add_output(self, tensor: Tensor) -> None:
        """Calls that exist already return it too."""
        self._outputs.append(tensor)
        for site in self._call_sites:
            site.return_also(tensor)

    def __enter__(self) -> Graph:
        graphs = get_current_context().graphs
        if graphs and graphs[-1].ir is not self._ir:
            raise BadState("A graph of another Ir is open. Leave it before entering this one.")
        graphs.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        get_current_context().graphs.pop()

    def __contains__(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            raise BadType(f"A graph contains Tensors, not {type(value).__name__} objects.")
        return value._graph is self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Graph):
            raise BadType(f"A Graph compares with a Graph, not with {type(other).__name__}.")
        return self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Graph[id={self._id}]"
