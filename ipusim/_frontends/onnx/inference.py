"""What inference needs of a model, and which of its weights a compiler would compute with."""

from collections.abc import Collection, Mapping

import onnx

from ipusim._frontends.onnx.packing import with_packed_table
from ipusim._frontends.onnx.weights import Weight
from ipusim._operators import protos
from ipusim._operators.errors import describe_node
from ipusim._operators.functions import function_key
from ipusim.ir.errors import Error
from ipusim.ir.graph import Graph, Tensor
from ipusim.ir.ops.movement import Broadcast, Identity, Reshape, Transpose


def for_inference(
    model: onnx.ModelProto, stored: Mapping[str, Weight], overridable: Collection[str]
) -> tuple[onnx.ModelProto, dict[str, Weight]]:
    """The nodes and weights that the outputs need. The value of a Constant node is a weight."""
    needed = {*overridable, *(info.name for info in model.graph.output)}
    local = set(map(function_key, model.functions))
    weights, live = dict(stored), []
    for node in reversed(model.graph.node):
        if needed.isdisjoint(node.output):
            continue
        key, attributes = function_key(node), [attribute.name for attribute in node.attribute]
        if key[:2] == ("", "Constant") and key not in local and attributes == ["value"]:
            try:
                weights[node.output[0]] = Weight.of(protos.to_array(node.attribute[0].t))
            except Error as error:
                raise Error(f"{describe_node(node)}: {error}") from None
        else:
            if not any(name in overridable for name in node.input):
                node = with_packed_table(node, weights)
            needed.update(protos.names_read(node))
            live.append(node)
    graph = onnx.GraphProto(node=live[::-1])
    light = onnx.ModelProto(graph=graph, opset_import=model.opset_import, functions=model.functions)
    return light, {name: weight for name, weight in weights.items() if name in needed}


def combined_weights(graph: Graph, weights: Collection[Tensor]) -> set[Tensor]:
    """Those of the inputs `weights` from which an op works out something that never changes."""
    sources, found = {x: {x} for x in weights}, set()
    for op in graph.ops:
        if all(x in sources or x.is_constant for x in op.inputs):
            own = {source for x in op.inputs for source in sources.get(x, ())}
            sources.update(dict.fromkeys(op.outputs, own))
            if not isinstance(op, Identity | Reshape | Transpose | Broadcast):
                found |= own
    return found
