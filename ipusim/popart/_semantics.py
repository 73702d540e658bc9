"""Where PopART reads an ONNX node in a way of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from jax import lax

from ipusim._operators import protos
from ipusim._operators.errors import NodeError, describe_node
from ipusim._operators.evaluator import Evaluator
from ipusim._operators.graphcore.domain import DOMAIN
from ipusim._operators.graphcore.readings import DIALECT
from ipusim._operators.node import Frame
from ipusim._operators.registry import canonical_domain, find_operator, find_schema
from ipusim._operators.values import Value, device_dtype, numpy_dtype
from ipusim.popart import _hints

SEARCHES = ("ArgMax", "ArgMin", "TopK")  # whose indices are int32
_OF_COLLECTIVES = {"__collectiveOperator": "collectiveOperator", _hints.COMM_GROUP: "commGroup"}
_SDK_NAMES = {
    "LSTM": {"output_full_sequence": "outputFullSequence"},
    "ReplicatedAllReduce": _OF_COLLECTIVES,
    "ReplicatedReduceScatter": _OF_COLLECTIVES,
}


class PopartEvaluator(Evaluator):
    dialect = DIALECT

    def apply(
        self, proto: onnx.NodeProto, inputs: Sequence[Value], frame: Frame | None = None
    ) -> list[Value]:
        proto, inputs = self._standardised(proto), list(inputs)
        if proto.op_type == "BatchNormalization":
            inputs[3:] = map(lax.stop_gradient, inputs[3:])
        elif proto.op_type == "Dropout" and not canonical_domain(proto.domain):
            ratio = protos.attributes_of(proto).get("ratio", 0.5)
            if not 0 <= ratio < 1:
                raise NodeError(f"{describe_node(proto)}: its ratio {ratio:g} is not in [0, 1)")
        return super().apply(proto, inputs, frame)

    def _standardised(self, proto: onnx.NodeProto) -> onnx.NodeProto:
        """The node without hints and users' own attributes."""
        domain = canonical_domain(proto.domain)
        if domain == DOMAIN:
            proto = _respelt(proto)
        opset = self._top.opsets.get(domain, 1)
        schema = find_schema(domain, proto.op_type, opset)
        if not schema and not find_operator(domain, proto.op_type, opset) and not self._functions:
            raise NodeError(
                f"{describe_node(proto)}: the domain {domain or 'ai.onnx'!r} has no such operator "
                f"in version {opset}. ipusim cannot load compiled C++ operators: write it in JAX "
                "with ipusim.custom_op, or with the builder's operators."
            )
        kept = [
            each
            for each in proto.attribute
            if (each.name in schema.attributes if schema else each.name[:2] != "__")
        ]
        is_reduction = proto.op_type.startswith("Reduce") and not domain
        if is_reduction and any(each.name == "axes" and not each.ints for each in kept):
            nothing = onnx.helper.make_attribute("noop_with_empty_axes", 1)
            return _with(proto, [*kept, nothing])
        return proto if len(kept) == len(proto.attribute) else _with(proto, kept)


def _respelt(proto: onnx.NodeProto) -> onnx.NodeProto:
    """The node with the attributes of the SDK's builder under the names that they have here."""
    names = _SDK_NAMES.get(proto.op_type, {})
    if all(each.name not in names for each in proto.attribute):
        return proto
    proto = _with(proto, list(proto.attribute))
    present = {each.name for each in proto.attribute}
    for each in proto.attribute:
        if each.name in names and names[each.name] not in present:
            each.name = names[each.name]
    return proto


def _with(proto: onnx.NodeProto, attributes: list[onnx.AttributeProto]) -> onnx.NodeProto:
    return onnx.NodeProto(
        op_type=proto.op_type,
        domain=proto.domain,
        name=proto.name,
        input=proto.input,
        output=proto.output,
        attribute=attributes,
    )


def declared_dtypes(
    node: onnx.NodeProto, opset: int, inputs: Sequence[Any], computed: Sequence[np.dtype]
) -> list[np.dtype]:
    """The types of a node's outputs in the model, where the device has narrowed 64-bit ones."""
    schema = find_schema(canonical_domain(node.domain), node.op_type, opset)
    named = [each.i for each in node.attribute if each.name in ("to", "dtype", "data_type")]
    named += [each.t.data_type for each in node.attribute if each.name == "value"]
    body = next(protos.subgraphs(node), None)
    results = []
    for index, dtype in enumerate(computed):
        numbers, likes = list(named), list(inputs[:1] if index == 0 else ())
        if body and len(body.output) >= len(computed):
            numbers, likes = [body.output[index - len(computed)].type.tensor_type.elem_type], []
        elif schema:
            formal = schema.outputs[min(index, len(schema.outputs) - 1)]
            pairs = zip(schema.inputs, inputs, strict=False)
            likes = [given for each, given in pairs if each.type_str == formal.type_str]
            if set(formal.types) == {"tensor(int64)"}:
                likes = [np.dtype(np.int64)]
        candidates = [
            *map(numpy_dtype, filter(None, numbers)),
            *(x for x in likes if x is not None),
        ]
        results.append(next((x for x in candidates if device_dtype(x) == dtype), dtype))
    return results
