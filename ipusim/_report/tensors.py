"""What each buffer on a tile holds, in its author's words, and why it is there."""

import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ipusim._report import purposes
from ipusim._report.parts import LiveTensor
from ipusim.ir.graph import Kind, Origin, Purpose, Section
from ipusim.ir.ops.exchange import HostLoad, IpuCopy, RemoteLoad, TileCopy, Transfer
from ipusim.ir.transforms.distribute.pipelining.stashes import RESTORE_PREFIX, STASH_PREFIX
from ipusim.ir.transforms.training.autodiff import GRADIENT_PREFIX
from ipusim.ir.transforms.training.main_loops import ACCUMULATOR_PREFIX
from ipusim.lowering.tiles.walk.routine import Routine, Step, Storage, seen_from

_SPOKEN = {GRADIENT_PREFIX: "gradient of ", ACCUMULATOR_PREFIX: "summed gradient of "}


class Naming(NamedTuple):
    name: str
    purpose: str
    origin: Origin


class Tenancy(NamedTuple):
    """The steps for which a buffer holds one tensor. An op that works in place starts the next."""

    storage: Storage
    first: int
    last: int


def resident_naming(storage: Storage, category: str) -> Naming:
    tensor = storage.tensor
    name = tensor.name or _placed("constant", storage.origin)
    return Naming(name, purposes.of_category(category), storage.origin)


def live_tensor(naming: Naming, storage: Storage, category: str, tile: int) -> LiveTensor:
    buffer, (name, purpose, origin) = storage.root, naming
    sizes = buffer.bytes_on(tile), buffer.nbytes
    kind = str(storage.tensor.spec)
    return LiveTensor(
        name, kind, category, str(origin), *sizes, purpose=purpose, module=origin.path
    )


class Lodgers:
    """What is known of a routine's storage, whoever calls it."""

    def __init__(self, routine: Routine, callees: Mapping[Routine, "Lodgers"]) -> None:
        self.routine = routine
        self.read_backwards: set[Storage] = set()
        self.copied_from: dict[Storage, Storage] = {}
        self.sent_from: dict[Storage, Storage] = {}  # by another set of tiles
        self._successors: dict[Storage, list[Storage]] = {}
        for step in routine.steps:
            for storage in step.makes:
                if storage.reuses:
                    self._successors.setdefault(storage.reuses, []).append(storage)
            if step.kind == "rearrange" and step.makes:
                self.copied_from[step.makes[0]] = step.reads[0]
            elif isinstance(step.op, IpuCopy | TileCopy):
                self.sent_from.update(zip(step.makes, step.reads, strict=False))
            if not step.callees and step.settings.section is Section.BACKWARD:
                self.read_backwards.update(step.reads)
            for callee, _ in step.callees:
                inside = callees[callee].read_backwards
                self.read_backwards.update(x for p, x in passed(step, callee) if p in inside)
        self.read_backwards.update(
            source for copy, source in self.copied_from.items() if copy in self.read_backwards
        )

    def tenancies(self, buffer: Storage) -> list[Tenancy]:
        lodgers = [buffer, *self._successors.get(buffer, ())]
        # The zeros and the states of one stash or running sum are all one thing to their reader.
        for storage in lodgers:
            if storage.made_by and storage.tensor.purpose in (Purpose.STASH, Purpose.ACCUMULATOR):
                return [Tenancy(storage, buffer.first, buffer.last)]
        starts = [min(storage.first, buffer.last + 1) for storage in lodgers]
        stops = [*starts[1:], buffer.last + 1]
        spans = zip(lodgers, starts, stops, strict=True)
        return [Tenancy(storage, start, stop - 1) for storage, start, stop in spans if start < stop]


def passed(step: Step, callee: Routine) -> Iterator[tuple[Storage, Storage]]:
    """Each parameter of a callee, with the caller's storage behind it."""
    return zip((value.storage for value in callee.parameters), step.reads, strict=False)


