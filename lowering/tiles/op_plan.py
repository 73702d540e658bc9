"""What a planner is asked for, and what it says about one op."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ipusim.lowering.tiles.mapping import Ints, Layout

# An array with one entry a tile, or one number that holds for every tile.
PerTile = Ints | int


class KernelCode(NamedTuple):
    """Always live, once on each tile that runs it, however many ops use it."""

    name: str
    nbytes: int
    tiles: int


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The user's options that steer the planners."""

    partials: str = "float32"
    available_memory_proportion: float = 0.6
    input_layout: str = "planned"
    as_written: bool = False  # no op is costed as a cheaper one that gives the same
    outline: bool = True  # any ops with one plan share their code, as products always do


@dataclass(frozen=True, kw_only=True, eq=False)
class OpPlan:
    """The cost of one run of an op. Plans are cached and shared, so never write to their arrays."""

    # Each phase lasts as long as its slowest tile.
    compute_cycles: int = 0
    exchange_cycles: int = 0
    sync_cycles: int = 0
    flops: int = 0
    rough: bool = False
    unmodelled: bool = False  # nothing is known of its work, so the cycles are a mere floor

    # Live only while the op runs, on top of its inputs and outputs.
    temporary_bytes: PerTile = 0
    interleaved_bytes: int = 0  # the part of them that has to lie in interleaved memory
    # Always live, once for each place in the program where the op stands.
    code_bytes: PerTile = 0
    vertex_state_bytes: PerTile = 0
    exchange_code_bytes: PerTile = 0
    # Ops with this same plan call one function, so vertex state and exchange code exist once.
    shares_code: bool = False
    kernels: tuple[KernelCode, ...] = ()

    # The layout in which the op wants each input. None, or a missing entry, takes any. The cycles
    # above assume that wishes are met: `plan_rearrangement` prices an input that is elsewhere.
    input_layouts: tuple[Layout | None, ...] = ()
    output_layouts: tuple[Layout, ...] = ()
    # The output is a view of the first input's storage, and takes no memory of its own.
    is_view: bool = False

    # Bytes that leave or enter this IPU. Link and streaming time is part of `exchange_cycles`;
    # host time is not.
    link_bytes: int = 0
    streaming_bytes: int = 0
    host_bytes: int = 0
    host_seconds: float = 0.0

    # The planner's own plan, where it has one that can be executed.
    detail: object = None

    @property
    def cycles(self) -> int:
        return self.compute_cycles + self.exchange_cycles + self.sync_cycles

    def replace(self, **changes: Any) -> "OpPlan":
        return dataclasses.replace(self, **changes)

    def then(self, later: "OpPlan") -> "OpPlan":
        """This plan followed by another: its inputs, the other's outputs, the costs of both."""
        return self.replace(
            **{name: getattr(self, name) + getattr(later, name) for name in _ADDITIVE},
            temporary_bytes=np.maximum(self.temporary_bytes, later.temporary_bytes),
            kernels=tuple(dict.fromkeys(self.kernels + later.kernels)),
            rough=self.rough or later.rough,
            unmodelled=self.unmodelled or later.unmodelled,
            output_layouts=later.output_layouts or self.output_layouts,
            is_view=False,
        )

    def repeated(self, times: int) -> "OpPlan":
        """This plan as the body of a loop, which takes more time but no more memory."""
        return self.replace(**{name: getattr(self, name) * times for name in _PER_RUN})


_PER_RUN = (
    "compute_cycles",
    "exchange_cycles",
    "sync_cycles",
    "flops",
    "link_bytes",
    "streaming_bytes",
    "host_bytes",
    "host_seconds",
)
_ADDITIVE = (*_PER_RUN, "code_bytes", "vertex_state_bytes", "exchange_code_bytes")
