"""Where PopART reads an ONNX node in a way of its own."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx
from jax import lax

from ipusim._operators import protos
from ipusim._operators.errors import NodeError, describe_node
from ipusim._operators.evaluator import Evaluator
from ipusim._operators.graphcore.slopes import largest, magnitude, with_whole_ties
from ipusim._operators.node import Frame
from ipusim._operators.registry import canonical_domain, find_operator, find_schema
from ipusim._operators.values import (
    Value,
    device_dtype,
    is_float,
    narrow,
    normalize_axis,
    numpy_dtype,
    on_host,
)

SEARCHES = ("ArgMax", "ArgMin", "TopK")  # whose indices are int32
_EXTREMES = ("Max", "Min", "ReduceMax", "ReduceMin")


class PopartEvaluator(Evaluator):
    def __init__(self, opsets: dict[str, int], *args: Any, **settings: Any) -> None:
        super().__init__(opsets, *args, **settings)
        self.opsets = opsets

    def apply(
        self, proto: onnx.NodeProto, inputs: Sequence[Value], frame: Frame | None = None
    ) -> list[Value]:
        proto, inputs = self._standardised(proto), list(inputs)
        kind = "" if canonical_domain(proto.domain) else proto.op_type
        if proto.op_type == "BatchNormalization":
            inputs[3:] = map(lax.stop_gradient, inputs[3:])
        elif kind in ("Abs", "ReduceL1") and _varies(inputs):
            inputs[0] = magnitude(inputs[0])
            proto = _with(proto, op_type="Identity" if kind == "Abs" else "ReduceSum")
        elif kind in _EXTREMES and self.training and self.opsets[""] < 18 and _varies(inputs):
            super().apply(proto, inputs, frame)  # for its checks
            return [_extreme(proto, narrow(inputs))]
        elif kind == "Dropout" and not 0 <= (ratio := _attribute(proto, "ratio", 0.5)) < 1:
            raise NodeError(f"{describe_node(proto)}: its ratio {ratio:g} is not in [0, 1)")
        elif kind in ("Softmax", "LogSoftmax") and self._has_rows_of_one(proto, inputs[0]):
            return [super().apply(proto, [inputs[0][..., None]], frame)[0][..., 0]]
        elif kind == "Resize" and self._samples_as_pytorch(proto):
            plain = _with(proto, attributes=[])
            return [_nearest(inputs[0], super().apply(plain, inputs, frame)[0].shape)]
        return super().apply(proto, inputs, frame)

    def _has_rows_of_one(self, proto: onnx.NodeProto, x: Value) -> bool:
        """Before opset 11 a softmax may flatten from beyond the last axis, as for a vector."""
        return self.opsets[""] < 11 and _attribute(proto, "axis", 1) == x.ndim

    def _samples_as_pytorch(self, proto: onnx.NodeProto) -> bool:
        rounding = _attribute(proto, "nearest_mode", "pytorch" if self.opsets[""] < 11 else "")
        return rounding == "pytorch" and _attribute(proto, "mode", "nearest") == "nearest"

    def _standardised(self, proto: onnx.NodeProto) -> onnx.NodeProto:
        """The node without hints and users' own attributes."""
        domain = canonical_domain(proto.domain)
        opset = self.opsets.get(domain, 1)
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
            return _with(proto, attributes=[*kept, nothing])
        return proto if len(kept) == len(proto.attribute) else _with(proto, attributes=kept)


def _with(proto: onnx.NodeProto, op_type: str = "", attributes: Any = None) -> onnx.NodeProto:
    return onnx.NodeProto(
        op_type=op_type or proto.op_type,
        domain=proto.domain,
        name=proto.name,
        input=proto.input,
        output=proto.output,
        attribute=proto.attribute if attributes is None else attributes,
    )


def _attribute(proto: onnx.NodeProto, name: str, default: Any) -> Any:
    return protos.attributes_of(proto).get(name, default)


def _varies(inputs: Sequence[Value]) -> bool:
    return any(not on_host(x) and x is not None and is_float(x.dtype) and x.size for x in inputs)


def _extreme(proto: onnx.NodeProto, inputs: Sequence[Value]) -> Value:
    """Every element that ties with the winner gets the whole gradient."""
    if proto.op_type in ("Max", "Min"):
        return largest(*inputs) if proto.op_type == "Max" else -largest(*(-x for x in inputs))
    x = inputs[0]
    axes = _attribute(proto, "axes", range(x.ndim))
    over = tuple(sorted({normalize_axis(axis, x.ndim) for axis in axes}))
    y = with_whole_ties(jnp.max if proto.op_type == "ReduceMax" else jnp.min)(x, over)
    return jnp.expand_dims(y, over) if _attribute(proto, "keepdims", 1) else y


def _nearest(x: Value, shape: Sequence[int]) -> Value:
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if old != new:
            x = jnp.take(x, (np.arange(new) * old // new).astype(np.int32), axis, mode="clip")
    return x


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
