"""`builder.aiOnnx`: a method for each ONNX operator, derived from its schema."""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any, get_args

import numpy as np
import onnx
from onnx import AttributeProto
from onnx.defs import OpSchema

from ipusim._graphcore.errors import BadType, popart_exception
from ipusim._operators.registry import find_schema
from ipusim.ir.errors import suggest
from ipusim.popart._building.writer import OPSETS, GraphWriter, as_ids, make_attribute
from ipusim.popart._tensor_info import data_type

_METHODS = {name: f"logical_{name.lower()}" for name in ("And", "If", "Not", "Or", "Xor")}


@functools.cache
def _schemas(opset: int) -> dict[str, OpSchema]:
    names = {each.name for each in onnx.defs.get_all_schemas() if not each.domain}
    found = filter(None, (find_schema("", name, opset) for name in sorted(names)))
    return {_METHODS.get(each.name, each.name.lower()): each for each in found}


@functools.cache
def _signature(method: str, opset: int) -> inspect.Signature:
    """Ids, the number of outputs, then required and optional attributes, each alphabetical."""
    schema = _schemas(opset)[method]
    required = ["args"] if schema.max_input else []
    if schema.min_output != schema.max_output:
        required.append("num_outputs")
    required += sorted(name for name, each in schema.attributes.items() if each.required)
    optional = sorted(schema.attributes.keys() - {*required, "auto_pad"})
    by_keyword = ["debugPrefix", *schema.attributes.keys() & {"auto_pad"}]
    return inspect.Signature(
        [
            *(Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in required),
            *(
                Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None)
                for name in (*optional, "debugContext")
            ),
            *(Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in by_keyword),
        ]
    )


class AiOnnx:
    """The operators of one opset. An attribute left at None has ONNX's default."""

    def __init__(self, writer: GraphWriter, version: int) -> None:
        self._writer, self.version = writer, version

    def constant(
        self,
        value: Any,
        is_value_sparse: Any = False,
        debugContext: Any = "",
        debugPrefix: Any = "",
    ) -> str:
        if isinstance(is_value_sparse, str):  # before opset 11, the name comes second
            debugContext = is_value_sparse
        elif is_value_sparse:
            raise popart_exception("Sparse constants are not supported. Give a dense array.")
        attribute = make_attribute("value", value, AttributeProto.TENSOR)
        return self._writer.add_node(
            "Constant", "", [], 1, [attribute], debugContext or debugPrefix
        )[0]

    def __dir__(self) -> list[str]:
        return list(_schemas(self.version))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        schemas = _schemas(self.version)
        if name not in schemas:
            raise AttributeError(f"Opset {self.version} has no {name!r}. {suggest(name, schemas)}")
        signature = _signature(name, self.version)

        def method(*args: Any, **keywords: Any) -> Any:
            if not schemas[name].max_input:  # an empty list of ids is allowed all the same
                keywords.pop("args", None)
                if args and not np.size(args[0]) and (args[1:] or "shape" in keywords):
                    args = args[1:]
            try:
                given = signature.bind(*args, **keywords).arguments
            except TypeError as error:
                raise BadType(f"{name}({', '.join(signature.parameters)}): {error}") from None
            return self._add(schemas[name], **given)

        vars(method).update(__signature__=signature)
        return method

    def _add(
        self,
        schema: OpSchema,
        args: Any = (),
        num_outputs: int | None = None,
        debugContext: Any = "",
        debugPrefix: Any = "",
        **given: Any,
    ) -> str | list[str]:
        # Gemm's bias has been optional in PopART since before it was in ONNX.
        least = 2 if schema.name == "Gemm" else schema.min_input
        ids = as_ids(schema.name, args, least, schema.max_input)
        count = schema.min_output if num_outputs is None else num_outputs
        if not schema.min_output <= count <= schema.max_output:
            raise popart_exception(f"{schema.name} cannot have {count} outputs.")
        attributes = []
        for name, value in given.items():
            formal = schema.attributes[name]
            kind = getattr(AttributeProto, formal.type.name)  # type: ignore[attr-defined]
            if value is None:
                continue
            if kind == AttributeProto.GRAPH:
                value = subgraph_of(value, 0 if schema.name == "If" else len(ids))
            elif name in ("to", "dtype"):
                value = data_type(value).value
            elif kind != AttributeProto.TENSOR and np.shape(value) == (0,) and not formal.required:  # noqa: SIM102
                # A reduction over no axes differs from the default, which is over all.
                if not schema.name.startswith("Reduce"):
                    continue
            attributes.append(make_attribute(name, value, kind))
        if "strides" in schema.attributes:
            self._check_window(ids[0], attributes)
        name = debugContext or debugPrefix
        outputs = self._writer.add_node(schema.name, "", ids, count, attributes, name)
        return outputs[0] if schema.max_output == 1 else outputs

    def _check_window(self, data: str, attributes: list[AttributeProto]) -> None:
        if not (spec := self._writer.known_spec(data)):
            return
        rank = len(spec.shape) - 2
        for each in attributes:
            if each.name in ("strides", "dilations") and len(each.ints) != rank:
                raise popart_exception(
                    f"Length of {each.name} vector {len(each.ints)} != number of spatial "
                    f"dimensions {rank}"
                )
            if each.name == "pads" and len(each.ints) != 2 * rank:
                raise popart_exception(
                    f"Padding vector (length {len(each.ints)}) does not have 2 values for each "
                    f"spatial dimension {rank}"
                )


class AiOnnxOpset6(AiOnnx):
    pass


class AiOnnxOpset7(AiOnnx):
    pass


class AiOnnxOpset8(AiOnnx):
    pass


class AiOnnxOpset9(AiOnnx):
    pass


class AiOnnxOpset10(AiOnnx):
    pass


class AiOnnxOpset11(AiOnnx):
    pass


AnyOpset = AiOnnxOpset6 | AiOnnxOpset7 | AiOnnxOpset8 | AiOnnxOpset9 | AiOnnxOpset10 | AiOnnxOpset11


def opset_of(writer: GraphWriter, version: int) -> AnyOpset:
    writer.use_opset(version)
    return get_args(AnyOpset)[OPSETS.index(version)](writer, version)


def subgraph_of(builder: Any, arguments: int) -> onnx.GraphProto:
    writer = getattr(builder, "_writer", None)
    if not isinstance(writer, GraphWriter):
        raise BadType(f"A subgraph is a Builder from createSubgraphBuilder(), not {builder!r}.")
    return writer.as_subgraph(arguments)
