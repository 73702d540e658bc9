"""A model as it was stored, as a differentiable function of its floating-point weights."""

from collections.abc import Mapping

import jax
import onnx

from ipusim import _literals
from ipusim._frontends.onnx import literals
from ipusim._frontends.onnx.tracing import evaluator_for
from ipusim._frontends.onnx.weights import Weight
from ipusim._operators import protos
from ipusim._operators.values import Tensor, Value, narrow
from ipusim.ir.errors import Error, suggest
from ipusim.ir.graph import is_float


class Trainable:
    def __init__(self, model: onnx.ModelProto, weights: Mapping[str, Weight]) -> None:
        self._model = model
        self._stored = {name: weight.read() for name, weight in weights.items()}
        fixed = _settings(model.graph)
        floats = {
            name: array
            for name, array in self._stored.items()
            if is_float(array.dtype) and array.dtype.itemsize > 1 and name not in fixed
        }
        constants = _literals.BY_MODEL[self] = floats.keys() & literals.recorded(model)
        _literals.UNMERGED[self] = {name for name in floats if name + literals.SEPARATED in fixed}
        self.weights = {name: array for name, array in floats.items() if name not in constants}
        opset = protos.opsets_of(model).get("", 1)
        self._updates = {
            old: new
            for node in model.graph.node
            if node.op_type == "BatchNormalization" and _tracks_statistics(node, opset)
            for old, new in zip(node.input[3:], node.output[1:3], strict=False)
            if new and old in self._stored
        }
        self.statistics = {name: self._stored[name] for name in self._updates}

    def apply(
        self, weights: Mapping[str, Tensor], inputs: Mapping[str, Value], key: jax.Array | None
    ) -> tuple[dict[str, Value], dict[str, Tensor]]:
        """The outputs, and the next running statistics."""
        graph = self._model.graph
        names = [info.name for info in graph.input]
        for given, known, kind in ((weights, self._stored, "weight"), (inputs, names, "input")):
            for name in given.keys() - set(known):
                raise Error(f"The model has no {kind} {name!r}. {suggest(name, known)}")
        values = {**self._stored, **weights, **inputs}
        if missing := [name for name in names if name not in values]:
            raise Error(f"Inputs are missing: {', '.join(missing)}.")
        evaluator = evaluator_for(self._model, key=key, training=key is not None)
        values = dict(evaluator.evaluate(graph, values))
        outputs = {info.name: narrow(values[info.name]) for info in graph.output}
        return outputs, {old: values[new] for old, new in self._updates.items()}


def _tracks_statistics(node: onnx.NodeProto, opset: int) -> bool:
    attributes = protos.attributes_of(node)
    return bool(attributes.get("training_mode", opset < 14 and not attributes.get("is_test")))


_SETTINGS = {
    "BatchNormalization": (3, 4),
    "Clip": (1, 2),
    "Dropout": (1,),
    "Pad": (2,),
    "Pow": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "Upsample": (1,),
}
"""The inputs that configure an operator, or hold its statistics, and so are not learnt."""


def _settings(graph: onnx.GraphProto) -> set[str]:
    return {
        name
        for node in graph.node
        for index, name in enumerate(node.input)
        if index in _SETTINGS.get(node.op_type, ())
    }
