"""`Builder`: inputs, outputs, subgraphs and queries."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ipusim._files import PathLike
from ipusim._graphcore.errors import BadType, BadValue, as_popart_errors, popart_exception
from ipusim._graphcore.placement import CommGroupType, InputSettings, VariableSettings
from ipusim._operators.graphcore.domain import DOMAIN
from ipusim._operators.registry import canonical_domain
from ipusim._operators.values import numpy_dtype
from ipusim.ir.graph import Spec, is_float
from ipusim.popart import _hints
from ipusim.popart._building.ai_graphcore import AiGraphcore
from ipusim.popart._building.ai_onnx import AiOnnx, AnyOpset, opset_of
from ipusim.popart._building.annotations import Annotations
from ipusim.popart._building.writer import DEFAULT_OPSET, GraphWriter, as_ids, make_attribute
from ipusim.popart._files.external import save_externally
from ipusim.popart._files.models import StoredModel, write_bytes
from ipusim.popart._files.tensors import typed_tensor
from ipusim.popart._tensor_info import DataType, TensorInfo, data_type, to_numpy


class Builder(Annotations):
    """Writes an ONNX model, from nothing or from the bytes or the path of one."""

    def __init__(
        self, modelProtoOrFilename: Any = None, opsets: Mapping[str, int] | None = None
    ) -> None:
        model = None if modelProtoOrFilename is None else StoredModel(modelProtoOrFilename).whole()
        with as_popart_errors():
            self._writer = GraphWriter(model)
        for domain, version in (opsets or {}).items():
            if not canonical_domain(domain):
                self._writer.use_opset(version)
            elif domain == DOMAIN and version != 1:
                raise BadValue(f"Unsupported or unrecognized {DOMAIN} version: {version}. Use 1.")
            else:
                self._writer.opsets[domain] = version

    # Operators

    @property
    def aiOnnx(self) -> AiOnnx:
        return opset_of(self._writer, self._writer.opsets.get("", DEFAULT_OPSET))

    @property
    def aiGraphcore(self) -> AiGraphcore:
        return AiGraphcore(self._writer)

    aiGraphcoreOpset1 = aiGraphcore

    def __getattr__(self, name: str) -> AnyOpset:
        if match := re.fullmatch(r"aiOnnxOpset(\d+)", name):
            return opset_of(self._writer, int(match[1]))
        raise AttributeError(f"Builder has no attribute {name!r}")

    def aiOnnxOpsetVersion(self, version: int) -> None:
        self._writer.use_opset(version)

    def reshape_const(
        self, aiOnnx: AiOnnx, args: Sequence[str], shape: Sequence[int], debugContext: Any = ""
    ) -> str:
        sizes = aiOnnx.constant(
            np.array(shape, np.int64), debugContext=debugContext and f"{debugContext}_const"
        )
        return aiOnnx.reshape([*as_ids("Reshape", args, 1, 1), sizes], debugContext=debugContext)

    def customOp(
        self,
        opName: str,
        opVersion: int,
        domain: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        numOutputs: int = 1,
        name: Any = "",
    ) -> list[str]:
        """A node of any type. A session refuses it unless ipusim has that operator."""
        domain = canonical_domain(domain)
        if domain:
            self._writer.opsets.setdefault(domain, opVersion)
        stored = [make_attribute(*each) for each in attributes.items()]
        return self._writer.add_node(opName, domain, list(inputs), numOutputs, stored, name)

    # Inputs and outputs

    def addInputTensor(
        self,
        *given: Any,
        tensorInfo: TensorInfo | None = None,
        dataType: Any = None,
        shape: Sequence[int] | None = None,
        settings: InputSettings | None = None,
        debugContext: Any = "",
        debugPrefix: Any = "",
    ) -> str:
        """Takes a `TensorInfo`, or a data type and a shape; then `InputSettings`, and a name."""
        rest = list(given)
        if tensorInfo is None and rest and isinstance(rest[0], TensorInfo):
            tensorInfo = rest.pop(0)
        if tensorInfo is None:
            if len(rest) < sum(each is None for each in (dataType, shape)):
                raise BadType("addInputTensor takes a TensorInfo, or a data type and a shape.")
            tensorInfo = TensorInfo(
                rest.pop(0) if dataType is None else dataType,
                rest.pop(0) if shape is None else shape,
            )
        if rest and isinstance(rest[0], InputSettings):
            settings = rest.pop(0)
        id = self._writer.new_id(str((rest[0] if rest else debugContext or debugPrefix) or "input"))
        with as_popart_errors():
            self._writer.add_input(
                id, Spec(tuple(tensorInfo.shape()), to_numpy(tensorInfo.dataType()))
            )
        _hints.store_settings(self._writer.graph.input[-1], settings or InputSettings())
        return id

    def addUntypedInputTensor(self, debugContext: Any = "") -> str:
        if not self._writer.parent:
            raise popart_exception("Only a subgraph can have an input without a type.")
        id = self._writer.new_id(str(debugContext or "input"))
        self._writer.add_input(id, None)
        return id

    def addInputTensorFromParentGraph(self, tensorId: str) -> None:
        writer = self._writer
        if not writer.parent:
            raise popart_exception(f"Only a subgraph has a parent to take {tensorId!r} from.")
        writer.parent.require(tensorId)
        writer.captured.add(tensorId)
        writer.graph.input.append(writer.value_info(tensorId))

    addInputTensorFromHigherScope = addInputTensorFromParentGraph

    def addInitializedInputTensor(
        self,
        initVal: np.ndarray,
        variableSettings: Any = None,
        debugContext: Any = "",
        *,
        debugPrefix: Any = "",
    ) -> str:
        if not isinstance(variableSettings, VariableSettings):
            debugContext, variableSettings = variableSettings or debugContext, VariableSettings()
        writer, array = self._writer, np.array(initVal, order="C")
        data_type(array.dtype)
        id = writer.new_id(str(debugContext or debugPrefix or "init_input"))
        writer.graph.initializer.add().CopyFrom(typed_tensor(array, id))
        if not writer.parent:
            writer.add_input(id, Spec(array.shape, array.dtype))
            _hints.store_settings(writer.graph.input[-1], variableSettings)
        is_grouped = variableSettings.sharedVariableDomain.type is not CommGroupType.All
        writer.know(id, array[0] if is_grouped and array.ndim else array)
        return id

    def addOutputTensor(self, outputName: str) -> None:
        self._writer.require(outputName)
        self._writer.graph.output.append(self._writer.value_info(outputName))

    # Subgraphs and names

    def createSubgraphBuilder(self) -> "Builder":
        child = Builder.__new__(Builder)
        child._writer = GraphWriter(parent=self._writer)
        return child

    def hasParent(self) -> bool:
        return self._writer.parent is not None

    def setGraphName(self, name: str) -> None:
        self._writer.graph.name = name

    @contextlib.contextmanager
    def nameScope(self, name: str) -> Iterator[None]:
        self._writer.scopes.append(name)
        try:
            yield
        finally:
            self._writer.scopes.pop()

    def getNameScope(self, name: str = "") -> str:
        return "/".join([*self._writer.scope(), name])

    # Queries

    def getTensorShape(self, id: str) -> list[int]:
        return list(self._writer.spec(id).shape)

    def getTensorDtypeString(self, id: str) -> str:
        return self._writer.spec(id).dtype.name

    def getTensorDataType(self, id: str) -> DataType:
        return data_type(self._writer.spec(id).dtype)

    def hasValueInfo(self, id: str) -> bool:
        return self._writer.known_spec(id) is not None

    def getInputTensorIds(self) -> list[str]:
        return [each.name for each in self._writer.graph.input]

    def getOutputTensorIds(self) -> list[str]:
        return [each.name for each in self._writer.graph.output]

    def getValueTensorIds(self) -> list[str]:
        return [each.name for each in self._writer.graph.value_info]

    def getTrainableTensorIds(self) -> list[str]:
        graph = self._writer.graph
        statistics = {
            id for n in graph.node if n.op_type == "BatchNormalization" for id in n.input[3:]
        }
        floats = (each.name for each in graph.initializer if is_float(numpy_dtype(each.data_type)))
        return [id for id in floats if id not in statistics]

    def isInitializer(self, id: str) -> bool:
        return any(each.name == id for each in self._writer.graph.initializer)

    # The model

    def embedReplicationFactor(self, replicationFactor: int) -> None:
        """Note in the model's metadata how many replicas its grouped weights are for."""
        entries, key = self._writer.model.metadata_props, "__replicationFactor"
        entry = next((each for each in entries if each.key == key), None) or entries.add(key=key)
        entry.value = str(int(replicationFactor))

    def getModelProto(self) -> bytes:
        return self._writer.finished().SerializeToString()

    def saveModelProto(self, filename: PathLike) -> None:
        write_bytes(filename, self.getModelProto())

    def saveInitializersExternally(self, ids: Iterable[str], filename: PathLike) -> None:
        save_externally(self._writer.model, ids, filename)
