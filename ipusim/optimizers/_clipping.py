"""Clipping gradients by their norm, in groups."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ipusim.ir.errors import Error
from ipusim.optimizers._injection import marked, unmarked
from ipusim.optimizers._values import POSITIVE, check_number, select_weights


@dataclasses.dataclass(frozen=True)
class ClipNorm:
    """Scales a group's gradients so that their joint L2 norm is at most `max_norm`.

    `weights` holds names, parents of names or glob patterns; `None` is every weight.
    """

    max_norm: float
    weights: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_number("max_norm", unmarked(self.max_norm), POSITIVE)
        object.__setattr__(self, "max_norm", marked(self.max_norm))
        if self.weights is None:
            return
        weights = (self.weights,) if isinstance(self.weights, str) else tuple(self.weights)
        if not weights or not all(isinstance(name, str) for name in weights):
            raise Error(
                f"ClipNorm's weights must be one or more names, not {self.weights!r}. "
                "Leave them out to clip all weights together."
            )
        object.__setattr__(self, "weights", weights)


def resolve_groups(groups: Sequence[ClipNorm], names: Sequence[str]) -> list[list[int]]:
    """The positions in `names` of each group's weights."""
    resolved = []
    taken: set[int] = set()
    for group in groups:
        members = set(range(len(names)) if group.weights is None else ())
        for pattern in group.weights or ():
            members.update(select_weights(pattern, names, "A clipping group"))
        if members & taken:
            raise Error(
                f"Weight {names[min(members & taken)]!r} is in two clipping groups. "
                "Put each weight in one group at most."
            )
        taken |= members
        resolved.append(sorted(members))
    return resolved


def clip_gradients(
    gradients: Sequence[jax.Array], groups: Sequence[Sequence[int]], limits: Sequence[jax.Array]
) -> list[jax.Array]:
    clipped = list(gradients)
    for members, limit in zip(groups, limits, strict=True):
        norm = jnp.sqrt(sum(jnp.sum(jnp.square(gradients[member])) for member in members))
        factor = limit / jnp.maximum(norm, limit)
        for member in members:
            clipped[member] = gradients[member] * factor
    return clipped
