"""Which tensors leave the chip, and which are sharded over the replicas.

`Options` names whole kinds. What a threshold or an override exempts is then declared on its port,
or in the settings of the op that makes it.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ipusim._core.options import Options
from ipusim._graphcore.placement import (
    ReplicatedTensorSharding,
    TensorLocation,
    TensorLocationSettings,
    TensorStorage,
    TileSet,
)
from ipusim._graphcore.session_options import SessionOptions
from ipusim.ir.graph import Kind, Op, Section
from ipusim.ir.ports import Role
from ipusim.ir.program import Program


def _is_off_chip(location: TensorLocation) -> bool:
    return location.storage is TensorStorage.OffChip


def _is_sharded(location: TensorLocation) -> bool:
    return location.replicatedTensorSharding is ReplicatedTensorSharding.On


class Locations:
    """`overrides` has the kind and the location of single tensors, by id."""

    def __init__(
        self, given: SessionOptions, overrides: Mapping[str, tuple[str, TensorLocation]]
    ) -> None:
        self._overrides, self._has_io_tiles = overrides, given.numIOTiles > 0
        self._by_kind: dict[str, TensorLocationSettings] = {
            "weights": given.weightTensorLocationSettings,
            "optimizer_state": given.optimizerStateTensorLocationSettings,
            "accumulators": given.accumulatorTensorLocationSettings,
            "activations": given.activationTensorLocationSettings,
        }

    def fields(self, weights: Mapping[str, int], trains: bool, has_phases: bool) -> dict[str, Any]:
        """`weights` has the size of each."""
        named = [(kind, settings.location) for kind, settings in self._by_kind.items()]
        named += self._overrides.values()
        offload = [kind for kind, location in named if _is_off_chip(location)]
        sharded = {kind for kind, location in named if _is_sharded(location)}
        if not any(_is_sharded(self._resolved(id, "weights", n)) for id, n in weights.items()):
            sharded.discard("weights")
        return {
            "offload": offload or ("none" if has_phases else ()),
            "shard_weights": "weights" in sharded,
            "shard_optimizer_state": trains and bool(sharded - {"activations"}),
            "shard_accumulators": trains and "accumulators" in sharded and "weights" not in sharded,
        }

    def declare(
        self,
        program: Program,
        options: Options,
        own: Mapping[str, Any],
        leaves: Callable[[Op], bool],
    ) -> None:
        """Where the user's `own` fields of `Options` choose, the thresholds do not. `leaves` says
        whether an op's results go off the chip."""
        offloads = () if "offload" in own else options.offload
        shards = options.shard_weights or options.shard_optimizer_state
        shards &= not {"shard_weights", "shard_optimizer_state"}.intersection(own)
        for x in (x for x in program.main.inputs if x.kind is Kind.VARIABLE):
            port = program.port(x)
            kind = "optimizer_state" if port.role == Role.OPTIMIZER_STATE else "weights"
            location = self._resolved(x.name, kind, x.size)
            uses_io = self._has_io_tiles and location.loadTileSet is TileSet.IO
            program.ports[x.name] = dataclasses.replace(
                port,
                stays_on_chip=kind in offloads and not _is_off_chip(location),
                stays_whole=shards and not _is_sharded(location),
                via_io_tiles=kind in offloads and uses_io,
            )
        ports = [(program.port(x), x.shape) for x in program.main.inputs]
        whole = {shape for port, shape in ports if port.role == Role.WEIGHTS and port.stays_whole}
        state = {
            shape
            for port, shape in ports
            if port.role == Role.OPTIMIZER_STATE and not port.stays_whole
        }
        if options.shard_weights and whole & state:
            program.note("Once any weight is sharded, the state of those that are whole stays so.")
        for op in program.main.ops if "activations" in offloads else ():
            if op.settings.section is Section.FORWARD and not leaves(op):
                op.settings = dataclasses.replace(op.settings, stays_on_chip=True)

    def moves_activation(self, size: int, id: str = "") -> bool:
        return _is_off_chip(self._resolved(id, "activations", size))

    def _resolved(self, id: str, kind: str, size: int) -> TensorLocation:
        if id in self._overrides:
            return self._overrides[id][1]
        settings = self._by_kind[kind]
        location = settings.location
        if _is_off_chip(location) and size < settings.minElementsForOffChip:
            return TensorLocation()
        if size < settings.minElementsForReplicatedTensorSharding:
            return TensorLocation(location.storage, location.loadTileSet)
        return location
