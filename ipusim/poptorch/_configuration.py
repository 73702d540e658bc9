"""PopTorch's options as PopART's `SessionOptions`, which they stand for."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from ipusim._graphcore.placement import (
    ReplicatedTensorSharding,
    TensorLocation,
    TensorLocationSettings,
    TensorStorage,
    TileSet,
)
from ipusim._graphcore.session_options import SessionOptions, warn_of_unused
from ipusim.ir.errors import suggest
from ipusim.poptorch._errors import Error
from ipusim.poptorch.options import Options

_LOCATIONS = {
    "location_weight": "weightTensorLocationSettings",
    "location_optimizer": "optimizerStateTensorLocationSettings",
    "location_accumulator": "accumulatorTensorLocationSettings",
    "location_activation": "activationTensorLocationSettings",
}
_NOT_IN_POPART = ("patterns", "patterns_level", "saveInitializersToFile", "saveONNX")
# PopTorch's own options settle these, and PopART's sessions alone read the rest.
_SETTLED = (
    *("enableReplicatedGraphs", "replicatedGraphCount", "enableGradientAccumulation"),
    *("accumulationFactor", "accumulationAndReplicationReductionType", "virtualGraph"),
    *("enablePipelining", "executionPhaseSettings", "constantWeights", "logDir", "dotChecks"),
    *("disable", "createImplicit", "tensorLocationSettingsOverride", "experimentalSettings"),
    *("enableDistributed", "globalReplica", "enableSerializedMatmuls", "groupNormStrided"),
    *("enableSupportedDataTypeCasting", "enableInplaceAmbiguityChecking"),
    *("rearrangeAnchorsOnHost", "automaticLossScalingSettings"),
)
_OWN_WITHOUT_EFFECT = (
    *("sync_pattern", "log_dir", "max_repeat_logs", "use_model"),
    *("num_distributed_processes", "ipuof_configs"),
)


def session_options(options: Options) -> SessionOptions:
    """It warns once of all that have no effect."""
    given, values = SessionOptions(), options._as_dict()
    defaults = Options()._as_dict()
    unused = options._execution_strategy._without_effect()
    for key, value in options._Popart.options.items():
        if key == "automaticLossScalingSettings.enabled":
            _set(given, key, value)
        elif key in _NOT_IN_POPART or key.startswith(_SETTLED):
            if (key, value) != ("rearrangeAnchorsOnHost", False):  # PopTorch's default
                unused.append(key)
        elif key == "convolutionOptions" and value == {
            "partialsType": values.get("partialsTypeMatMuls")
        }:
            continue  # the one type of partials serves both
        elif key != "updatableNamedBuffers":  # which the executor reads
            _set(given, key, value)
    given.numIOTiles = values.get("numIOTiles", given.numIOTiles)
    has_phases = "phases" in options._execution_strategy._mode
    for key, name in _LOCATIONS.items():
        if key in values or has_phases:
            setattr(given, name, _location(values.get(key, {}), has_phases))
    unused += [key for key in _OWN_WITHOUT_EFFECT if values.get(key) != defaults.get(key)]
    if not options._module_namescope_enabled:
        unused.append("disableModuleNamescope")
    if options._source_location_excludes != Options()._source_location_excludes:
        unused.append("sourceLocationExcludes")
    warn_of_unused(given, unused)
    return given


def _set(given: SessionOptions, key: str, value: Any) -> None:
    *groups, name = key.split(".")
    owner: Any = given
    for group in groups:
        owner = getattr(owner, group, None)
    if not hasattr(owner, name):
        known = [each.name for each in dataclasses.fields(given)]
        raise Error(f"PopART has no option {key!r}. {suggest(key, known)}")
    old = getattr(owner, name)
    setattr(
        owner,
        name,
        type(old)(getattr(value, "value", value)) if isinstance(old, enum.Enum) else value,
    )


def _location(values: Mapping[str, int], has_phases: bool) -> TensorLocationSettings:
    """Under phases, tensors are off the chip unless they are told otherwise."""
    location = TensorLocation(
        storage=TensorStorage(1 - values.get("onChip", not has_phases)),
        loadTileSet=TileSet(values.get("useIOTilesToLoad", 0)),
        storageTileSet=TileSet(values.get("useIOTilesToStore", 0)),
        replicatedTensorSharding=ReplicatedTensorSharding(
            values.get("useReplicatedTensorSharding", 0)
        ),
    )
    return TensorLocationSettings(
        location, **{k: n for k, n in values.items() if k.startswith("min")}
    )
