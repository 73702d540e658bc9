"""Options that exclude each other, or ask for more than the target has."""

from ipusim._core.options import OFFLOADABLE, Options
from ipusim.ir.errors import Error
from ipusim.lowering.tiles.targets import Target


def overlaps(options: Options) -> bool:
    return bool({options.overlap_io, *dict(options.overlap_streams).values()} - {"just_in_time"})


def offloaded(options: Options) -> tuple[str, ...]:
    """Phases keep everything off the chip, unless the user chooses."""
    if options.offload == ("none",):
        return ()
    return options.offload or (OFFLOADABLE if options.execution_phases > 1 else ())


def refuse_conflicts(options: Options, target: Target) -> None:
    replicas, ipus, phases = options.replicas, options.ipus_per_replica, options.execution_phases
    needed = replicas * options.tensor_parallel * ipus
    if target.ipus is not None and needed > target.ipus:
        group = f" x tensor_parallel={options.tensor_parallel}" * (options.tensor_parallel > 1)
        raise Error(
            f"{target.name} has {target.ipus} IPUs, but replicas={replicas}{group} x "
            f"ipus_per_replica={ipus} needs {needed}. Use fewer, a larger pod, or a chip's name, "
            'such as "gc200", which gives as many IPUs as the options ask for.'
        )
    if offloaded(options) and not target.streaming_bytes:
        option = "offload" if options.offload else "execution_phases"
        raise Error(
            f"{option} needs streaming memory, and {target.name} has none. Use a target that has "
            'some, such as "gc200", or spread the model with ipus_per_replica.'
        )
    if overlaps(options) and not options.io_tiles:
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
