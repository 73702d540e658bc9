"""PopART's private view of graphs, ops and tensors, through which popxl-addons rewrites them.

Each view wraps one of PopXL's own objects and holds nothing of the program itself.
"""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ipusim._graphcore import internals
from ipusim._graphcore.errors import Unsupported, popart_exception
from ipusim._graphcore.internals import GraphId, Region, TensorType
from ipusim.ir.errors import IpusimWarning
from ipusim.popxl._nodes import IDS, Call, Leaf, Node, Repeat
from ipusim.popxl._tensor import Tensor

if TYPE_CHECKING:
    from ipusim.popxl.context import Graph


@dataclasses.dataclass(frozen=True)
class TensorView(internals.Tensor):
    tensor: Tensor

    @property
    def id(self) -> str:
        return self.tensor.id

    @property
    def info(self) -> Any:
        shape = list(self.tensor.shape)
        return SimpleNamespace(shape=lambda: shape, nelms=lambda: self.tensor.nelms)

    @property
    def consumers(self) -> Any:
        ops = [view(node) for node in self.tensor._graph._nodes if self.tensor in node.inputs]
        return SimpleNamespace(getOps=lambda: ops)

    def tensorType(self) -> TensorType:
        return self.tensor._type

    def getGraph(self) -> GraphView:
        return self.tensor._graph._pb_graph

    def hasProducer(self) -> bool:
        return self.tensor._producer is not None

    def getProducer(self) -> OpView:
        if self.tensor._producer is None:
            raise popart_exception(f"No op makes {self.tensor}.")
        return view(self.tensor._producer)

    def modifiedRegionsByOps(self, ops: Iterable[OpView]) -> list[Region]:
        """An upper bound. A call copies back only what its graph does write."""
        return [Region(is_empty=not any(op.node.overwrites for op in ops))]


@dataclasses.dataclass(frozen=True)
class OpView(internals.Op):
    """A clone has the operands and results of its original until it is given its own."""

    node: Node

    @property
    def id(self) -> int:  # type: ignore[override]
        return self.node.id

    def opType(self) -> str:
        return self.node.type

    def getVirtualGraphId(self) -> int:
        return self.node.place.ipu

    def getSourceIpu(self, id: str | None = None) -> int:
        return self.node.place.ipu

    def getCalledGraphs(self) -> list[GraphView]:
        return [graph._pb_graph for graph in self.node.callees]

    def getInputTensors(self) -> list[TensorView]:
        return list(map(TensorView, self.node.inputs))

    def getOutputTensors(self) -> list[TensorView]:
        return list(map(TensorView, self.node.outputs))

    def getInputIndexMap(self) -> dict[int, TensorView]:
        return dict(enumerate(self.getInputTensors(), self._first_input))

    def getOutputIndexMap(self) -> dict[int, TensorView]:
        return dict(enumerate(self.getOutputTensors()))

    def inTensor(self, index: int) -> TensorView:
        return self.getInputIndexMap()[index]

    def outTensor(self, index: int) -> TensorView:
        return TensorView(self.node.outputs[index])

    def inId(self, index: int) -> str:
        return self.inTensor(index).id

    def outId(self, index: int) -> str:
        return self.outTensor(index).id

    def hasInput(self, index: int) -> bool:
        return 0 <= index - self._first_input < len(self.node.inputs)

    def hasInputTensor(self, x: TensorView) -> bool:
        return x.tensor in self.node.inputs

    def inIndex(self, x: TensorView) -> int:
        return self.node.inputs.index(x.tensor) + self._first_input

    def cloneIntoGraph(self, destination: GraphView) -> OpView:
        clone, graph = copy.copy(self.node), destination.graph
        clone.id, clone.graph = next(IDS), graph
        clone.inputs, clone.outputs = list(clone.inputs), list(clone.outputs)
        clone.after = tuple(destination.clones_before(self.node))
        if isinstance(clone, Call):
            clone.modified = set(clone.modified)
            if self.node in clone.callee._call_sites:
                clone.callee._call_sites.append(clone)
        graph._nodes.append(clone)
        destination.clones[self.node] = clone
        return view(clone)

    def connectInTensor(self, index: int, id: str, source_ipu: int | None = None) -> None:
        node, position = self.node, index - self._first_input
        x = node.graph.get_tensor(id)
        if position > len(node.inputs):
            raise popart_exception(f"{node} needs its operands in order, not {index} next.")
        if position < len(node.inputs):
            x._place = x._place or node.inputs[position]._place
        node.inputs[position : position + 1] = [x]
        if x._producer and x._producer.id > node.id:
            node.graph._restore_order()

    def createAndConnectOutTensor(self, index: int, id: str) -> None:
        node = self.node
        is_new = index == len(node.outputs) and isinstance(node, Call)
        like = node.callees[0]._outputs[index] if is_new else node.outputs[index]
        result = node.graph._pb_graph.tensor_like(like, id)
        result._producer = node
        node.outputs[index : index + 1] = [result]

    def setup(self) -> None:
        """The types of the results are known already, so this only checks the connections."""
        for x in (*self.node.inputs, *self.node.outputs):
            if x._graph is not self.node.graph:
                raise popart_exception(f"{self.node} is still connected to {x} of another graph.")

    def disconnectAllInputs(self) -> None:
        """They stay, since the op's body may ask for their types. `eraseOp` must follow."""

    def disconnectAllOutputs(self) -> None:
        for result in self.node.outputs:
            result._producer = None

    @property
    def _first_input(self) -> int:
        return 0


