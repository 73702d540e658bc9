"""The groups within `Options`: `Training`, `Precision`, `TensorLocations` and the rest."""

import os
from typing import Any, Self

import torch

from ipusim._graphcore.errors import BadValue
from ipusim.poptorch._errors import Refused
from ipusim.poptorch._logging import logger
from ipusim.poptorch._settings import Freezable, Settings, describe, require_type
from ipusim.poptorch.enums import HalfFloatCastingBehavior, MeanReductionStrategy, ReductionType


class _PopartOptions(Freezable):
    """Fields of PopART's `SessionOptions` by name, dotted where they are nested."""

    def __init__(self) -> None:
        self.options: dict[str, Any] = {
            "instrumentWithHardwareCycleCounter": False,
            "rearrangeAnchorsOnHost": False,
        }

    def set(self, key: str, value: Any) -> Self:
        self.checkIsFrozen()
        self.options[key] = value
        return self

    def setEngineOptions(self, engine_options: dict[str, str]) -> Self:
        return self.set("engineOptions", engine_options)

    def setPatterns(self, patterns: dict[str, bool], level: int = 2) -> Self:
        require_type(patterns, dict, "setPatterns")
        require_type(level, int, "The level of setPatterns")
        return self.set("patterns_level", level).set("patterns", patterns)

    def __repr__(self) -> str:
        return describe(self, self.options)


class _WritesToPopart(Settings):
    def __init__(self, popart: _PopartOptions, **defaults: Any) -> None:
        self._popart = popart
        super().__init__(**defaults)

    def _with_popart(self, key: str, value: Any) -> Self:
        self._popart.set(key, value)
        return self


class _JitOptions(Settings):
    def traceModel(self, trace_model: bool) -> Self:
        if trace_model:
            raise BadValue("PopTorch 3.4 has no torch.jit tracing. Remove Jit.traceModel(True).")
        _deprecated("Jit.traceModel", "models are never traced by torch.jit")
        return self


class _PrecisionOptions(_WritesToPopart):
    def enableFloatingPointExceptions(self, enabled: bool) -> Self:
        require_type(enabled, bool, "enableFloatingPointExceptions")
        return self._with_popart("enableFloatingPointChecks", enabled)

    def enableStochasticRounding(self, enabled: bool) -> Self:
        return self._with_popart("enableStochasticRounding", enabled)

    def setPartialsType(self, dtype: torch.dtype) -> Self:
        """The type in which matmuls and convolutions keep their partial sums."""
        if dtype not in (torch.float32, torch.float16):
            raise BadValue(f"setPartialsType takes torch.float or torch.half, not {dtype!r}.")
        name = "half" if dtype == torch.float16 else "float"
        self._popart.set("partialsTypeMatMuls", name)
        return self._with_popart("convolutionOptions", {"partialsType": name})

    def halfFloatCasting(self, half_float_casting: HalfFloatCastingBehavior) -> Self:
        _deprecated("Precision.halfFloatCasting", "types are promoted as in PyTorch")
        return self

    def runningStatisticsAlwaysFloat(self, value: bool) -> Self:
        if not isinstance(value, bool):
            raise BadValue(f"runningStatisticsAlwaysFloat takes True or False, not {value!r}.")
        _deprecated("Precision.runningStatisticsAlwaysFloat", "buffers keep their own types")
        return self


class _TrainingOptions(_WritesToPopart):
    def __init__(self, popart: _PopartOptions) -> None:
        super().__init__(
            popart,
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ReductionType.Mean,
            meanAccumulationAndReplicationReductionStrategy=MeanReductionStrategy.Post,
        )

    def gradientAccumulation(self, gradient_accumulation: int) -> Self:
        """The micro-batches of each replica that go into one update."""
        return self._with(gradient_accumulation=gradient_accumulation)

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> Self:
        """Whether gradients are averaged or summed over micro-batches and replicas."""
        if reduction_type is not ReductionType.Mean and reduction_type is not ReductionType.Sum:
            raise BadValue(
                "accumulationAndReplicationReductionType takes ReductionType.Mean or "
                f"ReductionType.Sum, not {reduction_type!r}."
            )
        return self._with(accumulation_and_replication_reduction_type=reduction_type)

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> Self:
        return self._with(meanAccumulationAndReplicationReductionStrategy=mean_reduction_strategy)

    def setAutomaticLossScaling(self, enabled: bool) -> Self:
        return self._with_popart("automaticLossScalingSettings.enabled", enabled)

    def setConvolutionDithering(self, enabled: bool) -> Self:
        """As in PopTorch, this replaces the convolution options, their partials type included."""
        return self._with_popart("convolutionOptions", {"enableConvDithering": enabled})


