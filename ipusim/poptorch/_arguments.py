"""The tensors inside a model's arguments and results, and how later calls must match the first."""

import abc
import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ipusim.poptorch._errors import Error, Refused


class ICustomArgParser(abc.ABC):
    """Lets a container of your own carry tensors into a model."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterable[torch.Tensor]: ...

    @abc.abstractmethod
    def reconstruct(
        self, original_structure: Any, tensor_iterator: Iterator[torch.Tensor]
    ) -> Any: ...


_PARSERS: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    """It serves subclasses too. None removes it."""
    if arg_parser is None:
        _PARSERS.pop(arg_data_type, None)
    elif isinstance(arg_parser, ICustomArgParser):
        _PARSERS[arg_data_type] = arg_parser
    else:
        raise Error(f"A parser is an instance of ICustomArgParser, not {arg_parser!r}.")


def _parser_of(x: Any) -> ICustomArgParser | None:
    return next((_PARSERS[kind] for kind in type(x).__mro__ if kind in _PARSERS), None)


def _fields(x: Any) -> dict[str, Any]:
    """Those of a dataclass's instance. Nothing else has any."""
    is_instance = dataclasses.is_dataclass(x) and not isinstance(x, type)
    return (
        {each.name: getattr(x, each.name) for each in dataclasses.fields(x)} if is_instance else {}
    )


def tensors_in(x: Any, like: Any = None) -> Iterator[torch.Tensor]:
    """Dictionaries are read in the order of those of `like`, if there is one."""
    like = x if like is None else like
    if parser := _parser_of(x):
        yield from parser.yieldTensors(x)
    elif isinstance(x, torch.Tensor):
        yield x
    elif isinstance(x, Mapping):
        for key in like:
            yield from tensors_in(x[key], like[key])
    elif isinstance(x, tuple | list):
        for part, twin in zip(x, like, strict=True):
            yield from tensors_in(part, twin)
    elif fields := _fields(x):
        yield from tensors_in(fields, _fields(like))


def rebuilt(x: Any, tensors: Iterator[Any]) -> Any:
    """`x`, with the next of `tensors` in place of each of its own."""
    if parser := _parser_of(x):
        return parser.reconstruct(x, tensors)
    if isinstance(x, torch.Tensor):
        return next(tensors)
    if isinstance(x, Mapping):
        new: Any = copy.copy(x)
        for key in list(x):
            new[key] = rebuilt(x[key], tensors)
        return new
    if isinstance(x, tuple | list):
        parts = [rebuilt(part, tensors) for part in x]
        return type(x)(*parts) if hasattr(x, "_fields") else type(x)(parts)
    if fields := _fields(x):
        new = copy.copy(x)
        for key, value in rebuilt(fields, tensors).items():
            object.__setattr__(new, key, value)  # it may be frozen
        return new
    return x.copy() if isinstance(x, np.ndarray) else x


class Call:
    """Arguments, bound to the parameters of `forward`."""

    def __init__(
        self, model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        function = model.forward if isinstance(model, torch.nn.Module) else model
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):  # it is one of PyTorch's compiled functions
            signature = inspect.signature(lambda *args, **kwargs: None)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            if str(error).startswith("missing"):
                raise Error(f"Mandatory parameter of forward{signature}: {error}.") from None
            raise Refused(f"The arguments do not fit forward{signature}: {error}.") from None
        bound.apply_defaults()
        self.args, self.kwargs = bound.args, bound.kwargs
        named = (p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD)
        self._names = [next(named, f"#{position}") for position in range(len(self.args))]

    @property
    def structure(self) -> Any:
        return self.args, self.kwargs

    def without_data(self) -> "Call":
        """For later calls to be compared with, whatever then happens to these containers."""
        twin = copy.copy(self)
        shapes = (x.detach().to("meta") for x in tensors_in(self.structure))
        twin.args, twin.kwargs = rebuilt(self.structure, shapes)
        return twin

    def require_like(self, first: "Call") -> None:
        if len(self.args) != len(first.args):
            raise Error(
                f"Number of positional arguments mismatch: expected {len(first.args)} arguments "
                f"but got {len(self.args)}. A model is compiled once, for its first call."
            )
        for name, x, old in zip(first._names, self.args, first.args, strict=True):
            _compare(name, x, old)
        _compare("named arguments", self.kwargs, first.kwargs, by_key=True)


def _compare(name: str, x: Any, old: Any, by_key: bool = False) -> None:
    def require(what: str, expected: Any, found: Any) -> None:
        if expected is not found and not torch.as_tensor(expected == found).all():
            raise Error(
                f"{what} mismatch for {name}: expected {expected} but got {found}. A model is "
                "compiled once, for its first call."
            )

    if isinstance(old, torch.Tensor) and isinstance(x, torch.Tensor):
        require("Data type", old.dtype, x.dtype)
        require("Shape", old.shape, x.shape)
        return
    require("Type", type(old), type(x))
    if _parser_of(old):
        _compare(name, list(tensors_in(x)), list(tensors_in(old)))
    elif isinstance(old, Mapping):
        extra, missing = (sorted(map(str, a.keys() - b.keys())) for a, b in ((x, old), (old, x)))
        if extra or missing:
            kinds = (("Unexpected", extra), ("Missing", missing))
            lists = (f"{kind} arguments: {', '.join(keys)}." for kind, keys in kinds if keys)
            raise Error(f"Keys mismatch for {name}: {' '.join(lists)}")
        for key in old:
            _compare(key if by_key else f"{name}[{key}]", x[key], old[key])
    elif isinstance(old, tuple | list):
        require("Length", len(old), len(x))
        for position, pair in enumerate(zip(x, old, strict=True)):
            _compare(f"{name}[{position}]", *pair)
    elif _fields(old):
        _compare(name, _fields(x), _fields(old))
    else:
        require("Value", old, x)