class PlannedView(OpView):
    """An op for which PopLibs searches a plan."""

    def setAvailableMemoryProportion(self, proportion: float | None) -> None:
        settings = self.node.settings
        self.node.settings = dataclasses.replace(settings, available_memory_proportion=proportion)


class MatMulView(PlannedView):
    def useFullyConnectedPass(self) -> bool:
        return False

    def setUseFullyConnectedPass(self, is_used: bool) -> None:
        if is_used:
            message = "The fully connected pass has no effect here: each matmul is planned alone."
            warnings.warn(message, IpusimWarning, stacklevel=2)


class CallView(OpView):
    node: Call

    def getCalledGraph(self) -> GraphView:
        return self.node.callees[0]._pb_graph

    def opInToSubgraphInIndex(self, index: int) -> int:
        return index

    def subgraphInToOpInIndex(self, index: int) -> int:
        return index

    def addModified(self, index: int, regions: Iterable[Region]) -> None:
        if not all(region.is_empty for region in regions):
            self.node.modified.add(index - self._first_input)


class LoopView(CallView):
    """It calls a wrapper, whose first inputs are a counter and a condition."""

    node: Repeat

    def getTripCountValue(self) -> int:
        return self.node.count

    def getNumExplicitInputs(self) -> int:
        return self._first_input + len(self.node.inputs)

    def addLoopInput(self, index: int, id: str, inner_id: str, overwrite: bool) -> None:
        if overwrite or index != self.getNumExplicitInputs():
            raise Unsupported(f"{self.node} takes a new input only after its others.")
        wrapper = self.getCalledGraph()
        wrapper.graph._inputs.append(wrapper.tensor_like(self.node.graph.get_tensor(id), inner_id))
        self.connectInTensor(index, id)

    def addLoopOutput(self, index: int, id: str, inner_id: str, overwrite: bool) -> None:
        if not overwrite or id != self.outId(index):
            raise Unsupported(f"An output of {self.node} can be replaced, but none added.")
        wrapper = self.node.callees[0]
        wrapper._outputs[1 + index] = wrapper.get_tensor(inner_id)

    @property
    def _first_input(self) -> int:
        return 2


