"""The tables that turn options into passes. Each row says when its pass runs."""

import functools
from typing import Any

import numpy as np

from ipusim._core.conflicts import offloaded, overlaps, refuse_conflicts
from ipusim._core.idle_options import (
    FOR_HALVES,
    NoteIdleAccumulators,
    NoteIdleNumerics,
    NoteIdleSharding,
)
from ipusim._core.options import Options, planning_choices
from ipusim._tracing.gradients import vjp_rule
from ipusim._tracing.meshes import MakeMesh
from ipusim._tracing.sharded_derivatives import sharded_derivative
from ipusim._tracing.stand_ins import UseStandIns, has_body
from ipusim.ir.graph import Op
from ipusim.ir.ops.numerics import Pow2Scale
from ipusim.ir.ops.tile_programs import TileClock
from ipusim.ir.passes import Checkpoint, Custom, Pass, PassManager
from ipusim.ir.program import Program
from ipusim.ir.transforms.distribute.io_tiles import UseIoTiles
from ipusim.ir.transforms.distribute.ipu_copies import InsertIpuCopies
from ipusim.ir.transforms.distribute.merge_collectives import MergeCollectives
from ipusim.ir.transforms.distribute.merge_exchanges import MergeExchanges, MergeIpuCopies
from ipusim.ir.transforms.distribute.partition import Partition
from ipusim.ir.transforms.distribute.pipelining import Pipeline, SplitAccumulators
from ipusim.ir.transforms.distribute.placement import Costs, FollowPlacement, PlaceOps
from ipusim.ir.transforms.distribute.shard_optimizer_state import ShardOptimizerState
from ipusim.ir.transforms.memory.batch_serialization import SerializeBatch
from ipusim.ir.transforms.memory.in_place import InPlace
from ipusim.ir.transforms.memory.matmul_serialization import SerializeMatmuls
from ipusim.ir.transforms.memory.outline import Outline
from ipusim.ir.transforms.memory.recompute import Recompute
from ipusim.ir.transforms.memory.row_serialization import SerializeRows
from ipusim.ir.transforms.memory.schedule import Schedule
from ipusim.ir.transforms.memory.stacks import WorkByRows
from ipusim.ir.transforms.memory.streaming import Offload, RequireStreamingMemory
from ipusim.ir.transforms.memory.streaming.phases import NumberPhases
from ipusim.ir.transforms.memory.streaming.rows import StreamRows
from ipusim.ir.transforms.simplify.composites import OpenComposites, Recognise, RecogniseGradients
from ipusim.ir.transforms.simplify.fold_constants import FoldConstants
from ipusim.ir.transforms.simplify.fp8_support import RequireFp8
from ipusim.ir.transforms.simplify.fuse_reductions import FuseReductions
from ipusim.ir.transforms.simplify.hoist_invariants import HoistInvariants
from ipusim.ir.transforms.simplify.merge_duplicates import MergeDuplicates
from ipusim.ir.transforms.simplify.narrowing import Narrow
from ipusim.ir.transforms.simplify.patterns import ApplyPatterns, patterns_at
from ipusim.ir.transforms.simplify.prune import Prune
from ipusim.ir.transforms.simplify.trim_loops import TrimLoops
from ipusim.ir.transforms.simplify.vectorise_indices import VectoriseIndices
from ipusim.ir.transforms.training.autodiff import Autodiff
from ipusim.ir.transforms.training.drop_derivatives import DropDerivatives
from ipusim.ir.transforms.training.dynamic_gradients import AccumulateDynamicGradients
from ipusim.ir.transforms.training.main_loops import MainLoops
from ipusim.ir.transforms.training.merge_updates import MergeUpdates
from ipusim.ir.transforms.training.sums import WidenAccumulators
from ipusim.ir.transforms.training.synthetic_data import SyntheticData
from ipusim.lowering.tiles import constants
from ipusim.lowering.tiles.planner import plan_op
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.tiles.walk import plan_program
from ipusim.lowering.xla.host_passes.activations import KeepActivations
from ipusim.lowering.xla.host_passes.attention import ReorderAttention
from ipusim.lowering.xla.host_passes.batch_blocks import BatchBlocks
from ipusim.lowering.xla.host_passes.channels_last import ChannelsLast
from ipusim.lowering.xla.host_passes.checks import AddChecks
from ipusim.lowering.xla.host_passes.clock import CountCycles
from ipusim.lowering.xla.host_passes.constants import StoreConstants
from ipusim.lowering.xla.host_passes.delays import GuardDelayedCalls
from ipusim.lowering.xla.host_passes.fences import FenceConvolutions
from ipusim.lowering.xla.host_passes.fills import WriteOutFills
from ipusim.lowering.xla.host_passes.inlining import InlineCalls
from ipusim.lowering.xla.host_passes.joining import JoinPaddedParts
from ipusim.lowering.xla.host_passes.partials import HalfPartials
from ipusim.lowering.xla.host_passes.rolling import RollPipeline
from ipusim.lowering.xla.host_passes.rounding import RoundResults, SeedRounding
from ipusim.lowering.xla.host_passes.sharing import ShareCalls

