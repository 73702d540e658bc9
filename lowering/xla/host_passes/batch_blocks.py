"""Runs the early layers of a convolutional network's inference a few samples at a time.

Their feature maps overflow the processor's caches, and XLA maps scratch memory of that size afresh
for every call. The later layers keep the whole batch, which shares the cost of reading their
weights. This is for the host alone: reports never see it.
"""

from ipusim.ir.editing import clone_program
from ipusim.ir.graph import Graph, Kind, Op, Section, Tensor
from ipusim.ir.program import Program
from ipusim.ir.transforms.memory.sharding.assembly import Scheme, replace_regions
from ipusim.ir.transforms.memory.sharding.following import Follower
from ipusim.ir.transforms.memory.sharding.forms import Cut, Split
from ipusim.ir.transforms.memory.sharding.regions import regions

BLOCK_BYTES = 2**22  # of the largest feature map in one block


def in_batch_blocks(program: Program) -> Program:
    """The program itself, or a copy that gives the same values sooner and in less memory."""
    ops = list(program.ops())
    largest = max((op.output.nbytes for op in ops if op.kind == "conv"), default=0)
    if largest <= 2 * BLOCK_BYTES or any(op.settings.section is not Section.FORWARD for op in ops):
        return program
    blocked = clone_program(program)
    graph = blocked.main
    inputs = [x for x in graph.inputs if program.batch_axes.get(x.name) == 0]
    samples = max(inputs, key=lambda x: x.nbytes).shape[0] if inputs else 1
    least = min(samples, -(-largest // BLOCK_BYTES))
    count = next((n for n in range(least, 4 * least) if samples % n == 0), 1)
    if count == 1:
        return program

    trail = Follower(count).follow(graph, {x: Split(0) for x in inputs if x.shape[0] == samples})
    early = _up_to_the_last_large_op(graph)
    cuts: dict[Op, Cut] = {op: cut for op, cut in trail.cuts.items() if op in early}
    mixes_samples = not all(isinstance(f, Split) for cut in cuts.values() for f in cut.outputs)
    if mixes_samples or not early.isdisjoint(trail.stuck):
        return program
    scheme = Scheme(count, "loop", role="batch_block")
    replace_regions(graph, [(region, scheme) for region in regions(graph, cuts)], cuts)
    return blocked


def _up_to_the_last_large_op(graph: Graph) -> set[Op]:
    """The ops that touch a large activation, and those that they depend on."""
    found: set[Op] = set()
    needed: set[Tensor] = set()
    for op in reversed(graph.ops):
        tensors = [x for x in (*op.inputs, *op.outputs) if x.kind is Kind.ACTIVATION]
        if not needed.isdisjoint(op.outputs) or any(x.nbytes > BLOCK_BYTES for x in tensors):
            found.add(op)
            needed.update(op.inputs)
    return found
