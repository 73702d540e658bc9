"""The user's arrays: inputs, anchors and weights."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from ipusim._graphcore.errors import popart_exception
from ipusim.ir.errors import suggest
from ipusim.ir.graph import Shape

Layout = tuple[int, Shape]  # how many micro-batches an array holds, and the shape of each


class IStepIO:
    _asserts = True

    def enableRuntimeAsserts(self, on: bool) -> None:
        """Without them, an array that is too short is used round and round."""
        self._asserts = bool(on)

    def _check(self, known: Collection[str], anchors: Mapping[str, Layout]) -> None:
        """Refuse, before the run, what could not be served after it."""

    def _takes(self, id: str) -> bool:
        return True

    def _read(self, id: str, layout: Layout) -> np.ndarray:
        raise NotImplementedError

    def _write(self, id: str, values: np.ndarray) -> None:
        """`values` has a leading axis of micro-batches."""
        raise NotImplementedError


class PyStepIO(IStepIO):
    """Arrays by id, which a run reads and fills in place. Only their sizes matter."""

    def __init__(self, inputs: Mapping[str, Any], outputs: Mapping[str, np.ndarray]) -> None:
        self._inputs, self._outputs = dict(inputs), dict(outputs)

    def _check(self, known: Collection[str], anchors: Mapping[str, Layout]) -> None:
        for id in (*self._inputs, *self._outputs):
            if self._asserts and id not in known:
                raise popart_exception(f"The model has no tensor {id!r}. {suggest(id, known)}")
        for id, layout in anchors.items():
            array = self._outputs.get(id)
            if not isinstance(array, np.ndarray) or not array.flags.writeable:
                raise popart_exception(
                    f"PyStepIO has no writable array for the anchor {id!r}. Give it those of "
                    "initAnchorArrays()."
                )
            if self._asserts:
                require_size("output", id, array, layout)

    def _takes(self, id: str) -> bool:
        return id in self._outputs

    def _read(self, id: str, layout: Layout) -> np.ndarray:
        if id not in self._inputs:
            raise popart_exception(f"PyStepIO has no array for the input {id!r}.")
        array, shape = np.asarray(self._inputs[id]), (layout[0], *layout[1])
        if not self._asserts and array.size != math.prod(shape):
            return np.resize(array, shape)
        require_size("input", id, array, layout)
        return array.reshape(shape)

    def _write(self, id: str, values: np.ndarray) -> None:
        array = self._outputs[id]
        if array.size == values.size:
            array[...] = values.reshape(array.shape)
        else:
            np.put(array, np.arange(values.size), values, mode="wrap")


class PyStepIOCallback(IStepIO):
    """Moves one micro-batch a call. All inputs are fetched before the run's first step."""

    def __init__(
        self,
        input_callback: Callable[[str, bool], Any],
        input_complete_callback: Callable[[str], None],
        output_callback: Callable[[str], np.ndarray],
        output_complete_callback: Callable[[str], None],
    ) -> None:
        self._input, self._input_complete = input_callback, input_complete_callback
        self._output, self._output_complete = output_callback, output_complete_callback

    def _read(self, id: str, layout: Layout) -> np.ndarray:
        count, shape = layout
        batches = []
        for _ in range(count):
            given = self._input(id, False)
            if given is None:
                raise popart_exception(f"The input callback gave no array for {id!r}.")
            batches.append(_first(np.array(given), "input", id, shape).reshape(shape))
            self._input_complete(id)
        return np.stack(batches)

    def _write(self, id: str, values: np.ndarray) -> None:
        for batch in values:
            array = self._output(id)
            if not isinstance(array, np.ndarray):
                raise popart_exception(f"The output callback gave no array for {id!r}.")
            _first(array, "output", id, batch.shape)
            array.flat[: batch.size] = batch.ravel()
            self._output_complete(id)


def _first(array: np.ndarray, role: str, id: str, shape: Shape) -> np.ndarray:
    """The elements of one micro-batch. A callback may give a view that runs on beyond them."""
    if array.size < math.prod(shape):
        require_size(role, id, array, (1, shape))
    return array.ravel()[: math.prod(shape)]


class IWeightsIO:
    pass


class PyWeightsIO(IWeightsIO):
    """Arrays by id, for `readWeights` to fill or `writeWeights` to read."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self._arrays = dict(weights)


def require_size(role: str, id: str, array: np.ndarray, layout: Layout) -> None:
    count, shape = layout
    if array.size != (expected := count * math.prod(shape)):
        raise popart_exception(
            f"Unexpected number of {role} elements for Tensor {id}. Expected {expected}, but "
            f"received {array.size}: it takes {count} of shape {list(shape)}."
        )
