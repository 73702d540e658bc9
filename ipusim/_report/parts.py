"""The rows of a report's tables."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from ipusim._report.purposes import UNKNOWN, of_category
from ipusim.ir.graph import Origin


class _Extended(tuple[Any, ...]):
    """A row whose further fields are keywords and not items, so that it still unpacks as it did."""

    def __new__(cls, *items: Any, **named: Any) -> Self:
        further = {name: named.pop(name, getattr(cls, name)) for name in cls.__annotations__}
        row = super().__new__(cls, *items, **named)  # type: ignore[arg-type]
        vars(row).update(further)
        return row

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, other) is True and vars(self) == getattr(
            other, "__dict__", vars(self)
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def _asdict(self) -> dict[str, Any]:
        return super()._asdict() | vars(self)  # type: ignore[misc]

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._asdict() | changes)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._asdict().items())
        return f"{type(self).__name__}({fields})"


class MemoryUse(NamedTuple):
    """The bytes of one category, such as "weights", "exchange_code" or "temporary"."""

    category: str
    on_fullest_tile: int
    most_on_a_tile: int
    total: int


class _Tensor(NamedTuple):
    name: str
    type: str
    category: str
    source: str
    tile_bytes: int  # on that tile
    bytes: int


class LiveTensor(_Extended, _Tensor):  # type: ignore[misc]
    """A tensor that lies, for a while or always, on the fullest tile of its IPU."""

    purpose: str = ""  # such as "kept for the backward pass"; docs/reports.md lists them
    module: str = ""


class Lifetime(NamedTuple):
    """The first and the last of `Report.steps` at which one of `IpuReport.tensors` is live."""

    tensor: int
    first: int
    last: int


@dataclass(frozen=True, repr=False)
class IpuReport:
    """One IPU of a replica. Its IO tiles, if it has any, are the last."""

    index: int
    tile_bytes: tuple[int, ...]  # each tile at its own peak
    always_live_bytes: tuple[int, ...]
    fullest_tile: int
    peak_step: int  # a position in `Report.steps`
    peak_op: str
    memory: tuple[MemoryUse, ...]
    live_tensors: tuple[LiveTensor, ...]  # the largest, largest first
    stash_bytes: int
    busy_cycles: int  # of its compute tiles
    tensors: tuple[LiveTensor, ...] = ()  # all that ever lie on the fullest tile
    lifetimes: tuple[Lifetime, ...] = ()

    @property
    def peak_tile_bytes(self) -> int:
        return max(self.tile_bytes)

    def known_tensors(self) -> tuple[tuple[LiveTensor, ...], tuple[Lifetime, ...]]:
        """`tensors` and `lifetimes`. A file that has neither knows the largest at its peak."""
        if self.lifetimes:
            return self.tensors, self.lifetimes
        kept = [x._replace(purpose=UNKNOWN) for x in self.live_tensors if x.category == "temporary"]
        peak = self.peak_step
        return tuple(kept), tuple(Lifetime(n, peak, peak) for n in range(len(kept)))

    @property
    def overheads(self) -> list[LiveTensor]:
        """What is always on the fullest tile and is not among `tensors`: code and gaps."""
        listed = {tensor.category for tensor in self.tensors} | {"temporary"}
        return [
            LiveTensor(name.replace("_", " "), "", name, "", here, total, purpose=of_category(name))
            for name, here, _, total in self.memory
            if here and name not in listed
        ]

    def __repr__(self) -> str:
        return f"<IPU {self.index}: {self.peak_tile_bytes:,} bytes on tile {self.fullest_tile}>"


class _Cost(NamedTuple):
    kind: str
    file: str
    line: int
    module: str
    node: str
    section: str
    ipu: int
    runs: int
    compute_cycles: int
    exchange_cycles: int
    sync_cycles: int
    busy_cycles: int
    flops: int
    rough: bool


class OpCost(_Extended, _Cost):  # type: ignore[misc]
    """All the ops of one kind and shape that came from one place in the user's program.

    Compute, exchange and sync count the runs that the whole program waits for, so they add up to
    the report's. `busy_cycles` also counts runs that overlap with work on other tiles.
    """

    shapes: str = ""
    peak_share: float = 0.0  # its rate while it runs, over the chip's best in float16
    tiles: int = 0
    exchange_bytes: int = 0  # of all runs: over links or off the chip, or else between tiles
    plan: str = ""
    limit: str = ""  # what most of its time goes to

    @property
    def cycles(self) -> int:
        return self.compute_cycles + self.exchange_cycles + self.sync_cycles

    @property
    def source(self) -> str:
        return str(Origin(self.file, self.line, self.module, self.node))


class StepRow(NamedTuple):
    """A step of the program, followed by those inside it. A loop shows its first trip.

    Times are in cycles and include host transfers.
    """

    kind: str
    source: str
    depth: int
    ipu: int
    tile_set: str
    start: int
    cycles: int
    live_bytes: int  # on the fullest tile of its IPU


class Span(NamedTuple):
    """A stretch of the timeline in which a set of tiles works on one stage or section."""

    ipu: int
    tile_set: str
    label: str
    start: int
    cycles: int


class StageCost(NamedTuple):
    """The work of one pipeline stage, over all micro-batches."""

    stage: int
    ipu: int
    cycles: int


class MeshAxis(NamedTuple):
    """An axis along which replicas lie, and the links that its collectives use."""

    name: str
    size: int
    stride: int  # how many IPUs apart its neighbours are
    links: str  # "IPU-Links" within a rack, or "gateways" between racks


class AxisTime(NamedTuple):
    """The collectives along one axis of the mesh, or along several at once."""

    axis: str
    cycles: int
    link_bytes: int


class Candidate(NamedTuple):
    """What a search learnt of one set of options, which are spelt as a user would give them."""

    options: str
    seconds: float
    samples_per_second: float | None
    tile_bytes: int
    verdict: str
    fits: bool
    ipus: int


class _Change(NamedTuple):
    changes: dict[str, Any]
    fits: bool
    peak_tile_bytes: int
    seconds: float


class Fix(_Change):
    """A change of options, and what the report would then say. `options` has all of them."""

    options: Any = None

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.changes.items())
