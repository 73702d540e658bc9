"""Graphcore's PopART API, on ipusim. docs/popxl-and-popart.md lists the differences."""

# ruff: noqa: I001 (sorting would give each `name as name` a statement of its own)

from ipusim._graphcore.devices import (
    DeviceConnectionType as DeviceConnectionType,
    DeviceInfo as DeviceInfo,
    DeviceManager as DeviceManager,
    DeviceSelectionCriterion as DeviceSelectionCriterion,
    DeviceType as DeviceType,
    SyncPattern as SyncPattern,
    syncPatternFromString as syncPatternFromString,
    syncPatternToString as syncPatternToString,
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
    ExperimentalSettings as ExperimentalSettings,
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
    AiGraphcore as _AiGraphcore,
    CollectiveOperator as CollectiveOperator,
    InitType as InitType,
    ScatterReduction as ScatterReduction,
    TensorRemapType as TensorRemapType,
)
from ipusim.popart._building.ai_onnx import (
    AiOnnxOpset6 as AiOnnxOpset6,
    AiOnnxOpset7 as AiOnnxOpset7,
    AiOnnxOpset8 as AiOnnxOpset8,
    AiOnnxOpset9 as AiOnnxOpset9,
    AiOnnxOpset10 as AiOnnxOpset10,
    AiOnnxOpset11 as AiOnnxOpset11,
)
from ipusim.popart._building.builder import Builder as Builder
from ipusim.popart._building.transformer import GraphTransformer as GraphTransformer
from ipusim.popart._building.writer import DEFAULT_OPSET as _DEFAULT_OPSET
from ipusim.popart._data_flow import (
    AnchorReturnType as AnchorReturnType,
    AnchorReturnTypeId as AnchorReturnTypeId,
    DataFlow as DataFlow,
)
from ipusim.popart._hardware_errors import (
    RecoveryAction as RecoveryAction,
    poplar_recoverable_runtime_error as poplar_recoverable_runtime_error,
    poplar_system_runtime_error as poplar_system_runtime_error,
    poplar_unknown_runtime_error as poplar_unknown_runtime_error,
    poplar_unrecoverable_runtime_error as poplar_unrecoverable_runtime_error,
)
from ipusim.popart._hints import RecomputeType as RecomputeType
from ipusim.popart._host_io import (
    IStepIO as IStepIO,
    IWeightsIO as IWeightsIO,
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
from ipusim.popart._numerics_report import NumericsReport as NumericsReport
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
    OptimizerValueMap as OptimizerValueMap,
    SGDAccumulatorAndMomentum as SGDAccumulatorAndMomentum,
    WeightDecayMode as WeightDecayMode,
)
from ipusim.popart._patterns import Patterns as Patterns, PatternsLevel as PatternsLevel
from ipusim.popart._release import (
    packageHash as packageHash,
    versionNumber as versionNumber,
    versionString as versionString,
)
from ipusim.popart._reserved import *  # noqa: F403
from ipusim.popart._sessions.ir_json import IrSerializationFormat as IrSerializationFormat
from ipusim.popart._sessions.session import (
    InferenceSession as InferenceSession,
    TrainingSession as TrainingSession,
)
from ipusim.popart._supported import (
    OpDefinition as OpDefinition,
    OperatorIdentifier as OperatorIdentifier,
    getSupportedOperations as getSupportedOperations,
    getSupportedOperationsDefinition as getSupportedOperationsDefinition,
    getUnsupportedOperations as getUnsupportedOperations,
)
from ipusim.popart._tensor_info import (
    DataType as DataType,
    InputShapeInfo as InputShapeInfo,
    TensorInfo as TensorInfo,
    getTensorInfo as getTensorInfo,
)

AiGraphcoreOpset1 = _AiGraphcore
defaultAiOnnxOpset, defaultAiOnnxMlOpset, defaultAiGraphcoreOpset = _DEFAULT_OPSET, 1, 1
__version__ = ".".join(map(str, versionNumber()))

__all__ = [name for name in dir() if not name.startswith("_")]
