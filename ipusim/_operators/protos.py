"""Small readers of ONNX's protobuf messages."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

from ipusim._operators import limits
from ipusim._operators.errors import first_line
from ipusim._operators.registry import canonical_domain
from ipusim._operators.values import numpy_dtype
from ipusim.ir.errors import Error


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {canonical_domain(entry.domain): entry.version for entry in owner.opset_import}


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """`nodes` and those of their subgraphs, at any depth."""
    pending = [nodes]
    while pending:
        for node in pending.pop():
            yield node
            pending.extend(graph.node for graph in subgraphs(node))


def nesting(nodes: Iterable[onnx.NodeProto]) -> int:
    """How many levels of subgraphs lie below `nodes`."""
    depth = 0
    while graphs := [graph for node in nodes for graph in subgraphs(node)]:
        depth, nodes = depth + 1, [node for graph in graphs for node in graph.node]
    return depth


def given_names(graph: onnx.GraphProto) -> set[str]:
    """The names that have a value before any node of `graph` runs."""
    return {
        *(value.name for value in graph.input),
        *(tensor.name for tensor in graph.initializer),
        *(sparse.values.name for sparse in graph.sparse_initializer),
    }


def names_read(node: onnx.NodeProto) -> list[str]:
    return [*filter(None, node.input), *captured(node)]


def captured(node: onnx.NodeProto) -> list[str]:
    """The names that the node's subgraphs take from outside."""
    names = []
    for graph in subgraphs(node):
        local = given_names(graph).union(*(inner.output for inner in graph.node))
        read = [name for inner in graph.node for name in names_read(inner)]
        read += [value.name for value in graph.output]
        names += [name for name in read if name not in local]
    return names


def to_array(tensor: onnx.TensorProto) -> np.ndarray:
    """The value of a tensor that is stored in the message itself."""
    what = f"Tensor {tensor.name!r}"
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise Error(f"{what} is stored in another file; load the model by its path")
    try:
        numpy_dtype(tensor.data_type)
        if any(size < 0 for size in tensor.dims):
            raise ValueError(f"its shape is {list(tensor.dims)}")
        if math.prod(tensor.dims) > limits.FOLDED_ELEMENTS and (
            math.prod(tensor.dims) > 8 * tensor.ByteSize()
        ):
            raise ValueError(f"it has too little data for its shape {list(tensor.dims)}")
        count = math.prod(tensor.dims)
        if (
            tensor.data_type == tensor.FLOAT16
            and len(tensor.int32_data) == (count + 1) // 2 < count
        ):
            # PopART writes two halves to a number.
            halves = np.array(tensor.int32_data, np.int32).view(np.float16)
            return halves[:count].reshape(tensor.dims)
        return numpy_helper.to_array(tensor)
    except Exception as error:
        raise Error(f"{what} cannot be read: {first_line(error)}") from None


def to_dense(sparse: onnx.SparseTensorProto) -> np.ndarray:
    values, indices = to_array(sparse.values), to_array(sparse.indices)
    if math.prod(sparse.dims) > limits.FOLDED_ELEMENTS:
        raise Error(
            f"Sparse tensor {sparse.values.name!r} is past the limit of "
            f"{limits.FOLDED_ELEMENTS:,} elements that constant folding may allocate"
        )
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense


def initializers(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    dense = {tensor.name: to_array(tensor) for tensor in graph.initializer}
    return dense | {sparse.values.name: to_dense(sparse) for sparse in graph.sparse_initializer}


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    """The node's attributes as Python values: text decoded, tensors as arrays."""
    return {attribute.name: _attribute_value(attribute) for attribute in own_attributes(node)}


def own_attributes(node: onnx.NodeProto) -> list[AttributeProto]:
    """A name that starts with two underscores is a hint to some tool, and not the operator's."""
    return [attribute for attribute in node.attribute if not attribute.name.startswith("__")]


def _attribute_value(attribute: AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    match attribute.type:
        case AttributeProto.STRING:
            return value.decode()
        case AttributeProto.STRINGS:
            return [text.decode() for text in value]
        case AttributeProto.TENSOR:
            return to_array(value)
        case AttributeProto.SPARSE_TENSOR:
            return to_dense(value)
    return value


def replace_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """`nodes` may be the graph's own."""
    holder = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(holder.node)
