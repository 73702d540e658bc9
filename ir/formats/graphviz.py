"""Programs in Graphviz's DOT language, one cluster a graph."""

from ipusim.ir.formats.text import graph_names
from ipusim.ir.graph import Graph, Section, Tensor
from ipusim.ir.program import Program

_FILLS = {Section.FORWARD: "#dbe9f6", Section.BACKWARD: "#fde6cf", Section.UPDATE: "#dff0d8"}


def to_dot(program: Program) -> str:
    lines = ["digraph ipusim {", '  node [shape=box, fontname="sans-serif"];']
    names = graph_names(program.main)
    for number, graph in enumerate(names):
        lines += [f"  subgraph cluster_{number} {{", f"    label={_label(names[graph])};"]
        lines += [f"    {line};" for line in _statements(graph, f"g{number}", names)]
        lines.append("  }")
    return "\n".join([*lines, "}", ""])


def _statements(graph: Graph, prefix: str, names: dict[Graph, str]) -> list[str]:
    sources = {x: f"{prefix}_in{number}" for number, x in enumerate(graph.inputs)}
    lines = [
        f"{node} [shape=ellipse, label={_label(x.name, x.kind)}]" for x, node in sources.items()
    ]
    nodes = {op: f"{prefix}_op{number}" for number, op in enumerate(graph.ops)}
    sources.update((x, node) for op, node in nodes.items() for x in op.outputs)

    def edges(tensors: list[Tensor], node: str) -> list[str]:
        known = (x for x in tensors if x in sources)
        return [f"{sources[x]} -> {node} [label={_label(x.name, str(x.spec))}]" for x in known]

    for op, node in nodes.items():
        callees = (f"@{names[callee]}" for callee in op.subgraphs)
        label = _label(op.attrs.get("name", op.kind), *callees, str(op.origin))
        lines.append(
            f'{node} [label={label}, style=filled, fillcolor="{_FILLS[op.settings.section]}"]'
        )
        lines += edges(op.inputs, node)
        lines += [
            f"{nodes[first]} -> {node} [style=dashed]" for first in op.after if first in nodes
        ]
    return [
        *lines,
        f'{prefix}_out [shape=ellipse, label="return"]',
        *edges(graph.results, f"{prefix}_out"),
    ]


def _label(*lines: str) -> str:
    """A quoted string in which DOT finds no escape, entity or markup."""
    plain = ("".join(c if c.isprintable() else " " for c in line) for line in lines if line)
    escaped = (x.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for x in plain)
    return '"' + "\\n".join(escaped) + '"'
