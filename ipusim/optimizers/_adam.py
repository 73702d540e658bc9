"""Adam and its relatives. `accl1` is the first moment and `accl2` the second."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp

from ipusim.optimizers._base import Arrays, DecayModeOptimizer, Hyper, blend, widen
from ipusim.optimizers._values import BELOW_ONE, NON_NEGATIVE, Range


@dataclasses.dataclass(frozen=True, eq=False)
class _Moments(DecayModeOptimizer):
    learning_rate: Hyper = 0.1
    _: dataclasses.KW_ONLY
    beta1: Hyper = 0.9
    beta2: Hyper = 0.999
    eps: Hyper = 1e-6
    bias_correction: bool = True

    _RANGES: ClassVar[Mapping[str, Range]] = {
        **DecayModeOptimizer._RANGES,
        "beta1": BELOW_ONE,
        "beta2": BELOW_ONE,
        "eps": NON_NEGATIVE,
    }

    def _derived_values(self, values: Arrays, step: jax.Array) -> Arrays:
        if not self.bias_correction:
            return {"unbias1": jnp.float32(1), "unbias2": jnp.float32(1)}
        count = (step + 1).astype(jnp.float32)
        return {
            "unbias1": 1 / (1 - values["beta1"] ** count),
            "unbias2": 1 / (1 - values["beta2"] ** count),
        }

    def _initial_slots(self, weight: jax.Array, values: Arrays) -> Arrays:
        return {"accl1": jnp.zeros_like(weight), "accl2": jnp.zeros_like(weight)}

    def _step(
        self, gradient: jax.Array, weight: jax.Array, slots: Arrays, values: Arrays
    ) -> tuple[jax.Array, Arrays]:
        gradient = self._decayed("l2", gradient, weight, values)
        first = blend(slots["accl1"], gradient, values["beta1"])
        second, magnitude = self._second_moment(slots["accl2"], gradient, values)
        direction = first * values["unbias1"] / (magnitude + values["eps"])
        direction = self._decayed("decoupled", direction, weight, values)
        change = -self._rate(direction, weight, values) * direction
        return change, {"accl1": first, "accl2": second}

    def _second_moment(
        self, previous: jax.Array, gradient: jax.Array, values: Arrays
    ) -> tuple[jax.Array, jax.Array]:
        """The moment to store, and the size of gradient that it stands for."""
        second = blend(previous, jnp.square(gradient), values["beta2"])
        return second, jnp.sqrt(second * values["unbias2"])

    def _rate(self, direction: jax.Array, weight: jax.Array, values: Arrays) -> jax.Array:
        return values["learning_rate"]


@dataclasses.dataclass(frozen=True, eq=False)
class Adam(_Moments):
    """Adam, with any weight decay added to the gradient."""

    weight_decay_mode: str = dataclasses.field(default="l2", kw_only=True)


@dataclasses.dataclass(frozen=True, eq=False)
class AdamW(_Moments):
    """Adam with decoupled weight decay, which is PopART's default."""


@dataclasses.dataclass(frozen=True, eq=False)
class AdaMax(_Moments):
    """Adam with a decaying maximum of the gradient's size in place of the second moment."""

    def _second_moment(
        self, previous: jax.Array, gradient: jax.Array, values: Arrays
    ) -> tuple[jax.Array, jax.Array]:
        largest = jnp.maximum(values["beta2"] * previous, jnp.abs(gradient))
        return largest, largest


@dataclasses.dataclass(frozen=True, eq=False)
class LAMB(_Moments):
    """AdamW with each weight's step scaled by `min(|w|, max_weight_norm) / |step|`."""

    max_weight_norm: Hyper = dataclasses.field(default=10.0, kw_only=True)

    _RANGES: ClassVar[Mapping[str, Range]] = {**_Moments._RANGES, "max_weight_norm": NON_NEGATIVE}

    def _reads_weights(self) -> bool:
        return True

    def _rate(self, direction: jax.Array, weight: jax.Array, values: Arrays) -> jax.Array:
        weight_norm = jnp.minimum(_norm(widen(weight)), values["max_weight_norm"])
        direction_norm = _norm(direction)
        usable = (weight_norm > 0) & (direction_norm > 0)
        trust = jnp.where(usable, weight_norm, 1) / jnp.where(usable, direction_norm, 1)
        return values["learning_rate"] * trust


def _norm(array: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(jnp.square(array)))
