"""Runs the early layers of a convolutional network's inference a few samples at a time.

Their feature maps overflow the processor's caches, and XLA maps scratch memory of that size afresh
for every call. The later layers keep the whole batch, which shares the cost of reading their
weights.
"""

from dataclasses import dataclass

from ipusim.ir.graph import Graph, Kind, Op, Section, Tensor
from ipusim.ir.ops.compute import Conv
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.memory.sharding.assembly import Scheme, replace_regions
from ipusim.ir.transforms.memory.sharding.following import Follower
from ipusim.ir.transforms.memory.sharding.forms import Split
from ipusim.ir.transforms.memory.sharding.regions import regions
from ipusim.lowering.xla.winograd import Winograd

BLOCK_BYTES = 2**22  # of the largest feature map in one block


@dataclass(frozen=True)
class BatchBlocks(Pass):
    follows = ("ChannelsLast", "StoreConstants")

    @staticmethod
    def pays_off(program: Program) -> bool:
        is_inference = all(op.settings.section is Section.FORWARD for op in program.ops())
        return is_inference and _largest_map(program) > 2 * BLOCK_BYTES

    def run(self, program: Program) -> None:
        graph = program.main
        inputs = [x for x, axis in program.batch_inputs().items() if axis == 0]
        samples = max(inputs, key=lambda x: x.nbytes).shape[0] if inputs else 1
        least = min(samples, -(-_largest_map(program) // BLOCK_BYTES))
        count = next((n for n in range(least, 4 * least) if samples % n == 0), 1)
        if count == 1:
            return
        seeds = {x: Split(0) for x in inputs if x.shape[0] == samples}
        trail, early = Follower(count).follow(graph, seeds), _up_to_the_last_large_op(graph)
        cuts = {op: cut for op, cut in trail.cuts.items() if op in early}
        is_by_rows = all(isinstance(f, Split) for cut in cuts.values() for f in cut.outputs)
        if is_by_rows and early.isdisjoint(trail.stuck):
            scheme = Scheme(count, "loop", role="batch_block")
            replace_regions(graph, [(region, scheme) for region in regions(graph, cuts)], cuts)


def _largest_map(program: Program) -> int:
    maps = (op.output for op in program.ops() if isinstance(op, Conv | Winograd))
    return max((x.nbytes for x in maps), default=0)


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
