"""PopART's checkpoints, and the transforms that `experimentalSettings` may name at them."""

import warnings
from collections.abc import Callable

from ipusim._graphcore.session_options import SessionOptions
from ipusim.ir.errors import IpusimWarning
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.distribute.merge_collectives import MergeCollectives
from ipusim.ir.transforms.distribute.merge_exchanges import MergeExchanges, MergeIpuCopies
from ipusim.ir.transforms.memory.outline import Outline
from ipusim.ir.transforms.simplify.merge_duplicates import MergeDuplicates
from ipusim.ir.transforms.simplify.prune import Prune

CHECKPOINTS = {
    "Fwd0": "imported",
    "Fwd1": "forward",
    "Bwd0": "backward",
    "PreAlias": "loops",
    "MainLoops": "loops",
    "Final": "final",
}
_ANYWHERE: dict[str, Pass] = {
    "Prune": Prune(),
    "MergeDuplicateOps": MergeDuplicates(),
    "MergeCollectivesTransform": MergeCollectives(),
}
# These need a schedule, so wherever they are named they come last.
_AT_THE_END: dict[str, Pass] = {
    "MergeExchange": MergeExchanges(),
    "MergeCopies": MergeIpuCopies(),
    "SubgraphOutline": Outline(),
}


def custom_passes(
    given: SessionOptions, trains: bool
) -> list[tuple[str, Callable[[Program], None]]]:
    """For `Options.passes`. As in PopART, they act in inference alone."""
    passes: list[tuple[str, Callable[[Program], None]]] = []
    skipped = []
    for check, names in given.experimentalSettings.customTransformApplierSettings.items():
        for name in names:
            if trains or check not in CHECKPOINTS or name not in _ANYWHERE | _AT_THE_END:
                skipped.append(f"{name} at {check}")
            else:
                where = CHECKPOINTS[check] if name in _ANYWHERE else "final"
                passes.append((where, (_ANYWHERE | _AT_THE_END)[name].run))
    if skipped:
        warnings.warn(
            f"These custom transforms are skipped: {', '.join(skipped)}. An inference session "
            f"takes {', '.join(_ANYWHERE | _AT_THE_END)} at {', '.join(CHECKPOINTS)}.",
            IpusimWarning,
            stacklevel=6,
        )
    return passes
