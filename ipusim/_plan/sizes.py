"""How large a program's parts are, whatever the options: bytes in all, and not those of a tile."""

from dataclasses import dataclass

from ipusim.ir.graph import Graph, Kind, Section, Tensor, Trait
from ipusim.ir.ops.composites import Composite
from ipusim.ir.ops.compute import Matmul
from ipusim.ir.ops.control import Control, Loop
from ipusim.ir.ops.markers import Gradient
from ipusim.ir.ports import Role
from ipusim.ir.program import Program
from ipusim.ir.transforms.memory.layers import layer_scans
from ipusim.ir.transforms.training.sums import sum_type


@dataclass(frozen=True)
class Sizes:
    weights: int
    gradients: int
    accumulators: int  # in float32
    state: int
    largest_weight: int  # or row of a stack of them
    largest_stack: int
    layer: int  # the weights of one trip of a scan over layers, if there is one
    uses: int  # how often a pass reads the weights, as when it decodes several tokens
    is_checkpointed: bool  # the model says itself what is to be recomputed
    # For one sample: the largest operand of a softmax, and of a loss.
    shared: float  # and what IPUs that share each layer would all-reduce
    scores: float
    logits: float

    @classmethod
    def of(
        cls, source: Program, prepared: Program, micro_batch: int, micro_batches: int
    ) -> "Sizes":
        held = [x for x in source.main.inputs if x.kind is Kind.VARIABLE]
        weights = [x for x in held if source.port(x).category == "weights"]
        trained = [x for op in source.main.ops if isinstance(op, Gradient) for x in op.wrt]
        scans = [loop for graph in source.graphs() for loop in layer_scans(graph)]
        trips = {x.shape: loop.trips for loop in scans for x in loop.operands.scanned}

        loops = (op for op in source.main.ops if isinstance(op, Loop))
        around = [
            op
            for op in loops
            if 2 * _total([x for x in op.operands.captured if x in weights]) > _total(weights)
        ]

        def largest(*names: str) -> float:
            ops = (op for op in prepared.ops() if isinstance(op, Composite) and op.name in names)
            return max((op.inputs[0].nbytes for op in ops), default=0) / micro_batch

        return cls(
            weights=_total(weights),
            gradients=_total(trained),
            accumulators=sum(x.size * sum_type(x.dtype).itemsize for x in trained),
            state=_total([x for x in held if source.port(x).role == Role.OPTIMIZER_STATE]),
            largest_weight=max((x.nbytes // trips.get(x.shape, 1) for x in weights), default=0),
            layer=max((_total(loop.parameters.scanned) for loop in scans), default=0),
            uses=max((op.expected_trips for op in around), default=1),
            largest_stack=max((x.nbytes for x in weights), default=0),
            is_checkpointed=_is_checkpointed(source),
            shared=_narrow_ends(prepared.main, 1) / (micro_batch * micro_batches),
            scores=largest("softmax"),
            logits=largest("cross_entropy", "log_softmax"),
        )


def _narrow_ends(graph: Graph, runs: int) -> float:
    """Two products with weights share one all-reduce, of about the narrower end of each."""
    total = 0.0
    for op in graph.ops:
        if op.has(Trait.PRODUCT) and not (isinstance(op, Matmul) and op.batch[0]):
            # Of a layer's three products, that for the weight's gradient needs none.
            share = 0.25 if op.settings.section is Section.BACKWARD else 0.45
            total += runs * share * min(x.nbytes for x in (*op.inputs, op.output))
        elif isinstance(op, Control) and not isinstance(op, Composite):
            total += _narrow_ends(
                op.bodies[0], runs * (op.expected_trips if isinstance(op, Loop) else 1)
            )
    return total


def _is_checkpointed(program: Program) -> bool:
    products = [op for op in program.ops() if op.has(Trait.PRODUCT)]
    return 2 * sum(op.settings.recompute == "checkpoint" for op in products) > len(products)


def _total(tensors: list[Tensor]) -> int:
    return sum(x.nbytes for x in tensors)
