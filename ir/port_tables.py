"""One field of every port as a table by name, which users' passes may read and write."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ipusim.ir.ports import Port


def _writing_back(base: type, changes: str) -> Any:
    """A subclass that calls `write` after each of these methods. Its copies are plain."""

    def wrapped(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = getattr(base, name)(self, *args, **kwargs)
            self.write(self)
            return result

        return method

    members = {name: wrapped(name) for name in f"{changes} clear pop update __ior__".split()}
    members["__reduce_ex__"] = lambda self, _: (base, (base(self),))
    return type(base.__name__, (base,), members)


_Dict = _writing_back(dict, "popitem setdefault __setitem__ __delitem__")
_Set = _writing_back(
    set,
    "add discard remove difference_update intersection_update symmetric_difference_update "
    "__iand__ __isub__ __ixor__",
)


class PortTable:
    """A field of `Program`: a dictionary of the ports' `field`, or the set of names if that is a
    flag. It shows the attribute `shown`, which defaults to the field."""

    def __init__(self, field: str, shown: str = "") -> None:
        self._field, self._shown, self._unset = field, shown or field, getattr(Port(), field)

    def __get__(self, program: Any, owner: type | None = None) -> Any:
        if program is None:
            return None  # the field's default, which leaves the ports as they are
        values = {name: getattr(port, self._shown) for name, port in program.ports.items()}
        table = _Set if self._unset is False else _Dict
        table = table({name: x for name, x in values.items() if x is not self._unset})
        table.write = lambda changed: self.__set__(program, changed)
        return table

    def __set__(self, program: Any, values: Any) -> None:
        if values is None:
            return
        new = dict.fromkeys(values, True) if self._unset is False else dict(values)
        ports = program.ports = dict.fromkeys(new, Port()) | program.ports
        for name, port in ports.items():
            if (value := new.get(name, self._unset)) != getattr(port, self._shown):
                ports[name] = dataclasses.replace(port, **{self._field: value})
