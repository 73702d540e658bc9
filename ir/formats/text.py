"""The IR as text, for people."""

import dataclasses
import json
import os
import re
from collections import Counter
from typing import Any

import numpy as np

from ipusim.ir.graph import Graph, Kind, Op, Settings, Tensor

_PLAIN_NAME = re.compile(r"[A-Za-z_][\w./:-]*")
_HIDDEN_ATTRIBUTES = ("function", "results", "origins", "steady", "custom")
_DEFAULT_SETTINGS = dataclasses.asdict(Settings())


def graph_names(main: Graph) -> dict[Graph, str]:
    """A distinct name for each graph, the main one first."""
    uses: Counter[str] = Counter()
    names = {}
    for graph in reversed(main.graphs()):
        names[graph] = f"{graph.name}.{uses[graph.name]}" if uses[graph.name] else graph.name
        uses[graph.name] += 1
    return names


def format_graph(graph: Graph) -> str:
    """A graph and those below it. Unnamed tensors are numbered, and small constants spelt out."""
    names = graph_names(graph)
    return "\n\n".join(_Listing(names).text(each) for each in names)


class _Listing:
    def __init__(self, names: dict[Graph, str]) -> None:
        self._graph_names = names
        self._numbers: dict[Tensor, int] = {}
        self._labels: dict[Op, str] = {}

    def text(self, graph: Graph) -> str:
        constrained = {earlier for op in graph.ops for earlier in op.after}
        labelled = [op for op in graph.ops if op in constrained]
        self._labels = {op: f"^{number}" for number, op in enumerate(labelled)}
        lines = [f"graph @{self._graph_names[graph]} {{"]
        for tensor in graph.inputs:
            role = "input" if tensor.kind is Kind.ACTIVATION else tensor.kind
            lines.append(f"  {role} {self._tensor(tensor)}: {tensor.spec}")
        lines += [f"  {self._op(op)}" for op in graph.ops]
        for variable, value in graph.updates.items():
            lines.append(f"  update {self._tensor(variable)} = {self._tensor(value)}")
        lines.append(f"  return {', '.join(map(self._tensor, graph.outputs))}".rstrip())
        return "\n".join([*lines, "}"])

    def _tensor(self, tensor: Tensor) -> str:
        if tensor.is_constant and not tensor.name:
            assert tensor.data is not None
            if not tensor.shape:
                return str(tensor.data)
            return str(tensor.data.tolist()) if tensor.size <= 4 else f"constant<{tensor.spec}>"
        if not tensor.name:
            return f"%{self._numbers.setdefault(tensor, len(self._numbers))}"
        plain = _PLAIN_NAME.fullmatch(tensor.name)
        return f"%{tensor.name if plain else json.dumps(tensor.name)}"

    def _op(self, op: Op) -> str:
        defaults = op.defaults
        arguments = [self._tensor(tensor) for tensor in op.inputs]
        arguments += [
            f"{key}={self._attribute(value)}"
            for key, value in op.attrs.items()
            if key not in _HIDDEN_ATTRIBUTES and not _is_default(value, defaults, key)
        ]
        line = f"{op.kind}({', '.join(arguments)})"
        if op.outputs:
            line = f"{', '.join(f'{self._tensor(t)}: {t.spec}' for t in op.outputs)} = {line}"
        if op in self._labels:
            line = f"{self._labels[op]} {line}"
        if remarks := self._remarks(op):
            line += f" [{', '.join(remarks)}]"
        origin = str(dataclasses.replace(op.origin, file=os.path.basename(op.origin.file)))
        return f"{line}  # {' '.join(origin.split())}" if origin else line

    def _remarks(self, op: Op) -> list[str]:
        remarks = [
            f"{name}={getattr(op.settings, name)}"
            for name, default in _DEFAULT_SETTINGS.items()
            if getattr(op.settings, name) != default
        ]
        remarks += [f"after {self._labels.get(earlier, '?')}" for earlier in op.after]
        remarks += [f"overwrites {self._tensor(op.inputs[i])}" for _, i in op.in_place]
        return remarks

    def _attribute(self, value: Any) -> str:
        if isinstance(value, Graph):
            return f"@{self._graph_names[value]}"
        if isinstance(value, np.dtype):
            return value.name
        if type(value) is tuple and len(value) > 16:
            return f"({self._attribute(value[0])}, ... {len(value)} in all)"
        if type(value) is tuple:
            return f"({', '.join(map(self._attribute, value))})"
        return "custom" if callable(value) else str(value)


def _is_default(value: Any, defaults: dict[str, Any], key: str) -> bool:
    # NumPy holds float64 equal to None, so compare types first.
    return key in defaults and type(value) is type(defaults[key]) and value == defaults[key]
