"""Checks a model before anything runs, and puts its nodes in order."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx

from ipusim._operators import limits, protos
from ipusim._operators.errors import describe_node, node_name
from ipusim._operators.functions import FunctionKey, function_key, has_standard_body
from ipusim._operators.microsoft.domain import is_from_runtime, why_refused
from ipusim._operators.registry import canonical_domain, find_operator, find_schema
from ipusim._operators.standard import why_unsupported
from ipusim.ir.errors import Error, suggest

OLDEST_OPSET = 6
_FLAGS = frozenset(
    {"align_corners", "allowzero", "ceil_mode", "count_include_pad", "exclusive", "fmod"}
    | {"interleaved", "is_causal", "keepdims", "largest", "layout", "periodic", "reverse"}
    | {"select_last_index"}
)
"""Attributes for which runtimes disagree on what any other value than 0 or 1 means."""


def validate(model: onnx.ModelProto, weight_names: Iterable[str] = ()) -> None:
    """Raises an `Error` for a model that cannot run. Sorts the nodes of its graphs in place."""
    opsets = protos.opsets_of(model)
    newest = onnx.defs.onnx_opset_version()
    if not 1 <= opsets.get("", 1) <= newest:
        raise Error(
            f"The model has opset {opsets['']}, and the installed onnx package knows opsets up to "
            f"{newest}"
        )
    functions = {function_key(function): function for function in model.functions}
    called = _Calls(functions).reachable_from(model.graph.node)
    unsupported: dict[tuple[str, str], list[str]] = defaultdict(list)
    bodies = [(function.node, opsets | protos.opsets_of(function)) for function in called]
    for nodes, versions in [(model.graph.node, opsets), *bodies]:
        for node in protos.all_nodes(nodes):
            if function_key(node) not in functions and (reason := _check_node(node, versions)):
                op_type = f"{node.domain}.{node.op_type}" if node.domain else str(node.op_type)
                unsupported[op_type, reason].append(node_name(node))
    if unsupported:
        lines = [
            f"  {op_type} ({_some_nodes(names)}): {reason}"
            for (op_type, reason), names in sorted(unsupported.items())
        ]
        raise Error("\n".join(["The model has unsupported operators:", *lines]))
    if not model.graph.output:
        raise Error("The model has no outputs")
    stored = set(weight_names)
    for node in model.graph.node:
        if clash := stored.intersection(node.output):
            raise Error(f"{describe_node(node)} writes {clash.pop()!r}, which is an initializer")
    _sort(model.graph, stored)


def _some_nodes(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"node{'s' * (len(names) > 1)} {', '.join(map(repr, names[:3]))}{more}"


class _Calls:
    """Walks the call graph of a model's functions, which must be shallow, finite and acyclic."""

    def __init__(self, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
        self._functions = functions
        self._extents: dict[FunctionKey, tuple[int, int]] = {}
        self._open: list[FunctionKey] = []

    def reachable_from(self, nodes: Iterable[onnx.NodeProto]) -> list[onnx.FunctionProto]:
        if self._extent(nodes, 0)[0] > limits.NODES:
            raise Error(f"The model's functions unfold past the limit of {limits.NODES:,} nodes")
        return [self._functions[key] for key in self._extents]

    def _extent(self, nodes: Iterable[onnx.NodeProto], level: int) -> tuple[int, int]:
        """The number of nodes once calls are expanded, and the levels of nesting below them."""
        count = depth = 0
        for node in nodes if level <= limits.NESTING else ():
            inner = [self._extent(graph.node, level + 1) for graph in protos.subgraphs(node)]
            if (key := function_key(node)) in self._functions:
                inner.append(self._function_extent(key, level + 1))
            count += 1 + sum(size for size, _ in inner)
            depth = max([depth, *(below + 1 for _, below in inner)])
        if level + depth > limits.NESTING:
            raise Error(f"Subgraphs and functions nest past the limit of {limits.NESTING} levels")
        return count, depth

    def _function_extent(self, key: FunctionKey, level: int) -> tuple[int, int]:
        if key in self._open:
            raise Error(f"Function {key[1]!r} is recursive, which ONNX does not allow")
        if key not in self._extents:
            self._open.append(key)
            self._extents[key] = self._extent(self._functions[key].node, level)
            self._open.pop()
        return self._extents[key]


def _check_node(node: onnx.NodeProto, opsets: Mapping[str, int]) -> str | None:
    """Raises if the node is malformed; returns the reason if it is sound but unsupported."""
    domain = canonical_domain(node.domain)
    opset = opsets.get(domain, 1)
    schema, operator = (
        find_schema(domain, node.op_type, opset),
        find_operator(domain, node.op_type, opset),
    )
    if schema is None and is_from_runtime(node):
        return why_refused(node)
    if domain not in opsets:
        return f"the model does not import the domain {domain or 'ai.onnx'!r}"
    if not (operator or has_standard_body(schema)) or (not domain and not schema):
        return why_unsupported(domain, node.op_type, opset)
    if schema is None:
        return None
    if schema.deprecated and schema.name != "GroupNormalization":
        return f"ONNX removed this operator in opset {schema.since_version}"
    if not domain and opset < OLDEST_OPSET and "consumed_inputs" in schema.attributes:
        return f"its form in opset {opset} is too old; convert the model to {OLDEST_OPSET} or later"
    try:
        _check_arity(node.input, schema.inputs, schema.min_input, schema.max_input, "input")
        _check_arity(node.output, (), schema.min_output, schema.max_output, "output")
        _check_attributes(node, schema)
    except Error as error:
        raise Error(f"{describe_node(node)} is malformed: {error}") from None
    return None


def _check_arity(
    names: Sequence[str],
    formals: Sequence[onnx.defs.OpSchema.FormalParameter],
    least: int,
    most: int,
    kind: str,
) -> None:
    if not least <= len(names) <= most:
        bound = f"at least {least}" if len(names) < least else f"at most {most}"
        raise Error(f"it has {len(names)} {kind}s and takes {bound}")
    for name, formal in zip(names, formals, strict=False):
        if not name and formal.option != onnx.defs.OpSchema.FormalParameterOption.Optional:
            raise Error(f"its {kind} {formal.name} is missing")


def _check_attributes(node: onnx.NodeProto, schema: onnx.defs.OpSchema) -> None:
    formals: dict[str, Any] = schema.attributes
    for attribute in protos.own_attributes(node):
        if attribute.name not in formals:
            raise Error(
                f"it has no attribute {attribute.name!r}. {suggest(attribute.name, formals)}"
            )
        if attribute.type != int(formals[attribute.name].type):
            kind = formals[attribute.name].type.name
            raise Error(f"its attribute {attribute.name!r} must be of type {kind}")
        if attribute.name in _FLAGS and attribute.i not in (0, 1):
            raise Error(f"its attribute {attribute.name!r} is 0 or 1, not {attribute.i}")
    given = {attribute.name for attribute in node.attribute}
    if missing := [
        name for name, formal in formals.items() if formal.required and name not in given
    ]:
        raise Error(f"its attribute {missing[0]!r} is missing")


def _sort(graph: onnx.GraphProto, outer: set[str]) -> None:
    """A topological sort that keeps the given order where it can."""
    given = protos.given_names(graph)
    if len({info.name for info in graph.input}) != len(graph.input):
        raise Error(f"Graph {graph.name!r} has two inputs of the same name")
    producers: dict[str, int] = {}
    for index, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if name in producers or name in given:
                raise Error(f"{describe_node(node)} writes {name!r}, which already has a value")
            producers[name] = index
    visible = outer | given | producers.keys()
    waiting, users = [], defaultdict(list)
    for index, node in enumerate(graph.node):
        if unknown := [name for name in node.input if name and name not in visible]:
            raise Error(f"{describe_node(node)} reads {unknown[0]!r}, which nothing produces")
        for subgraph in protos.subgraphs(node):
            _sort(subgraph, visible)
        needs = {producers[name] for name in protos.names_read(node) if name in producers}
        waiting.append(len(needs))
        for producer in needs:
            users[producer].append(index)
    if unknown := [info.name for info in graph.output if info.name not in visible]:
        raise Error(f"Nothing produces the output {unknown[0]!r}")

    ready, order = [index for index, count in enumerate(waiting) if not count], []
    while ready:
        order.append(heapq.heappop(ready))
        for user in users[order[-1]]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, user)
    if len(order) < len(waiting):
        stuck = next(node for node, count in zip(graph.node, waiting, strict=True) if count)
        raise Error(f"The graph has a cycle, which {describe_node(stuck)} waits on")
    if order != sorted(order):
        protos.replace_nodes(graph, [graph.node[index] for index in order])
