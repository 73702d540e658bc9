"""From a session's options, patterns, device and the hints in its model, to `ipusim.Options`."""

import warnings
from collections.abc import Sequence
from typing import Any

import onnx

from ipusim._graphcore.devices import DeviceInfo, DeviceType
from ipusim._graphcore.errors import popart_exception
from ipusim._graphcore.placement import ExchangeStrategy
from ipusim._graphcore.session_options import (
    RecomputationType,
    ReductionType,
    SessionOptions,
    VirtualGraphMode,
    transform_options,
    warn_of_unused,
)
from ipusim._graphcore.strictness import object_to
from ipusim._operators import protos
from ipusim._operators.errors import describe_node
from ipusim.ir.errors import IpusimWarning
from ipusim.popart import _hints, _names
from ipusim.popart._data_flow import DataFlow
from ipusim.popart._patterns import Patterns
from ipusim.popart._sessions import refusals, transforms
from ipusim.popart._sessions.model import Model

# By the values of PopART's enums.
_OVERLAPS = ("just_in_time", "inner_loop", "all_loops")
_OUT_OF_MEMORY = {DeviceType.Cpu: "ignore", DeviceType.Ipu: "raise", DeviceType.OfflineIpu: "raise"}


def check_factors(given: SessionOptions, device: DeviceInfo, training: bool) -> None:
    replicas = given._local_replicas()
    if min(replicas, given.getAccumulationFactor()) < 1:
        raise popart_exception("replicatedGraphCount and accumulationFactor must be 1 or more.")
    if device.numIpus % replicas:
        raise popart_exception(
            f"The device's {device.numIpus} IPUs must be divisible by the replication factor, "
            f"{replicas}. Ask for a device with a multiple of that."
        )
    if given.enableGradientAccumulation and not training:
        raise popart_exception("Gradient Accumulation only available when training.")
    if given.accumulationFactor > 1 and not given.enableGradientAccumulation:
        raise popart_exception(
            "enableGradientAccumulation is false, but accumulationFactor > 1. Enable it, "
            "or leave the factor at 1."
        )
    if given.accumulationAndReplicationReductionType is ReductionType.NoReduction:
        raise popart_exception("accumulationAndReplicationReductionType is Sum or Mean.")


class Placement:
    """Which of the model's marks count, and how many IPUs and phases they need."""

    def __init__(
        self, nodes: Sequence[onnx.NodeProto], given: SessionOptions, device: DeviceInfo
    ) -> None:
        mode = given.virtualGraphMode
        self.hints = hints = [_hints.hints_of(node) for node in protos.all_nodes(nodes)]
        marked = {each[_hints.IPU] for each in hints if _hints.IPU in each}
        available = device.numIpus // given._local_replicas()
        self._serializes = given.enableSerializedMatmuls
        self._has_policy = given.autoRecomputation is not RecomputationType.NoRecompute
        for problem in refusals.of_placement(given, hints, available):
            object_to(problem)
        self.pipeline = bool(given.enablePipelining)
        is_alone = mode is VirtualGraphMode.Off or available == 1
        if self.pipeline and is_alone and not given.enableExplicitMainLoops:
            raise popart_exception(
                f"Pipelining requires more than 1 IPU (currently {available}) and a "
                f"virtualGraphMode other than Off (currently {mode.name})."
            )
        if not marked and mode is VirtualGraphMode.Manual:
            raise popart_exception(
                "virtualGraphMode is Manual, but no op has a virtual graph. Make the ops inside "
                "`with builder.virtualGraph(n):`, or use VirtualGraphMode.Auto."
            )
        self._by_hand = bool(marked) and mode not in (VirtualGraphMode.Auto, VirtualGraphMode.Off)
        self.ipus = (
            max(marked) + 1 if self._by_hand else available if mode is VirtualGraphMode.Auto else 1
        )
        self.phases = max(given.executionPhaseSettings.phases, 1)
        if self.phases > 1 and mode is not VirtualGraphMode.ExecutionPhases:
            raise popart_exception(
                "Several execution phases need VirtualGraphMode.ExecutionPhases."
            )
        # PopART leaves gaps between phases for its transfers.
        used = sorted({each[_hints.PHASE] for each in hints if _hints.PHASE in each})
        self._phase_numbers = {phase: n for n, phase in enumerate(used)} if self.phases > 1 else {}
        self.phases = len(self._phase_numbers) or self.phases
        self._stages = 1  # IPUs that take the phases in turn
        if self.phases > 1 and not self._by_hand:
            stages = max(given.executionPhaseSettings.stages, 1)
            if not used:
                self.ipus = min(stages, self.phases, available)
            elif stages > available and device.type is not DeviceType.Cpu:
                object_to(f"The phases have {stages} stages, but a replica has {available} IPUs.")
            else:
                self._stages, self.ipus = stages, max(phase % stages for phase in used) + 1

    @property
    def stage_count(self) -> int:
        return len({each[_hints.STAGE] for each in self.hints if _hints.STAGE in each}) or self.ipus

    def check_depth(self, depth: int) -> None:
        """PopART counts the backward pass's stages too. Below the forward's, none can run."""
        if self.stage_count <= depth < (needed := 2 * self.stage_count - 1):
            object_to(f"A pipeline that trains needs {needed} micro-batches here, not {depth}.")

    def train_without_overlap(self, steps: int) -> None:
        """Where every micro-batch updates the weights, overlapping them would read stale ones."""
        if steps < (stages := self.stage_count):
            raise popart_exception(
                f"For pipelining, the depth (batchesPerStep, {steps}) must be at least the number "
                f"of pipeline stages ({stages}). Raise it, or accumulate gradients."
            )
        warnings.warn(
            "Without gradient accumulation the stages of a pipeline take turns, so that each step "
            "sees the last one's weights. Set accumulationFactor to overlap them.",
            IpusimWarning,
            stacklevel=5,
        )
        self.pipeline = False

    def settings_of(self, node: onnx.NodeProto) -> dict[str, Any]:
        hints = _hints.hints_of(node)
        settings = _hints.local_settings(hints)
        if not self._serializes:
            settings.pop("serialize_matmul", None)
        if self.phases > 1 and self._has_policy and settings.get("recompute") == "marked":
            del settings["recompute"]  # with phases, any policy recomputes all that is not kept
        if self._by_hand and _hints.IPU in hints:
            settings["ipu"] = hints[_hints.IPU]
        if self.pipeline and _hints.STAGE in hints:
            settings["stage"] = hints[_hints.STAGE]
        if self.phases > 1 and _hints.PHASE in hints:
            settings["phase"] = self._phase_numbers[hints[_hints.PHASE]]
            if self._stages > 1:
                settings["ipu"] = hints[_hints.PHASE] % self._stages
        return settings

    def require_all_or_none(self, nodes: Sequence[onnx.NodeProto]) -> None:
        placed = [
            (node, self.settings_of(node)) for node in nodes if not any(protos.subgraphs(node))
        ]
        for field, mark in (("ipu", "virtual graph"), ("stage", "pipeline stage")):
            missing = [describe_node(node) for node, settings in placed if field not in settings]
            if 0 < len(missing) < len(placed) and self.phases == 1:
                raise popart_exception(
                    f"Only some ops have a {mark}: either all must, or none. These have none: "
                    f"{', '.join(missing[:5])}."
                )


