"""The chip that a program is being traced for."""

import jax

from ipusim._core import runs
from ipusim.lowering.tiles import targets
from ipusim.lowering.tiles.targets import Target


def current() -> Target:
    jax.devices()  # The flags reach the target as the backends start.
    run = runs.current()
    return run.target if run else runs.stated_target() or targets.target("gc200")


def spread(count: int, first: int = 0) -> tuple[int, ...]:
    """A tile for each of `count` entries, which share tiles once there are no more."""
    tiles = current().tiles
    return tuple((first + index) % tiles for index in range(count))
