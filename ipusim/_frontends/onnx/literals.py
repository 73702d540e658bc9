"""Tells the constants that PyTorch's exporters store as initializers from the parameters."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from ipusim._frontends.onnx.weights import Weight

SEPARATED = "/literal"  # after a parameter's name, for the literal that was merged with it
_RECORD = "ipusim.literal"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_PLACEHOLDER = "pkg.torch.onnx.original_node_name"
_CALL = "pkg.torch.onnx.fx_node"

# For files without metadata. The second is a Constant node that a simplifier has lifted.
_UNNAMED_SCALAR = re.compile(r"val_\d+|scalar_tensor(_default)?(_\d+)?")
_LIFTED_CONSTANT = re.compile(r"(.*/)?Constant(_\d+)?_output_0")
_TORCHSCRIPT_NODE = re.compile(r"/|[A-Z][A-Za-z]*_\d+$")


def recorded(model: onnx.ModelProto) -> list[str]:
    return [entry.value for entry in model.metadata_props if entry.key.startswith(_RECORD)]


def record(model: onnx.ModelProto, names: list[str]) -> None:
    """Notes the literals in a copy that lacks some of the exporter's notes, and may be saved."""
    known = recorded(model)
    for number, name in enumerate((name for name in names if name not in known), len(known)):
        model.metadata_props.add(key=f"{_RECORD}.{number}", value=name)


def find(model: onnx.ModelProto) -> list[str]:
    """The initializers that the file shows to be no parameter, nor computed from one."""
    graph = model.graph
    if signature := _metadata(graph).get(_SIGNATURE):
        found = _declared(graph, set(re.findall(r": PARAMETER target='(.*)'", signature)))
    elif model.producer_name == "pytorch":
        # TorchScript's exporter keeps literals as Constant nodes, and leaves `val_1` to its users.
        is_torchscript = any(_TORCHSCRIPT_NODE.match(node.name) for node in graph.node)
        found = [
            tensor.name
            for tensor in graph.initializer
            if _LIFTED_CONSTANT.fullmatch(tensor.name)
            or (_is_unnamed(tensor) and not is_torchscript)
        ]
    else:
        found = []
    return list(dict.fromkeys(recorded(model) + found))


def separate(
    exported: onnx.GraphProto, copy: onnx.GraphProto, weights: Mapping[str, Weight]
) -> None:
    """Gives back its own constant to a literal that was merged with an equal scalar parameter."""
    placeholders = {
        info.name: note[_PLACEHOLDER]
        for info in (*exported.input, *exported.value_info)
        if info.name in weights and not weights[info.name].shape
        if (note := _metadata(info)).get(_KIND) == "PARAMETER" and _PLACEHOLDER in note
    }
    constants = {}
    for node in copy.node:
        for position, name in enumerate(node.input):
            if name in placeholders and _is_written(node, placeholders[name], weights[name]):
                constants[name] = node.input[position] = name + SEPARATED
    for name, own in constants.items():
        value = onnx.numpy_helper.from_array(weights[name].read())
        copy.node.insert(0, onnx.helper.make_node("Constant", [], [own], value=value))


def _is_written(node: onnx.NodeProto, placeholder: str, scalar: Weight) -> bool:
    """Whether the call behind a node spells out this value, and does not read the parameter."""
    call = _metadata(node).get(_CALL, "").partition("(args = ")[2]
    words = re.findall(r"[%\w.+-]+", call)
    numbers = [float(word) for word in words if re.fullmatch(r"-?\d+\.?\d*(e[+-]\d+)?", word)]
    return f"%{placeholder}" not in words and scalar.read() in np.array(numbers).astype(
        scalar.dtype
    )


def _declared(graph: onnx.GraphProto, parameters: set[str]) -> list[str]:
    notes = {info.name: _metadata(info) for info in (*graph.input, *graph.value_info)}
    sources = {
        name: set(re.findall(r"'([^']*)'", note[_FOLDED_FROM]))
        for name, note in notes.items()
        if _FOLDED_FROM in note
    }
    # A fusion, as of a batch norm into a convolution, leaves no note of the parameters it took.
    untraced = parameters.difference((x.name for x in graph.initializer), *sources.values())

    def is_literal(tensor: onnx.TensorProto) -> bool:
        name = tensor.name
        if name in parameters:
            return False
        if name not in notes:  # added after the export, or its note was dropped
            return _is_unnamed(tensor)
        if name in sources:
            return parameters.isdisjoint(sources[name])
        if _KIND in notes[name]:
            return notes[name][_KIND] != "PARAMETER"
        return not tensor.dims or not untraced

    return [tensor.name for tensor in graph.initializer if is_literal(tensor)]


def _is_unnamed(tensor: onnx.TensorProto) -> bool:
    return not tensor.dims and bool(_UNNAMED_SCALAR.fullmatch(tensor.name))


def _metadata(message: Any) -> Mapping[str, str]:
    return {entry.key: entry.value for entry in message.metadata_props}
