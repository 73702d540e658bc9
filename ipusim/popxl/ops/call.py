"""Calls of graphs."""

from collections.abc import Iterable, Mapping
from typing import Any

from ipusim._graphcore.errors import BadIndex, BadType, BadValue, popart_exception
from ipusim.popxl._checks import check_in_graph
from ipusim.popxl._nodes import Call, Repeat
from ipusim.popxl._tensor import Tensor, constant
from ipusim.popxl.context import get_current_graph
from ipusim.popxl.graph import Graph

__all__ = ["CallSiteInfo", "call", "call_with_info"]

InputsDict = Mapping[Tensor, Any] | None


class CallSiteInfo:
    """Relates the tensors of a called graph to those of its caller, the parent, at one call."""

    _node: Call

    def __init__(self, node: Any) -> None:
        self._node = node
        # The leading inputs and outputs of the called graph that the parent has no tensor for.
        self._hidden = (2, 1) if isinstance(node, Repeat) else (0, 0)

    @property
    def called_graph(self) -> Graph:
        return self._node.callees[0]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(self._node.inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self._node.outputs)

    def parent_input(self, idx: int) -> Tensor:
        return _entry(self._node.inputs, idx - self._hidden[0], "input")

    def parent_output(self, idx: int) -> Tensor:
        return _entry(self._node.outputs, idx, "output")

    def graph_to_parent_input_index(self, idx: int) -> int:
        return idx

    def parent_to_graph_input_index(self, idx: int) -> int:
        return idx

    def graph_to_parent_output_index(self, idx: int) -> int:
        return idx - self._hidden[1]

    def parent_to_graph_output_index(self, idx: int) -> int:
        return idx + self._hidden[1]

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        """The caller's tensor for an input or an output of the called graph."""
        for inner, outer in self._pairs():
            if inner is graph_tensor:
                return outer
        raise BadValue(f"{graph_tensor} is not an input or an output of {self.called_graph}.")

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        """The first input of the called graph that it is passed as, or the output that it is."""
        for inner, outer in self._pairs():
            if outer is parent_tensor:
                return inner
        raise BadValue(f"{parent_tensor} is not an input or an output of this call.")

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = False
    ) -> None:
        """Pass an input by reference at this call alone. What the graph writes is copied back."""
        if parent_tensor not in self._node.inputs:
            raise BadValue(f"{parent_tensor} is not an input of this call.")
        self._node.modified.add(self._node.inputs.index(parent_tensor))

    @property
    def _op(self) -> Any:
        return self._node.graph._pb_graph.op_view(self._node)

    def _pairs(self) -> Iterable[tuple[Tensor, Tensor]]:
        """Each tensor of the called graph with the parent's: inputs first."""
        graph = self.called_graph
        yield from zip(graph._inputs[self._hidden[0] :], self._node.inputs, strict=False)
        yield from zip(graph._outputs[self._hidden[1] :], self._node.outputs, strict=False)


def call(graph: Graph, *inputs: Any, inputs_dict: InputsDict = None) -> tuple[Tensor, ...]:
    """Run `graph` on copies of the inputs, and return a tuple of its outputs.

    `inputs` fill the graph's inputs in order, and `inputs_dict` binds those that it names.
    """
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs


def call_with_info(
    graph: Graph, *inputs: Any, inputs_dict: InputsDict = None, check_inputs: bool = True
) -> CallSiteInfo:
    node = Call("Call", graph, bind(graph, inputs, inputs_dict, check_inputs))
    for output in graph._outputs:
        node.return_also(output)
    graph._call_sites.append(node)
    node.add_to_graph([x._place for x in graph._inputs])
    return CallSiteInfo(node)


def bind(graph: Graph, inputs: Iterable[Any], named: InputsDict, need_all: bool) -> list[Tensor]:
    """The caller's tensor for each input of `graph`."""
    caller = get_current_graph()
    if not isinstance(graph, Graph):
        raise BadType(f"Expected a Graph, as ir.create_graph gives, not {graph!r}.")
    if graph.ir is not caller.ir or graph is caller or graph is graph.main_graph:
        raise BadValue(f"Graph {caller.name} can call only other subgraphs of its own Ir.")
    flat = [x for each in inputs for x in (each if _is_spread(each) else [each])]
    if len(flat) > len(graph._inputs):
        raise BadValue(
            f"Too many inputs: {graph.name} takes {len(graph._inputs)}, not {len(flat)}."
        )
    given = dict(zip(graph._inputs, flat, strict=False))
    parameters = set(graph._inputs)
    for parameter, value in (named or {}).items():
        if parameter not in parameters:
            raise BadValue(f"The key {parameter!r} of inputs_dict is not an input of {graph.name}.")
        if parameter in given:
            raise BadValue(f"{parameter} is given both by position and in inputs_dict.")
        given[parameter] = value
    if need_all and (missing := [x.name for x in graph._inputs if x not in given]):
        raise BadValue(f"Not enough inputs: {graph.name} also needs {missing}.")
    return [_argument(caller, x, given[x]) for x in graph._inputs if x in given]


def _is_spread(value: Any) -> bool:
    is_scalar = getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not isinstance(value, Tensor) and not is_scalar


def _argument(caller: Graph, parameter: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        check_in_graph(caller, **{f"The input for {parameter.name!r}": value})
        mine, theirs = ([size for size in x.shape if size != 1] for x in (value, parameter))
        if mine != theirs or value.dtype._device != parameter.dtype._device:
            raise popart_exception(f"{value} has another type than the input {parameter}.")
        return value
    try:
        return constant(value, parameter.dtype)
    except (TypeError, ValueError):
        raise BadType(f"{value!r} is no Tensor, and makes no constant for {parameter}.") from None


def _entry(tensors: list[Tensor], position: int, role: str) -> Tensor:
    if not 0 <= position < len(tensors):
        raise BadIndex(f"The index is outside this op's {len(tensors)} {role}s.")
    return tensors[position]