class Run:
    """One run of a routine, in which its parameters have the names of what was passed."""

    def __init__(
        self,
        lodgers: Lodgers,
        given: Mapping[Storage, Naming] | None = None,
        outer: "Run | None" = None,
        step: Step | None = None,
    ) -> None:
        """`given` names the variables. A subgraph's run is a `step` of an `outer` one."""
        self.lodgers, self._known = lodgers, dict(given or {})
        self._outer, self._step = outer, step
        self._arguments = dict(passed(self._step, lodgers.routine)) if self._step else {}
        self._returned = self._results_outside()

    def naming(self, storage: Storage) -> Naming:
        if storage not in self._known:
            self._known[storage] = self._name(storage)
        return self._known[storage]

    def _results_outside(self) -> dict[Storage, Storage]:
        step = self._step
        return {x.returned_from: x for x in step.receives if x.returned_from} if step else {}

    def _name(self, storage: Storage) -> Naming:
        if self._outer and (outside := self._arguments.get(storage) or self._returned.get(storage)):
            return self._outer.naming(outside)
        if source := self.lodgers.copied_from.get(storage):
            name, purpose, origin = self.naming(source)
            if source.tensor.is_constant or source.tensor.purpose is Purpose.STASH:
                return Naming(name, purposes.STASH if storage.is_stash else purpose, origin)
            if not (source.made_by and source.last <= storage.first):  # it is a second copy
                purpose = purposes.PLAN
            return Naming(f"rearranged {name.removeprefix('rearranged ')}", purpose, origin)
        if source := self.lodgers.sent_from.get(storage):
            name, purpose, origin = self.naming(source)
            is_kept = purpose == purposes.ACTIVATION and storage in self.lodgers.read_backwards
            return Naming(f"copy of {name}", purposes.KEPT if is_kept else purpose, origin)
        origin, purpose = seen_from(self._step, storage.origin), self._purpose(storage)
        return Naming(_given_name(storage) or _placed(_made(storage), origin), purpose, origin)

    def _purpose(self, storage: Storage) -> str:
        tensor, op = storage.tensor, storage.made_by
        if storage.is_stash or tensor.name.startswith(RESTORE_PREFIX):
            return purposes.STASH
        if tensor.purpose is Purpose.ACCUMULATOR or tensor.name.startswith(ACCUMULATOR_PREFIX):
            return purposes.ACCUMULATOR
        if tensor.kind is Kind.STREAM or isinstance(op, HostLoad):
            return purposes.INPUT
        if isinstance(op, RemoteLoad):
            return purposes.STREAMED
        if tensor.is_constant:
            return purposes.of_category("constants")
        if (op and op.settings.recomputed) or tensor.purpose is Purpose.RECOMPUTED:
            return purposes.RECOMPUTED
        if op and op.settings.section is not Section.FORWARD:
            is_late = op.settings.section is Section.UPDATE
            return purposes.UPDATE if is_late else purposes.GRADIENT
        return purposes.KEPT if storage in self.lodgers.read_backwards else purposes.ACTIVATION


def _given_name(storage: Storage) -> str:
    name, op = storage.tensor.name, storage.made_by
    if isinstance(op, Transfer) and not op.buffer.scratch:
        return op.buffer.name
    for prefix, words in _SPOKEN.items():
        if name.startswith(prefix):
            return words + name.removeprefix(prefix).removesuffix(".next")
    return "" if name.startswith((STASH_PREFIX, RESTORE_PREFIX)) else name


def _made(storage: Storage) -> str:
    if storage.is_stash:
        return "stash" if str(storage.origin) else "stash of a stage's input"
    if storage.tensor.name.startswith(RESTORE_PREFIX):
        return "restored tensor"
    if storage.tensor.purpose is Purpose.ACCUMULATOR:
        return "running sum"
    if storage.made_by:
        return storage.made_by.title
    return "constant" if storage.tensor.is_constant else "value"


def _placed(what: str, origin: Origin) -> str:
    """As in "matmul in block_3/mlp, layers.py:36"."""
    line = origin.node or (origin.file and f"{os.path.basename(origin.file)}:{origin.line}")
    if origin.module and line:
        return f"{what} in {origin.module}, {line}"
    return f"{what} in {origin.module}" if origin.module else f"{what} at {line}" if line else what
