"""Options given as text: a file of setter calls, or JSON."""

import ast
import json
import operator
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ipusim._graphcore.errors import BadValue
from ipusim.ir import errors
from ipusim.poptorch import _strategies, enums
from ipusim.poptorch._option_groups import TensorLocationSettings

_ENUMS = {name: getattr(enums, name) for name in enums.__all__}
_NAMES = {
    "poptorch": SimpleNamespace(
        **_ENUMS,
        **{name: getattr(_strategies, name) for name in _strategies.__all__},
        TensorLocationSettings=TensorLocationSettings,
    ),
    "torch": SimpleNamespace(
        half=torch.half, float16=torch.float16, float=torch.float, float32=torch.float32
    ),
    **{kind.__name__: kind for kind in (bool, int, float, str, list, dict, set)},
}
_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}
_COLLECTIONS: dict[type, Any] = {ast.List: list, ast.Tuple: tuple, ast.Set: set}


class ConfigFileError(errors.Error):
    """A line in a file of options cannot be read."""


def apply_file(options: object, filepath: str | os.PathLike[str]) -> None:
    """Make the call on each line. Lines are interpreted, and never given to `exec`."""
    path = Path(filepath)
    for number, line in enumerate(map(str.strip, path.read_text().splitlines()), start=1):
        if not line or line.startswith("#"):
            continue
        try:
            _evaluate(ast.parse(f"options.{line}", mode="eval").body, _NAMES | {"options": options})
        except SyntaxError as error:
            raise ConfigFileError(
                f"Cannot read line {number} of {path.name}, {line!r}: {error.msg}. "
                "Each line is one call, such as deviceIterations(4)."
            ) from None


def _evaluate(node: ast.expr | None, names: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name) if name in names:
            return names[name]
        case ast.Attribute(owner, name) if _is_public(name):
            return getattr(_evaluate(owner, names), name)
        case ast.Call(function, args, keywords) if all(each.arg for each in keywords):
            return _evaluate(function, names)(
                *(_evaluate(each, names) for each in args),
                **{str(each.arg): _evaluate(each.value, names) for each in keywords},
            )
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return _COLLECTIONS[type(node)](_evaluate(each, names) for each in items)
        case ast.Dict(keys, values):
            pairs = zip(keys, values, strict=True)
            return {_evaluate(key, names): _evaluate(value, names) for key, value in pairs}
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand, names)
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            return _ARITHMETIC[type(op)](_evaluate(left, names), _evaluate(right, names))
    raise SyntaxError(
        f"{ast.unparse(node) if node else '**'} is not a literal, a setter, or one of "
        "poptorch's enums, strategies and location settings"
    )


def apply_json(options: object, text: str) -> None:
    """Call the setter that each key names. A list is spread over its arguments."""
    calls = json.loads(text)
    if not isinstance(calls, dict):
        raise BadValue(f'Options in JSON look like {{"deviceIterations": 4}}, not {text!r}.')
    for path, value in calls.items():
        if not all(map(_is_public, path.split("."))):
            raise BadValue(f"{path!r} is not a setter, such as 'Training.gradientAccumulation'.")
        arguments = value if isinstance(value, list) else [value]
        operator.attrgetter(path)(options)(*map(_enum_or_itself, arguments))


def _enum_or_itself(value: Any) -> Any:
    if isinstance(value, str):
        kind, _, member = value.partition(".")
        if kind in _ENUMS:
            return _ENUMS[kind].__members__.get(member, value)
    return value


def _is_public(name: str) -> bool:
    return name == "_Popart" or not name.startswith("_")
