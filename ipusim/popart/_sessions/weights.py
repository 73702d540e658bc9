"""The host's copy of a session's weights and optimizer state."""

from collections.abc import Mapping

import numpy as np

from ipusim._core.runner import Runner
from ipusim._graphcore.errors import popart_exception
from ipusim._operators.values import narrow
from ipusim.ir.errors import suggest
from ipusim.popart import _names
from ipusim.popart._sessions.model import Grouping, Model
from ipusim.popart._sessions.training import Training


class HostWeights:
    """`arrays` has what a saved model has. A grouped weight has a row for each replica here."""

    def __init__(self, model: Model, training: Training | None, runner: Runner) -> None:
        self._runner = runner
        self.arrays = dict(model.weights)
        self._groupings: dict[str, Grouping] = dict(model.groupings)
        self._steps: list[str] = []  # PopART counts steps for each weight, the optimizer once
        owners = training.owners if training else {}
        if training:
            for name, weight in owners.items():
                self.arrays[name] = training.initial[name]
                if weight in model.groupings:
                    self._groupings[name] = model.groupings[weight]
            for name in filter(training.initial.__contains__, _names.SCALING_STATE):
                self.arrays[name] = training.initial[name]
            for id in training.weights:
                if training.counts_steps:
                    self._steps.append(_names.STEP + id)
                    self.arrays[_names.STEP + id] = np.zeros((), np.float32)
                # An accumulator is empty between steps.
                if total := training.tensors.get(_names.ACCUMULATOR + id):
                    self.arrays[_names.ACCUMULATOR + id] = np.broadcast_to(
                        np.zeros((), total.dtype), total.shape
                    )
        for id, grouping in self._groupings.items():
            self.arrays[id] = grouping.spread(
                self.arrays[id], model.weight_specs[owners.get(id, id)].shape
            )
        self.write({id: x for id, x in model.saved_state.items() if id in self.arrays})

    def upload(self, arrays: Mapping[str, np.ndarray]) -> None:
        # In one order on every host, since each write waits for the others.
        for id in sorted(arrays.keys() & self._runner.variables.keys()):
            self._runner.write(id, narrow(arrays[id], f"Weight {id!r}"))
        if self._steps:
            self._runner.write(_names.STEP, arrays[self._steps[0]].astype(np.int32))

    def downloaded(self) -> dict[str, np.ndarray]:
        arrays = dict(self.arrays)
        for id in self._runner.written & arrays.keys():
            arrays[id] = self._runner.read(id).astype(arrays[id].dtype, copy=False)
        for id in self._steps:
            arrays[id] = self._runner.read(_names.STEP).astype(np.float32)
        return arrays

    def as_stored(self) -> dict[str, np.ndarray]:
        groupings = self._groupings
        return {
            id: groupings[id].one_a_group(x) if id in groupings else x
            for id, x in self.arrays.items()
        }

    def read_into(self, arrays: Mapping[str, np.ndarray]) -> None:
        for id, array in arrays.items():
            value, grouping = self._held(id), self._groupings.get(id)
            if grouping and not grouping.returns_all:
                value = grouping.one_a_group(value)
            _require_size(id, array, value.size)
            array[...] = value.reshape(array.shape)

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        new = {}
        for id, given in arrays.items():
            old, grouping = self._held(id), self._groupings.get(id)
            array = np.array(given, old.dtype)
            if grouping and array.size == grouping.one_a_group(old).size:
                array = grouping.spread(array, old.shape[1:])
            _require_size(id, array, old.size)
            new[id] = array.reshape(old.shape)
        self.arrays |= new

    def _held(self, id: str) -> np.ndarray:
        if id not in self.arrays:
            raise popart_exception(f"The session has no weight {id!r}. {suggest(id, self.arrays)}")
        return self.arrays[id]


def _require_size(id: str, array: np.ndarray, size: int) -> None:
    if array.size != size:
        raise popart_exception(
            f"The weight {id!r} has {size} elements, but its array has {array.size}."
        )
