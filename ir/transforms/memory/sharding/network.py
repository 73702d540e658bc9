"""A graph and all below it as one network of nodes, through which a split can spread."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ipusim.ir.editing import unshared
from ipusim.ir.graph import Graph, Op, Tensor, Trait
from ipusim.ir.ops.control import Call, Control, Loop
from ipusim.ir.transforms.memory.sharding.following import unshare_fills
from ipusim.ir.transforms.memory.sharding.forms import Cut, Form, Split


@dataclass(eq=False)
class Node:
    """An op, or else a joint: tensors on both sides of a graph's edge, which are split alike."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    # Where each input is read: an op or a graph, and a position among its operands or results.
    sites: Sequence[Hashable] = ()
    op: Op | None = None
    runs: int = 1
    stack: Tensor | None = None  # the tensor of a joint that has a leading axis of trips
    within: Op | None = None  # the op whose edge a joint lies on
    # Of a joint that takes a next value back to where it began: the tensor that it becomes.
    closes: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs, *self.outputs, *filter(None, [self.closes])]


Cuts = dict[Node, Cut]
CutRule = Callable[[Node, Tensor, Split], Cut | None]


@dataclass
class Network:
    main: Graph
    nodes: list[Node] = field(default_factory=list)  # in the order in which they run

    def __post_init__(self) -> None:
        main = self.main
        self.entries = {x: Node([], [x]) for x in main.inputs}
        self.nodes += self.entries.values()
        self._add_ops(main, 1)
        for n, (variable, new) in enumerate(main.updates.items(), len(main.outputs)):
            self.nodes.append(Node([new], [], [(main, n)], closes=variable))
        self.exits = [Node([y], [], [(main, n)]) for n, y in enumerate(main.outputs)]
        self.nodes += self.exits
        self.touching = touching(self.nodes)
        self.makers = {y: node for node in self.nodes for y in node.outputs}
        self.readers: dict[Tensor, list[Node]] = {}
        for node in self.nodes:
            for x in dict.fromkeys(node.inputs):
                self.readers.setdefault(x, []).append(node)

    def _add_ops(self, graph: Graph, runs: int) -> None:
        for op in graph.ops:
            if isinstance(op, Control) and _is_open(op):
                self._add_control(op, runs)
            else:
                self.nodes.append(leaf(op, runs))

    def _add_control(self, op: Control, runs: int) -> None:
        def joint(*parts: list, **more: Tensor | None) -> None:  # type: ignore[type-arg]
            self.nodes.append(Node(*parts, runs=runs, within=op, **more))  # type: ignore[arg-type,misc]

        first = len(op.inputs) - len(op.arguments)
        carried = op.carried if isinstance(op, Loop) else 0
        if first:
            self.nodes.append(Node(op.inputs[:1], [], [(op, 0)], runs=runs, within=op))
        for n, x in enumerate(op.arguments):
            inner = [graph.inputs[n] for graph in op.subgraphs] + op.outputs[n : n + (n < carried)]
            is_scanned = carried <= n < carried + op.sliced
            joint([x], inner, [(op, first + n)], stack=x if is_scanned else None)
        trips = op.expected_trips if isinstance(op, Loop) else 1
        for graph in op.subgraphs:
            self._add_ops(graph, runs * trips)
        runs *= trips
        for n, y in enumerate(op.outputs):
            rows, sites = [body.outputs[n] for body in op.bodies], [(body, n) for body in op.bodies]
            if n < carried:
                joint(rows, [], sites, closes=op.bodies[0].inputs[n])
            else:
                joint(rows, [y], sites, stack=y if isinstance(op, Loop) else None)


def leaf(op: Op, runs: int = 1) -> Node:
    return Node(op.inputs, op.outputs, [(op, n) for n in range(len(op.inputs))], op, runs)


def _is_open(op: Op) -> bool:
    """A composite op is cut as one, and a gradient rule would not fit another shape."""
    return not op.has(Trait.COMPUTE) and not (isinstance(op, Call) and op.derivative)


def unshare(graph: Graph) -> None:
    """Give each op its own subgraphs and each reader its own fills, so each can be cut its way."""
    unshare_fills(graph)
    for op in graph.ops:
        if isinstance(op, Control) and _is_open(op):
            op.map_subgraphs(unshared)
            for below in op.subgraphs:
                unshare(below)


def touching(nodes: Iterable[Node]) -> dict[Tensor, list[Node]]:
    found: dict[Tensor, list[Node]] = {}
    for node in nodes:
        for x in dict.fromkeys(node.tensors):
            found.setdefault(x, []).append(node)
    return found


def forms_of(node: Node, cut: Cut) -> list[tuple[Tensor, Form]]:
    """Each tensor of a node, with its form under a cut."""
    forms = [*cut.inputs[: len(node.inputs)], *cut.outputs, *cut.inputs[:1]]
    return list(zip(node.tensors, forms, strict=False))


def spread(
    seeds: Iterable[tuple[Tensor, Split]],
    nodes: Mapping[Tensor, list[Node]],
    cut_at: CutRule,
    passes: Callable[[Node, Tensor], bool] = lambda node, x: True,
) -> Cuts:
    """Cut every node that the seeds' axes reach, forwards and backwards, the nearest first."""
    cuts: Cuts = {}
    pending, seen = deque(seeds), set()
    while pending:
        x, split = pending.popleft()
        if x in seen or x.is_constant:
            continue
        seen.add(x)
        for node in nodes.get(x, ()):
            if node not in cuts and (cut := cut_at(node, x, split)):
                cuts[node] = cut
                found = forms_of(node, cut)
                pending += [(y, f) for y, f in found if isinstance(f, Split) and passes(node, y)]
    return cuts
