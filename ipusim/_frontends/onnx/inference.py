"""Sorts what a model stores into the constants of its program and the weights that it is given."""

from collections.abc import Collection, Mapping

import onnx

from ipusim._frontends.onnx.weights import Weight
from ipusim._operators import protos
from ipusim._operators.errors import describe_node
from ipusim._operators.functions import function_key
from ipusim._operators.node import SMALL
from ipusim.ir.errors import Error

# Operators that first combine these inputs among themselves.
_COMBINED = {
    "BatchNormalization": slice(1, None),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), slice(3, 4)),
}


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
            needed.update(protos.names_read(node))
            live.append(node)
    graph = onnx.GraphProto(node=live[::-1])
    light = onnx.ModelProto(graph=graph, opset_import=model.opset_import, functions=model.functions)
    return light, {name: weight for name, weight in weights.items() if name in needed}


def constant_names(
    graph: onnx.GraphProto, weights: Mapping[str, Weight], overridable: Collection[str]
) -> set[str]:
    """Scalars and short index vectors, and the small weights that a compiler would compute with."""
    found = {name for name, weight in weights.items() if weight.is_constant}
    known = {name for name, weight in weights.items() if weight.size <= SMALL} - set(overridable)
    for node in graph.node:
        read = set(protos.names_read(node))
        if read <= known:
            found |= read
            known.update(node.output)
        found |= known.intersection(node.input[_COMBINED.get(node.op_type, slice(0))])
    return found & weights.keys()
