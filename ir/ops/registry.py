"""The table of op kinds."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ipusim.ir.errors import GraphError, suggest
from ipusim.ir.graph import Spec, Tensor

# Called with the operands' specs, then the attributes by keyword.
ShapeRule = Callable[..., Spec | Sequence[Spec]]


class Family(enum.Enum):
    """What a generic pass may assume of an op."""

    ELEMENTWISE = enum.auto()  # operands are scalars, or of one rank with axes of 1 stretched
    VIEW = enum.auto()  # only re-indexes its one operand, and so needs no memory of its own
    MOVEMENT = enum.auto()  # copies elements
    COMPUTE = enum.auto()
    CONTROL = enum.auto()
    EXCHANGE = enum.auto()
    COLLECTIVE = enum.auto()
    MARKER = enum.auto()  # a request that a pass replaces; it cannot run


@dataclass(frozen=True)
class OpDef:
    kind: str
    family: Family
    rule: ShapeRule
    defaults: dict[str, Any]  # attributes that may be left out: the rule's keyword defaults


_DEFINITIONS: dict[str, OpDef] = {}


def define(kind: str, family: Family) -> Callable[[ShapeRule], ShapeRule]:
    """Register an op kind by its shape rule, whose signature lists operands and attributes."""

    def register(rule: ShapeRule) -> ShapeRule:
        _DEFINITIONS[kind] = OpDef(kind, family, rule, dict(rule.__kwdefaults__ or {}))
        return rule

    return register


def definition(kind: str) -> OpDef:
    if kind not in _DEFINITIONS:
        raise GraphError(f"Unknown op {kind!r}. {suggest(kind, _DEFINITIONS)}")
    return _DEFINITIONS[kind]


def family(kind: str) -> Family:
    return definition(kind).family


def infer(kind: str, inputs: Sequence[Tensor], attrs: dict[str, Any]) -> Sequence[Spec]:
    """The specs of an op's results, or a `GraphError` that says why it is malformed."""
    rule = definition(kind).rule
    try:
        results = rule(*[tensor.spec for tensor in inputs], **attrs)
    except (GraphError, TypeError, ValueError, IndexError) as error:
        operands = ", ".join(str(tensor.spec) for tensor in inputs)
        raise GraphError(f"{kind}({operands}): {error}") from None
    return [results] if isinstance(results, Spec) else results


def require(condition: object, message: str) -> None:
    if not condition:
        raise GraphError(message)


def require_axes(axes: Sequence[int], rank: int) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise GraphError(f"axes {tuple(axes)} must be distinct and lie in [0, {rank})")


def without(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)
