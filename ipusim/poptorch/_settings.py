"""What every group of options shares: typed keys that read as attributes, and freezing."""

import copy
from typing import Any, Self

from ipusim.ir import errors
from ipusim.ir.errors import suggest
from ipusim.poptorch._errors import Refused


class BadAttribute(errors.Error, AttributeError):
    pass


def require_type(value: object, kind: type, name: str) -> None:
    if not isinstance(value, kind):
        raise Refused(f"{name} takes a value of type {kind.__name__}, not {value!r}.")


class Freezable:
    """Freezes together with the attributes that are `Freezable`. A deep copy is not frozen."""

    _is_frozen = False

    def _freeze(self) -> None:
        self._set_frozen(True)

    def _unfreeze(self) -> None:
        self._set_frozen(False)

    def _set_frozen(self, frozen: bool) -> None:
        vars(self)["_is_frozen"] = frozen
        for part in vars(self).values():
            if isinstance(part, Freezable):
                part._set_frozen(frozen)

    def checkIsFrozen(self) -> None:
        if self._is_frozen:
            raise BadAttribute(
                "Can't modify frozen Options: a model or a DataLoader already uses them. "
                "Change them before that, or change a clone()."
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo), _is_frozen=False)
        return twin


class Settings(Freezable):
    """Values by key, each of which keeps the type that it first had.

    A subclass makes its private attributes before it calls `__init__`, which closes the list.
    """

    _values: dict[str, Any]

    def __init__(self, **defaults: Any) -> None:
        self._values = defaults

    def exists(self, option: str) -> bool:
        return option in self._values

    def set(self, **values: Any) -> None:
        for key in values:
            if not self.exists(key):
                raise Refused(f"There is no option {key!r}. {suggest(key, self._values)}")
        self.createOrSet(**values)

    def createOrSet(self, **values: Any) -> None:
        self.checkIsFrozen()
        for key, value in values.items():
            if self.exists(key):
                require_type(value, type(self._values[key]), key)
        self._values.update(values)

    def deleteIfExists(self, option: str) -> None:
        self.checkIsFrozen()
        self._values.pop(option, None)

    def toDict(self) -> dict[str, Any]:
        return dict(self._values)

    def _with(self, **values: Any) -> Self:
        self.createOrSet(**values)
        return self

    def __call__(self, option: str) -> Any:
        return getattr(self, option)

    def __getattr__(self, name: str) -> Any:
        values = vars(self).get("_values", {})  # absent while a copy is being made
        if name not in values:
            known = [*values, *(each for each in dir(type(self)) if not each.startswith("_"))]
            raise BadAttribute(f"{type(self).__name__} has no {name!r}. {suggest(name, known)}")
        return values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self.checkIsFrozen()
        if not name.startswith("_"):
            self.set(**{name: value})
        elif name in vars(self) or "_values" not in vars(self):
            vars(self)[name] = value
        else:
            raise BadAttribute(f"{type(self).__name__} has no {name!r}, and takes no new names.")

    def _shown(self) -> dict[str, Any]:
        return self._values

    def __repr__(self) -> str:
        return describe(self, self._shown())


def describe(owner: object, values: dict[str, Any]) -> str:
    fields = ", ".join(f"{key}={value!r}" for key, value in values.items())
    return f"{type(owner).__name__}({fields})"