Table = list[tuple[object, Pass]]


def passes_for(
    options: Options, target: Target, spelt_out: bool = False, has_mesh: bool = False
) -> list[Pass]:
    """The passes whose result is costed or, if `spelt_out`, the host's, without composite ops."""
    refuse_conflicts(options, target)
    o = options
    ipus, phases, accumulates = o.ipus_per_replica, o.execution_phases, o.accumulation > 1
    is_divided = ipus > 1 or o.pipeline or phases > 1
    for_halves = tuple(name for name in o.changed() if name in FOR_HALVES)
    context = o.batch_serialization_context
    serializes = context if o.batch_serialization > 1 else None
    sums = np.dtype(o.accumulator_dtype)
    serialize_batch = SerializeBatch(
        o.batch_serialization, o.shard_method, sums, sharded_derivative
    )
    serialize_rows = SerializeRows(
        o.attention_serialization, o.loss_serialization, sums, sharded_derivative
    )
    kinds = offloaded(o)
    offload = Offload(kinds, o.accumulation, o.device_iterations, o.pipeline, not o.offload)
    streams = tuple(dict(o.overlap_streams).items())
    pipeline = Pipeline(o.pipeline, o.overlap_io, streams, "activations" in o.offload)
    is_pipelined = o.pipeline or streams or overlaps(o)
    is_partitioned = has_mesh or o.tensor_parallel > 1 or o.shard_weights
    mesh = MakeMesh(o.tensor_parallel, _for_bodies(o, not spelt_out), for_host=spelt_out)
    shards_state = o.shard_optimizer_state or o.shard_accumulators

    table: Table = [
        (spelt_out, OpenComposites()),
        *_checkpoint("imported", o),
        (not spelt_out and o.patterns != "none", RecogniseGradients()),
        (True, Prune()),
        (True, RequireFp8(target.name, target.fp8)),
        (o.numerics == "ipu", Narrow()),
        (for_halves, NoteIdleNumerics(for_halves)),
        (sums != np.float32, NoteIdleAccumulators()),
        (True, VectoriseIndices()),
        (not spelt_out, Recognise(named_only=o.patterns == "none")),
        (o.patterns != "none", HoistInvariants()),
        (not target.streaming_bytes, RequireStreamingMemory(target.name)),
        (True, PlaceOps(ipus, _costs(o, target), o.pipeline, o.stage_cuts, phases)),
        (serializes == "forward", serialize_batch),
        (not serializes, NoteIdleSharding(o.shard_method, context, bool(o.matmul_serialization))),
        (True, SerializeMatmuls(o.matmul_serialization, o.shard_method, sums)),
        (o.attention_serialization * o.loss_serialization > 1, serialize_rows),
        *_checkpoint("forward", o),
        (True, Autodiff(vjp_rule, sums)),
        (True, DropDerivatives()),
        *_simplification(o),
        *_checkpoint("backward", o),
        (True, Recompute(o.recompute)),
        (True, TrimLoops()),
        (serializes == "backward", serialize_batch),
        (accumulates, WidenAccumulators(sums)),
        (is_partitioned, mesh),
        (is_partitioned, Partition(_costs(o, target), o.shard_weights)),
        (
            shards_state and not o.shard_weights,
            ShardOptimizerState(o.floating_point_checks, o.shard_accumulators and accumulates),
        ),
        (o.merge_updates != "none", _merging_of_updates(o.merge_updates)),
        (o.merge_collectives, MergeCollectives()),
        (o.merged_collectives and not o.merge_collectives, MergeCollectives(o.merged_collectives)),
        (o.synthetic_data != "off", SyntheticData(o.synthetic_data, o.seed)),
        (is_divided, FollowPlacement()),
        (is_divided and accumulates, SplitAccumulators()),
        (phases > 1, NumberPhases(phases, accumulates)),
        (kinds, offload),
        (True, MainLoops(o.device_iterations, o.accumulation)),
        *_checkpoint("loops", o),
        (True, AccumulateDynamicGradients()),
        (True, WorkByRows()),
        (kinds, StreamRows(o.io_tiles > 0)),
        (kinds, TrimLoops()),
        (is_divided, FollowPlacement()),
        (is_pipelined, pipeline),
        (is_pipelined and is_divided, FollowPlacement()),
        (ipus > 1, InsertIpuCopies()),
        (True, UseIoTiles(o.io_tiles)),
        (True, Prune()),
        (True, Schedule()),
        (ipus > 1, MergeIpuCopies()),
        (o.merge_exchanges, MergeExchanges()),
        (o.outline, Outline()),
        (o.in_place, InPlace()),
        *_checkpoint("final", o),
    ]
    return _chosen(table)


def _merging_of_updates(choice: Any) -> MergeUpdates:
    if isinstance(choice, tuple):
        rule, threshold, *at_peak = choice
        return MergeUpdates(threshold, rule, *at_peak)
    return MergeUpdates(choice if isinstance(choice, int) else None)


