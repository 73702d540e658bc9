"""The tile program: each graph as a routine of steps that read and make storage on the tiles."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ipusim.ir.graph import Op, Origin, Settings, Shape, Tensor
from ipusim.ir.ports import Buffer
from ipusim.lowering.tiles.mapping import Ints, Layout
from ipusim.lowering.tiles.op_plan import OpPlan

Transposes = tuple[tuple[Shape, Shape], ...]  # (shape, permutation), in the order of application


class Place(NamedTuple):
    """A set of tiles, which has a memory and a clock of its own."""

    ipu: int = 0
    tile_set: str = "compute"


@dataclass(eq=False, slots=True)
class Storage:
    """The memory behind a tensor and its views. An input's first reader says where it lies."""

    tensor: Tensor
    origin: Origin
    layout: Layout | None = None
    place: Place | None = None
    # What liveness finds, for the storage that a routine owns: the steps from which and to which
    # it is live, the older storage that it reuses, and how far its blocks are shifted.
    first: int = 0
    last: int = -1
    reuses: Storage | None = None
    shift: int = 0
    is_stash: bool = False
    made_by: Op | None = None  # the innermost op, also for the result of a call or a loop
    returned_from: Storage | None = None  # for a call's result: the same bytes inside the call

    @property
    def root(self) -> Storage:
        return self.reuses or self

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes if self.layout else 0

    def add_to(self, tiles: Ints, sign: int = 1) -> None:
        assert self.layout is not None
        amounts = self.layout.bytes_per_tile
        if self.shift:
            tiles, amounts = tiles[self.shift :], amounts[: -self.shift]
        if sign > 0:
            tiles += amounts
        else:
            tiles -= amounts

    def bytes_on(self, tile: int) -> int:
        if self.layout is None or tile < self.shift:
            return 0
        return int(self.layout.bytes_per_tile[tile - self.shift])


@dataclass(eq=False, slots=True)
class Value:
    """A tensor, as a view of storage."""

    storage: Storage
    view: Layout | None = None  # by default the storage's own layout, after `transposes`
    transposes: Transposes = ()

    @property
    def layout(self) -> Layout | None:
        layout = self.view or self.storage.layout
        if layout is not None:
            for shape, permutation in self.transposes:
                layout = layout.transposed(shape, permutation)
        return layout

    def transposed(self, transposes: Transposes) -> Value:
        return Value(self.storage, self.view, self.transposes + transposes)

    def lay_out(self, layout: Layout) -> None:
        """Give the storage whichever layout makes this view lie in `layout`."""
        for shape, permutation in reversed(self.transposes):
            layout = layout.stored_in_order(shape, permutation)
        self.storage.layout = layout.stored()


class Reuse(NamedTuple):
    """A result that may take an operand's storage, if nothing reads the operand later."""

    new: Storage
    old: Storage
    ordered: bool = False  # by `Op.in_place`, which may also overwrite a caller's argument


@dataclass(eq=False, slots=True)
class Step:
    """An op, or a copy that the layouts or the host make necessary."""

    kind: str
    plan: OpPlan
    place: Place
    origin: Origin
    settings: Settings
    reads: list[Storage] = field(default_factory=list)
    makes: list[Storage] = field(default_factory=list)
    reuses: list[Reuse] = field(default_factory=list)
    op: Op | None = None
    # The clock that the step runs on, if not that of its place.
    clock: Place | None = None
    # The routines that it runs, and how often. A branch that is not timed runs zero times.
    callees: tuple[tuple[Routine, int], ...] = ()
    # Results that its callees make, and so account for until the step ends.
    receives: list[Storage] = field(default_factory=list)
    # For a call that outlining made: what the origins in the shared body, by `id`, stand for here.
    origins: dict[int, Origin] | None = None


def seen_from(caller: Step | None, origin: Origin) -> Origin:
    return caller.origins.get(id(origin), origin) if caller and caller.origins else origin


@dataclass(eq=False)
class Routine:
    """A graph on the tiles. Its code exists once, however many steps run it."""

    name: str
    parameters: list[Value]
    results: list[Value] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    # Liveness: the temporary storage, and the most that it takes on each tile, callees included.
    temporaries: list[Storage] = field(default_factory=list)
    peaks: dict[Place, Ints] = field(default_factory=dict)
    # For each of those places: the temporaries there, and the steps that need memory there.
    temporaries_at: dict[Place, list[Storage]] = field(default_factory=dict)
    steps_at: dict[Place, list[int]] = field(default_factory=dict)
    # The clocks that it runs on, and the buffers off the chip that it touches, callees included.
    clocks: dict[Place, None] = field(default_factory=dict)
    buffers: dict[Buffer, None] = field(default_factory=dict)
    work: int = 0  # cycles of all its steps, as if one clock ran them
