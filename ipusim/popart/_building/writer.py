"""One ONNX graph as it is written: its ids, its nodes and what is known of their shapes."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from ipusim._graphcore.errors import BadState, BadType, BadValue, popart_exception
from ipusim._operators import protos
from ipusim._operators.graphcore.domain import DOMAIN, Surroundings, surrounded_by
from ipusim._operators.node import SMALL
from ipusim._operators.values import Value, device_dtype, on_host
from ipusim.ir.errors import Error, suggest
from ipusim.ir.graph import Spec
from ipusim.popart._hints import add_sdk_metadata
from ipusim.popart._semantics import PopartEvaluator, declared_dtypes

OPSETS = range(6, 12)
DEFAULT_OPSET = 10
_IR_VERSION = 6


class GraphWriter:
    """A subgraph's writer shares the model's opsets and ids, and sees its parent's tensors."""

    def __init__(self, model: onnx.ModelProto | None = None, parent: GraphWriter | None = None):
        self.model = model or onnx.ModelProto(ir_version=_IR_VERSION, producer_name="ipusim")
        self.graph = self.model.graph
        self.parent = parent
        self.scopes: list[str] = []
        self.hints: dict[str, Any] = {}  # for the nodes to come
        self.captured: set[str] = set()  # the inputs that stand for tensors of the parent
        self.opsets: dict[str, int] = parent.opsets if parent else protos.opsets_of(self.model)
        self._taken: Counter[str] = parent._taken if parent else Counter()
        # For each id: its type, or else why that is unknown.
        self._specs: ChainMap[str, Spec | str] = parent._specs.new_child() if parent else ChainMap()
        self._constants: ChainMap[str, Value] = (
            parent._constants.new_child() if parent else ChainMap()
        )
        self._makers: dict[str, onnx.NodeProto] = {}
        self._read_existing()

    def _read_existing(self) -> None:
        graph = self.graph
        for info in graph.input:
            self._specs[info.name] = _declared(info)
        for id, array in protos.initializers(graph).items():
            self.know(id, array)
        for node in graph.node:
            self._makers.update(dict.fromkeys(node.output, node))
            self._infer(node)
        for info in (*graph.value_info, *graph.output):
            if not isinstance(self._specs.get(info.name), Spec):
                self._specs[info.name] = _declared(info)
        self._taken.update(
            {*self._specs.maps[0], *(y for n in protos.all_nodes(graph.node) for y in n.output)}
        )

    def use_opset(self, version: int) -> None:
        if version not in OPSETS:
            raise BadValue(f"Unsupported or unrecognized ai.onnx version: {version}. Use 6 to 11.")
        if self.opsets.setdefault("", version) != version:
            raise BadState(
                f"Invalid opset {version} selected. Opset for domain ai.onnx already defined as "
                f"{self.opsets['']}"
            )

    def scope(self) -> list[str]:
        return [*(self.parent.scope() if self.parent else ()), *self.scopes]

    def new_id(self, name: str) -> str:
        id = base = "/".join([*self.scope(), name])
        while self._taken[id]:
            id = f"{base}/{self._taken[base]}"
            self._taken[base] += 1
        self._taken[id] = 1
        return id

    def add_input(self, id: str, spec: Spec | None) -> None:
        self._specs[id] = spec or "it is an input without a type"
        self.graph.input.append(self.value_info(id))

    def know(self, id: str, array: np.ndarray) -> None:
        self._specs[id] = Spec(array.shape, array.dtype)
        if array.size <= SMALL:
            self._constants[id] = array

    def require(self, id: str) -> None:
        if not isinstance(id, str):
            raise BadType(f"A tensor is named by its id, which is a string, not by {id!r}.")
        if id not in self._specs:
            raise popart_exception(f"Unknown tensor {id!r}. {suggest(id, self._specs)}")

    def known_spec(self, id: str) -> Spec | None:
        spec = self._specs.get(id)
        return spec if isinstance(spec, Spec) else None

    def spec(self, id: str) -> Spec:
        self.require(id)
        if isinstance(spec := self._specs[id], str):
            raise popart_exception(f"The type of {id!r} is not known: {spec}.")
        return spec

    def value_info(self, id: str) -> onnx.ValueInfoProto:
        if not (spec := self.known_spec(id)):
            return onnx.ValueInfoProto(name=id)
        sizes = [size if size >= 0 else None for size in spec.shape]
        return helper.make_tensor_value_info(id, helper.np_dtype_to_tensor_dtype(spec.dtype), sizes)

    def add_node(
        self,
        op_type: str,
        domain: str,
        args: Sequence[str],
        outputs: int,
        attributes: Iterable[AttributeProto],
        debug_context: Any = "",
    ) -> list[str]:
        for id in args:
            if id != "":
                self.require(id)
        self.opsets.setdefault(domain, 1 if domain else DEFAULT_OPSET)
        ids = [self.new_id(f"{op_type}:{index}") for index in range(outputs)]
        node = self.graph.node.add(op_type=op_type, domain=domain, input=args, output=ids)
        if debug_context:
            node.name = "/".join([*self.scope(), str(debug_context)])
        node.attribute.extend(attributes)
        node.attribute.extend(make_attribute(*hint) for hint in self.hints.items())
        self._makers.update(dict.fromkeys(ids, node))
        self._infer(node)
        self.graph.value_info.extend(self.value_info(id) for id in ids if self.known_spec(id))
        return ids

    def node_of(self, outputs: str | Iterable[str]) -> onnx.NodeProto:
        ids = {outputs} if isinstance(outputs, str) else set(outputs)
        node = self._makers.get(min(ids, default=""))
        if node is None or not ids <= set(node.output):
            raise popart_exception(f"Could not find a node with outputs {', '.join(sorted(ids))}.")
        return node

    def as_subgraph(self, arguments: int) -> onnx.GraphProto:
        """Tensors of the parent remain inputs only if the node passes that many `arguments`."""
        graph = onnx.GraphProto()
        graph.CopyFrom(self.graph)
        graph.name = graph.name or "subgraph"
        if len(graph.input) != arguments:
            graph.ClearField("input")
            graph.input.extend(x for x in self.graph.input if x.name not in self.captured)
        return graph

    def finished(self) -> onnx.ModelProto:
        self.graph.name = self.graph.name or "maingraph"
        self.model.ClearField("opset_import")
        opsets = {"": DEFAULT_OPSET, **self.opsets}
        self.model.opset_import.extend(helper.make_opsetid(*each) for each in opsets.items())
        add_sdk_metadata(self.model)
        return self.model

    def _infer(self, node: onnx.NodeProto) -> None:
        """A failure waits for the session, or for a question about the shape, as in PopART."""
        read = dict.fromkeys(protos.names_read(node))
        specs = {id: self._specs.get(id, f"{id!r} is not defined") for id in read}
        try:
            for id, spec in specs.items():
                if isinstance(spec, str):
                    raise Error(spec)
                if min(spec.shape, default=0) < 0:
                    raise Error(f"the shape of {id!r} is left open")
                read[id] = self._constants.get(id, _abstract(spec))
            opsets = {"": DEFAULT_OPSET, DOMAIN: 1, **self.opsets}
            with surrounded_by(Surroundings(replicas=None)):
                evaluator = PopartEvaluator(opsets, self.model.functions)
                values = evaluator.infer(node, [read.get(id) for id in node.input], read)
            if any(not hasattr(value, "dtype") for value in values):
                raise Error(f"{node.op_type} does not make a tensor")
        except Error as error:
            self._specs.update(dict.fromkeys(node.output, str(error)))
            return
        inputs = [self.spec(id).dtype if id else None for id in node.input]
        dtypes = declared_dtypes(node, opsets[""], inputs, [value.dtype for value in values])
        for id, value, dtype in zip(node.output, values, dtypes, strict=True):
            if on_host(value):
                self.know(id, value)
            self._specs[id] = Spec(tuple(value.shape), dtype)


