"""The passes that spread a program over IPUs and streaming memory, by their place in the list."""

from ipusim._core.options import OFFLOADABLE, Options, planning_choices
from ipusim.ir.errors import Error
from ipusim.ir.graph import Op
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.distribute.io_tiles import UseIoTiles
from ipusim.ir.transforms.distribute.ipu_copies import InsertIpuCopies
from ipusim.ir.transforms.distribute.merge_exchanges import MergeExchanges, MergeIpuCopies
from ipusim.ir.transforms.distribute.pipelining import Pipeline, SplitAccumulators
from ipusim.lowering.xla.host_passes.rolling import rolled
from ipusim.ir.transforms.distribute.placement import Costs, FollowPlacement, PlaceOps
from ipusim.ir.transforms.memory.streaming import NumberPhases, Offload, RequireStreamingMemory
from ipusim.lowering.tiles.planner import plan_op
from ipusim.lowering.tiles.targets import Target


def before_autodiff(options: Options, target: Target) -> list[Pass]:
    _refuse_conflicts(options, target)
    ipus, phases = options.ipus_per_replica, options.execution_phases
    place = PlaceOps(ipus, _costs(options, target), options.pipeline, options.stage_cuts, phases)
    return [place] if target.streaming_bytes else [RequireStreamingMemory(target.name), place]


def before_loops(options: Options, target: Target) -> list[Pass]:
    passes: list[Pass] = []
    if _is_divided(options):
        passes.append(FollowPlacement())
        if options.accumulation > 1:
            passes.append(SplitAccumulators())
    if options.execution_phases > 1:
        passes.append(NumberPhases(options.execution_phases, options.accumulation > 1))
    if kinds := _offloaded(options):
        passes.append(
            Offload(
                kinds,
                micro_batches=options.accumulation,
                steps=options.device_iterations,
                pipeline=options.pipeline,
                is_implied=not options.offload,
            )
        )
    return passes


def after_loops(options: Options, target: Target) -> list[Pass]:
    placing: list[Pass] = [FollowPlacement()] if _is_divided(options) else []
    passes = list(placing)
    if options.pipeline or options.overlap_streams or _overlaps(options):
        remote = "activations" in options.offload
        streams = tuple(dict(options.overlap_streams).items())
        passes += [Pipeline(options.pipeline, options.overlap_io, streams, remote), *placing]
    if options.ipus_per_replica > 1:
        passes.append(InsertIpuCopies())
    return [*passes, UseIoTiles(options.io_tiles)]


def after_scheduling(options: Options, target: Target) -> list[Pass]:
    copies = [MergeIpuCopies()] if options.ipus_per_replica > 1 else []
    return [*copies, *([MergeExchanges()] if options.merge_exchanges else [])]


def for_xla(program: Program, options: Options) -> Program:
    """The prepared program in the form that compiles fastest."""
    is_pipelined = options.pipeline or _overlaps(options)
    return rolled(program) if is_pipelined and options.execution == "fused" else program


def _is_divided(options: Options) -> bool:
    return options.ipus_per_replica > 1 or options.pipeline or options.execution_phases > 1


def _overlaps(options: Options) -> bool:
    return bool({options.overlap_io, *dict(options.overlap_streams).values()} - {"just_in_time"})


def _offloaded(options: Options) -> tuple[str, ...]:
    """Phases keep everything off the chip, unless the user chooses."""
    return options.offload or (OFFLOADABLE if options.execution_phases > 1 else ())


def _costs(options: Options, target: Target) -> Costs:
    choices = planning_choices(options)

    def cycles(op: Op) -> int:
        return plan_op(op, [None] * len(op.inputs), target, choices).cycles

    return Costs(cycles, target.link_bytes_per_second / target.clock_hz)


def _refuse_conflicts(options: Options, target: Target) -> None:
    replicas, ipus, phases = options.replicas, options.ipus_per_replica, options.execution_phases
    if target.ipus is not None and replicas * ipus > target.ipus:
        raise Error(
            f"{target.name} has {target.ipus} IPUs, but replicas={replicas} x ipus_per_replica="
            f"{ipus} needs {replicas * ipus}. Use fewer, a larger pod, or the name of a chip, "
            'such as "gc200", which gives as many IPUs as the options ask for.'
        )
    if _offloaded(options) and not target.streaming_bytes:
        option = "offload" if options.offload else "execution_phases"
        raise Error(
            f"{option} needs streaming memory, and {target.name} has none. Use a target that has "
            'some, such as "gc200", or spread the model with ipus_per_replica.'
        )
    if _overlaps(options) and not options.io_tiles:
        raise Error(
            "Overlapping host transfers (overlap_io) needs IO tiles, which transfer while the "
            "others compute. Set io_tiles, for example to 32."
        )
    if options.io_tiles >= target.tiles:
        raise Error(
            f"io_tiles={options.io_tiles} leaves none of the {target.tiles} tiles of "
            f"{target.name} to compute. Use fewer."
        )
    if phases > 1 and options.pipeline:
        raise Error(
            "pipeline=True keeps every stage on the chip at once, and execution_phases has them "
            "take turns. Use one or the other."
        )
    if phases > 1 and len(options.stage_cuts) not in (0, phases - 1):
        raise Error(f"execution_phases={phases} needs {phases - 1} stage_cuts, or none.")
