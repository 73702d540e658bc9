"""The passes that make a program fit one IPU, by their place in the list."""

from dataclasses import dataclass

from ipusim._core.options import Options
from ipusim._tracing.sharded_derivatives import sharded_derivative
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.memory.batch_serialization import SerializeBatch
from ipusim.ir.transforms.training.dynamic_gradients import AccumulateDynamicGradients
from ipusim.ir.transforms.memory.in_place import InPlace
from ipusim.ir.transforms.memory.matmul_serialization import SerializeMatmuls
from ipusim.ir.transforms.memory.outline import Outline
from ipusim.ir.transforms.memory.recompute import Recompute
from ipusim.ir.transforms.simplify.trim_loops import TrimLoops


def before_autodiff(options: Options) -> list[Pass]:
    matmuls = SerializeMatmuls(options.matmul_serialization, options.shard_method)
    if options.batch_serialization > 1:
        return [*_serialize_batch(options, "forward"), matmuls]
    context = options.batch_serialization_context
    return [NoteIdleOptions(options.shard_method, context, bool(matmuls.default)), matmuls]


def after_autodiff(options: Options) -> list[Pass]:
    return [Recompute(options.recompute), TrimLoops(), *_serialize_batch(options, "backward")]


def after_loops(options: Options) -> list[Pass]:
    return [AccumulateDynamicGradients()]


def after_scheduling(options: Options) -> list[Pass]:
    return [*([Outline()] if options.outline else []), *([InPlace()] if options.in_place else [])]


def _serialize_batch(options: Options, context: str) -> list[Pass]:
    if options.batch_serialization == 1 or options.batch_serialization_context != context:
        return []
    return [SerializeBatch(options.batch_serialization, options.shard_method, sharded_derivative)]


@dataclass(frozen=True)
class NoteIdleOptions(Pass):
    """For a program whose batch is not serialised."""

    method: str
    context: str
    serializes_matmuls: bool

    def run(self, program: Program) -> None:
        if self.context != "backward":
            program.note("batch_serialization_context has no effect: batch_serialization is 1.")
        if self.method == "loop" or self.serializes_matmuls:
            return
        if not any(op.settings.serialize_matmul for op in program.ops()):
            program.note("shard_method has no effect: neither batch nor matmul is serialised.")
