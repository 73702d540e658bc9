"""Hyper-parameters that the caller keeps, and gives to a new optimizer at every step."""

import dataclasses
import traceback
from typing import Any

import jax
import optax

from ipusim.lowering.xla.compat import is_tracer


@dataclasses.dataclass(frozen=True, eq=False)
class Injected:
    """This step's value. As with a schedule, the optimizer's state holds no copy of it."""

    value: jax.Array

    def __call__(self, step: jax.Array) -> jax.Array:
        return self.value


def marked(value: Any) -> Any:
    """`value`, as an `Injected` if it is traced or comes from `optax.inject_hyperparams`."""
    if is_tracer(value) or (isinstance(value, jax.Array) and _called_by_optax()):
        return Injected(value)
    return value


def unmarked(value: Any) -> Any:
    return value.value if isinstance(value, Injected) else value


def _called_by_optax() -> bool:
    # Only the caller tells Optax's arrays from a user's, which belong in the state.
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return optax.inject_hyperparams.__module__ in modules
