"""Graphcore's PopART API, on ipusim."""

from ipusim.popart._devices import (
    DeviceConnectionType,
    DeviceInfo,
    DeviceManager,
    DeviceSelectionCriterion,
    DeviceType,
    SyncPattern,
)
from ipusim.popart._exceptions import (
    OutOfMemoryException,
    popart_exception,
    popart_internal_exception,
    popart_runtime_error,
    poplar_application_runtime_error,
    poplar_exception,
    poplar_runtime_error,
    poplibs_exception,
)
from ipusim.popart._placement import (
    CommGroup,
    CommGroupType,
    ReplicatedTensorSharding,
    TensorStorage,
    TileSet,
)
from ipusim.popart._session_options import SessionOptions

__all__ = [
    "CommGroup",
    "CommGroupType",
    "DeviceConnectionType",
    "DeviceInfo",
    "DeviceManager",
    "DeviceSelectionCriterion",
    "DeviceType",
    "OutOfMemoryException",
    "ReplicatedTensorSharding",
    "SessionOptions",
    "SyncPattern",
    "TensorStorage",
    "TileSet",
    "popart_exception",
    "popart_internal_exception",
    "popart_runtime_error",
    "poplar_application_runtime_error",
    "poplar_exception",
    "poplar_runtime_error",
    "poplibs_exception",
]
