"""The half of `Builder` that sets and reads the attributes of nodes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

from onnx import AttributeProto

from ipusim._graphcore.errors import popart_exception
from ipusim._graphcore.placement import CommGroupType, TensorLocation
from ipusim._graphcore.session_options import partials_type
from ipusim._operators.graphcore.domain import DOMAIN
from ipusim.ir.transforms.memory.matmul_serialization import MODES
from ipusim.popart import _hints
from ipusim.popart._building.writer import GraphWriter, make_attribute
from ipusim.popart._hints import RecomputeType
from ipusim.popart._patterns import pattern_name

Outputs = str | Iterable[str]  # a node is named by its outputs
Scope = contextlib.AbstractContextManager[None]


def _place(hint: str) -> Callable[..., Any]:
    def method(self: "Annotations", nodeOutputNames: Any = None, value: int | None = None) -> Any:
        """`(value)` is a context for the ops made inside; `(nodeOutputNames, value)` marks one."""
        if nodeOutputNames is None or isinstance(nodeOutputNames, Integral):
            return self._within(hint, int(nodeOutputNames or value or 0))
        return self._set(nodeOutputNames, hint, int(value or 0))

    return method


def _current(hint: str) -> Callable[..., int]:
    def method(self: "Annotations", nodeOutputNames: Outputs | None = None) -> int:
        if nodeOutputNames is not None:
            return self._get(hint, nodeOutputNames, AttributeProto.INT)
        if hint not in self._writer.hints:
            raise popart_exception(f"{hint} is not set in the current scope.")
        return self._writer.hints[hint]

    return method


def _getter(kind: int) -> Callable[..., Any]:
    def method(self: "Annotations", attributeName: str, nodeOutputNames: Outputs) -> Any:
        return self._get(attributeName, nodeOutputNames, kind)

    return method


_KINDS = {
    AttributeProto.INT: "an integer",
    AttributeProto.INTS: "an integer vector",
    AttributeProto.FLOAT: "a float",
    AttributeProto.FLOATS: "a float vector",
    AttributeProto.STRING: "a string",
    AttributeProto.STRINGS: "a string vector",
}


class Annotations:
    _writer: GraphWriter

    @contextlib.contextmanager
    def _within(self, hint: str, value: Any) -> Iterator[None]:
        before = self._writer.hints
        self._writer.hints = {**before, hint: value}
        try:
            yield
        finally:
            self._writer.hints = before

    def _set(self, outputs: Outputs, name: str, value: Any) -> None:
        attribute = make_attribute(name, value)
        if self.nodeHasAttribute(name, outputs):
            self.removeNodeAttribute(name, outputs)
        self._writer.node_of(outputs).attribute.append(attribute)

    def _get(self, name: str, outputs: Outputs, kind: Any) -> Any:
        attribute = self._attribute(name, outputs)
        if attribute.type != kind:
            raise popart_exception(f"Node attribute {name} is not {_KINDS[kind]}.")
        return _hints.attribute_value(attribute)

    def _attribute(self, name: str, outputs: Outputs) -> AttributeProto:
        for attribute in self._writer.node_of(outputs).attribute:
            if attribute.name == name:
                return attribute
        raise popart_exception(f"Node does not have an attribute {name}.")

    def _require_type(self, outputs: Outputs, method: str, *op_types: str) -> None:
        if (found := self._writer.node_of(outputs).op_type) not in op_types:
            raise popart_exception(f"{method} is for {', '.join(op_types)} nodes, not for {found}.")

    # Any attribute

    def addNodeAttribute(
        self, attributeName: str, attributeValue: Any, nodeOutputNames: Outputs
    ) -> None:
        if self.nodeHasAttribute(attributeName, nodeOutputNames):
            raise popart_exception(f"Node already has attribute {attributeName}.")
        self._set(nodeOutputNames, attributeName, attributeValue)

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> bool:
        return attributeName in self.getAllNodeAttributeNames(nodeOutputNames)

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> None:
        names = self.getAllNodeAttributeNames(nodeOutputNames)
        if attributeName not in names:
            raise popart_exception(f"Cannot remove attribute {attributeName} as it does not exist.")
        del self._writer.node_of(nodeOutputNames).attribute[names.index(attributeName)]

    def getAllNodeAttributeNames(self, nodeOutputNames: Outputs) -> list[str]:
        return [each.name for each in self._writer.node_of(nodeOutputNames).attribute]

    getInt64NodeAttribute = _getter(AttributeProto.INT)
    getInt64VectorNodeAttribute = _getter(AttributeProto.INTS)
    getFloatNodeAttribute = _getter(AttributeProto.FLOAT)
    getFloatVectorNodeAttribute = _getter(AttributeProto.FLOATS)
    getStringNodeAttribute = _getter(AttributeProto.STRING)
    getStringVectorNodeAttribute = _getter(AttributeProto.STRINGS)

    # Placement

    virtualGraph = _place(_hints.IPU)
    pipelineStage = _place(_hints.STAGE)
    executionPhase = _place(_hints.PHASE)
    getVirtualGraph = _current(_hints.IPU)
    getPipelineStage = _current(_hints.STAGE)
    getExecutionPhase = _current(_hints.PHASE)

    def hasVirtualGraph(self) -> bool:
        return _hints.IPU in self._writer.hints

    def hasPipelineStage(self) -> bool:
        return _hints.STAGE in self._writer.hints

    def hasExecutionPhase(self) -> bool:
        return _hints.PHASE in self._writer.hints

    def schedulePriority(self, value: float) -> Scope:
        return self._within(_hints.PRIORITY, float(value))

    def outputTensorLocation(
        self, nodeOutputName: Any = None, value: Any = None, *, nodeOutputNames: Any = None
    ) -> Scope | None:
        outputs = nodeOutputName or nodeOutputNames
        if isinstance(outputs, TensorLocation) or outputs is None:
            return self._within(_hints.OUTPUT_LOCATION, _hints.location_numbers(outputs or value))
        self._set(outputs, _hints.OUTPUT_LOCATION, _hints.location_numbers(value))
        return None

    def outlineAttributes(self, attributes: Mapping[str, Any]) -> Scope:
        pairs = [str(each) for pair in attributes.items() for each in pair]
        return self._within(_hints.OUTLINE, [*self._writer.hints.get(_hints.OUTLINE, ()), *pairs])

    def commGroup(self, type: Any = 0, groupSize: int = 0) -> Scope:
        """The group of the collectives made inside, unless they name their own."""
        return self._within(_hints.COMM_GROUP, [CommGroupType(type).value, int(groupSize)])

    # Recomputation

    def recomputeOutput(self, value: Any = RecomputeType.Recompute, *rest: Any) -> Any:
        """`(value)` is a context for the ops made inside; `(nodeOutputName, value)` marks one."""
        if isinstance(value, str):
            return self.recomputeOutputInBackwardPass(value, *rest)
        return self._within(_hints.RECOMPUTE, RecomputeType(value).value)

    def recomputeOutputInBackwardPass(
        self,
        nodeOutputName: Outputs = (),
        value: RecomputeType = RecomputeType.Recompute,
        *,
        nodeOutputNames: Outputs = (),
    ) -> None:
        self._set(nodeOutputName or nodeOutputNames, _hints.RECOMPUTE, RecomputeType(value).value)

    def getRecomputeOutputInBackwardPass(self, nodeOutputName: Outputs) -> bool:
        hints = _hints.hints_of(self._writer.node_of(nodeOutputName))
        return hints.get(_hints.RECOMPUTE) == RecomputeType.Recompute.value

    def checkpointOutput(self, nodeOutputNames: Iterable[str]) -> list[str]:
        """Copies of the tensors that are kept for the backward pass, not recomputed."""
        with self._within(_hints.RECOMPUTE, RecomputeType.Checkpoint.value):
            return [self._writer.add_node("Nop", DOMAIN, [id], 1, [])[0] for id in nodeOutputNames]

    # Choices for one op

    def setInplacePreferences(self, nodeOutputName: Outputs, prefs: Mapping[str, float]) -> None:
        self._set(nodeOutputName, _hints.IN_PLACE_NAMES, list(prefs))
        self._set(nodeOutputName, _hints.IN_PLACE_PRIORITIES, [float(p) for p in prefs.values()])

    def excludePatterns(self, nodeOutputName: Outputs, patternNames: Iterable[str]) -> None:
        self._set(nodeOutputName, _hints.EXCLUDED_PATTERNS, list(map(pattern_name, patternNames)))

    def setSerializeMatMul(
        self, nodeOutputName: Outputs, mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        self._require_type(nodeOutputName, "setSerializeMatMul", "MatMul")
        if mode not in (*MODES, "none"):
            raise popart_exception(
                f"Unsupported matmul serialization mode {mode!r}. Use one of {MODES}."
            )
        self._set(nodeOutputName, _hints.SERIALIZE_MODE, mode)
        self._set(nodeOutputName, _hints.SERIALIZE_FACTOR, factor)
        self._set(nodeOutputName, _hints.SERIALIZE_PRECISION, keep_precision)

    def setAvailableMemoryProportion(
        self, nodeOutputName: Outputs, availableMemoryProportion: float
    ) -> None:
        if not 0 < availableMemoryProportion <= 1:
            raise popart_exception("availableMemoryProportion must be in (0,1]")
        self._set(nodeOutputName, _hints.MEMORY_PROPORTION, float(availableMemoryProportion))

    def setPartialsType(self, nodeOutputName: Outputs, partialsType: str) -> None:
        self._require_type(
            nodeOutputName, "setPartialsType", "Conv", "ConvTranspose", "MatMul", "Gemm"
        )
        partials_type(partialsType)
        self._set(nodeOutputName, _hints.PARTIALS, partialsType)

    def getPartialsType(self, nodeOutputName: Outputs) -> str:
        return _hints.hints_of(self._writer.node_of(nodeOutputName)).get(_hints.PARTIALS, "FLOAT")

    def setEnableConvDithering(
        self, nodeOutputName: Outputs, value: int = 1, *, enableConvDithering: int | None = None
    ) -> None:
        self._require_type(nodeOutputName, "setEnableConvDithering", "Conv")
        value = value if enableConvDithering is None else enableConvDithering
        self._set(nodeOutputName, _hints.DITHERING, value)