_PLANNED = ("Conv", "ConvTranspose", "Gather", "Scatter", "ScatterReduce")


def view(node: Node) -> OpView:
    if isinstance(node, Call):
        return LoopView(node) if isinstance(node, Repeat) else CallView(node)
    forward = node.type.removesuffix("Grad") if isinstance(node, Leaf) else None
    if forward == "MatMul":
        return MatMulView(node)
    return PlannedView(node) if forward in _PLANNED else OpView(node)


class GraphView(internals.Graph, internals.TopoCons):
    def __init__(self, graph: Graph) -> None:
        self.graph, self.id = graph, GraphId(graph.id)
        self.clones: dict[Node, Node] = {}  # its ops that are copies, by their originals
        self._removed_outputs: set[int] = set()

    op_view, tensor_view = staticmethod(view), TensorView

    def getOps(self) -> list[OpView]:
        return list(map(view, self.graph._nodes))

    def getOpSchedule(self, requireOptimalSchedule: bool = False) -> list[OpView]:
        """The order in which ops are kept is always a valid one."""
        return self.getOps()

    def getCalledGraphs(self) -> list[GraphView]:
        return [graph._pb_graph for graph in self.graph.called_graphs]

    def getTensor(self, id: str) -> TensorView:
        return TensorView(self.graph.get_tensor(id))

    def getInputIds(self) -> list[str]:
        return [x.id for x in self.graph._inputs]

    def getOutputIds(self) -> list[str]:
        return [y.id for y in self.graph._outputs]

    def getInputId(self, index: int) -> str:
        return self.graph._inputs[index].id

    def getOutputId(self, index: int) -> str:
        return self.graph._outputs[index].id

    def getInputIndex(self, id: str) -> int:
        return self.getInputIds().index(id)

    def getOutputIndex(self, id: str) -> int:
        return self.getOutputIds().index(id)

    def getInputTensor(self, index: int) -> TensorView:
        return TensorView(self.graph._inputs[index])

    def getOutputTensor(self, index: int) -> TensorView:
        return TensorView(self.graph._outputs[index])

    def markAsOutput(self, id: str) -> None:
        """Calls that exist are left as they are."""
        if id not in self.getOutputIds():
            self.graph._outputs.append(self.graph.get_tensor(id))

    def removeOutput(self, index: int) -> None:
        """The others keep their positions, so it goes only once none follows it."""
        self._removed_outputs.add(index)
        while (last := len(self.graph._outputs) - 1) in self._removed_outputs:
            self._removed_outputs.remove(last)
            self.graph._outputs.pop()

    def eraseOp(self, id: int) -> None:
        node = next(node for node in self.graph._nodes if node.id == id)
        self.graph._nodes.remove(node)
        node.after, node.is_erased = node.predecessors, True
        if isinstance(node, Call) and node in node.callee._call_sites:
            node.callee._call_sites.remove(node)

    def setCanBeRecursivelyAutodiffed(self, can: bool) -> None:
        self.graph._has_own_gradient = not can

    def topoCons(self) -> GraphView:
        return self

    def transferToSubgraph(
        self, caller: OpView, moved: Mapping[OpView, Sequence[OpView]], remove: bool
    ) -> None:
        """Clones keep their order among themselves. The caller takes over the rest."""
        inside = {op.node for op in moved}
        before = [earlier for node in inside for earlier in node.predecessors]
        caller.node.after += tuple(dict.fromkeys(x for x in before if x not in inside))

    def clones_before(self, original: Node) -> Iterable[Node]:
        """The nearest clones here whose originals had to run before `original`."""
        pending, seen = list(original.after), set()
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                if node in self.clones:
                    yield self.clones[node]
                else:
                    pending += node.after

    def tensor_like(self, like: Tensor, id: str) -> Tensor:
        tensor = Tensor._create(self.graph, like.spec, like.name)
        tensor._place = like._place
        self.graph._rename(tensor, id)
        return tensor
