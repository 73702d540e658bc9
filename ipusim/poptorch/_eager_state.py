"""Moves an optimizer's state between the device and `optimizer.state`, where PyTorch keeps it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ipusim._torch import dtypes
from ipusim.poptorch._training import Training


def _slots(training: Training) -> Iterator[tuple[str, str, str]]:
    """A weight, a key of its state in PyTorch, and the variable that holds that."""
    groups = training.groups
    for each, weights, names in zip(
        groups.optimizers, groups.members, training.state_names, strict=True
    ):
        if getattr(each, "combined", False) or getattr(each, "velocity_scaling", 1) != 1:
            continue  # PyTorch has no such velocity
        keys = ["exp_avg", "exp_avg_sq"]
        if groups.kind is torch.optim.SGD:
            keys = ["momentum_buffer"]
        elif groups.kind is torch.optim.RMSprop:
            keys = ["square_avg", *["grad_avg"] * each.centered, "momentum_buffer"]
        slots = [x for x in (names.accl1, names.accl2, names.accl3) if x is not None]
        for weight in weights if slots else ():
            yield weight, "step", names.step
            yield from ((weight, key, slot[weight]) for key, slot in zip(keys, slots, strict=False))


def from_optimizer(
    optimizer: Any, training: Training, variables: Mapping[str, torch.Tensor]
) -> dict[str, Any]:
    """The values of the device's variables, for what eager steps or a load have left."""
    found = {}
    for weight, key, name in _slots(training):
        state = optimizer.state.get(variables[weight])
        # SGD counts no steps, and needs to know only that this is not the first.
        value = {"step": 1, **state}.get(key) if state else None
        if value is not None:
            found[name] = dtypes.to_array(torch.as_tensor(value), name)
    return found


def to_optimizer(
    optimizer: Any,
    training: Training,
    variables: Mapping[str, torch.Tensor],
    read: Callable[[str], np.ndarray],
) -> None:
    for weight, key, name in _slots(training):
        x, value = variables[weight], dtypes.to_tensor(read(name))
        optimizer.state[x][key] = value.float() if key == "step" else value.to(x.dtype)
