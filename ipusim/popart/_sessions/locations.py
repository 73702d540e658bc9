"""The locations of a model's tensors, some of which it or its options name by id."""

import math
from collections.abc import Mapping
from typing import Any

from ipusim._core.options import Options
from ipusim._graphcore.locations import Locations
from ipusim._graphcore.session_options import SessionOptions, warn_of_unused
from ipusim._operators.errors import node_name
from ipusim.popart import _hints, _names
from ipusim.popart._sessions.forward import Forward
from ipusim.popart._sessions.model import Model


class ModelLocations(Locations):
    def __init__(self, given: SessionOptions, model: Model) -> None:
        marked = _hints.marked_locations(model.proto.graph.node)
        self._named = {**marked, **given.tensorLocationSettingsOverride}
        kinds = {id: _kind_of(id, model) for id in self._named}
        super().__init__(given, {id: (kind, self._named[id]) for id, kind in kinds.items() if kind})

    def declare_in(self, forward: Forward, options: Options, own: Mapping[str, Any]) -> None:
        leaving = {
            node_name(node)
            for node in forward.nodes
            for id in node.output
            if id in forward.specs and self.moves_activation(math.prod(forward.specs[id].shape), id)
        }
        self.declare(forward.program, options, own, lambda op: op.origin.node in leaving)
        known = self._overrides.keys() & {*forward.specs, *forward.program.ports}
        unused = [f"the location of {id!r} alone" for id in self._named if id not in known]
        warn_of_unused(SessionOptions(), unused)


def _kind_of(id: str, model: Model) -> str | None:
    if id.startswith((_names.ACCUMULATOR, _names.GRADIENT)):
        return None
    if id.startswith(_names.OPTIMIZER_STATE):
        return "optimizer_state"
    return "weights" if id in model.weights else "activations"
