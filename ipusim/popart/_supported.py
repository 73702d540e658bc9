"""Which operators a session can run."""

from dataclasses import dataclass

import onnx
from onnx.defs import OpSchema

from ipusim._operators import functions, registry
from ipusim._operators.graphcore.domain import DOMAIN
from ipusim._operators.registry import find_operator, find_schema
from ipusim._operators.standard.selection import SELECTIONS
from ipusim.popart._building.writer import OPSETS
from ipusim.popart._tensor_info import DataType

_BY_ONNX_NAME = {f"tensor({kind.name.lower()})": kind for kind in DataType if kind.name != "STRING"}


@dataclass(frozen=True)
class OperatorIdentifier:
    domain: str
    type: str
    version: int


@dataclass(frozen=True)
class Operand:
    name: str
    supportedTensors: list[DataType]
    constant: bool  # its value must be known when the session is made


@dataclass(frozen=True)
class Attribute:
    supportedValuesRegex: str = ".*"


@dataclass(frozen=True)
class OpDefinition:
    inputs: list[Operand]
    outputs: list[Operand]
    attributes: dict[str, Attribute]


def getSupportedOperations(includeInternal: bool = False) -> list[OperatorIdentifier]:
    """The internal ones are those of later opsets: a model may have them, but `Builder` has not."""
    own = [OperatorIdentifier(DOMAIN, op_type, 1) for op_type in registry.op_types(DOMAIN)]
    return [*getSupportedOperationsDefinition(includeInternal), *own]


def getSupportedOperationsDefinition(
    includeInternal: bool = False,
) -> dict[OperatorIdentifier, OpDefinition]:
    """For ONNX's operators. Those of "ai.graphcore" have no schema to give one."""
    newest = onnx.defs.onnx_opset_version() if includeInternal else OPSETS[-1]
    schemas = (each for opset in range(OPSETS[0], newest + 1) for each in _schemas(opset))
    return {_identifier(each): _definition(each) for each in schemas if _runs(each)}


def getUnsupportedOperations(opsetVersion: int) -> list[OperatorIdentifier]:
    return [_identifier(each) for each in _schemas(opsetVersion) if not _runs(each)]


def _schemas(opset: int) -> list[OpSchema]:
    names = sorted({each.name for each in onnx.defs.get_all_schemas() if not each.domain})
    return [schema for name in names if (schema := find_schema("", name, opset))]


def _runs(schema: OpSchema) -> bool:
    operator = find_operator("", schema.name, schema.since_version)
    if schema.name in SELECTIONS:  # a session runs them on constants alone
        return False
    return operator is not None or functions.has_standard_body(schema)


def _identifier(schema: OpSchema) -> OperatorIdentifier:
    return OperatorIdentifier("ai.onnx", schema.name, schema.since_version)


def _definition(schema: OpSchema) -> OpDefinition:
    def operand(formal: OpSchema.FormalParameter, is_constant: bool = False) -> Operand:
        kinds = [kind for name, kind in _BY_ONNX_NAME.items() if name in formal.types]
        return Operand(formal.name, kinds, is_constant)

    operator = find_operator("", schema.name, schema.since_version)
    static = operator.static if operator else frozenset()
    return OpDefinition(
        [operand(formal, index in static) for index, formal in enumerate(schema.inputs)],
        [operand(formal) for formal in schema.outputs],
        {name: Attribute() for name in sorted(schema.attributes)},
    )