class _DistributedOptions(Settings):
    """Which of several processes this is. By default, what Open MPI's variables say."""

    def __init__(self) -> None:
        super().__init__(num_distributed_processes=1, distributed_process_id=0, ipuof_configs={})
        self.setEnvVarNames("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")

    @property
    def processId(self) -> int:
        return self.distributed_process_id

    @property
    def numProcesses(self) -> int:
        return self.num_distributed_processes

    def configureProcessId(self, process_id: int, num_processes: int) -> Self:
        return self._with(
            distributed_process_id=process_id, num_distributed_processes=num_processes
        )

    def disable(self) -> Self:
        return self.configureProcessId(0, 1)

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> Self:
        """Read the two variables now."""
        return self.configureProcessId(
            _integer_variable(var_process_id, 0), _integer_variable(var_num_processes, 1)
        )


class TensorLocationSettings(Settings):
    """Where one kind of tensor is kept. What is not set is left to PopART's defaults."""

    def minElementsForOffChip(self, min_elements: int) -> Self:
        require_type(min_elements, int, "minElementsForOffChip")
        return self._with(minElementsForOffChip=min_elements)

    def minElementsForReplicatedTensorSharding(self, min_elements: int) -> Self:
        require_type(min_elements, int, "minElementsForReplicatedTensorSharding")
        return self._with(minElementsForReplicatedTensorSharding=min_elements)

    def useOnChipStorage(self, use: bool | None = True) -> Self:
        if use is None:
            self.deleteIfExists("onChip")
            return self
        return self._with_flag("onChip", use)

    def useReplicatedTensorSharding(self, use: bool = True) -> Self:
        return self._with_flag("useReplicatedTensorSharding", use)

    def useIOTilesToLoad(self, use: bool = True) -> Self:
        return self._with_flag("useIOTilesToLoad", use)

    def useIOTilesToStore(self, use: bool = True) -> Self:
        return self._with_flag("useIOTilesToStore", use)

    def _with_flag(self, key: str, use: bool) -> Self:
        require_type(use, bool, key)
        return self._with(**{key: int(use)})


class _TensorLocationOptions(Settings):
    def numIOTiles(self, num_tiles: int) -> Self:
        require_type(num_tiles, int, "numIOTiles")
        if num_tiles not in range(32, 193, 2):
            raise Refused(f"numIOTiles takes an even number from 32 to 192, not {num_tiles}.")
        return self._with(numIOTiles=num_tiles)

    def setActivationLocation(self, location: TensorLocationSettings) -> Self:
        return self._with_location("location_activation", location)

    def setWeightLocation(self, location: TensorLocationSettings) -> Self:
        return self._with_location("location_weight", location)

    def setOptimizerLocation(self, location: TensorLocationSettings) -> Self:
        return self._with_location("location_optimizer", location)

    def setAccumulatorLocation(self, location: TensorLocationSettings) -> Self:
        return self._with_location("location_accumulator", location)

    def _with_location(self, key: str, location: TensorLocationSettings) -> Self:
        require_type(location, TensorLocationSettings, key)
        return self._with(**{key: location.toDict()})


def _deprecated(setter: str, reason: str) -> None:
    logger.warning("%s is deprecated and does nothing: %s. Remove the call.", setter, reason)


def _integer_variable(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    try:
        return int(text)
    except ValueError:
        raise BadValue(f"${name} must hold an integer, not {text!r}.") from None
