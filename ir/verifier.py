"""Checks that a program is well formed."""

from collections import Counter

from ipusim.ir.dependencies import sorted_ops
from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Graph, Kind, Op, Tensor
from ipusim.ir.ops.exchange import Grouped, Permute
from ipusim.ir.ops.registry import infer
from ipusim.ir.program import Program


def verify(program: Program) -> None:
    """Raise a `GraphError` at the first fault of connectivity, naming, typing or order."""
    finished: set[Graph] = set()
    for graph in program.graphs():
        for op in graph.ops:
            if not finished.issuperset(op.subgraphs):
                raise GraphError(f"Graph {graph.name} calls itself, through {op}. Use a loop.")
        _verify_graph(graph)
        finished.add(graph)
    if len(program.output_names) != len(program.main.outputs):
        raise GraphError("The program needs one name for each output of its main graph.")
    _require_unique(program.output_names, "outputs")
    if not all(tensor.name for tensor in program.main.inputs):
        raise GraphError("Every input of the main graph needs a name.")


def verify_groups(program: Program) -> None:
    """Raise a `GraphError` if a collective does not match the program's number of replicas."""
    count = program.replicas
    for op in program.ops():
        if isinstance(op, Grouped) and sum(map(len, op.groups)) != count:
            raise GraphError(
                f"The groups {op.groups} of {op} do not divide the {count} replicas. "
                "Put each replica in exactly one group, with all groups of one size. In PopXL, set "
                "ir.replication_factor before adding collectives."
            )
        if isinstance(op, Permute) and not all(0 <= r < count for p in op.pairs for r in p):
            raise GraphError(f"{op} names a replica that is not one of the {count}.")


def _require_unique(names: list[str], what: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise GraphError(f"{count} {what} are named {name!r}. Give each its own name.")


def _verify_graph(graph: Graph) -> None:
    tensors = list(graph.tensors())
    defined = set(tensors)
    if len(defined) < len(tensors):
        twice = Counter(tensors).most_common(1)[0][0]
        raise GraphError(f"{twice} is defined twice in graph {graph.name}.")
    _require_unique([t.name for t in tensors if t.name], f"tensors of graph {graph.name}")

    def require_defined(tensor: Tensor, reader: object) -> None:
        if tensor not in defined and not tensor.is_constant:
            raise GraphError(
                f"{reader} reads {tensor}, which graph {graph.name} does not define. "
                "Pass it to the graph as an input."
            )

    members = set(graph.ops)
    for op in graph.ops:
        for tensor in op.inputs:
            require_defined(tensor, op)
        if not members.issuperset(op.after):
            raise GraphError(f"{op} is ordered after an op that is not in graph {graph.name}.")
        _verify_types(op)
    for tensor in graph.results:
        require_defined(tensor, "The return")
    for variable, value in graph.updates.items():
        if variable.kind is not Kind.VARIABLE or variable not in defined:
            raise GraphError(f"{variable} is updated, but is no variable of graph {graph.name}.")
        if variable.spec != value.spec:
            raise GraphError(f"{variable} is updated with a value of type {value.spec}.")
    for expected, op in zip(sorted_ops(graph), graph.ops, strict=True):
        if expected is not op:
            raise GraphError(f"{op} comes before an op that it depends on, in graph {graph.name}.")


def _verify_types(op: Op) -> None:
    try:
        expected = list(infer(op))
    except GraphError as error:
        raise GraphError(f"{error} (in {op})") from None
    if expected != [tensor.spec for tensor in op.outputs]:
        raise GraphError(f"{op} gives {', '.join(map(str, expected))}, but holds {op.outputs}.")
