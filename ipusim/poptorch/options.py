"""`Options`: how a model is compiled and run. It stores values, and the executor acts on them."""

import copy
import os
from typing import Any, Self

import torch

from ipusim._graphcore.errors import BadValue
from ipusim.poptorch._errors import Refused
from ipusim.poptorch._option_files import ConfigFileError, apply_file, apply_json
from ipusim.poptorch._option_groups import (
    TensorLocationSettings,
    _DistributedOptions,
    _JitOptions,
    _PopartOptions,
    _PrecisionOptions,
    _TensorLocationOptions,
    _TrainingOptions,
    _WritesToPopart,
)
from ipusim.poptorch._settings import require_type
from ipusim.poptorch._strategies import (
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
    Strategy,
)
from ipusim.poptorch.enums import CommGroupType, ConnectionType, OutputMode, SyncPattern

__all__ = [
    "ConfigFileError",
    "Options",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "SerialPhasedExecution",
    "ShardedExecution",
    "Stage",
    "TensorLocationSettings",
]

_GROUPS = ("Distributed", "Jit", "Precision", "TensorLocations", "Training", "_Popart")
_NO_LIMIT = 2**64 - 1
_RANDOM_NORMAL = 2  # of PopART's SyntheticDataMode


class Options(_WritesToPopart):
    """Setters chain, and values read back as attributes.

        options = Options().deviceIterations(4)
        options.Training.gradientAccumulation(8)
        options.device_iterations  # 4

    A model or a `DataLoader` freezes the options that it is given. A `clone()` can be changed.
    """

    def __init__(self) -> None:
        popart = _PopartOptions()
        self._jit = _JitOptions()
        self._precision = _PrecisionOptions(popart)
        self._training = _TrainingOptions(popart)
        self._distributed = _DistributedOptions()
        self._tensor_locations = _TensorLocationOptions()
        self._execution_strategy: Strategy = PipelinedExecution()
        self._source_location_excludes = [
            "install/poptorch",
            "site-packages/torch",
            "site-packages/poptorch",
        ]
        self._relax_optimizer_checks = False
        self._show_compilation_progress_bar = True
        self._module_namescope_enabled = True
        super().__init__(
            popart,
            replication_factor=1,
            input_group_size=1,
            input_cgt=CommGroupType.Consecutive,
            broadcast_buffers=True,
            device_iterations=1,
            log_dir=".",
            max_repeat_logs=4,
            auto_round_num_ipus=False,
            anchored_tensors={},
            output_mode=OutputMode.Default.value,
            output_return_period=1,
            connection_type=ConnectionType.Always.value,
            sync_pattern=SyncPattern.Full.value,
            available_memory_proportion={},
        )
        if cache := os.environ.get("POPTORCH_CACHE_DIR"):
            self.enableExecutableCaching(cache)
        self.from_json(os.environ.get("POPTORCH_DEFAULT_OPTIONS") or "{}")

    @property
    def Distributed(self) -> _DistributedOptions:
        return self._distributed

    @property
    def Jit(self) -> _JitOptions:
        return self._jit

    @property
    def Precision(self) -> _PrecisionOptions:
        return self._precision

    @property
    def TensorLocations(self) -> _TensorLocationOptions:
        return self._tensor_locations

    @property
    def Training(self) -> _TrainingOptions:
        return self._training

    @property
    def _Popart(self) -> _PopartOptions:
        return self._popart

    # Batches and outputs

    def deviceIterations(self, device_iterations: int) -> Self:
        """The steps that one call runs."""
        return self._with(device_iterations=device_iterations)

    def replicationFactor(self, replication_factor: int) -> Self:
        return self._with(replication_factor=replication_factor)

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Self:
        """Give the replicas of each group the same data. Set the replication factor first."""
        if input_group_type == CommGroupType.All:
            raise BadValue(
                "input_group_type takes Consecutive, Orthogonal or NoGrouping. For one group of "
                "all replicas, give Consecutive and their number."
            )
        if input_group_type == CommGroupType.NoGrouping:
            input_group_size, input_group_type = 1, CommGroupType.Consecutive
        if input_group_size < 1 or self.replication_factor % input_group_size:
            raise BadValue(
                f"input_group_size, {input_group_size}, must divide replication_factor, which is "
                f"{self.replication_factor} so far."
            )
        return self._with(input_group_size=input_group_size, input_cgt=input_group_type)

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Self:
        """False lets each replica write to buffers of its own."""
        return self._with(broadcast_buffers=broadcast_buffers)

    def updatableNamedBuffers(self, buffers: list[str]) -> Self:
        """The buffers that `copyNamedBuffersToDevice` copies."""
        return self._with_popart("updatableNamedBuffers", buffers)

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Self:
        """Which micro-batches' outputs a call returns. Only EveryN uses the period."""
        require_type(output_mode, OutputMode, "outputMode")
        if output_mode is OutputMode.EveryN and (output_return_period or 0) < 1:
            raise Refused(
                f"EveryN needs an output_return_period of 1 or more, not {output_return_period}."
            )
        return self._with(
            output_mode=output_mode.value, output_return_period=output_return_period or 1
        )

    def defaultOutputMode(self) -> bool:
        return self.output_mode == OutputMode.Default

    def anchorTensor(
        self,
        short_name: str,
        long_name: str,
        output_mode: OutputMode | None = None,
        output_return_period: int | None = 1,
    ) -> None:
        """Keep a tensor for `getAnchoredTensor(short_name)`, by default in the model's mode."""
        self.checkIsFrozen()
        period = output_return_period if output_mode == OutputMode.EveryN else 1
        self.anchored_tensors[short_name] = [long_name, output_mode is None, output_mode, period]

    def enableSyntheticData(self, enabled: bool) -> Self:
        """Run on random normal inputs, with no transfers from the host."""
        return self._with_popart("syntheticDataMode", _RANDOM_NORMAL if enabled else 0)

    def randomSeed(self, random_seed: int) -> Self:
        """Seed the device, and call `torch.manual_seed` now."""
        require_type(random_seed, int, "randomSeed")
        self.createOrSet(random_seed=random_seed)
        torch.manual_seed(random_seed)
        return self

    # Compilation

    def setExecutionStrategy(self, strategy: Strategy) -> Self:
        if not isinstance(strategy, Strategy):
            raise Refused(f"Give a strategy such as PipelinedExecution(), not {strategy!r}.")
        self._execution_strategy = strategy
        return self

    def setAvailableMemoryProportion(self, available_memory_proportion: dict[str, float]) -> Self:
        """The share of each IPU's memory that a matmul may use for temporaries: {"IPU0": 0.2}."""
        by_number = {}
        for key, share in available_memory_proportion.items():
            if not (isinstance(key, str) and key.startswith("IPU") and key[3:].isdecimal()):
                raise Refused(f"A memory proportion has a key such as 'IPU0', not {key!r}.")
            by_number[int(key[3:])] = share
        return self._with(available_memory_proportion=by_number)

    def enableStableNorm(self, enabled: bool) -> Self:
        return self._with_popart("enableStableNorm", enabled)

    def enableExecutableCaching(self, path: str | None) -> Self:
        if path is not None:
            self._popart.set("cachePath", path)
        return self._with_popart("enableEngineCaching", path is not None)

    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> Self:
        """Log what the device does not read of an optimizer for debugging, not as a warning."""
        self._relax_optimizer_checks = relax
        return self

    # The device

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Self:
        """Round the number of IPUs up to a power of two."""
        return self._with(auto_round_num_ipus=auto_round_num_ipus)

    def connectionType(self, connection_type: ConnectionType) -> Self:
        require_type(connection_type, ConnectionType, "connectionType")
        return self._with(connection_type=connection_type.value)

    def syncPattern(self, sync_pattern: SyncPattern) -> Self:
        require_type(sync_pattern, SyncPattern, "syncPattern")
        return self._with(sync_pattern=sync_pattern.value)

    def useIpuId(self, ipu_id: int) -> Self:
        require_type(ipu_id, int, "useIpuId")
        return self._with(ipu_id=ipu_id)

    def useIpuModel(self, use_model: bool) -> Self:
        return self._with(use_model=use_model)

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Self:
        """Compile, but never run."""
        return self.connectionType(ConnectionType.Never)._with(ipu_version=ipu_version)

    # Logs and profiles

    def logDir(self, log_dir: str) -> Self:
        return self._with(log_dir=log_dir)

    def maxRepeatLogs(self, max_lines: int | None) -> Self:
        return self._with(max_repeat_logs=_NO_LIMIT if max_lines is None else max_lines)

    def modelName(self, name: str) -> Self:
        return self._with(model_name=name)

    def logCycleCount(self, log_cycle_count: bool) -> Self:
        """Enable the executor's `cycleCount()`."""
        return self._with_popart("instrumentWithHardwareCycleCounter", log_cycle_count)

    def enableProfiling(self, profile_dir: str | None = None) -> Self:
        engine = self._popart.options.get("engineOptions", {}) | {
            "debug.allowOutOfMemory": "true",
            "autoReport.directory": profile_dir or ".",
            "autoReport.all": "true",
        }
        return self._with_popart("engineOptions", engine)

    def showCompilationProgressBar(self, show: bool = True) -> Self:
        self._show_compilation_progress_bar = show
        return self

    def disableModuleNamescope(self) -> Self:
        self._module_namescope_enabled = False
        return self

    def sourceLocationExcludes(self, excludes: list[str]) -> Self:
        """Paths that contain one of these are not given as the source of an op."""
        self._source_location_excludes = list(excludes)
        return self

    def appendToLocationExcludes(self, *excludes: str) -> Self:
        return self.sourceLocationExcludes([*self._source_location_excludes, *excludes])

    # The options as a whole

    def loadFromFile(self, filepath: str | os.PathLike[str]) -> Self:
        """Apply a file with one call on each line, such as `Training.gradientAccumulation(4)`.

        Arguments are literals, arithmetic, and poptorch's enums, strategies and location settings.
        """
        apply_file(self, filepath)
        return self

    def from_json(self, string: str) -> Self:
        """Apply `{"Training.gradientAccumulation": 4, "outputMode": "OutputMode.All"}`."""
        apply_json(self, string)
        return self

    def clone(self) -> Self:
        """A deep copy that is not frozen."""
        return copy.deepcopy(self)

    def toDict(self) -> dict[str, Any]:
        """Every key, those of the groups and the strategy included."""
        if self.defaultOutputMode():
            raise Refused("toDict needs to know the output mode. Call outputMode first.")
        return self._as_dict()

    def _as_dict(self) -> dict[str, Any]:
        own = self._values.copy()
        for group in (self._training, self._distributed, self._tensor_locations):
            own |= group.toDict()
        if clashes := sorted(own.keys() & self._popart.options.keys()):
            raise Refused(f"{clashes} are PopTorch's keys. Use their setters, not _Popart.set.")
        return self._execution_strategy.backendOptions() | self._popart.options | own

    def _shown(self) -> dict[str, Any]:
        return self._values | {name: getattr(self, name) for name in _GROUPS}
