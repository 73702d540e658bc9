"""Runs a batch in parts, one after another, so that only one part's activations are live."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ipusim.ir.axes import SUM, Reduce
from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Graph, Kind, Op, Section, Tensor, Trait
from ipusim.ir.ops.composites import Composite
from ipusim.ir.ops.markers import Gradient
from ipusim.ir.ops.opaque import Opaque
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.memory.sharding.assembly import Scheme, replace_regions
from ipusim.ir.transforms.memory.sharding.following import (
    DerivativeRule,
    Follower,
    Trail,
    unshare_fills,
)
from ipusim.ir.transforms.memory.sharding.forms import Cut, Method, Split, check_count, check_method
from ipusim.ir.transforms.memory.sharding.regions import regions
from ipusim.ir.transforms.training.sums import FLOAT
from ipusim.ir.views import is_view


@dataclass(frozen=True)
class SerializeBatch(Pass):
    """Shards every op that the batch axis reaches, before autodiff or after it.

    Afterwards, a part's forward and backward ops share one loop, and weight gradients add up
    over its trips. Values do not change: what needs the whole batch gets it, between two loops.
    """

    factor: int
    method: Method = "loop"
    gradient_sums: np.dtype = FLOAT
    derivative_rule: DerivativeRule | None = field(default=None, repr=False)

    follows = ("PlaceOps",)
    precedes = ("Offload", "MainLoops")

    def __post_init__(self) -> None:
        check_count(self.factor, "batch_serialization")
        check_method(self.method)

    def run(self, program: Program) -> None:
        if self.factor == 1:
            return
        graph = program.main
        seeds = self._seeds(program)
        unshare_fills(graph)
        follower = Follower(self.factor, self.derivative_rule)
        trail = follower.follow(graph, seeds)
        if mixing := _mixing(graph, trail):
            trail = follower.follow(graph, seeds, whole=mixing)
        _tell(program, trail.stuck)
        cuts = _without_trailing_views(graph, trail.cuts)
        if not cuts:
            program.note("batch_serialization has no effect: no op works on samples one by one.")
        scheme = Scheme(self.factor, self.method, "batch_serialization", self.gradient_sums)
        replace_regions(graph, [(region, scheme) for region in regions(graph, cuts)], cuts)

    def _seeds(self, program: Program) -> dict[Tensor, Split]:
        inputs = program.batch_inputs()
        if program.batch_is_guessed or not inputs:
            inputs = dict.fromkeys(likely_batch(program.main), 0)
        if not inputs:
            raise GraphError("batch_serialization needs an input with a batch axis; none has one.")
        # A batch may also hold arrays of another length, such as a key or a graph's edges.
        main = max(inputs, key=lambda x: x.nbytes)
        samples = main.shape[inputs[main]]
        if samples % self.factor or not samples:
            divisors = [n for n in range(1, min(samples, 64) + 1) if samples % n == 0]
            raise GraphError(
                f"batch_serialization={self.factor} does not divide the {samples} samples of a "
                f"micro-batch (axis {inputs[main]} of {main.name!r}, {main.spec}). "
                f"Choose one of {divisors or [1]}."
            )
        return {x: Split(axis) for x, axis in inputs.items() if x.shape[axis] == samples}


def likely_batch(graph: Graph) -> list[Tensor]:
    """The input whose leading axis lasts through the most matmuls, for a function that names none.

    A weight's axis ends at the next layer, and the batch axis goes through them all.
    """
    inputs = [x for x in graph.inputs if x.rank and x.kind is not Kind.VARIABLE]
    sources: dict[tuple[Tensor, int], list[Tensor]] = {(x, 0): [x] for x in inputs}
    products: Counter[Tensor] = Counter()
    reach: Counter[Tensor] = Counter()
    for op in graph.ops:
        if op.settings.section is not Section.FORWARD:
            continue
        for operands, result in _passed_axes(op):
            found = list(dict.fromkeys(x for key in operands for x in sources.get(key, ())))
            # Biases and masks join the axis late, so keeping the first few loses no batch.
            sources[result] = found = found[:4]
            reach.update(dict.fromkeys(found, result[0].size))
            if op.has(Trait.PRODUCT) or op.subgraphs:
                products.update(dict.fromkeys(found, 2 if result[1] == 0 else 1))
    return sorted(inputs, key=lambda x: (products[x], reach[x]))[-1:]


def _passed_axes(op: Op) -> list[tuple[list[tuple[Tensor, int]], tuple[Tensor, int]]]:
    """For axes of an op's results, the axes of its operands that they continue."""
    if op.subgraphs or isinstance(op, Opaque):  # by shape alone, which will do for a guess
        alike = {x.shape: x for x in reversed(op.inputs)}
        kept = [(alike[y.shape], y) for y in op.outputs if y.shape in alike]
        return [([(x, axis)], (y, axis)) for x, y in kept for axis in range(y.rank)]
    return [
        (
            [(x, at) for x, at in zip(op.inputs, axis.inputs, strict=True) if isinstance(at, int)],
            (op.output, axis.output),
        )
        for axis in op.split_axes()
        if isinstance(axis.output, int)
    ]


def _mixing(graph: Graph, trail: Trail) -> set[Op]:
    """The forward reductions over the batch whose results the samples depend on in turn."""
    needed: set[Tensor] = set()
    found = set()
    # The gradient of a running maximum shares out ties in another way than that of a reduce.
    will_be_differentiated = any(isinstance(op, Gradient) for op in graph.ops)
    for op in reversed(graph.ops):
        cut = trail.cuts.get(op)
        if cut and op.settings.section is Section.FORWARD:
            for tensor, form in zip(op.outputs, cut.outputs, strict=True):
                is_inexact = will_be_differentiated and form != SUM
                if isinstance(form, Reduce) and (tensor in needed or is_inexact):
                    found.add(op)
        works_on_samples = cut and any(isinstance(form, Split) for form in cut.outputs)
        if works_on_samples or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
    return found


def _without_trailing_views(graph: Graph, cuts: dict[Op, Cut]) -> dict[Op, Cut]:
    """A view that no sharded op reads costs nothing outside the loop."""
    read: set[Tensor] = set()
    kept = {}
    for op in reversed(graph.ops):
        if op in cuts and (not is_view(op) or op.output in read):
            kept[op] = cuts[op]
            read.update(op.inputs)
    return kept


def _tell(program: Program, stuck: list[Op]) -> None:
    """One note for each line of the user's, however many layers run it."""
    by_line: dict[tuple[str, int, str], list[Op]] = {}
    for op in stuck:
        by_line.setdefault((op.origin.file, op.origin.line, op.kind), []).append(op)
    for op, *others in by_line.values():
        is_unknown = isinstance(op, Opaque) or (op.subgraphs and not isinstance(op, Composite))
        why = "is not known to keep samples apart" if is_unknown else "mixes samples"
        more = f" The same goes for {len(others)} more like it." if others else ""
        program.note(
            f"batch_serialization left {op} whole, because it {why}. Its operands are kept for "
            f"the whole batch, so less memory is saved.{more}"
        )
