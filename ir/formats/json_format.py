"""Programs as versioned JSON.

A JAX function cannot be stored, so an opaque op is read back with its name and types: it prints
and is costed, but refuses to run.
"""

import base64
import dataclasses
import enum
import functools
import json
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import msgspec
import numpy as np

from ipusim.ir.errors import Error
from ipusim.ir.graph import Graph, Kind, Op, Origin, Purpose, Settings, Shape, Spec, Tensor
from ipusim.ir.ops.control import Loop
from ipusim.ir.ops.registry import definition
from ipusim.ir.ports import Anchor, Buffer, Port
from ipusim.ir.program import Program
from ipusim.ir.verifier import verify

FORMAT, VERSION = "ipusim-ir", 2
_RECORDS: dict[str, Any] = {cls.__name__: cls for cls in (Anchor, Buffer, Origin, Port, Settings)}
_PROGRAM_FIELDS: dict[str, Any] = {
    "output_names": list[str],
    "anchors": dict[str, Anchor],
    "replicas": int,
    "ports": dict[str, Port],
    "batch_is_guessed": bool,
    "samples": int | None,
    "notes": list[str],
    "may_reassociate": bool,
    "mesh": tuple[tuple[str, int], ...],
}
# Version 1 has these in place of ports.
_PORT_TABLES: dict[str, Any] = {
    "per_replica": set[str],
    "sharded": dict[str, Shape],
    "batch_axes": dict[str, int],
    "roles": dict[str, str],
}


@dataclass(frozen=True)
class Unstored:
    """Stands for a Python object that was part of a program when it was saved."""

    description: str

    def __call__(self, *operands: Any) -> Any:
        raise Error(
            f"{self.description} is a JAX function, which JSON does not hold, so this program "
            "cannot run. Trace the original again."
        )


def to_json(program: Program) -> str:
    return json.dumps(encode(program, lambda data: base64.b64encode(data.tobytes()).decode()))


def encode(program: Program, content: Callable[[np.ndarray], str]) -> dict[str, Any]:
    """`content` gives the text that stands for a tensor's data."""
    numbers = {graph: number for number, graph in enumerate(program.graphs())}

    def value(x: Any) -> Any:
        if isinstance(x, np.generic):
            x = x.item()
        if isinstance(x, enum.StrEnum) or x is None or type(x) in (bool, int, str):
            return x
        if isinstance(x, float):
            return {"float": repr(x)}
        if isinstance(x, Graph):
            return {"graph": numbers[x]}
        if isinstance(x, np.dtype):
            return {"dtype": x.name}
        if isinstance(x, Spec):
            return {"spec": [x.shape, x.dtype.name]}
        if isinstance(x, tuple | list):
            return [value(item) for item in x]

        if isinstance(x, dict):
            return {"items": [[key, value(item)] for key, item in x.items()]}
        if type(x).__name__ in _RECORDS:
            fields = ((f, getattr(x, f.name)) for f in dataclasses.fields(x))
            own = {
                f.name: value(v)
                for f, v in fields
                if f.default is dataclasses.MISSING or v != f.default
            }
            return {type(x).__name__: own}
        return {
            "unstored": getattr(x, "description", None)
            or getattr(x, "__qualname__", type(x).__name__)
        }

    def graph_entry(graph: Graph) -> dict[str, Any]:
        read = (x for op in graph.ops for x in op.inputs)
        tensors = dict.fromkeys([*graph.tensors(), *read, *graph.results])
        ids = {tensor: number for number, tensor in enumerate(tensors)}
        positions = {op: position for position, op in enumerate(graph.ops)}
        return {
            "name": graph.name,
            "tensors": [
                {"name": x.name, "kind": x.kind, "shape": x.shape, "dtype": x.dtype.name}
                | ({} if x.data is None else {"data": content(x.data)})
                | ({} if x.purpose is None else {"purpose": x.purpose})
                for x in tensors
            ],
            "inputs": [ids[x] for x in graph.inputs],
            "outputs": [ids[x] for x in graph.outputs],
            "updates": [[ids[old], ids[new]] for old, new in graph.updates.items()],
            "ops": [
                {
                    "kind": op.kind,
                    "inputs": [ids[x] for x in op.inputs],
                    "outputs": [ids[x] for x in op.outputs],
                    "attrs": {key: value(x) for key, x in op.attrs.items()},
                    "settings": value(op.settings),
                    "origin": value(op.origin),
                    "after": [positions[earlier] for earlier in op.after if earlier in positions],
                    "in_place": op.in_place,
                }
                for op in graph.ops
            ],
        }

    return {
        "format": FORMAT,
        "version": VERSION,
        "program": {name: value(getattr(program, name)) for name in _PROGRAM_FIELDS},
        "graphs": [graph_entry(graph) for graph in numbers],  # callees first, the main graph last
    }


