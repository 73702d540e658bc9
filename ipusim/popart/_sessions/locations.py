"""Which tensors leave the chip, and which are sharded over the replicas.

`Options` names whole kinds. What a threshold or an override exempts is then declared on its port,
or in the settings of the op that makes it.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import onnx

from ipusim._graphcore.placement import (
    ReplicatedTensorSharding,
    TensorLocation,
    TensorLocationSettings,
    TensorStorage,
    TileSet,
)
from ipusim._graphcore.session_options import SessionOptions
from ipusim._operators.errors import node_name
from ipusim.ir.graph import Kind, Section
from ipusim.ir.ports import Role
from ipusim.popart import _names
from ipusim.popart._sessions.forward import Forward

_ON_CHIP = TensorLocation()


def _is_off_chip(location: TensorLocation) -> bool:
    return location.storage is TensorStorage.OffChip


def _is_sharded(location: TensorLocation) -> bool:
    return location.replicatedTensorSharding is ReplicatedTensorSharding.On


class Locations:
    """`marked` has the locations that the model gives to results of its nodes."""

    def __init__(
        self, given: SessionOptions, weights: Mapping[str, Any], marked: Mapping[str, Any]
    ) -> None:
        self._overrides = {**marked, **given.tensorLocationSettingsOverride}
        self._weights, self._has_io_tiles = weights, given.numIOTiles > 0
        self._by_kind: dict[str, TensorLocationSettings] = {
            "weights": given.weightTensorLocationSettings,
            "optimizer_state": given.optimizerStateTensorLocationSettings,
            "accumulators": given.accumulatorTensorLocationSettings,
            "activations": given.activationTensorLocationSettings,
        }

    def fields(self, trains: bool, has_phases: bool) -> dict[str, Any]:
        named: list[tuple[str | None, TensorLocation]] = [
            (kind, settings.location) for kind, settings in self._by_kind.items()
        ]
        named += [(self._kind_of(id), location) for id, location in self._overrides.items()]
        offload = [kind for kind, location in named if kind and _is_off_chip(location)]
        sharded = {kind for kind, location in named if kind and _is_sharded(location)}
        return {
            "offload": offload or ("none" if has_phases else ()),
            "shard_weights": "weights" in sharded,
            "shard_optimizer_state": trains and bool(sharded - {"activations"}),
            "shard_accumulators": trains
            and sharded & {"weights", "accumulators"} == {"accumulators"},
        }

    def declare(self, forward: Forward, offloads: Collection[str], shards: bool) -> None:
        """`offloads` and `shards` say which of the `fields` have been taken."""
        program = forward.program
        for x in program.main.inputs:
            port = program.port(x)
            if x.kind is Kind.VARIABLE:
                kind = "optimizer_state" if port.role == Role.OPTIMIZER_STATE else "weights"
                location = self._resolved(x.name, kind, x.size)
                uses_io = self._has_io_tiles and location.loadTileSet is TileSet.IO
                program.ports[x.name] = dataclasses.replace(
                    port,
                    stays_on_chip=kind in offloads and not _is_off_chip(location),
                    stays_whole=shards and not _is_sharded(location),
                    via_io_tiles=kind in offloads and uses_io,
                )
        if "activations" in offloads:
            leaving = {node_name(node) for node in forward.nodes if self._leaves(node, forward)}
            for op in (op for op in program.main.ops if op.origin.node not in leaving):
                if op.settings.section is Section.FORWARD:
                    op.settings = dataclasses.replace(op.settings, stays_on_chip=True)

    def _leaves(self, node: onnx.NodeProto, forward: Forward) -> bool:
        sizes = {
            id: math.prod(forward.specs[id].shape) for id in node.output if id in forward.specs
        }
        return any(_is_off_chip(self._resolved(id, "activations", n)) for id, n in sizes.items())

    def without_effect(self, forward: Forward) -> list[str]:
        known = {*forward.specs, *forward.program.ports}
        return [
            f"the location of {id!r} alone"
            for id in self._overrides
            if id not in known or id.startswith((_names.ACCUMULATOR, _names.GRADIENT))
        ]

    def _kind_of(self, id: str) -> str | None:
        if id.startswith((_names.ACCUMULATOR, _names.GRADIENT)):
            return None
        if id.startswith(_names.OPTIMIZER_STATE):
            return "optimizer_state"
        return "weights" if id in self._weights else "activations"

    def _resolved(self, id: str, kind: str, size: int) -> TensorLocation:
        if id in self._overrides:
            return self._overrides[id]
        settings = self._by_kind[kind]
        location = settings.location
        if _is_off_chip(location) and size < settings.minElementsForOffChip:
            return _ON_CHIP
        if size < settings.minElementsForReplicatedTensorSharding:
            return TensorLocation(location.storage, location.loadTileSet)
        return location
