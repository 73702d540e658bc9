"""The table of rules.

A rule is a JAX function whose parameters have the names of the op's arguments, with `x` for the
first. It may also take `out`, the shapes and types of the results; `draw`, a function that gives
a random key; `op`; and `torch_arguments`, which has the tensors themselves, with their strides. Its
results are cast and reshaped to `out`.

A rule applies only if it takes every argument that is not at its default. One that takes `**_`
says that `out` tells it the rest. So no argument is ever dropped unseen.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SUPPLIED = ("out", "draw", "op", "torch_arguments")
# These say where or how a result is stored, or they are in `out`.
_WITHOUT_VALUE = {
    *("device", "dtype", "layout", "pin_memory", "memory_format", "non_blocking", "generator"),
    *("requires_grad", "cudnn_enable", "cudnn_enabled", "sparse_grad", "implicit"),
    *("benchmark", "deterministic", "allow_tf32"),
}


class Writing(NamedTuple):
    """For an op that overwrites arguments without saying so, as batch norm does."""

    result: Any
    writes: Mapping[str, Any]


class Rule:
    def __init__(self, function: Callable[..., Any], is_typed: bool, promotes: bool) -> None:
        self._function, self.is_typed, self.promotes = function, is_typed, promotes
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind is not p.VAR_KEYWORD]
        self._names, self._takes_all = {p.name for p in named}, len(named) < len(parameters)
        self._required = {p.name for p in named if p.default is p.empty} - {"x", *_SUPPLIED}

    def takes(self, op: Any, named: Mapping[str, Any]) -> bool:
        others = (each for each in op._schema.arguments[1:] if each.name in named)
        unseen = (each for each in others if each.name not in self._names | _WITHOUT_VALUE)
        is_whole = self._takes_all or all(_is_default(each, named[each.name]) for each in unseen)
        return is_whole and self._required <= named.keys()

    def __call__(self, values: Mapping[str, Any], **supplied: Any) -> Any:
        given = {**supplied, **values, "x": next(iter(values.values()), None)}
        return self._function(**{name: x for name, x in given.items() if name in self._names})


def _is_default(argument: Any, value: Any) -> bool:
    if hasattr(value, "shape"):
        return False
    return value is None or (argument.has_default_value() and value == argument.default_value)


_RULES: dict[str, list[Rule]] = {}


def aten(
    *names: str, is_typed: bool = True, promotes: bool = False
) -> Callable[[_Function], _Function]:
    """A rule serves every overload that it fits, and the form that writes in place. With a name
    such as `lstm.data` it serves that overload alone.

    Without `is_typed`, it has no `out`, and its results keep their own types. With `promotes`, its
    operands take one type first, as those of a pointwise op always do.
    """

    def register(function: _Function) -> _Function:
        for name in names:
            _RULES.setdefault(name, []).append(Rule(function, is_typed, promotes))
        return function

    return register


def rule_for(op: Any, named: Mapping[str, Any]) -> Rule | None:
    name = op.overloadpacket.__name__
    if name == "einsum" and len(named["tensors"]) == 1:  # it may be a view
        return None
    name = name if name.endswith("__") else name.removesuffix("_")
    name = name if op.namespace == "aten" else f"{op.namespace}.{name}"
    rules = _RULES.get(f"{name}.{op._overloadname}") or _RULES.get(name, [])
    return next((rule for rule in rules if rule.takes(op, named)), None)