def from_json(text: str | bytes) -> Program:
    """Read and verify what `to_json` wrote."""
    try:
        data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        if data["format"] != FORMAT:
            raise ValueError(f"its format is {data['format']!r}")
        if data["version"] not in (1, VERSION):
            raise Error(
                f"This IR has format version {data['version']!r}, and this ipusim reads 1 to "
                f"{VERSION}. Upgrade ipusim."
            )
        program = _Reader().program(data)
        if data["version"] == 1:
            _declare_purposes(program)
        verify(program)
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        msgspec.ValidationError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise Error(
            "This is not IR that ipusim wrote, or it is damaged "
            f"({type(error).__name__}: {error}). Save it again."
        ) from None
    return program


def _declare_purposes(program: Program) -> None:
    """Version 1 told of a pipeline's stashes and steady state by their names alone."""
    loops = [op for op in program.ops() if isinstance(op, Loop)]
    for loop in loops:
        loop.steady = bool(loop.role) and loop.body.name == "steady_state"
    for x in (x for graph in program.graphs() for x in graph.tensors()):
        if re.match(r"stash/\d", x.name):
            x.purpose = Purpose.STASH


def _dtype(name: str) -> np.dtype:
    dtype = np.dtype(getattr(ml_dtypes, name) if name in ml_dtypes.__all__ else name)
    if dtype.name != name or dtype.kind not in "biufcV":
        raise ValueError(f"{name!r} is no tensor type")
    return dtype


def _shape(sizes: Any) -> tuple[int, ...]:
    if not all(type(size) is int and size >= 0 for size in sizes):
        raise ValueError(f"{sizes!r} is no shape")
    return tuple(sizes)


def _checked(fields: dict[str, Any], types: dict[str, Any]) -> dict[str, Any]:
    return {name: msgspec.convert(value, types[name]) for name, value in fields.items()}


_field_types = functools.cache(typing.get_type_hints)


class _Reader:
    def __init__(self) -> None:
        self._graphs: list[Graph] = []

    def program(self, data: dict[str, Any]) -> Program:
        for entry in data["graphs"]:
            self._graphs.append(self._graph(entry))
        fields = {name: self._value(x) for name, x in data["program"].items()}
        return Program(self._graphs[-1], **_checked(fields, _PROGRAM_FIELDS | _PORT_TABLES))

    def _graph(self, entry: dict[str, Any]) -> Graph:
        tensors = dict(enumerate(map(self._tensor, entry["tensors"])))
        inputs, outputs = ([tensors[i] for i in entry[key]] for key in ("inputs", "outputs"))
        graph = Graph(str(entry["name"]), inputs, outputs)
        graph.updates = {tensors[old]: tensors[new] for old, new in entry["updates"]}
        for item in entry["ops"]:
            inputs, outputs = ([tensors[i] for i in item[key]] for key in ("inputs", "outputs"))
            attrs = {key: self._value(x) for key, x in item["attrs"].items()}
            op = Op(item["kind"], inputs, outputs, definition(item["kind"]).defaults | attrs)
            op.settings, op.origin = self._value(item["settings"]), self._value(item["origin"])
            op.after = tuple(graph.ops[position] for position in item["after"])
            op.in_place = tuple((int(y), int(x)) for y, x in item["in_place"])
            shares = all(0 <= y < len(outputs) and 0 <= x < len(inputs) for y, x in op.in_place)
            if not (shares and isinstance(op.settings, Settings) and isinstance(op.origin, Origin)):
                raise ValueError(f"op {len(graph.ops)} of graph {graph.name} is malformed")
            graph.ops.append(op)
        return graph

    def _tensor(self, item: dict[str, Any]) -> Tensor:
        tensor = Tensor(
            _shape(item["shape"]), _dtype(item["dtype"]), str(item["name"]), Kind(item["kind"])
        )
        tensor.purpose = Purpose(item["purpose"]) if "purpose" in item else None
        if tensor.is_constant or "data" in item:
            flat = np.frombuffer(base64.b64decode(item["data"], validate=True), tensor.dtype)
            is_per_replica = not tensor.is_constant and flat.size != tensor.size
            tensor.data = flat.reshape((-1, *tensor.shape) if is_per_replica else tensor.shape)
        return tensor

    def _value(self, x: Any) -> Any:
        if isinstance(x, list):
            return tuple(map(self._value, x))
        if not isinstance(x, dict):
            return x
        ((tag, content),) = x.items()
        if tag in _RECORDS:
            fields = {name: self._value(item) for name, item in content.items()}
            return _RECORDS[tag](**_checked(fields, _field_types(_RECORDS[tag])))
        readers: dict[str, Callable[[Any], Any]] = {
            "float": float,
            "graph": self._graphs.__getitem__,
            "dtype": _dtype,
            "spec": lambda pair: Spec(_shape(pair[0]), _dtype(pair[1])),
            "items": lambda pairs: {key: self._value(item) for key, item in pairs},
            "unstored": lambda description: Unstored(str(description)),
        }
        return readers[tag](content)
