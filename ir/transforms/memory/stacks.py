"""Moves into a loop what is done to all of its rows, so that no second stack is ever whole."""

from dataclasses import dataclass

from ipusim.ir.dependencies import sorted_ops
from ipusim.ir.editing import Emitter, unshared
from ipusim.ir.graph import Graph, Op, Purpose, Spec, Tensor
from ipusim.ir.ops.control import Loop, Parts
from ipusim.ir.ops.elementwise import Cast
from ipusim.ir.ops.exchange import RemoteLoad
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.simplify.prune import prune


@dataclass(frozen=True)
class WorkByRows(Pass):
    """A scan's weights are cast a layer at a time, and each layer's gradient goes straight into
    its row of the accumulator."""

    follows = ("MainLoops",)
    precedes = ("StreamRows", "Pipeline")

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            loops = [op for op in graph.ops if isinstance(op, Loop) and op.count and not op.role]
            mover, has_moved = None, False
            for loop in loops:
                mover = mover or _Mover(graph)  # whose indices hold until the graph changes
                if mover.move_into(loop):
                    mover, has_moved = None, True
            if has_moved:
                graph.ops = sorted_ops(graph)
                prune(graph)


def add_rows(loop: Loop, stack: Tensor) -> Tensor:
    """Have a loop scan one more operand, and return the input of the body that is its row."""
    (carried, scanned, captured), row = loop.parameters, Tensor(stack.shape[1:], stack.dtype)
    loop.rebind(Parts(carried, [*scanned, row], captured), loop.bindings | {row: stack})
    return row


class _Mover:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._makers = graph, graph.producers()
        self._readers, self._uses = graph.consumers(), graph.reads()

    def move_into(self, loop: Loop) -> bool:
        casts = [
            n
            for n, x in enumerate(loop.inputs)
            if x in loop.operands.scanned and self._is_cast_weight(x)
        ]
        sums = [chain for y in loop.stacks if (chain := self._way_to_accumulator(y))]
        if casts or sums:
            loop.body = unshared(loop.body)
        for position in casts:
            cast, row = self._makers[loop.inputs[position]], loop.body.inputs[position]
            own = Tensor(row.shape, cast.inputs[0].dtype)
            loop.inputs[position], loop.body.inputs[position] = cast.inputs[0], own
            reader = loop.body.consumers().get(row, [loop])[0]
            loop.body.ops.insert(
                0, Op("cast", [own], [row], dict(cast.attrs), reader.settings, cast.origin)
            )
        for chain in sums:
            self._accumulate(loop, chain)
        return bool(casts or sums)

    def _is_cast_weight(self, x: Tensor) -> bool:
        return isinstance(maker := self._makers.get(x), Cast) and self._is_stored(maker.inputs[0])

    def _is_stored(self, x: Tensor) -> bool:
        return x in self._graph.inputs or isinstance(self._makers.get(x), RemoteLoad)

    def _way_to_accumulator(self, x: Tensor) -> list[Op]:
        chain: list[Op] = []
        while self._uses[x] == 1 and x in self._readers:
            chain.append(op := self._readers[x][0])
            if op.kind == "add" and op.output.purpose is Purpose.ACCUMULATOR:
                total = op.inputs[0]
                return chain if total is not x and self._is_stored(total) else []
            if not isinstance(op, Cast):
                break
            x = op.output
        return []

    def _accumulate(self, loop: Loop, chain: list[Op]) -> None:
        *casts, add = chain
        position = loop.outputs.index(casts[0].inputs[0] if casts else add.inputs[1])
        e, term = Emitter(loop.body), loop.body.outputs[position]
        with e.like(loop.body.producers().get(term, loop), recomputed=False):
            for cast in casts:
                term = e.cast(term, cast.output.dtype)
            total = e.op("add", add_rows(loop, add.inputs[0]), term)
        assert total.spec == Spec(add.output.shape[1:], add.output.dtype)
        total.purpose, loop.body.outputs[position], loop.outputs[position] = (
            Purpose.ACCUMULATOR,
            total,
            add.output,
        )
        self._graph.ops = [op for op in self._graph.ops if op not in chain]
