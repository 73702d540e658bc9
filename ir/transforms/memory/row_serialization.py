"""Runs attention a few queries at a time, and a projection with its loss a few tokens at a time.

Done before autodiff, the gradient's loop makes each part again, so that neither the scores nor
the logits are ever whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ipusim.ir.graph import Graph, Op, Section, Tensor, Trait
from ipusim.ir.ops.composites import SOFTMAXES, Composite
from ipusim.ir.ops.compute import Matmul, Reduction
from ipusim.ir.ops.markers import Gradient
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.memory.sharding.assembly import Scheme, replace_regions
from ipusim.ir.transforms.memory.sharding.cuts import cut_at
from ipusim.ir.transforms.memory.sharding.following import DerivativeRule, Follower, unshare_fills
from ipusim.ir.transforms.memory.sharding.forms import Cut, Split
from ipusim.ir.transforms.memory.sharding.network import Node, leaf, spread, touching
from ipusim.ir.transforms.memory.sharding.regions import regions
from ipusim.ir.transforms.simplify.composites.forward import Finder
from ipusim.ir.transforms.simplify.composites.regions import Survey


@dataclass(frozen=True)
class SerializeRows(Pass):
    attention: int
    loss: int
    gradient_sums: np.dtype
    derivative_rule: DerivativeRule | None = field(default=None, repr=False)

    precedes = ("Autodiff",)

    def run(self, program: Program) -> None:
        done: set[str] = set()
        for graph in program.graphs():
            if any(isinstance(op, Matmul) for op in graph.ops):
                done |= self._serialize(program, graph)
        wanted = {
            "attention": "softmax between two products",
            "loss": "softmax or loss of a product's result",
        }
        for kind in wanted.keys() - done:
            if getattr(self, kind) > 1:
                program.note(
                    f"{kind}_serialization has no effect: the program has no {wanted[kind]}."
                )

    def _serialize(self, program: Program, graph: Graph) -> set[str]:
        unshare_fills(graph)
        nodes = touching(leaf(op) for op in graph.ops if not isinstance(op, Gradient))
        cuts: dict[Op, Cut] = {}
        found, done = [], set()
        for x, classes in _softmax_operands(graph):
            kind = _kind(x, nodes)
            if (
                not kind
                or (count := getattr(self, kind)) == 1
                or any(n.op in cuts for n in nodes[x])
            ):
                continue
            done.add(kind)
            axes = [
                axis for axis in range(x.rank) if axis != classes and x.shape[axis] % count == 0
            ]
            if not axes:
                program.note(
                    f"{kind}_serialization={count} leaves {x.spec} whole: it divides no rows."
                )
                continue
            queries = [axis for axis in axes if x.shape[axis] == x.shape[classes]]
            rows = max(reversed(queries or axes), key=x.shape.__getitem__)
            own = self._cuts(x, Split(rows), classes, count, nodes)
            own = {op: cut for op, cut in own.items() if op not in cuts}
            scheme = Scheme(count, "loop", f"{kind}_serialization", self.gradient_sums)
            found += [(region, scheme) for region in regions(graph, own)]
            cuts |= own
        if found:
            replace_regions(graph, found, cuts)
        return done

    def _cuts(
        self, x: Tensor, split: Split, classes: int, count: int, nodes: dict[Tensor, list[Node]]
    ) -> dict[Op, Cut]:
        """From the product that makes `x` to those that read what is made of it."""
        follower = Follower(count, self.derivative_rule)

        def cut(node: Node, y: Tensor, form: Split) -> Cut | None:
            op = node.op
            assert op is not None
            if not op.is_repeatable:
                return None
            if not op.subgraphs:
                return cut_at(op, y, form, count)
            alike = [form if each.shape == y.shape else None for each in op.inputs]
            return follower.cut(op, alike) if any(alike) else None

        def passes(node: Node, y: Tensor) -> bool:
            assert node.op is not None
            length = x.shape[classes]
            is_statistic = y.size == x.size // length and len(nodes[y]) > 1
            is_large = y.size >= length * x.shape[split.axis] and length in y.shape
            is_like_x = y.size == x.size and y.shape.count(length) >= x.shape.count(length)
            return is_statistic or (is_large and (is_like_x or not node.op.has(Trait.PRODUCT)))

        return {
            node.op: each
            for node, each in spread([(x, split)], nodes, cut, passes).items()
            if node.op
        }


def _softmax_operands(graph: Graph) -> Iterator[tuple[Tensor, int]]:
    """Each with the axis that is normalised, whether or not it has become a composite op."""
    found = [
        (op.inputs[0], [inner for below in op.body.graphs() for inner in below.ops])
        for op in graph.ops
        if isinstance(op, Composite) and op.name in SOFTMAXES and not op.gradient
    ]
    is_final = all(op.settings.section is Section.FORWARD for op in graph.ops)
    found += [
        (r.source, r.ops) for r in Finder().regions(Survey(graph), is_final) if r.name in SOFTMAXES
    ]
    for x, ops in found:
        axes = (
            op.axes[0]
            for op in ops
            if isinstance(op, Reduction) and op.inputs[0].shape == x.shape and len(op.axes) == 1
        )
        if (axis := next(axes, None)) is not None:
            yield x, axis


def _kind(x: Tensor, nodes: dict[Tensor, list[Node]]) -> str:
    """Scores come from a product of two activations with axes in common, and logits do not."""
    pending, seen = [x], set()
    while pending:
        y = pending.pop()
        maker = next((node.op for node in nodes.get(y, ()) if y in node.outputs), None)
        if isinstance(maker, Matmul):
            return "attention" if maker.batch[0] or _is_multiplied(x, nodes) else "loss"
        if maker and maker not in seen:
            seen.add(maker)
            pending += [each for each in maker.inputs if each.size == x.size]
    return ""


def _is_multiplied(x: Tensor, nodes: dict[Tensor, list[Node]]) -> bool:
    for node in nodes.get(x, ()):
        op = node.op
        if op and x in op.inputs and op.settings.section is Section.FORWARD:
            same = (y for y in op.outputs if y.size == x.size)
            if isinstance(op, Matmul) or any(_is_multiplied(y, nodes) for y in same):
                return True
    return False