def option_fields(
    given: SessionOptions,
    patterns: Patterns,
    flow: DataFlow,
    device: DeviceInfo,
    model: Model,
    placement: Placement,
    training: bool,
) -> dict[str, Any]:
    patterns._require_mandatory()
    unused = [
        what
        for hint, what in _hints.WITHOUT_EFFECT.items()
        if any(hint in each for each in placement.hints)
    ]
    if given.virtualGraphSplitRatios and given.virtualGraphMode is not VirtualGraphMode.Auto:
        unused.append("virtualGraphSplitRatios")
    warn_of_unused(given, unused)
    when_full = _OUT_OF_MEMORY.get(device.type, "warn")
    if when_full == "raise" and given.engineOptions.get("debug.allowOutOfMemory") == "true":
        when_full = "warn"
    is_auto = given.virtualGraphMode is VirtualGraphMode.Auto and placement.ipus > 1
    fields: dict[str, Any] = {
        "replicas": given.getGlobalReplicationFactor(),
        "accumulation": given.getAccumulationFactor(),
        "device_iterations": flow.batchesPerStep(),
        "ipus_per_replica": placement.ipus,
        "execution_phases": placement.phases,
        "pipeline": placement.pipeline,
        "stage_cuts": _cuts(given.virtualGraphSplitRatios) if is_auto else (),
        "passes": transforms.custom_passes(given, training),
        "overlap_streams": _overlaps(flow, model),
        "in_place": patterns.InPlace,
        "pattern_switches": {
            own: patterns.isPatternEnabled(name)
            for name, owns in _hints.COUNTERPARTS.items()
            for own in owns
        },
        "when_out_of_memory": when_full,
    }
    for problem in refusals.problems(given, model, bool(fields["overlap_streams"]), training):
        object_to(problem)
    return {**fields, **transform_options(given, training, placement.phases > 1)}


def _cuts(ratios: Sequence[float]) -> list[float]:
    return [sum(ratios[:count]) / sum(ratios) for count in range(1, len(ratios))]


def _overlaps(flow: DataFlow, model: Model) -> dict[str, str]:
    strategies = {id: each.exchangeStrategy() for id, each in model.input_settings.items()}
    strategies |= {_names.OUTPUT + id: flow.art(id).exchangeStrategy() for id in flow.anchors()}
    if ExchangeStrategy.OverlapStep in strategies.values():
        raise popart_exception("ExchangeStrategy.OverlapStep is not supported. Use OverlapLoops.")
    return {
        name: _OVERLAPS[strategy.value] for name, strategy in strategies.items() if strategy.value
    }
