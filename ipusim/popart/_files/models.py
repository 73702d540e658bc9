"""Reads a whole model, and writes it back in the form that it had."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ipusim._files import PathLike, atomic_path
from ipusim._frontends.onnx import reading
from ipusim._frontends.onnx.external import is_external
from ipusim._graphcore.errors import as_popart_errors, popart_runtime_error
from ipusim.popart import _names
from ipusim.popart._files import external
from ipusim.popart._files.external import Place, real_path
from ipusim.popart._files.tensors import typed_tensor

_LARGEST_MESSAGE = 2**31 - 2**24  # protobuf's limit, less some room for the nodes


class StoredModel:
    """From the bytes or the path of a model.

    Attributes:
        proto: The model without the initializers of its main graph.
        arrays: Their values.
    """

    def __init__(self, source: Any) -> None:
        if isinstance(source, onnx.ModelProto):
            source = source.SerializeToString()
        self._raw: set[str] = set()
        self._places: dict[str, Place] = {}
        with as_popart_errors():
            parsed = reading.parse(source)
            for index, tensor in enumerate(parsed.model.graph.initializer):
                if parsed.buffers[index] is not None or is_external(tensor):
                    self._raw.add(tensor.name)
                if place := external.place_of(tensor, parsed.path):
                    self._places[tensor.name] = place
                    parsed.buffers[index] = place.read(tensor.name)
                    tensor.ClearField("data_location")
            self.proto, weights = reading.separate(parsed)
            self.arrays = {id: weight.read() for id, weight in weights.items()}
        graph = parsed.model.graph
        self.proto.graph.value_info.extend(graph.value_info)
        if graph.HasField("doc_string"):
            self.proto.graph.doc_string = graph.doc_string

    def whole(self) -> onnx.ModelProto:
        """The model as one message, with its values inside."""
        return self._with(self.arrays, {}, Path())

    def save(self, filename: PathLike, arrays: Mapping[str, np.ndarray]) -> None:
        """Write the model with these initializers, and bring its own external files up to date."""
        folder = real_path(filename).parent
        self._place_new_state(arrays)
        places = {id: x for id, x in self._places.items() if id in arrays and x.is_ours}
        for path in {place.path for place in places.values()}:
            own = {id: arrays[id] for id, place in places.items() if place.path == path}
            external.update_file(path, own, places)
        if sum(array.nbytes for array in arrays.values()) < _LARGEST_MESSAGE:
            # Another process would refuse a file elsewhere, so the model holds those values too.
            places = {id: x for id, x in places.items() if x.path.is_relative_to(folder)}
        write_bytes(filename, self._with(arrays, places, folder).SerializeToString())

    def move(self, old: PathLike, new: PathLike) -> None:
        """Copy the tensors of one external file to another, which later saves then write."""
        source, path = real_path(old), real_path(new)
        if path.exists():
            raise popart_runtime_error(
                f"Cannot move tensors to {new}, which exists. Name a new file."
            )
        places = {
            id: place
            for id, place in self._places.items()
            if place.path == source or place.location == os.fspath(old)
        }
        if not places:
            used = sorted({place.location for place in self._places.values()})
            raise popart_runtime_error(f"The model keeps no tensor in {old}. Its files are {used}.")
        data = {id: place.read(id) for id, place in places.items()}
        self._places |= external.write_file(os.fspath(new), path, data)

    def _place_new_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        """A weight's optimizer state goes to the end of that weight's file."""
        for id in sorted(arrays.keys() - self.arrays.keys() - self._places.keys()):
            prefix = next((each for each in _names.OPTIMIZER_STATE if id.startswith(each)), "")
            beside = self._places.get(id.removeprefix(prefix))
            if beside and beside.is_ours:
                ends = [x.offset + x.length for x in self._places.values() if x.path == beside.path]
                end = max(*ends, beside.path.stat().st_size if beside.path.is_file() else 0)
                self._places[id] = dataclasses.replace(beside, offset=end, length=arrays[id].nbytes)

    def _with(
        self, arrays: Mapping[str, np.ndarray], places: Mapping[str, Place], folder: Path
    ) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self.proto)
        graph = model.graph
        inputs = {each.name for each in graph.input}
        for id, array in arrays.items():
            if place := places.get(id):
                is_absolute = os.path.isabs(place.location)
                location = place.location if is_absolute else os.path.relpath(place.path, folder)
                tensor = place.tensor(id, array, location)
            elif id in self._raw:
                tensor = onnx.numpy_helper.from_array(array, id)
            else:
                tensor = typed_tensor(array, id)
            graph.initializer.add().CopyFrom(tensor)
            if id not in inputs and id not in self.arrays:
                info = onnx.helper.make_tensor_value_info(id, tensor.data_type, array.shape)
                graph.input.append(info)
        return model


def write_bytes(path: PathLike, data: bytes) -> None:
    with as_popart_errors(), atomic_path(path) as scratch:
        scratch.write_bytes(data)
