"""AdaGrad, RMSProp and AdaDelta. `accl1` holds squared gradients and `accl3` any momentum."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp

from ipusim.optimizers._base import Arrays, DecayModeOptimizer, Hyper, blend
from ipusim.optimizers._values import FRACTION, NON_NEGATIVE, Range


@dataclasses.dataclass(frozen=True, eq=False)
class _Adaptive(DecayModeOptimizer):
    learning_rate: Hyper = 0.01
    _: dataclasses.KW_ONLY
    momentum: Hyper | None = None
    eps: Hyper = 1e-6

    _RANGES: ClassVar[Mapping[str, Range]] = {
        **DecayModeOptimizer._RANGES,
        "momentum": NON_NEGATIVE,
        "eps": NON_NEGATIVE,
    }

    @abc.abstractmethod
    def _normalise(
        self, gradient: jax.Array, slots: Arrays, values: Arrays
    ) -> tuple[jax.Array, Arrays]:
        """The gradient over its running size, and the next `accl1` and `accl2`."""

    def _initial_slots(self, weight: jax.Array, values: Arrays) -> Arrays:
        fields = ("accl1", "accl3") if "momentum" in values else ("accl1",)
        return {field: jnp.zeros_like(weight) for field in fields}

    def _momentum_holds_rate(self) -> bool:
        return False

    def _step(
        self, gradient: jax.Array, weight: jax.Array, slots: Arrays, values: Arrays
    ) -> tuple[jax.Array, Arrays]:
        gradient = self._decayed("l2", gradient, weight, values)
        direction, following = self._normalise(gradient, slots, values)
        rate = values["learning_rate"]
        if "accl3" in slots:
            if self._momentum_holds_rate():
                direction, rate = rate * direction, jnp.float32(1)
            direction = following["accl3"] = values["momentum"] * slots["accl3"] + direction
        return -rate * self._decayed("decoupled", direction, weight, values), following


@dataclasses.dataclass(frozen=True, eq=False)
class AdaGrad(_Adaptive):
    """Divides the gradient by the root of the sum of all its squares so far."""

    def _normalise(
        self, gradient: jax.Array, slots: Arrays, values: Arrays
    ) -> tuple[jax.Array, Arrays]:
        squares = slots["accl1"] + jnp.square(gradient)
        return gradient / (jnp.sqrt(squares) + values["eps"]), {"accl1": squares}


@dataclasses.dataclass(frozen=True, eq=False)
class RMSProp(_Adaptive):
    """Divides the gradient by its running root mean square, or if `centered` its deviation.

    `tf_variant` follows TensorFlow: the mean square starts at one, `eps` is under the root, and
    the momentum includes the learning rate.
    """

    _: dataclasses.KW_ONLY
    alpha: Hyper = 0.99
    centered: bool = False
    tf_variant: bool = False

    _RANGES: ClassVar[Mapping[str, Range]] = {**_Adaptive._RANGES, "alpha": FRACTION}

    def _initial_slots(self, weight: jax.Array, values: Arrays) -> Arrays:
        slots = super()._initial_slots(weight, values)
        if self.tf_variant:
            slots["accl1"] = jnp.ones_like(weight)
        if self.centered:
            slots["accl2"] = jnp.zeros_like(weight)
        return slots

    def _momentum_holds_rate(self) -> bool:
        return self.tf_variant

    def _normalise(
        self, gradient: jax.Array, slots: Arrays, values: Arrays
    ) -> tuple[jax.Array, Arrays]:
        spread = blend(slots["accl1"], jnp.square(gradient), values["alpha"])
        following = {"accl1": spread}
        if self.centered:
            mean = following["accl2"] = blend(slots["accl2"], gradient, values["alpha"])
            # Rounding can take the variance of a steady gradient below zero.
            spread = jnp.maximum(spread - jnp.square(mean), 0)
        if self.tf_variant:
            return gradient / jnp.sqrt(spread + values["eps"]), following
        return gradient / (jnp.sqrt(spread) + values["eps"]), following


@dataclasses.dataclass(frozen=True, eq=False)
class AdaDelta(_Adaptive):
    """RMSProp scaled by the running root mean square of its own steps, which `accl2` holds."""

    alpha: Hyper = dataclasses.field(default=0.99, kw_only=True)

    _RANGES: ClassVar[Mapping[str, Range]] = {**_Adaptive._RANGES, "alpha": FRACTION}

    def _initial_slots(self, weight: jax.Array, values: Arrays) -> Arrays:
        return super()._initial_slots(weight, values) | {"accl2": jnp.zeros_like(weight)}

    def _normalise(
        self, gradient: jax.Array, slots: Arrays, values: Arrays
    ) -> tuple[jax.Array, Arrays]:
        alpha, eps = values["alpha"], values["eps"]
        squares = blend(slots["accl1"], jnp.square(gradient), alpha)
        direction = gradient * jnp.sqrt(slots["accl2"] + eps) / jnp.sqrt(squares + eps)
        steps = blend(slots["accl2"], jnp.square(direction), alpha)
        return direction, {"accl1": squares, "accl2": steps}
