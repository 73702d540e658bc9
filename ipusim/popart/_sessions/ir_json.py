"""A prepared program in the format of PopART's serialized IR. The ops are ipusim's own."""

import enum
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ipusim.ir.graph import Graph, Op, Section, Tensor, Trait
from ipusim.ir.ops.control import Loop
from ipusim.ir.ops.exchange import HostLoad, HostStore
from ipusim.ir.program import Program
from ipusim.ir.views import is_view
from ipusim.popart import _hints
from ipusim.popart._tensor_info import data_type

IrSerializationFormat = enum.Enum("IrSerializationFormat", "JSON", start=0)

_TYPES = {
    "matmul": "MatMul",
    "all_reduce": "ReplicatedAllReduce",
    "all_gather": "ReplicatedAllGather",
    "reduce_scatter": "ReplicatedReduceScatter",
}


def serialize(program: Program, name: str, op_types: Mapping[str, str], explicit: bool) -> str:
    """`op_types` gives the type of each ONNX node, which an op takes if it is all of that node.

    Unless they are to be `explicit`, the session's own loops and transfers are left out.
    """

    def ops_of(graph: Graph) -> Iterator[Op]:
        for op in graph.ops:
            if not explicit and isinstance(op, Loop) and op.role and graph in outermost:
                outermost.add(op.body)
                yield from ops_of(op.body)
            elif explicit or not isinstance(op, HostLoad | HostStore):
                yield op

    outermost = {program.main}
    listed = {name: list(ops_of(program.main))}
    graph_names = {program.main: name}
    for number, graph in enumerate(program.graphs()):
        if graph not in outermost:
            graph_names[graph] = f"{graph.name}_subgraph({number})"
            listed[graph_names[graph]] = list(ops_of(graph))
    work = Counter(op.origin.node for ops in listed.values() for op in ops if _is_forward_work(op))
    names: dict[Tensor, str] = {}

    def tensor_name(x: Tensor) -> str:
        return names.setdefault(x, x.name or f"{x.kind}:{len(names)}")

    def describe(op: Op) -> dict[str, Any]:
        kind = _TYPES.get(op.kind) or op.title.title().replace("_", "")
        if _is_forward_work(op) and work[op.origin.node] == 1 and op.kind != "matmul":
            kind = op_types.get(op.origin.node, kind)
        settings = op.settings
        places = {
            _hints.IPU: settings.ipu,
            _hints.STAGE: settings.stage,
            _hints.PHASE: settings.phase,
        }
        plain = {k: v for k, v in op.attrs.items() if isinstance(v, int | float | str)}
        attributes = {k: str(v) for k, v in (places | plain).items() if v is not None}
        attributes["recompute"] = "YES" if settings.recomputed else "NO"
        if op.subgraphs:
            attributes["callee"] = ",".join(graph_names[graph] for graph in op.subgraphs)
        return {
            "type": kind,
            "name": op.origin.node or op.origin.module,
            "inputs": [
                {
                    "name": tensor_name(x),
                    "shape": f"[{' '.join(map(str, x.shape))}]",
                    "type": data_type(x.dtype).name,
                    "index": index,
                }
                for index, x in enumerate(op.inputs)
            ],
            "outputs": [{"name": tensor_name(y), "index": n} for n, y in enumerate(op.outputs)],
            "attributes": attributes,
        }

    return json.dumps({graph: list(map(describe, ops)) for graph, ops in listed.items()})


def _is_forward_work(op: Op) -> bool:
    moves = op.has(Trait.EXCHANGE) or is_view(op)
    return op.settings.section is Section.FORWARD and not moves and not op.subgraphs
