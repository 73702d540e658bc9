"""Devices. Every one is emulated: it is a target, a number of IPUs and an attached flag."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, Self

from ipusim._core.runs import stated_target
from ipusim._graphcore.errors import as_popart_errors, popart_exception
from ipusim._graphcore.strictness import object_to
from ipusim._version import __version__
from ipusim.ir.errors import suggest
from ipusim.lowering.tiles import targets
from ipusim.lowering.tiles.targets import Target

SyncPattern = enum.Enum("SyncPattern", "Full SinglePipeline ReplicaAndLadder", start=0)
DeviceConnectionType = enum.Enum("DeviceConnectionType", "Always OnDemand Never", start=0)
DeviceSelectionCriterion = enum.Enum("DeviceSelectionCriterion", "First Random", start=0)
DeviceType = enum.Enum("DeviceType", "IpuModel Cpu Ipu OfflineIpu Sim", start=0)

IPU_VERSIONS = {"ipu1": "gc2", "ipu2": "gc200", "ipu21": "c600"}
_SYNC_PATTERNS = {each.name[0].lower() + each.name[1:]: each for each in SyncPattern}


def syncPatternFromString(name: str) -> SyncPattern:
    if name not in _SYNC_PATTERNS:
        raise popart_exception(
            f"No sync pattern is called {name!r}. {suggest(name, _SYNC_PATTERNS)}"
        )
    return _SYNC_PATTERNS[name]


def syncPatternToString(pattern: SyncPattern) -> str:
    return list(_SYNC_PATTERNS)[SyncPattern(pattern).value]


class DeviceInfo:
    """An emulated device. `target` is what its sessions are planned and reported for."""

    def __init__(
        self,
        type: DeviceType,
        target: Target,
        numIpus: int = 1,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        id: int = 0,
    ) -> None:
        self.type, self.target, self.numIpus = type, target, numIpus
        self.connectionType, self.id = connectionType, id
        self.isAttached = False

    @property
    def tilesPerIPU(self) -> int:
        return self.target.tiles

    tilesPerIpu = tilesPerIPU

    @property
    def version(self) -> str:
        """Of what stands in for the driver."""
        return f"ipusim {__version__}"

    @property
    def ipuVersion(self) -> str:
        return "ipu21" if self.target.fp8 else "ipu1" if self.target.name == "gc2" else "ipu2"

    @property
    def numWorkerContexts(self) -> int:
        return self.target.workers

    @property
    def driverIds(self) -> list[int]:
        return list(range(self.numIpus))

    def attach(self) -> bool:
        if self.type is DeviceType.OfflineIpu:
            raise popart_exception("An offline device only compiles. Use an IPU model to run.")
        self.isAttached = True
        return True

    def tryAttachUntilTimeout(self) -> bool:
        return self.attach()

    def detach(self) -> None:
        self.isAttached = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        return f"DeviceInfo({self.type.name}, {self.numIpus} x {self.target.name})"


class DeviceManager:
    """A request for hardware gets an emulated device of that size."""

    def createCpuDevice(self) -> DeviceInfo:
        return DeviceInfo(DeviceType.Cpu, _target())

    def createIpuModelDevice(self, opts: Mapping[str, Any] | None = None) -> DeviceInfo:
        return _described(DeviceType.IpuModel, opts or {})

    def createSimDevice(self, opts: Mapping[str, Any] | None = None) -> DeviceInfo:
        return _described(DeviceType.Sim, opts or {})

    def createOfflineIPUDevice(self, opts: Mapping[str, Any] | None = None) -> DeviceInfo:
        device = _described(DeviceType.OfflineIpu, opts or {})
        device.connectionType = DeviceConnectionType.Never
        return device

    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo:
        if numIpus < 1:
            raise popart_exception(f"A device has at least one IPU, not {numIpus}.")
        if int(numIpus).bit_count() != 1:
            object_to(f"IPUs come in powers of two, so ask for more than {numIpus}.")
        if connectionType is DeviceConnectionType.Never:
            object_to("A device that never connects is made by createOfflineIPUDevice.")
        target = _target(tiles=tilesPerIpu or 0)
        device = DeviceInfo(DeviceType.Ipu, target, numIpus, connectionType, numIpus - 1)
        device.isAttached = connectionType is DeviceConnectionType.Always
        return device

    tryAcquireAvailableDevice = acquireAvailableDevice

    def acquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> DeviceInfo:
        """An id is the number of IPUs less one, as `enumerateDevices` gives it."""
        return self.acquireAvailableDevice(id + 1, 0, pattern, connectionType)

    tryAcquireDeviceById = acquireDeviceById

    def enumerateDevices(
        self,
        pattern: SyncPattern = SyncPattern.Full,
        numIpus: int = 1,
        deviceType: DeviceType = DeviceType.Ipu,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        tilesPerIPU: int = 0,
    ) -> list[DeviceInfo]:
        return [
            DeviceInfo(deviceType, _target(tiles=tilesPerIPU), numIpus, connectionType, numIpus - 1)
        ]

    def createOfflineIpuFromDeviceInfo(self, deviceInfo: DeviceInfo) -> DeviceInfo:
        never = DeviceConnectionType.Never
        return DeviceInfo(DeviceType.OfflineIpu, deviceInfo.target, deviceInfo.numIpus, never)

    def createOfflineIpuFromSystemString(self, system: str, numIpus: int) -> DeviceInfo:
        """`system` is an `ipuVersion`, or the name of one of ipusim's targets."""
        with as_popart_errors():
            target = _target(system) if system in IPU_VERSIONS else targets.target(system)
        return DeviceInfo(DeviceType.OfflineIpu, target, numIpus, DeviceConnectionType.Never)

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        """An emulated device is always free, so nothing ever waits."""


def _described(kind: DeviceType, opts: Mapping[str, Any]) -> DeviceInfo:
    target = _target(opts.get("ipuVersion", "ipu2"), int(opts.get("tilesPerIPU") or 0))
    return DeviceInfo(kind, target, int(opts.get("numIPUs", 1)))


def _target(version: str = "ipu2", tiles: int = 0) -> Target:
    if version not in IPU_VERSIONS:
        raise popart_exception(f"Unknown ipuVersion {version!r}. {suggest(version, IPU_VERSIONS)}")
    chip = (version == "ipu2" and stated_target()) or targets.target(IPU_VERSIONS[version])
    with as_popart_errors():
        return dataclasses.replace(chip, tiles=tiles) if tiles else chip
