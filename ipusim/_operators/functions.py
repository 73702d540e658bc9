"""The bodies of functions: a model's own, and those by which ONNX defines its newer operators."""

from collections.abc import Mapping, Sequence

import onnx

from ipusim._operators.protos import all_nodes
from ipusim._operators.registry import canonical_domain
from ipusim._operators.values import Value

FunctionKey = tuple[str, str, str]


def function_key(item: onnx.FunctionProto | onnx.NodeProto) -> FunctionKey:
    name = item.op_type if isinstance(item, onnx.NodeProto) else item.name
    return canonical_domain(item.domain), name, item.overload


def has_standard_body(schema: onnx.defs.OpSchema | None) -> bool:
    return schema is not None and bool(
        schema.function_opset_versions or schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    )


def standard_body(
    schema: onnx.defs.OpSchema, opset: int, call: onnx.NodeProto, inputs: Sequence[Value]
) -> onnx.FunctionProto:
    """The function that defines the operator of `call`, with its attributes' defaults."""

    def nearest(versions: list[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if versions := schema.function_opset_versions:  # type: ignore[attr-defined]
        serialized = schema.get_function_with_opset_version(nearest(versions))  # type: ignore[attr-defined]
    else:
        serialized = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            nearest(schema.context_dependent_function_opset_versions),  # type: ignore[attr-defined]
            call.SerializeToString(),
            [_type_of(value).SerializeToString() for value in inputs],
        )
    if not serialized:
        raise ValueError("these attributes and input types do not go together")
    function = onnx.FunctionProto.FromString(serialized)
    for name, attribute in schema.attributes.items():
        if attribute.default_value.type:
            default = function.attribute_proto.add()
            default.CopyFrom(attribute.default_value)
            default.name = name
    return function


def instantiate(function: onnx.FunctionProto, call: onnx.NodeProto) -> Sequence[onnx.NodeProto]:
    """The function's nodes, with references to attributes replaced by the values of `call`."""
    given = {item.name: item for item in (*function.attribute_proto, *call.attribute)}
    body = onnx.GraphProto(node=function.node)
    for node in list(all_nodes(body.node)):
        _resolve_references(node, given)
    return body.node


def _resolve_references(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    for index in reversed(range(len(node.attribute))):
        attribute = node.attribute[index]
        if attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            del node.attribute[index]


def _type_of(value: Value) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    element_type = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    return onnx.helper.make_tensor_type_proto(element_type, value.shape)