def _simplification(o: Options) -> Table:
    return [
        (True, FoldConstants()),
        (True, ApplyPatterns(patterns_at(o.patterns, dict(o.pattern_switches)))),
        (True, MergeDuplicates()),
        (True, Prune()),
        (True, FuseReductions()),
    ]


def _for_bodies(options: Options, recognises: bool = True) -> PassManager:
    """For the body of a primitive, which is opened when the rest is past these passes."""
    finds = recognises and options.patterns != "none"
    inside: Table = [
        (finds, RecogniseGradients()),
        (True, Prune()),
        (finds, Recognise()),
        (True, DropDerivatives()),
        *_simplification(options),
        (True, Schedule()),
    ]
    return PassManager(_chosen(inside))


def mesh_passes_for(options: Options, target: Target) -> list[Pass]:
    """The least that lets an imported program run on the axes of its `shard_map`s."""
    return [MakeMesh(1, PassManager([]), for_host=True), Partition(_costs(options, target))]


def costing_passes_for(program: Program, options: Options) -> list[Pass]:
    """The passes for the copy of a prepared program that is costed, if it needs any."""
    has_bodies = any(map(has_body, program.ops()))
    table: Table = [
        (has_bodies, UseStandIns(_for_bodies(options))),
        (has_bodies and options.in_place, InPlace()),
    ]
    return _chosen(table)


def host_passes_for(program: Program, options: Options, target: Target) -> list[Pass]:
    """The passes for the copy of a prepared program that XLA runs."""
    is_fused = options.execution == "fused"  # tiled execution goes by the very ops that are costed
    numerics = numerics_passes_for(program, options, target)
    plan = functools.partial(
        plan_program, target=target, choices=planning_choices(options), io_tiles=options.io_tiles
    )
    layout: Table = [
        (not numerics and ReorderAttention.pays_off(program), ReorderAttention()),
        (ChannelsLast.pays_off(program), ChannelsLast()),
        (
            StoreConstants.pays_off(program),
            StoreConstants(program.may_reassociate and not numerics),
        ),
    ]
    table: Table = [
        (GuardDelayedCalls.is_needed(program), GuardDelayedCalls()),
        (any(isinstance(op, TileClock) for op in program.ops()), CountCycles(plan)),
        (is_fused and RollPipeline.pays_off(program), RollPipeline()),
        (is_fused and JoinPaddedParts.pays_off(program), JoinPaddedParts()),
        *((True, step) for step in numerics),
        (is_fused and _chosen(layout), InlineCalls()),
        *((is_fused and pays_off, step) for pays_off, step in layout),
        (is_fused and BatchBlocks.pays_off(program), BatchBlocks()),
        (is_fused and FenceConvolutions.pays_off(program), FenceConvolutions()),
        (WriteOutFills.is_needed(program), WriteOutFills()),
        (is_fused and ShareCalls.pays_off(program), ShareCalls()),
    ]
    return _chosen(table)


def donation_passes_for(program: Program) -> list[Pass]:
    """The last host passes, where a runner keeps the variables and lets XLA overwrite them."""
    return [InlineCalls(), KeepActivations()] if KeepActivations.may_pay_off(program) else []


def partials_overflow(options: Options) -> str:
    """A check has to see an overflow, which saturating partials would hide."""
    on_host = options.numerics == "host" and options.half_overflow == "saturate"
    return "inf" if on_host or options.floating_point_checks else options.half_overflow


def numerics_passes_for(program: Program, options: Options, target: Target) -> list[Pass]:
    """The host passes that write out rounding and checks, which cost an IPU nothing."""
    on_host = options.numerics == "host" and options.half_overflow == "saturate"
    rounds = not on_host or options.stochastic_rounding
    overflow = "inf" if on_host else options.half_overflow
    floats, tiled = options.floating_point_checks, options.execution == "tiled"
    scales = options.check_fp8_scale and any(isinstance(op, Pow2Scale) for op in program.ops())
    partials = HalfPartials(target, planning_choices(options), partials_overflow(options), tiled)
    table: Table = [
        (rounds or (not tiled and partials.is_asked_for(program)), partials),
        (rounds, RoundResults(overflow, options.stochastic_rounding)),
        (options.stochastic_rounding, SeedRounding()),
        (floats or scales, AddChecks(floats, scales)),
    ]
    return _chosen(table)


def _chosen(table: Table) -> list[Pass]:
    return [step for is_wanted, step in table if is_wanted]


def _checkpoint(label: str, options: Options) -> Table:
    """The user's own passes for a checkpoint, and then the checkpoint."""
    pairs: Any = options.passes  # Options has made pairs of whatever it was given
    own = [s if isinstance(s, Pass) else Custom(s) for where, s in pairs if where == label]
    return [(True, step) for step in (*own, Checkpoint(label))]


def _costs(options: Options, target: Target) -> Costs:
    choices = planning_choices(options)

    def cycles(op: Op) -> int:
        return plan_op(op, [None] * len(op.inputs), target, choices).cycles

    link = target.link_bytes_per_second / target.clock_hz
    return Costs(cycles, link, 2 * constants.RING_SHARE * link)
