"""Where a program meets the host: what each value is for, and how results come back."""

import enum
import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ipusim.ir.errors import Error, suggest
from ipusim.ir.graph import Residence, Shape, Spec

_RETURNS = ("all", "final", "every_n", "sum")


class Role(enum.StrEnum):
    BATCH = enum.auto()
    WEIGHTS = enum.auto()
    CONSTANT = enum.auto()  # a weight that keeps the value that it is first given
    OPTIMIZER_STATE = enum.auto()
    MODEL_STATE = enum.auto()
    SEED = enum.auto()  # together, a program's seeds differ in every run
    CHECK = enum.auto()  # an output by which the host checks a run, and which no IPU computes


@dataclass(frozen=True)
class Port:
    """What a front end declares of a value. It holds wherever passes move the value."""

    role: str | None = None  # a `Role`, or a user's own category
    batch_axis: int | None = None  # the axis that holds samples
    per_replica: bool = False  # its host value has a leading replica axis; else it is broadcast
    shard_of: Shape | None = None  # a replica holds one flat shard of a value of this shape
    stored_as: Shape | None = None  # the program takes the value with its axes in this order
    winograd: bool = field(default=False, kw_only=True)  # and then as Winograd's method needs it
    sharding: tuple[Any, Any] | None = None  # the `Sharding` that the user has given it
    # A value of the shape `whole` is cut by these in turn, and each device gets a part. Each has
    # an axis of the mesh, the axis of the value that it cuts, and how many runs of it are each cut.
    splits: tuple[tuple[str, int, int], ...] = ()
    whole: Shape | None = None
    # It is some rows of another value: that one's name and shape, and their start and stop.
    rows_of: tuple[str, Shape, int, int] | None = None
    stays_on_chip: bool = False  # even if its kind is offloaded
    stays_whole: bool = False  # even if its kind is sharded
    via_io_tiles: bool = False  # if it is offloaded, the IO tiles load and store it

    @property
    def category(self) -> str | None:
        """What a report and `Options.offload` call it, if it is part of the model."""
        if self.role in (Role.BATCH, Role.SEED, Role.CHECK):
            return None
        return "weights" if self.role == Role.CONSTANT else self.role and str(self.role)


@dataclass(frozen=True)
class Buffer:
    """Memory off the tiles, in `slots` entries, which exchange ops reach from any graph.

    A host buffer is a stream: each load or store moves on one slot, and wraps at the end.
    A remote buffer lies in streaming memory, is indexed by its ops and outlives the call.
    The runner passes it the value of its name, so a pass may turn an input into a buffer.
    """

    name: str
    shape: Shape
    dtype: np.dtype
    slots: int = 1
    space: Literal["host", "remote"] = "host"
    # Remote scratch space, such as for activations, starts each call afresh.
    scratch: bool = False

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def residence(self) -> Residence:
        return Residence.HOST if self.space == "host" else Residence.STREAMING

    @property
    def slot_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.name}<{self.slots} x {self.spec}>"


@dataclass(frozen=True)
class Anchor:
    """Which values of a tensor return to the host, when one call makes many.

    "all" gives every micro-batch of every step, "final" the last, "sum" their sum, and
    "every_n" the micro-batches of the last step in every `period`.
    """

    returns: str = "final"
    period: int = 1

    def __post_init__(self) -> None:
        spelling = str(self.returns).lower().replace("everyn", "every_n")
        if spelling not in _RETURNS:
            raise Error(f"Unknown anchor type {self.returns!r}. {suggest(spelling, _RETURNS)}")
        object.__setattr__(self, "returns", spelling)
        if not isinstance(self.period, int) or self.period < 1:
            raise Error(f"An anchor's period is a positive integer, not {self.period!r}.")
        if self.period != 1 and spelling != "every_n":
            raise Error(f'Only an "every_n" anchor has a period; {spelling!r} was given one.')
