"""Keeps an optimizer on the host in step with its numbers and its state on the device."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ipusim._core.runner import Runner
from ipusim._torch import dtypes
from ipusim.poptorch import optim
from ipusim.poptorch._errors import Error
from ipusim.poptorch._training import Training

_LOSS_SCALE, _STORED_LOSS_SCALE = "lossScaling_scale", "lossScaling_FLOAT"


class OptimizerState:
    """Any optimizer brings what eager steps have left in its `state`. One of `torch.optim` gets
    the device's back there, and one of `poptorch.optim` as its `ipu_state`.

    Attributes:
        has_stepped: Whether the device has made an update.
    """

    def __init__(
        self,
        optimizer: Any,
        training: Training,
        runner: Runner,
        variables: Mapping[str, torch.Tensor],
    ) -> None:
        self._optimizer, self._training, self._runner = optimizer, training, runner
        self._variables = variables
        self._is_on_device = self.has_stepped = False
        self._hooks: list[Any] = []  # on an optimizer of `torch.optim`

    def start(self) -> None:
        """Give the device its first state, once it has the weights."""
        if not self._is_on_device:
            weights = {name: self._runner.read(name) for name in self._training.weights}
            self._write(self._training.first_values(weights))
            self._is_on_device = True
            self.adopt(self._optimizer)

    def adopt(self, optimizer: Any) -> None:
        """Take an optimizer's numbers, and any state that has been loaded into it."""
        self._take_numbers(optimizer)
        if optimizer is not self._optimizer:
            self.release()
        self._optimizer = optimizer
        if not self._is_on_device:
            return
        if isinstance(optimizer, optim.Optimizer):
            if not optimizer._read_state:
                self._take_eager(optimizer)
            optimizer._read_state = self._as_stored
            self.take_loaded()
        elif not self._hooks:
            self._take_eager(optimizer)
            self._hooks = [
                optimizer.register_state_dict_pre_hook(self._give_eager),
                optimizer.register_load_state_dict_post_hook(self._take_eager),
            ]

    def release(self) -> None:
        """Leave the state with the optimizer, for its `state_dict` and for a later compilation."""
        optimizer = self._optimizer
        if isinstance(optimizer, optim.Optimizer) and optimizer._read_state:
            optimizer._hold(optimizer._current_state())
            optimizer._read_state = None
        if self._hooks:
            self._give_eager(optimizer)
        while self._hooks:
            self._hooks.pop().remove()

    def _take_numbers(self, optimizer: Any) -> None:
        before = self._training.velocity_scales()
        changed = self._training.adopt(optimizer)
        if self._is_on_device:
            self._write(changed)
            self._rescale(before)

    def _rescale(self, old: Mapping[str, float]) -> None:
        """Bring velocities from their `old` scales to the present ones."""
        for name, scale in self._training.velocity_scales().items():
            if (factor := np.float32(scale) / np.float32(old.get(name, scale))) != 1:
                self._write({name: self._runner.read(name) * factor})

    def _write(self, values: Mapping[str, Any]) -> None:
        for name, x in values.items():
            shape, dtype = self._runner.variables[name]
            self._runner.write(name, np.asarray(x, dtype).reshape(shape))

    # As `ipu_state` and `ipu_param`

    def take_loaded(self) -> None:
        optimizer, training = self._optimizer, self._training
        if not getattr(optimizer, "_has_new_state", False):
            return
        names, (state, values) = training.stored_names, optimizer._held_state
        if missing := sorted(names.keys() - state.keys()):
            raise Error(f"The optimizer's loaded state lacks {missing[0]}: it is another model's.")
        self._take_numbers(optimizer)
        self._write({names[key]: dtypes.to_array(state[key], key) for key in names})
        self._rescale(training.velocity_scales(values))
        if training.scales_automatically and _STORED_LOSS_SCALE in values:
            self._write({_LOSS_SCALE: float(values[_STORED_LOSS_SCALE])})
        optimizer._has_new_state = False

    def _as_stored(self) -> optim.DeviceState:
        names, read = self._training.stored_names, self._runner.read
        values = self._training.parameters() | {_STORED_LOSS_SCALE: float(read(_LOSS_SCALE))}
        state = {key: dtypes.to_tensor(read(name)) for key, name in names.items()}
        return state, {key: torch.tensor(float(x)) for key, x in values.items()}

    # As PyTorch's `state`

    def _take_eager(self, optimizer: Any) -> None:
        scales = self._training.velocity_scales()
        for x, key, name in self._eager_slots():
            state = optimizer.state.get(x)
            # SGD counts no steps, and needs to know only that this is not the first.
            value = {"step": 1, **state}.get(key) if state else None
            if value is not None:
                array = dtypes.to_array(torch.as_tensor(value), name)
                self._write({name: array * np.float32(scales.get(name, 1))})

    def _give_eager(self, optimizer: Any) -> None:
        if not self.has_stepped:
            return
        scales = self._training.velocity_scales()
        for x, key, name in self._eager_slots():
            value = dtypes.to_tensor(self._runner.read(name)).float() / scales.get(name, 1)
            optimizer.state[x][key] = value if key == "step" else value.to(x.dtype)

    def _eager_slots(self) -> Iterator[tuple[torch.Tensor, str, str]]:
        """A weight, a key of its state in PyTorch, and the variable that holds that."""
        groups = self._training.groups
        for each, weights, names in zip(
            groups.optimizers, groups.members, self._training.state_names, strict=True
        ):
            keys = ["exp_avg", "exp_avg_sq"]
            if groups.kind is torch.optim.SGD:
                keys = ["momentum_buffer"]
            elif groups.kind is torch.optim.RMSprop:
                keys = ["square_avg", *["grad_avg"] * each.centered, "momentum_buffer"]
            slots = [x for x in (names.accl1, names.accl2, names.accl3) if x is not None]
            for weight in weights if slots else ():
                x = self._variables[weight]
                yield x, "step", names.step
                yield from ((x, key, slot[weight]) for key, slot in zip(keys, slots, strict=False))
