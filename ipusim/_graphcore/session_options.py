"""`SessionOptions`, and the fields of `ipusim.Options` that mean the same in PopART and PopXL."""

import copy
import dataclasses
import enum
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import compress
from operator import attrgetter
from typing import Any

from ipusim._core.options import COLLECTIVES
from ipusim._graphcore.errors import BadType, popart_exception
from ipusim._graphcore.placement import TensorLocation, TensorLocationSettings
from ipusim.ir.errors import IpusimWarning

ReductionType = enum.Enum("ReductionType", "Sum Mean NoReduction", start=0)
MeanReductionStrategy = enum.Enum("MeanReductionStrategy", "Running Post", start=0)
SyntheticDataMode = enum.Enum("SyntheticDataMode", "Off Zeros RandomNormal RandomUniform", start=0)
VirtualGraphMode = enum.Enum("VirtualGraphMode", "Off Manual Auto ExecutionPhases", start=0)
RecomputationType = enum.Enum(
    "RecomputationType", "NoRecompute Standard NormOnly Pipeline RecomputeAll", start=0
)
MergeVarUpdateType = enum.Enum("MergeVarUpdateType", "Off All AutoLoose AutoTight", start=0)
SubgraphCopyingStrategy = enum.Enum("SubgraphCopyingStrategy", "OnEnterAndExit JustInTime", start=0)
ExecutionPhaseIOSchedule = enum.Enum("ExecutionPhaseIOSchedule", "Preload OnDemand", start=0)
ExecutionPhaseSchedule = enum.Enum(
    "ExecutionPhaseSchedule", "Interleaving Batch BatchClusteredIO", start=0
)
BatchSerializationMethod = enum.Enum(
    "BatchSerializationMethod", "UnrollDynamic UnrollStatic Loop", start=0
)
BatchSerializationTransformContext = enum.Enum(
    "BatchSerializationTransformContext", {"Forward": 0, "Backward": 1, "Fwd": 0, "Bwd": 1}
)
BatchSerializationBatchSchedule = enum.Enum(
    "BatchSerializationBatchSchedule", "Scheduler Isomorphic OverlapOnIo OverlapOnCompute", start=0
)
AccumulateOuterFragmentSchedule = enum.Enum(
    "AccumulateOuterFragmentSchedule",
    "Scheduler Serial OverlapCycleOptimized OverlapMemoryOptimized",
    start=0,
)
AutodiffStitchStrategy = enum.Enum(
    "AutodiffStitchStrategy",
    "RecomputeMinimal RecomputeAllNonInputs AddFwdOutputs SafeAddFwdOutputs",
    start=0,
)
GradientTensorTrackingMethod = enum.Enum(
    "GradientTensorTrackingMethod",
    "AllNonViewChangingGradientTensors ConvAndMatmulGradients GradientsOfUserSpecifiedTensors",
    start=0,
)
Instrumentation = enum.Enum("Instrumentation", "Outer Inner", start=0)


@dataclass(slots=True)
class AutomaticLossScalingSettings:
    enabled: bool = False
    toTrackTensors: list[str] | None = None
    binEdgeLocation: float = 0.125
    thresholdUpperCountProportion: float = 1e-7
    updatePeriod: int = 1
    gradientTensorTrackingMethod: GradientTensorTrackingMethod = (
        GradientTensorTrackingMethod.ConvAndMatmulGradients
    )


@dataclass(slots=True)
class ExecutionPhaseSettings:
    phases: int = 0
    stages: int = 2
    weightIOSchedule: ExecutionPhaseIOSchedule = ExecutionPhaseIOSchedule.Preload
    activationIOSchedule: ExecutionPhaseIOSchedule = ExecutionPhaseIOSchedule.Preload
    optimizerStateIOSchedule: ExecutionPhaseIOSchedule = ExecutionPhaseIOSchedule.OnDemand
    accumulatorIOSchedule: ExecutionPhaseIOSchedule = ExecutionPhaseIOSchedule.Preload
    schedule: ExecutionPhaseSchedule = ExecutionPhaseSchedule.Interleaving


@dataclass(slots=True)
class BatchSerializationSettings:
    factor: int = 0
    concatOnVirtualGraphChange: bool = True
    concatOnExecutionPhaseChange: bool = True
    concatOnPipelineStageChange: bool = True
    transformContext: BatchSerializationTransformContext = (
        BatchSerializationTransformContext.Forward
    )
    method: BatchSerializationMethod = BatchSerializationMethod.UnrollDynamic
    batchSchedule: BatchSerializationBatchSchedule = BatchSerializationBatchSchedule.Isomorphic


@dataclass(slots=True)
class AccumulateOuterFragmentSettings:
    schedule: AccumulateOuterFragmentSchedule = AccumulateOuterFragmentSchedule.Serial
    excludedVirtualGraphs: list[int] = field(default_factory=list)


@dataclass(slots=True)
class AutodiffSettings:
    stitchStrategy: AutodiffStitchStrategy = AutodiffStitchStrategy.RecomputeAllNonInputs


@dataclass(slots=True)
class ReplicatedCollectivesSettings:
    prepareScheduleForMergingCollectives: bool = False
    mergeAllReduceCollectives: bool = False
    mergeReduceScatterCollectives: bool = False
    mergeAllGatherCollectives: bool = False


@dataclass(slots=True)
class ExperimentalSettings:
    customTransformApplierSettings: dict[str, list[str]] = field(default_factory=dict)
    createHostTransferableTensorWithOffset: bool = False


@dataclass(slots=True)
class _Honoured:
    """The options that act."""

    enableReplicatedGraphs: bool = False
    replicatedGraphCount: int = 1
    enableGradientAccumulation: bool = False
    accumulationFactor: int = 1
    accumulationAndReplicationReductionType: ReductionType = ReductionType.Sum
    meanAccumulationAndReplicationReductionStrategy: MeanReductionStrategy = (
        MeanReductionStrategy.Post
    )
    automaticLossScalingSettings: AutomaticLossScalingSettings = field(
        default_factory=AutomaticLossScalingSettings
    )
    constantWeights: bool = True
    syntheticDataMode: SyntheticDataMode = SyntheticDataMode.Off

    enableStochasticRounding: bool = False
    enableFloatingPointChecks: bool = False
    throwIfLog2ScaleTensorNotInRange: bool = True
    partialsTypeMatMuls: str = ""
    groupNormStridedChannelGrouping: bool = False
    enableSupportedDataTypeCasting: bool = True
    enableInplaceAmbiguityChecking: bool = False

    virtualGraphMode: VirtualGraphMode = VirtualGraphMode.Off
    virtualGraphSplitRatios: list[float] = field(default_factory=list)
    enablePipelining: bool = False
    executionPhaseSettings: ExecutionPhaseSettings = field(default_factory=ExecutionPhaseSettings)
    numIOTiles: int = 0
    weightTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    optimizerStateTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    activationTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    accumulatorTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )

    enableOutlining: bool = True
    autoRecomputation: RecomputationType = RecomputationType.NoRecompute
    batchSerializationSettings: BatchSerializationSettings = field(
        default_factory=BatchSerializationSettings
    )
    mergeVarUpdate: MergeVarUpdateType = MergeVarUpdateType.Off
    mergeVarUpdateMemThreshold: int = 1000000
    enableMergeExchange: bool = True
    replicatedCollectivesSettings: ReplicatedCollectivesSettings = field(
        default_factory=ReplicatedCollectivesSettings
    )
    instrumentWithHardwareCycleCounter: bool = False

    # The IR always has these forms, so asking for them is granted.
    explicitRecomputation: bool = False
    useHostCopyOps: bool = False
    enableExplicitMainLoops: bool = False
    aliasZeroCopy: bool = False
    decomposeGradSum: bool = False
    enableStableNorm: bool = False


@dataclass(slots=True)
class SessionOptions(_Honoured):
    """PopART's options. Most of those listed here only steer Poplar or PopART's own compiler."""

    engineOptions: dict[str, str] = field(default_factory=dict)
    reportOptions: dict[str, str] = field(default_factory=dict)
    convolutionOptions: dict[str, str] = field(default_factory=dict)
    lstmOptions: dict[str, str] = field(default_factory=dict)
    matmulOptions: dict[str, str] = field(default_factory=dict)
    gclOptions: dict[str, str] = field(default_factory=dict)
    customCodelets: list[str] = field(default_factory=list)
    customCodeletCompileFlags: str = ""
    compileEngine: bool = True
    enableEngineCaching: bool = False
    cachePath: str = "session_cache"
    enableVariablesCaching: bool = True
    enableNonStableSoftmax: bool = False
    enableFullyConnectedPass: bool = True
    enableSerializedMatmuls: bool = True
    disableGradAccumulationTensorStreams: bool = False
    disableOptimizerStateTensorStreams: bool = False
    enableLoadAndOffloadRNGState: bool = False
    hardwareInstrumentations: set[Instrumentation] = field(
        default_factory=lambda: {Instrumentation.Outer}
    )

    enablePrefetchDatastreams: bool = True
    defaultBufferingDepth: int = 1
    defaultPrefetchBufferingDepth: int = 1
    bufferingDepthMap: dict[str, int] = field(default_factory=dict)
    prefetchBufferingDepthMap: dict[str, int] = field(default_factory=dict)
    rearrangeAnchorsOnHost: bool = True
    rearrangeStreamsOnHost: bool = False
    groupHostSync: bool = False
    tensorLocationSettingsOverride: dict[str, TensorLocation] = field(default_factory=dict)

    outlineThreshold: float = 1.0
    outlineSequenceBreakCost: float = 10000.0
    enableOutliningCopyCostPruning: bool = True
    subgraphCopyingStrategy: SubgraphCopyingStrategy = SubgraphCopyingStrategy.OnEnterAndExit
    accumulateOuterFragmentSettings: AccumulateOuterFragmentSettings = field(
        default_factory=AccumulateOuterFragmentSettings
    )
    autodiffSettings: AutodiffSettings = field(default_factory=AutodiffSettings)
    looseThresholdAtPeak: int = 8000
    delayVarUpdates: bool = True
    scheduleNonWeightUpdateGradientConsumersEarly: bool = False
    timeLimitScheduler: float = 1e9
    swapLimitScheduler: int = 10**9
    kahnTieBreaker: str = "greedy"
    transitiveClosureOptimizationThreshold: int = 100000
    createImplicitPipeliningFwdOnlyProgram: bool = False
    enableConstantFoldingOfMultipleConsumers: bool = True
    useLoopCandidateCreator: bool = False
    stashAllTensorsInferencePipeline: bool = False
    ensureFp32LossScaleTensor: bool = False
    strictOpVersions: bool = True
    opxAliasChecking: bool = False
    opxModifyChecking: bool = False

    enableDistributedReplicatedGraphs: bool = False
    globalReplicationFactor: int = 1
    globalReplicaOffset: int = 0

    logDir: str = ""
    dotChecks: set[str] = field(default_factory=set)
    firstDotOp: int = 0
    finalDotOp: int = 10000
    dotOpNames: bool = False
    separateCallOpPdfs: bool = True
    exportPoplarComputationGraph: bool = False
    exportPoplarVertexGraph: bool = False
    serializedPoprithmsShiftGraphsDir: str = ""
    compilationProgressLogger: Any = None
    compilationProgressTotal: int = 100

    # New fields go last, since a program may give the others by position.
    enableEfficientOverlapIOTopoCons: bool = False
    updatableNamedBuffers: list[str] = field(default_factory=list)
    serializedPoprithmsAnnealGraphsDir: str = ""
    _enableRngStateManagement: bool = False
    experimentalSettings: ExperimentalSettings = field(default_factory=ExperimentalSettings)

    def __setattr__(self, name: str, value: Any) -> None:
        old = getattr(self, name, None)
        is_typed = isinstance(old, enum.Enum) or dataclasses.is_dataclass(old)
        if is_typed and type(value) is not type(old):
            raise BadType(f"{name} takes a {type(old).__name__}, not {value!r}.")
        object.__setattr__(self, name, value)

    def _snapshot(self) -> "SessionOptions":
        """A copy that later changes to these options, or to their groups, do not reach."""
        names = (each.name for each in dataclasses.fields(self))
        kept = (name for name in names if name != "compilationProgressLogger")
        return dataclasses.replace(self, **{name: copy.copy(getattr(self, name)) for name in kept})

    def enableExplicitIR(self, enable: bool) -> None:
        self.explicitRecomputation = self.useHostCopyOps = self.enableExplicitMainLoops = enable

    def getGlobalReplicationFactor(self) -> int:
        spread = self.globalReplicationFactor if self.enableDistributedReplicatedGraphs else 0
        return spread if spread > 1 else self._local_replicas()

    def _local_replicas(self) -> int:
        return self.replicatedGraphCount if self.enableReplicatedGraphs else 1

    def getAccumulationFactor(self) -> int:
        return self.accumulationFactor if self.enableGradientAccumulation else 1


_DEFAULTS = SessionOptions()
_HONOURED_BY_POPART = [
    *("disableGradAccumulationTensorStreams", "disableOptimizerStateTensorStreams"),
    *("createImplicitPipeliningFwdOnlyProgram", "logDir", "dotChecks"),
    *("tensorLocationSettingsOverride", "looseThresholdAtPeak", "enableSerializedMatmuls"),
    *("enableDistributedReplicatedGraphs", "globalReplicationFactor", "globalReplicaOffset"),
    "experimentalSettings",
]
_HONOURED = [*(each.name for each in dataclasses.fields(_Honoured)), *_HONOURED_BY_POPART]
_WITHOUT_EFFECT = [
    *(each.name for each in dataclasses.fields(SessionOptions) if each.name not in _HONOURED),
    *(
        f"{group}.{name}"
        for group, names in {
            "executionPhaseSettings": "schedule weightIOSchedule activationIOSchedule "
            "optimizerStateIOSchedule accumulatorIOSchedule",
            "experimentalSettings": "createHostTransferableTensorWithOffset",
            "accumulatorTensorLocationSettings": "minElementsForOffChip location.loadTileSet "
            "minElementsForReplicatedTensorSharding",
            "activationTensorLocationSettings": "location.loadTileSet "
            "location.replicatedTensorSharding",
            "batchSerializationSettings": "batchSchedule concatOnVirtualGraphChange "
            "concatOnExecutionPhaseChange concatOnPipelineStageChange",
        }.items()
        for name in names.split()
    ),
    *(
        f"{group}.{name}"
        for group in _HONOURED
        if group.endswith("TensorLocationSettings")
        for name in ("location.storageTileSet", "location.shardingDomain")
    ),
]
# What a PopXL program writes out for itself.
_SESSION_ONLY = [
    *(name for name in _HONOURED if name.endswith(("Settings", "Strategy", "Type"))),
    *("enableGradientAccumulation", "enablePipelining", "autoRecomputation", "mergeVarUpdate"),
    *_HONOURED_BY_POPART,
]
_PARTIALS = {"": "float32", "float": "float32", "half": "float16"}
# By the values of the enums.
_RECOMPUTE = ("none", "auto", "norm_only", "pipeline", "all")
_SHARD_METHODS = ("dynamic", "static", "loop")
_SYNTHETIC_DATA = ("off", "zeros", "normal", "uniform")


def partials_type(spelling: str) -> str:
    if str(spelling).lower() not in _PARTIALS:
        raise popart_exception(f"The type of partials is 'half' or 'float', not {spelling!r}.")
    return _PARTIALS[spelling.lower()]


def warn_of_unused(given: SessionOptions, more: Collection[str] = ()) -> None:
    """One warning for the options that were changed to no effect, and for `more`."""
    if unused := [*_changed(given, _WITHOUT_EFFECT), *more]:
        warnings.warn(
            f"These settings have no effect here: {', '.join(unused)}.",
            IpusimWarning,
            stacklevel=4,
        )


def _changed(given: SessionOptions, paths: Collection[str]) -> list[str]:
    return [path for path in paths if attrgetter(path)(given) != attrgetter(path)(_DEFAULTS)]


def shared_options(given: SessionOptions) -> dict[str, Any]:
    _, *merges = dataclasses.astuple(given.replicatedCollectivesSettings)
    return {
        "io_tiles": given.numIOTiles,
        "stochastic_rounding": bool(given.enableStochasticRounding),
        "floating_point_checks": bool(given.enableFloatingPointChecks),
        "check_fp8_scale": bool(given.throwIfLog2ScaleTensorNotInRange),
        "partials": partials_type(given.partialsTypeMatMuls),
        "outline": bool(given.enableOutlining),
        "synthetic_data": _SYNTHETIC_DATA[given.syntheticDataMode.value],
        "merge_collectives": all(merges),
        "merged_collectives": () if all(merges) else tuple(compress(COLLECTIVES, merges)),
    }


def transform_options(given: SessionOptions, trains: bool, has_phases: bool) -> dict[str, Any]:
    """`shared_options`, and those of the transforms that a PopXL program does for itself."""
    limits = given.mergeVarUpdateMemThreshold, given.looseThresholdAtPeak
    threshold, at_peak = (max(limit, 0) for limit in limits)
    merges = ("none", "all", ("loose", threshold, at_peak), ("tight", threshold))
    policy = _RECOMPUTE[given.autoRecomputation.value] if trains else "none"
    fields = shared_options(given) | {
        "recompute": "all" if has_phases and policy != "none" else policy,
        "merge_updates": merges[given.mergeVarUpdate.value],
        "merge_exchanges": bool(given.enableMergeExchange),
    }
    if (serialization := given.batchSerializationSettings).factor > 1:
        fields |= {
            "batch_serialization": serialization.factor,
            "batch_serialization_context": serialization.transformContext.name.lower(),
            "shard_method": _SHARD_METHODS[serialization.method.value],
        }
    return fields


def explicit_options(given: SessionOptions) -> dict[str, Any]:
    """The fields of `Options` for a PopXL program, which writes its own loops and placement."""
    session_only = [name for name in _SESSION_ONLY if name != "replicatedCollectivesSettings"]
    warn_of_unused(given, _changed(given, session_only))
    return shared_options(given)
