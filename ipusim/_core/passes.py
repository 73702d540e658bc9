"""The list of passes that a set of options stands for."""

from typing import Any

from ipusim._core import memory, numerics, pod
from ipusim._core.options import Options
from ipusim._tracing.gradients import vjp_rule
from ipusim.ir.passes import Checkpoint, Custom, Pass
from ipusim.ir.transforms.training.autodiff import Autodiff
from ipusim.ir.transforms.training.drop_derivatives import DropDerivatives
from ipusim.ir.transforms.simplify.fold_constants import FoldConstants
from ipusim.ir.transforms.simplify.fuse_reductions import FuseReductions
from ipusim.ir.transforms.training.main_loops import MainLoops
from ipusim.ir.transforms.distribute.merge_collectives import MergeCollectives
from ipusim.ir.transforms.simplify.merge_duplicates import MergeDuplicates
from ipusim.ir.transforms.simplify.patterns import ApplyPatterns, patterns_at
from ipusim.ir.transforms.simplify.prune import Prune
from ipusim.ir.transforms.memory.schedule import Schedule
from ipusim.ir.transforms.distribute.shard_optimizer_state import ShardOptimizerState
from ipusim.ir.transforms.training.synthetic_data import SyntheticData
from ipusim.lowering.tiles.targets import Target


def passes_for(options: Options, target: Target) -> list[Pass]:
    def checkpoint(label: str) -> list[Pass]:
        pairs: Any = options.passes  # Options has made pairs of whatever it was given
        own = [step for where, step in pairs if where == label]
        return [*(s if isinstance(s, Pass) else Custom(s) for s in own), Checkpoint(label)]

    data = options.synthetic_data
    return [
        *checkpoint("imported"),
        Prune(),
        *numerics.before_autodiff(options, target),
        *pod.before_autodiff(options, target),
        *memory.before_autodiff(options),
        *checkpoint("forward"),
        # Simplifying waits until now, since it would bypass tensors whose gradient is asked for.
        Autodiff(vjp_rule),
        DropDerivatives(),
        FoldConstants(),
        ApplyPatterns(patterns_at(options.patterns, dict(options.pattern_switches))),
        MergeDuplicates(),
        Prune(),
        FuseReductions(),
        *checkpoint("backward"),
        *memory.after_autodiff(options),
        *([ShardOptimizerState()] if options.shard_optimizer_state else []),
        *numerics.before_loops(options, target),
        *([MergeCollectives()] if options.merge_collectives else []),
        *([SyntheticData(data, options.seed)] if data != "off" else []),
        *pod.before_loops(options, target),
        MainLoops(options.device_iterations, options.accumulation),
        *checkpoint("loops"),
        *memory.after_loops(options),
        *pod.after_loops(options, target),
        Prune(),
        Schedule(),
        *pod.after_scheduling(options, target),
        *memory.after_scheduling(options),
        *checkpoint("final"),
    ]
