"""A model as a session sees it: streams, weights, and any optimizer state that was saved in it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ipusim import _literals
from ipusim._frontends.onnx import literals
from ipusim._frontends.onnx.boundary import read_port
from ipusim._graphcore.errors import popart_exception
from ipusim._graphcore.placement import ReplicatedStreamMode, VariableRetrievalMode
from ipusim._operators import protos
from ipusim._operators.graphcore.collectives import replica_groups
from ipusim._operators.graphcore.domain import DOMAIN
from ipusim.ir.graph import Spec
from ipusim.ir.ops.exchange import Groups
from ipusim.popart import _hints, _names
from ipusim.popart._files.models import StoredModel
from ipusim.popart._tensor_info import InputShapeInfo, to_numpy


@dataclass(frozen=True)
class Grouping:
    """Of a weight that differs between replicas, or is returned from each."""

    groups: Groups
    returns_all: bool

    def spread(self, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """A row for each replica, from one for each group."""
        group_of = {replica: n for n, group in enumerate(self.groups) for replica in group}
        rows = array.reshape(-1, *shape)
        if len(rows) == len(group_of) > len(self.groups):
            return rows
        return rows[[group_of[replica] % len(rows) for replica in range(len(group_of))]]

    def one_a_group(self, rows: np.ndarray) -> np.ndarray:
        return rows[[group[0] for group in self.groups]] if len(self.groups) > 1 else rows[0]


class Model:
    def __init__(self, source: Any, shapes: InputShapeInfo, replicas: int) -> None:
        self.file = StoredModel(source)
        self.proto, stored = self.file.proto, self.file.arrays
        self.opsets = {"": 10, DOMAIN: 1, **protos.opsets_of(self.proto)}
        graph = self.proto.graph
        self.saved_state = {
            id: x
            for id, x in stored.items()
            if id.startswith(_names.OPTIMIZER_STATE) or id in _names.SCALING_STATE
        }
        self.weights = {id: x for id, x in stored.items() if id not in self.saved_state}
        self.literals = _literals.BY_MODEL[self] = set(literals.recorded(self.proto))
        inputs = [each.name for each in graph.input]
        if len(set(inputs)) < len(inputs):
            raise popart_exception(
                f"The model has two inputs named {max(inputs, key=inputs.count)!r}."
            )
        self.streams = {x.name: _stream(x, shapes) for x in graph.input if x.name not in stored}
        for id in (id for id in (*self.streams, *self.weights) if id.startswith(_names.GRADIENT)):
            raise popart_exception(f"The id {id!r} starts with a reserved prefix. Rename it.")

        self.input_settings, variables = _hints.stored_settings(self.proto)
        self.broadcast = {
            id
            for id, settings in self.input_settings.items()
            if settings.replicatedStreamMode() is ReplicatedStreamMode.Broadcast
        }
        self.weight_specs = {id: Spec(x.shape, x.dtype) for id, x in self.weights.items()}
        self.groupings: dict[str, Grouping] = {}
        for id in variables.keys() & self.weights.keys():
            domain, array = variables[id].sharedVariableDomain, self.weights[id]
            groups = replica_groups(replicas, domain.type.value, domain.replicaGroupSize)
            shape = variables[id].shapeOnReplica(array.shape, replicas, id)
            self.weight_specs[id] = Spec(tuple(shape), array.dtype)
            if replicas > 1:
                returns_all = variables[id].retrievalMode is VariableRetrievalMode.AllReplicas
                self.groupings[id] = Grouping(groups, returns_all)


def _stream(info: onnx.ValueInfoProto, shapes: InputShapeInfo) -> Spec:
    if shapes.has(info.name):
        given = shapes.get(info.name)
        return Spec(tuple(given.shape()), to_numpy(given.dataType()))
    port = read_port(info, "Input")
    sizes = tuple(size for size in port.shape or () if isinstance(size, int))
    if port.dtype is None or sizes != port.shape or port.is_sequence:
        raise popart_exception(
            f"Input tensor '{info.name}' must be specified in InputShapeInfo: the model leaves "
            f"some of its type open ({port})."
        )
    return Spec(sizes, port.dtype)
