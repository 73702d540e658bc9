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
    takes_node: bool


_OPERATORS: dict[tuple[str, str], dict[int, Operator]] = {}


def operator(
    *op_types: str,
    since: int = 1,
    domain: str = "",
    static: Sequence[str] = (),
    folds: bool = False,
    narrows: bool = True,
) -> Callable[[Function], Function]:
    """Registers `function(*inputs, **attributes)` as `op_types` from opset `since` on.

    An absent input is None. The function returns a value, or a tuple for several outputs. An
    operand that was an attribute in older opsets needs one parameter for both. A first parameter
    named `node` gets the `Node`; a function without one can serve any front end as it is.

    Args:
        static: Parameters that fix a shape, and so arrive as NumPy arrays.
        folds: The function is written against `node.xp`, so NumPy can run it on host values.
        narrows: Host operands are narrowed to device types first. If not, the function does it.
    """

    def register(function: Function) -> Function:
        parameters = list(inspect.signature(function).parameters)
        inputs = [name for name in parameters if name != "node"]
        positions = frozenset(inputs.index(name) for name in static)
        for op_type in op_types:
            versions = _OPERATORS.setdefault((domain, op_type), {})
            versions[since] = Operator(function, positions, folds, narrows, inputs != parameters)
        return function

    return register


def find_operator(domain: str, op_type: str, opset: int) -> Operator | None:
    versions = _OPERATORS.get((domain, op_type), {})
    since = max((version for version in versions if version <= opset), default=None)
    return None if since is None else versions[since]


def op_types(domain: str) -> list[str]:
    return sorted(op_type for each, op_type in _OPERATORS if each == domain)


@functools.lru_cache(maxsize=4096)
def find_schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain
