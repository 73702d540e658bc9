"""Graphcore's PopART API, on ipusim. docs/popxl-and-popart.md lists the differences."""

# ruff: noqa: I001 (sorting would give each `name as name` a statement of its own)

from ipusim._graphcore.devices import (
    DeviceConnectionType as DeviceConnectionType,
    DeviceInfo as DeviceInfo,
    DeviceManager as DeviceManager,
    DeviceSelectionCriterion as DeviceSelectionCriterion,
    DeviceType as DeviceType,
    SyncPattern as SyncPattern,
)
from ipusim._graphcore.errors import (
    OutOfMemoryException as OutOfMemoryException,
    popart_exception as popart_exception,
    popart_internal_exception as popart_internal_exception,
    popart_runtime_error as popart_runtime_error,
    poplar_application_runtime_error as poplar_application_runtime_error,
    poplar_exception as poplar_exception,
    poplar_runtime_error as poplar_runtime_error,
    poplibs_exception as poplibs_exception,
)
from ipusim._graphcore.placement import (
    CommGroup as CommGroup,
    CommGroupType as CommGroupType,
    ExchangeStrategy as ExchangeStrategy,
    InputSettings as InputSettings,
    ReplicatedStreamMode as ReplicatedStreamMode,
    ReplicatedTensorSharding as ReplicatedTensorSharding,
    TensorLocation as TensorLocation,
    TensorLocationSettings as TensorLocationSettings,
    TensorStorage as TensorStorage,
    TileSet as TileSet,
    VariableRetrievalMode as VariableRetrievalMode,
    VariableSettings as VariableSettings,
)
from ipusim._graphcore.session_options import (
    AccumulateOuterFragmentSchedule as AccumulateOuterFragmentSchedule,
    AccumulateOuterFragmentSettings as AccumulateOuterFragmentSettings,
    AutodiffSettings as AutodiffSettings,
    AutodiffStitchStrategy as AutodiffStitchStrategy,
    AutomaticLossScalingSettings as AutomaticLossScalingSettings,
    BatchSerializationBatchSchedule as BatchSerializationBatchSchedule,
    BatchSerializationMethod as BatchSerializationMethod,
    BatchSerializationSettings as BatchSerializationSettings,
    BatchSerializationTransformContext as BatchSerializationTransformContext,
    ExecutionPhaseIOSchedule as ExecutionPhaseIOSchedule,
    ExecutionPhaseSchedule as ExecutionPhaseSchedule,
    ExecutionPhaseSettings as ExecutionPhaseSettings,
    GradientTensorTrackingMethod as GradientTensorTrackingMethod,
    Instrumentation as Instrumentation,
    MeanReductionStrategy as MeanReductionStrategy,
    MergeVarUpdateType as MergeVarUpdateType,
    RecomputationType as RecomputationType,
    ReductionType as ReductionType,
    ReplicatedCollectivesSettings as ReplicatedCollectivesSettings,
    SessionOptions as SessionOptions,
    SubgraphCopyingStrategy as SubgraphCopyingStrategy,
    SyntheticDataMode as SyntheticDataMode,
    VirtualGraphMode as VirtualGraphMode,
)
from ipusim.popart._building.ai_graphcore import (
    CollectiveOperator as CollectiveOperator,
    InitType as InitType,
    ScatterReduction as ScatterReduction,
)
from ipusim.popart._building.builder import Builder as Builder
from ipusim.popart._building.transformer import GraphTransformer as GraphTransformer
from ipusim.popart._data_flow import (
    AnchorReturnType as AnchorReturnType,
    AnchorReturnTypeId as AnchorReturnTypeId,
    DataFlow as DataFlow,
)
from ipusim.popart._hints import RecomputeType as RecomputeType
from ipusim.popart._host_io import (
    IStepIO as IStepIO,
    PyStepIO as PyStepIO,
    PyStepIOCallback as PyStepIOCallback,
    PyWeightsIO as PyWeightsIO,
)
from ipusim.popart._internal import ir as _ir  # noqa: F401 (for `popart._internal.ir`)
from ipusim.popart._logging import (
    Logger as Logger,
    closePoplarDebugInfo as closePoplarDebugInfo,
    getLogger as getLogger,
    initializePoplarDebugInfo as initializePoplarDebugInfo,
)
from ipusim.popart._optimizers import (
    SGD as SGD,
    Adam as Adam,
    AdamMode as AdamMode,
    Adaptive as Adaptive,
    AdaptiveMode as AdaptiveMode,
    ClipNormSettings as ClipNormSettings,
    ConstSGD as ConstSGD,
    Optimizer as Optimizer,
    OptimizerValue as OptimizerValue,
    SGDAccumulatorAndMomentum as SGDAccumulatorAndMomentum,
    WeightDecayMode as WeightDecayMode,
)
from ipusim.popart._patterns import Patterns as Patterns, PatternsLevel as PatternsLevel
from ipusim.popart._reserved import *  # noqa: F403
from ipusim.popart._sessions.ir_json import IrSerializationFormat as IrSerializationFormat
from ipusim.popart._sessions.session import (
    InferenceSession as InferenceSession,
    TrainingSession as TrainingSession,
)
from ipusim.popart._tensor_info import (
    DataType as DataType,
    InputShapeInfo as InputShapeInfo,
    TensorInfo as TensorInfo,
)

__all__ = [name for name in dir() if not name.startswith("_")]
