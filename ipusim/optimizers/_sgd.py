"""Stochastic gradient descent."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp

from ipusim.ir.errors import Error
from ipusim.optimizers._base import Arrays, Hyper, Optimizer, widen
from ipusim.optimizers._values import NON_NEGATIVE, POSITIVE, Range


@dataclasses.dataclass(frozen=True, eq=False)
class SGD(Optimizer):
    """`v = momentum * v + (1 - dampening) * (g + weight_decay * w)`, then `w -= learning_rate * v`.

    With `momentum=None` there is no state. Otherwise `accl1` holds `velocity_scaling * v`; or, if
    `combined`, `accl` holds the part of the next step's scaled velocity that is already known.
    """

    learning_rate: Hyper = 0.1
    momentum: Hyper | None = None
    _: dataclasses.KW_ONLY
    dampening: Hyper = 0.0
    velocity_scaling: Hyper = 1.0
    nesterov: bool = False
    combined: bool = False

    _RANGES: ClassVar[Mapping[str, Range]] = {
        **Optimizer._RANGES,
        "momentum": NON_NEGATIVE,
        "dampening": NON_NEGATIVE,
        "velocity_scaling": POSITIVE,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and self._is_ever_nonzero("dampening"):
            raise Error("Nesterov momentum cannot be dampened. Drop `nesterov` or `dampening`.")
        if self.nesterov and not any("momentum" in given for given in self._tables()):
            raise Error("nesterov=True needs a momentum. Give one, such as momentum=0.9.")

    def _derived_values(self, values: Arrays, step: jax.Array) -> Arrays:
        undamped = 1 - values["dampening"]
        return {
            "plain_rate": -values["learning_rate"] * undamped,
            "into_velocity": values["velocity_scaling"] * undamped,
            "out_of_velocity": 1 / values["velocity_scaling"],
        }

    def _initial_slots(self, weight: jax.Array, values: Arrays) -> Arrays:
        if "momentum" not in values:
            return {}
        if self.combined:
            return {"accl": values["into_velocity"] * values["weight_decay"] * weight}
        return {"accl1": jnp.zeros_like(weight)}

    def _step(
        self, gradient: jax.Array, weight: jax.Array, slots: Arrays, values: Arrays
    ) -> tuple[jax.Array, Arrays]:
        decayed = gradient + values["weight_decay"] * widen(weight)
        if not slots:
            return values["plain_rate"] * decayed, {}

        momentum, into_velocity = values["momentum"], values["into_velocity"]
        if self.combined:
            velocity = slots["accl"] + into_velocity * gradient
        else:
            velocity = momentum * slots["accl1"] + into_velocity * decayed
        direction = velocity * values["out_of_velocity"]
        if self.nesterov:
            direction = decayed + momentum * direction
        change = -values["learning_rate"] * direction

        if not self.combined:
            return change, {"accl1": velocity}
        next_decay = into_velocity * values["weight_decay"] * (widen(weight) + change)
        return change, {"accl": momentum * velocity + next_decay}
