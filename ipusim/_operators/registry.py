"""The table of operators, keyed by domain, op type and the opset that introduced the meaning."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    static: frozenset[int]
    folds: bool
    narrows: bool


_OPERATORS: dict[tuple[str, str], dict[int, Operator]] = {}
_REFUSALS: dict[tuple[str, str], str] = {}


def operator(
    op_type: str,
    since: int = 1,
    *,
    domain: str = "",
    static: Sequence[str] = (),
    folds: bool = False,
    narrows: bool = True,
) -> Callable[[Function], Function]:
    """Registers `function(node, *inputs, **attributes)` as `op_type` from opset `since` on.

    An absent input is None. The function returns a value, or a tuple for several outputs. An
    operand that was an attribute in older opsets needs one parameter for both.

    Args:
        static: Parameters that fix a shape, and so arrive as NumPy arrays.
        folds: The function is written against `node.xp`, so NumPy can run it on host values.
        narrows: Host operands are narrowed to device types first. If not, the function does it.
    """

    def register(function: Function) -> Function:
        inputs = list(inspect.signature(function).parameters)[1:]
        positions = frozenset(inputs.index(name) for name in static)
        versions = _OPERATORS.setdefault((domain, op_type), {})
        versions[since] = Operator(function, positions, folds, narrows)
        return function

    return register


def refuse(reason: str, *op_types: str, domain: str = "") -> None:
    """Records why an IPU cannot run these operators."""
    _REFUSALS.update({(domain, op_type): reason for op_type in op_types})


def find_operator(domain: str, op_type: str, opset: int) -> Operator | None:
    versions = _OPERATORS.get((domain, op_type), {})
    since = max((version for version in versions if version <= opset), default=None)
    return None if since is None else versions[since]


def find_refusal(domain: str, op_type: str) -> str | None:
    return _REFUSALS.get((domain, op_type))


@functools.lru_cache(maxsize=4096)
def find_schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain
