"""A whole program: its main graph, and how that graph meets the host."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ipusim.ir.errors import Error, suggest
from ipusim.ir.graph import Graph, Op, Shape, Spec

_RETURNS = ("all", "final", "every_n", "sum")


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


@dataclass(eq=False)
class Program:
    """What passes rewrite, the lowering runs and the report costs. It describes one replica."""

    main: Graph
    output_names: list[str] = field(default_factory=list)  # one for each of `main.outputs`
    anchors: dict[str, Anchor] = field(default_factory=dict)  # by output name; else "final"
    replicas: int = 1
    # Inputs and buffers whose host value has a leading replica axis. The rest are broadcast.
    per_replica: set[str] = field(default_factory=set)
    # Variables of which a replica holds one flat shard, with the whole shape that the host sees.
    sharded: dict[str, Shape] = field(default_factory=dict)
    batch_axes: dict[str, int] = field(default_factory=dict)  # of the inputs that hold samples
    batch_is_guessed: bool = False  # so a pass may choose a better axis
    # What each variable is for: "weights", "optimizer_state" or "model_state".
    roles: dict[str, str] = field(default_factory=dict)
    samples: int | None = None  # in one call, over all replicas
    notes: list[str] = field(default_factory=list)  # what passes have to tell the user

    def graphs(self) -> list[Graph]:
        return self.main.graphs()

    def ops(self) -> Iterator[Op]:
        """The ops of every graph."""
        return (op for graph in self.graphs() for op in graph.ops)

    def buffers(self) -> list[Buffer]:
        found = (op.attrs["buffer"] for op in self.ops() if "buffer" in op.attrs)
        return list(dict.fromkeys(found))

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def __str__(self) -> str:
        from ipusim.ir.formats.text import format_program  # the printer needs this module

        return format_program(self)
