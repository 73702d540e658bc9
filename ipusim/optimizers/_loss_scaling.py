"""Loss scaling, as pure functions of a float32 state.

A training step multiplies the loss by `scale(state)`, shows the scaled gradients to `update`, and
hands the optimizer those gradients divided by the scale, unless `update` says to skip the step.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipusim.ir.errors import Error
from ipusim.optimizers._values import FRACTION, POSITIVE, check_number

_LARGEST_HALF = float(np.finfo(np.float16).max)


class FixedScaleState(NamedTuple):
    scale: jax.Array


class AutomaticScaleState(NamedTuple):
    scale: jax.Array
    steps: jax.Array  # since the scale was last reviewed
    upper_share: jax.Array  # of gradient elements in the upper bin, summed over those steps


@dataclasses.dataclass(frozen=True)
class FixedLossScaling:
    """One scale for every step. No step is ever skipped."""

    value: float = 1.0

    def __post_init__(self) -> None:
        check_number("loss_scaling", self.value, POSITIVE)

    @property
    def structure(self) -> str:
        """What a replacement must keep."""
        return "fixed loss scaling"

    def init(self) -> FixedScaleState:
        return FixedScaleState(jnp.float32(self.value))

    def scale(self, state: FixedScaleState) -> jax.Array:
        return state.scale

    def update(self, state: FixedScaleState, scaled_grads: Any) -> tuple[FixedScaleState, bool]:
        return state, True

    def adopt(self, state: FixedScaleState) -> FixedScaleState:
        return self.init()


@dataclasses.dataclass(frozen=True)
class AutomaticLossScaling:
    """Keeps the largest scaled gradients just below float16's overflow.

    Gradient elements fall into two bins, split at `bin_edge` times the largest float16. Every
    `period` steps the scale halves if more than `threshold` of them were in the upper bin, and
    doubles otherwise. A gradient that is not finite halves it at once, and that step is skipped.
    """

    initial: float = 1.0
    _: dataclasses.KW_ONLY
    bin_edge: float = 0.125
    threshold: float = 1e-7
    period: int = 1
    min_scale: float = 2.0**-14
    max_scale: float = 2.0**15  # the largest power of two that can seed a float16 backward pass

    def __post_init__(self) -> None:
        for name in ("initial", "min_scale", "max_scale"):
            check_number(name, getattr(self, name), POSITIVE)
        for name in ("bin_edge", "threshold"):
            check_number(name, getattr(self, name), FRACTION)
        if not isinstance(self.period, int | np.integer) or self.period < 1:
            raise Error(f"period must be a whole number of steps, 1 or more, not {self.period!r}.")
        if not self.min_scale <= self.initial <= self.max_scale:
            raise Error(
                f"The initial loss scale {self.initial} lies outside min_scale={self.min_scale} "
                f"to max_scale={self.max_scale}. Change it or widen the bounds."
            )

    @property
    def structure(self) -> str:
        """What a replacement must keep."""
        rule = (self.bin_edge, self.threshold, self.period, self.min_scale, self.max_scale)
        return f"automatic loss scaling {rule}"

    def init(self) -> AutomaticScaleState:
        return AutomaticScaleState(jnp.float32(self.initial), jnp.float32(0), jnp.float32(0))

    def scale(self, state: AutomaticScaleState) -> jax.Array:
        return state.scale

    def update(
        self, state: AutomaticScaleState, scaled_grads: Any
    ) -> tuple[AutomaticScaleState, jax.Array]:
        """The next state, and whether these gradients are finite and may be applied."""
        gradients = jax.tree.leaves(scaled_grads)
        edge = np.float32(self.bin_edge * _LARGEST_HALF)
        finite, upper = jnp.bool_(True), jnp.float32(0)
        for gradient in gradients:
            finite &= jnp.all(jnp.isfinite(gradient))
            upper += jnp.sum(jnp.abs(gradient) >= edge, dtype=jnp.float32)
        elements = max(1, sum(np.size(gradient) for gradient in gradients))

        steps = state.steps + 1
        upper_share = state.upper_share + upper / float(elements)
        review = ~finite | (steps >= self.period)
        too_large = ~finite | (upper_share > self.threshold * steps)
        reviewed = jnp.where(too_large, state.scale / 2, state.scale * 2)
        reviewed = jnp.clip(reviewed, self.min_scale, self.max_scale)
        following = AutomaticScaleState(
            scale=jnp.where(review, reviewed, state.scale),
            steps=jnp.where(review, 0, steps),
            upper_share=jnp.where(review, 0, upper_share),
        )
        return following, finite

    def adopt(self, state: AutomaticScaleState) -> AutomaticScaleState:
        """A replacement optimizer goes on from the scale that has been found."""
        return state


LossScaling = FixedLossScaling | AutomaticLossScaling


def as_loss_scaling(setting: Any) -> LossScaling | None:
    if setting is None or isinstance(setting, LossScaling):
        return setting
    if isinstance(setting, str):
        if setting != "auto":
            raise Error(f'loss_scaling must be a number or "auto", not {setting!r}.')
        return AutomaticLossScaling()
    return FixedLossScaling(setting)