def _abstract(spec: Spec) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(spec.shape, device_dtype(spec.dtype))


def _declared(info: onnx.ValueInfoProto) -> Spec | str:
    tensor = info.type.tensor_type
    if not tensor.elem_type or not tensor.HasField("shape"):
        return "the model does not give it"
    shape = tuple(d.dim_value if d.HasField("dim_value") else -1 for d in tensor.shape.dim)
    return Spec(shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type))


def as_ids(op_type: str, args: Any, least: int, most: int) -> list[str]:
    if isinstance(args, str) or not isinstance(args, Iterable):
        raise BadType(f"{op_type} takes a list of tensor ids, not {args!r}.")
    ids = list(args)
    if not least <= len(ids) <= most:
        wanted = f"between {least} and {most}" if most < 2**20 else f"at least {least}"
        raise popart_exception(
            f"{op_type} has invalid number of inputs {len(ids)}. Must be "
            f"{least if least == most else wanted}"
        )
    return ids


_CONVERSIONS: Mapping[int, Any] = {
    AttributeProto.INT: int,
    AttributeProto.FLOAT: float,
    AttributeProto.INTS: lambda values: [int(value) for value in values],
    AttributeProto.FLOATS: lambda values: [float(value) for value in values],
    AttributeProto.STRINGS: list,
    AttributeProto.TENSOR: lambda value: numpy_helper.from_array(np.asarray(value)),
}


def make_attribute(name: str, value: Any, kind: Any = None) -> AttributeProto:
    """Of the `kind` of attribute given, or else of the value's own."""
    try:
        if kind in _CONVERSIONS:
            value = _CONVERSIONS[kind](value)
        elif isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if kind is None and isinstance(value, list | tuple) and not value:
            kind = AttributeProto.INTS
        return helper.make_attribute(
            name, int(value) if isinstance(value, bool) else value, attr_type=kind
        )
    except (TypeError, ValueError):
        raise BadType(f"The attribute {name} cannot be {value!r}.") from None
