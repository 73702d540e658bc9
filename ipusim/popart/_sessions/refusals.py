"""The combinations of settings for which PopART makes no session."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ipusim._graphcore.session_options import (
    BatchSerializationMethod,
    BatchSerializationTransformContext,
    MergeVarUpdateType,
    SessionOptions,
    VirtualGraphMode,
)
from ipusim.popart import _hints, _names
from ipusim.popart._sessions.model import Model

_RESERVED = (
    *(_names.GRADIENT, _names.UPDATED, _names.RESTORED, *_names.OPTIMIZER_STATE),
    *(_names.LOSS_SCALING, _names.RANDOM_SEED, _names.TO_UPDATE, "AcclIntoReduce___"),
    *("Stashed___", "RemoteArg___", "Counter___", "GlobalNorm___", "anchorSum___"),
    *("anchorFinal___", "___default___", "___specific___"),
)


def problems(given: SessionOptions, model: Model, overlaps: bool, trains: bool) -> Iterator[str]:
    is_explicit = given.enableExplicitMainLoops and given.useHostCopyOps
    is_implicit_pipeline = given.enablePipelining and not is_explicit
    if given.enableExplicitMainLoops and not given.useHostCopyOps:
        yield "Explicit main loops work only with host copy ops: call enableExplicitIR(True)."
    if given.aliasZeroCopy and (is_implicit_pipeline or not given.explicitRecomputation):
        yield "aliasZeroCopy works only with the explicit IR: call enableExplicitIR(True)."
    if given.createImplicitPipeliningFwdOnlyProgram and not (
        is_implicit_pipeline and given.enableGradientAccumulation
    ):
        yield "A forward-only program is made only of an implicit pipeline that accumulates."
    if overlaps and not (is_explicit and given.virtualGraphMode is not VirtualGraphMode.Off):
        yield "Transfers overlap only with enableExplicitIR(True) and some virtualGraphMode."
    serial = given.batchSerializationSettings
    is_early = serial.transformContext is BatchSerializationTransformContext.Forward
    if trains and is_early and serial.factor > 1 and serial.method is BatchSerializationMethod.Loop:
        yield "In training, a batch is serialised as a loop only in the Backward context."
    if given.enableDistributedReplicatedGraphs:
        yield from _of_distribution(given)
    yield from _of_merging(given)
    outputs = (info.name for info in model.proto.graph.output)
    for id in (*model.streams, *model.weights, *outputs):
        if prefix := next((each for each in _RESERVED if each in id), None):
            yield f"The id {id!r} holds {prefix!r}, which is reserved: rename the tensor."


def of_placement(given: SessionOptions, hints: Sequence[Any], ipus: int) -> Iterator[str]:
    """`hints` are those of each node, and `ipus` those of a replica."""
    mode, ratios = given.virtualGraphMode, given.virtualGraphSplitRatios
    phases, stages = given.executionPhaseSettings.phases, given.executionPhaseSettings.stages
    are_shares = len(ratios) == ipus and math.isclose(sum(ratios), 1, rel_tol=1e-6)
    if mode is VirtualGraphMode.Auto and ipus > 1 and ratios and not are_shares:
        yield f"virtualGraphSplitRatios needs {ipus} shares that add up to 1, not {ratios}."
    if mode is not VirtualGraphMode.ExecutionPhases:
        return
    if phases < 2 and not any(_hints.IPU in each for each in hints):
        yield "With fewer than two execution phases, ops need virtual graphs."
    marks = {(each[_hints.PHASE], each.get(_hints.IPU)) for each in hints if _hints.PHASE in each}
    for phase, ipu in sorted(marks, key=str) if phases > 1 else ():
        if phase >= phases:
            yield f"An op is in phase {phase}, but there are {phases} phases, from 0."
        elif ipu is not None and stages > 0 and (phase - ipu) % stages:
            yield f"With {stages} stages, phase {phase} cannot run on virtual graph {ipu}."


def of_training(given: SessionOptions, is_sgd: bool) -> Iterator[str]:
    if given.mergeVarUpdate is not MergeVarUpdateType.Off and not is_sgd:
        yield "mergeVarUpdate merges only the updates of SGD."


def _of_merging(given: SessionOptions) -> Iterator[str]:
    limits = {
        MergeVarUpdateType.AutoTight: ["mergeVarUpdateMemThreshold"],
        MergeVarUpdateType.AutoLoose: ["mergeVarUpdateMemThreshold", "looseThresholdAtPeak"],
    }
    for name in limits.get(given.mergeVarUpdate, ()):
        if getattr(given, name) < 0:
            yield f"{name} is a number of bytes, and cannot be negative."


def _of_distribution(given: SessionOptions) -> Iterator[str]:
    total, local = given.globalReplicationFactor, given.replicatedGraphCount
    if total < 1:
        yield f"globalReplicationFactor is {total}: make it 1 or more."
    if not 0 <= given.globalReplicaOffset <= total:
        yield f"globalReplicaOffset is {given.globalReplicaOffset}: keep it from 0 to {total}."
    if given.enableReplicatedGraphs and not 1 < local <= total:
        yield f"replicatedGraphCount is {local}: it must exceed 1, within the global {total}."
