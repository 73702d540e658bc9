"""One field of every port as a table by name, which users' passes may read and write."""

import dataclasses
from collections.abc import Iterable, Iterator, MutableMapping, MutableSet
from typing import Any

from ipusim.ir.ports import Port


class _Table(MutableMapping[str, Any]):
    def __init__(self, program: Any, field: str, shown: str) -> None:
        self._program, self._field, self._shown = program, field, shown

    def copy(self) -> dict[str, Any]:
        values = ((name, getattr(port, self._shown)) for name, port in self._program.ports.items())
        return {name: x for name, x in values if x is not None and x is not False}

    def __getitem__(self, name: str) -> Any:
        return self.copy()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        ports = self._program.ports
        if getattr(ports.get(name, Port()), self._shown) != value:
            ports[name] = dataclasses.replace(ports.get(name, Port()), **{self._field: value})

    def __delitem__(self, name: str) -> None:
        self[name] = getattr(Port(), self._field)

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def __or__(self, other: Any) -> dict[str, Any]:
        return self.copy() | dict(other)

    def __repr__(self) -> str:
        return repr(self.copy())


class _Names(MutableSet[str]):
    def __init__(self, table: _Table) -> None:
        self._table = table

    @classmethod
    def _from_iterable(cls, names: Iterable[Any]) -> set[Any]:
        return set(names)

    def add(self, name: str) -> None:
        self._table[name] = True

    def discard(self, name: str) -> None:
        del self._table[name]

    def update(self, names: Iterable[str]) -> None:
        self._table.update(dict.fromkeys(names, True))

    def __getattr__(self, method: str) -> Any:  # `copy`, `union` and the rest of a set's
        return getattr(set(self), method)

    def __contains__(self, name: object) -> bool:
        return name in self._table

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return repr(set(self))


class PortTable:
    """A field of `Program`: a dictionary of the ports' `field`, or the set of names if that is a
    flag. It shows the attribute `shown`, which defaults to the field."""

    def __init__(self, field: str, shown: str = "") -> None:
        self._fields = field, shown or field
        self._is_flag = getattr(Port(), field) is False

    def __get__(self, program: Any, owner: type | None = None) -> Any:
        if program is None:
            return None  # the field's default, which leaves the ports as they are
        table = _Table(program, *self._fields)
        return _Names(table) if self._is_flag else table

    def __set__(self, program: Any, values: Any) -> None:
        if values is not None:
            new = dict.fromkeys(values, True) if self._is_flag else dict(values)
            program.ports = dict(program.ports)  # a copy of a program may share them
            table = _Table(program, *self._fields)
            for name in table.keys() - new.keys():
                del table[name]
            table.update(new)
