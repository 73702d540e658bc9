"""`GraphTransformer`: edits of a whole model."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ipusim._files import PathLike
from ipusim._graphcore.errors import as_popart_errors, popart_exception
from ipusim._operators import protos
from ipusim._operators.values import convert, numpy_dtype
from ipusim.ir.graph import is_float
from ipusim.popart._files.external import save_externally
from ipusim.popart._files.models import StoredModel
from ipusim.popart._tensor_info import DataType


def _conversion(old: DataType, new: DataType) -> Callable[["GraphTransformer"], None]:
    return lambda self: self._convert(old, new)


class GraphTransformer:
    def __init__(self, modelProtoOrFilename: Any) -> None:
        self._model = StoredModel(modelProtoOrFilename).whole()

    def getModelProto(self) -> bytes:
        return self._model.SerializeToString()

    convertFloatsToHalfs = _conversion(DataType.FLOAT, DataType.FLOAT16)
    convertDoublesToFloats = _conversion(DataType.DOUBLE, DataType.FLOAT)
    convertDoublesToHalfs = _conversion(DataType.DOUBLE, DataType.FLOAT16)
    convertBFloats16ToFloat32 = _conversion(DataType.BFLOAT16, DataType.FLOAT)
    convertUINT8ToINT32 = _conversion(DataType.UINT8, DataType.INT32)
    convertUINT16ToINT32 = _conversion(DataType.UINT16, DataType.INT32)
    convertINT8ToINT32 = _conversion(DataType.INT8, DataType.INT32)
    convertINT16ToINT32 = _conversion(DataType.INT16, DataType.INT32)

    def convertINT64ToINT32(self, clip: bool = False) -> None:
        self._convert(DataType.INT64, DataType.INT32, clip)

    def convertInitializersToConstants(self, ids: Iterable[str]) -> None:
        graph, ids = self._model.graph, list(ids)
        tensors = {tensor.name: tensor for tensor in graph.initializer}
        if unknown := [id for id in ids if id not in tensors]:
            raise popart_exception(f"{unknown[0]!r} is not an initializer of the model.")
        constants = [helper.make_node("Constant", [], [id], value=tensors[id]) for id in ids]
        protos.replace_nodes(graph, [*constants, *graph.node])
        self._remove(set(ids))

    def convertAllFixedPointInitializersToConstants(self) -> None:
        tensors = self._model.graph.initializer
        self.convertInitializersToConstants(
            t.name for t in tensors if not is_float(numpy_dtype(t.data_type))
        )

    def removeUnusedInputs(self) -> None:
        graph = self._model.graph
        used = {id for node in graph.node for id in protos.names_read(node)}
        self._remove(protos.given_names(graph) - used - {each.name for each in graph.output})

    def prepareNodesForTraining(self) -> None:
        """Give batch normalization the outputs that make it train."""
        for node in protos.all_nodes(self._model.graph.node):
            if node.op_type == "BatchNormalization":
                node.output.extend(f"{node.output[0]}:{n}" for n in range(len(node.output), 5))

    def saveInitializersExternally(self, ids: Iterable[str], filename: PathLike) -> None:
        save_externally(self._model, ids, filename)

    def _remove(self, ids: set[str]) -> None:
        for entries in (self._model.graph.input, self._model.graph.initializer):
            for index in reversed(range(len(entries))):
                if entries[index].name in ids:
                    del entries[index]

    def _graphs(self) -> Iterator[onnx.GraphProto]:
        yield self._model.graph
        for node in protos.all_nodes(self._model.graph.node):
            yield from protos.subgraphs(node)

    def _convert(self, old: DataType, new: DataType, clip: bool = False) -> None:
        dtype = numpy_dtype(new.value)
        for graph in self._graphs():
            attributes = [each for node in graph.node for each in node.attribute]
            for tensor in (*graph.initializer, *(each.t for each in attributes)):
                if tensor.data_type == old.value:
                    array = protos.to_array(tensor)
                    if clip:
                        array = np.asarray(array.clip(np.iinfo(dtype).min, np.iinfo(dtype).max))
                    with as_popart_errors():
                        array = convert(array, dtype, f"Tensor {tensor.name!r}")
                    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
            for each in attributes:
                if each.name in ("to", "dtype", "data_type") and each.i == old.value:
                    each.i = new.value
            for info in (*graph.input, *graph.output, *graph.value_info):
                if info.type.tensor_type.elem_type == old.value:
                    info.type.tensor_type.elem_type = new.value
