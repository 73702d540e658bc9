"""Chooses cuts by which replicas share what they would each hold a copy of.

Weights, accumulators and optimizer state are split. A weight is gathered where it is used, a layer
at a time, and the all-reduce of its gradient becomes a reduce-scatter where that is made.
"""

from ipusim.ir.axes import SUM
from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Kind, Op, Section, Tensor, Trait
from ipusim.ir.ops.control import Branch, Loop
from ipusim.ir.ops.exchange import AllReduce, Groups
from ipusim.ir.ops.markers import Accumulate
from ipusim.ir.ports import Role
from ipusim.ir.program import Program
from ipusim.ir.transforms.distribute.partition.cutting import Cutter
from ipusim.ir.transforms.distribute.partition.rewriting import Rewriter
from ipusim.ir.transforms.memory.sharding.following import linear_cut
from ipusim.ir.transforms.memory.sharding.forms import Cut, Split
from ipusim.ir.transforms.memory.sharding.network import Cuts, Network, Node, spread
from ipusim.ir.transforms.memory.streaming.buffers import turn_of


def partition(program: Program, cutter: Cutter) -> None:
    sums = _Sums(program.main, cutter.groups)
    network = Network(program.main)
    on_terms = {node: cut for node in network.nodes if (cut := sums.cut_of(node))}
    own = _per_replica(program, network, sums, cutter.groups)
    cuts: Cuts = {}

    def cut_at(node: Node, x: Tensor, split: Split) -> Cut | None:
        if (
            node in cuts
            or node.op in sums.starts
            or (node.op and node.op.has(Trait.COLLECTIVE) and not node.op.has(Trait.MARKER))
        ):
            return None
        is_shared = own.isdisjoint(node.tensors) and _runs_alike(node)
        is_summed = node in on_terms or node.op in sums.totals
        return cutter.cut_at(node, x, split) if is_shared or is_summed else None

    for x in program.main.inputs:
        is_weight = x.kind is Kind.VARIABLE and program.port(x).role in (
            Role.WEIGHTS,
            Role.CONSTANT,
            None,
        )
        is_free = x not in own and not program.port(x).stays_whole
        if is_weight and is_free and network.entries[x] not in cuts:
            axes = sorted(range(x.rank), key=lambda axis: -x.shape[axis])
            spreads = [spread([(x, Split(axis))], network.touching, cut_at) for axis in axes]
            widest: Cuts = max(spreads, key=len, default={})
            cuts |= widest
    if not cuts:
        program.note(
            f"shard_weights has no effect: no weight that may be sharded has an axis that "
            f"the {cutter.count} replicas divide."
        )
    Rewriter(network, on_terms | cuts, cutter.groups, turn_of).run_on(program, cutter.axis)
    for graph in program.graphs():
        rewrite(graph, lambda _, op: op.inputs if op in sums.marks else None)


def _runs_alike(node: Node) -> bool:
    """Replicas that take different branches could not meet for a collective inside one."""
    op = node.within
    decides = isinstance(op, Branch) or (isinstance(op, Loop) and op.count is None)
    return not op or not decides or op.settings.section is Section.UPDATE


class _Sums:
    """Takes the all-reduces out of an update. What led up to each becomes terms of a sum, from
    as far back as it is linear, and so gets reduced wherever the cuts have it."""

    def __init__(self, main: Graph, groups: Groups) -> None:
        self.starts: set[Op] = set()  # identities, whose results are the first terms
        self.totals: set[Op] = set()  # identities, where the all-reduces were
        self._linear: dict[Op, Cut] = {}
        self._stacks: set[Tensor] = set()
        totals = [op for op in main.ops if isinstance(op, AllReduce) and _is_total(op, groups)]
        for op in totals:
            op.kind, op.attrs = "identity", {}
        self.totals.update(totals)
        self._follow(main, [(op, 0) for op in totals])

    @property
    def marks(self) -> set[Op]:
        return self.starts | self.totals

    def cut_of(self, node: Node) -> Cut | None:
        if node.op in self.starts:
            return Cut((None,), (SUM,))
        if node.op:
            return self._linear.get(node.op)
        return Cut((SUM,), (SUM,)) if node.outputs and node.outputs[0] in self._stacks else None

    def _follow(self, graph: Graph, pending: list[tuple[Op | None, int]]) -> None:
        """Each of `pending` is an operand of an op or, with None, a result of the graph."""
        makers, uses = graph.producers(), graph.reads()
        inside: dict[Loop, list[tuple[Op | None, int]]] = {}
        marks: dict[Op | None, list[Op]] = {}
        while pending:
            reader, position = pending.pop()
            operands = reader.inputs if reader else graph.outputs
            x = operands[position]
            maker = makers.get(x) if uses[x] == 1 else None
            if isinstance(maker, Loop) and x in maker.stacks:
                self._stacks.add(x)
                inside.setdefault(maker, []).append((None, maker.outputs.index(x)))
            elif maker and (cut := _on_terms(maker)):
                self._linear[maker] = cut
                pending += [(maker, n) for n, form in enumerate(cut.inputs) if form]
            else:
                e = Emitter(Graph("mark"))
                with e.like(makers.get(x, reader), recomputed=False):
                    operands[position] = e.op("identity", x)
                marks.setdefault(makers.get(x), []).extend(e.graph.ops)
        self.starts.update(op for ops in marks.values() for op in ops)
        graph.ops = [
            *marks.get(None, ()),
            *(new for op in graph.ops for new in (op, *marks.get(op, ()))),
        ]
        for loop, results in inside.items():
            self._follow(loop.body, results)


def _is_total(op: AllReduce, groups: Groups) -> bool:
    is_plain_sum = op.op == "add" and op.groups == groups and len(op.inputs) == 1
    return is_plain_sum and op.settings.section is Section.UPDATE and op.output.size > 1


def _on_terms(op: Op) -> Cut | None:
    if isinstance(op, Accumulate):
        return Cut((SUM,), (SUM,))
    if op.kind not in ("add", "mul", "div", "cast", "reshape", "transpose", "identity"):
        return None
    forms = [None if x.is_constant else SUM for x in op.inputs]
    cut = linear_cut(op, forms)
    is_same_size = all(x.is_constant or x.size == op.output.size for x in op.inputs)
    return cut if cut and cut.inputs == tuple(forms) and is_same_size else None


def _per_replica(program: Program, network: Network, sums: _Sums, groups: Groups) -> set[Tensor]:
    """The tensors that may differ between replicas."""
    own = {x for x in program.main.inputs if program.port(x).per_replica}
    count = -1
    while len(own) > count:
        count = len(own)
        for node in network.nodes:
            op = node.op
            if op in sums.totals or (isinstance(op, AllReduce) and op.groups == groups):
                continue
            is_source = op and (
                op.resources or (op.has(Trait.COLLECTIVE) and not op.has(Trait.MARKER))
            )
            if is_source or not own.isdisjoint(node.inputs) or not _runs_alike(node):
                own.update(node.outputs)
                if node.closes:  # and with it the result of the loop that carries it
                    own.update(network.makers[node.closes].outputs)
    return own
