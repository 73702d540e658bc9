"""Optimizers with the IPU's extra settings, and with the state that a device keeps.

Each is a torch optimizer too, so schedulers work, and so does `step()` on the CPU. On the device
`step()` is never called: the class and its values select the update.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ipusim._graphcore.errors import BadState
from ipusim.ir.errors import suggest
from ipusim.poptorch._errors import Refused
from ipusim.poptorch._logging import logger

__all__ = ["LAMB", "SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "VariableAttributes"]

DeviceState = tuple[dict[str, Any], dict[str, Any]]  # ipu_state and ipu_param

_COMMON = {"loss_scaling": 1.0, "accum_type": torch.float32}
_MOMENTS = {
    "first_order_momentum_accum_type": torch.float32,
    "second_order_momentum_accum_type": torch.float32,
}
_CLIPPING = {"max_grad_norm": math.inf}


class VariableAttributes:
    """Which values may change after compiling. At first, those that were passed explicitly."""

    def __init__(
        self, variable_attributes: Iterable[str], allowed_attributes: Iterable[str]
    ) -> None:
        self._variable, self._allowed = set(variable_attributes), set(allowed_attributes)

    def isConstant(self, attr: str) -> bool:
        return attr not in self._variable

    def markAsConstant(self, attr: str) -> None:
        self._check(attr)
        self._variable.discard(attr)

    def markAsVariable(self, attr: str) -> None:
        self._check(attr)
        self._variable.add(attr)

    def _check(self, attr: str) -> None:
        if attr not in self._allowed:
            raise Refused(f"The optimizer has no value {attr!r}. {suggest(attr, self._allowed)}")


class Optimizer(torch.optim.Optimizer):
    """The base of these optimizers. `state_dict()` has `ipu_state` and `ipu_param` as well."""

    # What belongs to the whole optimizer rather than to a group, with the defaults.
    _attributes: Mapping[str, Any] = {}
    # Gives the state on the device, while an executor has it there.
    _read_state: Callable[[], DeviceState] | None = None
    # What was loaded, or what an executor left.
    _held_state: DeviceState | None = None
    # Whether the held state is yet to reach the device.
    _has_new_state = False

    loss_scaling: float
    accum_type: torch.dtype

    def _set_up(self, arguments: dict[str, Any]) -> None:
        """Share a constructor's arguments between attributes and groups. None means the default."""
        given = {name: value for name, value in arguments.items() if value is not None}
        del given["self"]
        params = given.pop("params", None)
        for name, default in self._attributes.items():
            value = given.get(name, default)
            if name.endswith("accum_type") and value not in (torch.float16, torch.float32):
                raise Refused(f"{name} takes torch.float16 or torch.float32, not {value!r}.")
            setattr(self, name, value)
        self._make_groups(params, {k: v for k, v in given.items() if k not in self._attributes})
        self.variable_attrs = VariableAttributes(given, [*self.defaults, "loss_scaling"])

    def _make_groups(self, params: Iterable[Any], values: dict[str, Any]) -> None:
        super().__init__(params, **values)

    def state_dict(self) -> dict[str, Any]:
        """The two keys of the device are None until there is a compiled model, or a load."""
        state, param = self._current_state() or (None, None)
        return {"ipu_state": state, "ipu_param": param, **super().state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The state reaches the device at the model's next call or `setOptimizer`."""
        held = _device_part(state)
        super().load_state_dict(state)
        self._hold(held)

    def get_state_dict(self) -> dict[str, Any]:
        return Optimizer.state_dict(self)

    def set_state_dict(self, state: dict[str, Any]) -> None:
        """Load the device's part alone, leaving the groups as they are."""
        self._hold(_device_part(state))

    def has_state(self) -> bool:
        return self._read_state is not None or self._held_state is not None

    def _hold(self, state: DeviceState | None) -> None:
        self._held_state, self._has_new_state = state, state is not None

    def _current_state(self) -> DeviceState | None:
        if self._read_state is not None and not self._has_new_state:
            return self._read_state()
        return self._held_state and _copy(self._held_state)

    def __getstate__(self) -> dict[str, Any]:
        state = self._current_state()
        return {
            **super().__getstate__(),
            **{name: getattr(self, name) for name in (*self._attributes, "variable_attrs")},
            "_held_state": state,
            "_has_new_state": state is not None,
        }


def _device_part(state: dict[str, Any]) -> DeviceState | None:
    if not state or "ipu_state" not in state or "ipu_param" not in state:
        raise BadState(
            "Only IPU optimizer states can be loaded onto the IPU. This one lacks 'ipu_state' or "
            "'ipu_param': take it from the state_dict() of an optimizer in poptorch.optim."
        )
    if state["ipu_state"] is None or state["ipu_param"] is None:
        return None
    return _copy((state["ipu_state"], state["ipu_param"]))


def _copy(state: DeviceState) -> DeviceState:
    return dict(state[0]), dict(state[1])


class SGD(Optimizer, torch.optim.SGD):
    """With `use_combined_accum`, the device keeps the velocity times `velocity_scaling`."""

    _attributes = (
        _COMMON | _CLIPPING | {"use_combined_accum": False, "velocity_accum_type": torch.float32}
    )
    use_combined_accum: bool

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float | None = None,
        dampening: float | None = None,
        weight_decay: float | None = None,
        nesterov: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        velocity_scaling: float | None = None,
        use_combined_accum: bool | None = None,
        accum_type: torch.dtype | None = None,
        velocity_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._set_up(locals())

    def _make_groups(self, params: Iterable[Any], values: dict[str, Any]) -> None:
        scaling = values.pop("velocity_scaling", None)
        super()._make_groups(params, values)
        if self.use_combined_accum:
            for group in (self.defaults, *self.param_groups):
                group.setdefault("velocity_scaling", 1.0 if scaling is None else scaling)
        elif scaling is not None:
            logger.warning("velocity_scaling does nothing unless use_combined_accum is True.")


class Adam(Optimizer, torch.optim.Adam):
    """Weight decay is added to the gradient."""

    _attributes = _COMMON | _MOMENTS | _CLIPPING

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._set_up(locals())


class AdamW(Optimizer, torch.optim.AdamW):
    """Weight decay is decoupled. `bias_correction=False` acts on the device only."""

    _attributes = _COMMON | _MOMENTS | _CLIPPING | {"bias_correction": True}

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        bias_correction: bool | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._set_up(locals())


class RMSprop(Optimizer, torch.optim.RMSprop):
    """`use_tf_variant` selects TensorFlow's form of the update, on the device only."""

    _attributes = _COMMON | _MOMENTS | {"use_tf_variant": False}

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        alpha: float | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        momentum: float | None = None,
        centered: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        use_tf_variant: bool | None = None,
    ) -> None:
        self._set_up(locals())


class LAMB(Optimizer):
    """AdamW's direction, rescaled for each tensor to its norm or `max_weight_norm`, if less."""

    _attributes = _COMMON | _MOMENTS | {"bias_correction": True, "max_weight_norm": 65500.0}
    bias_correction: bool
    max_weight_norm: float

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        bias_correction: bool | None = None,
        loss_scaling: float | None = None,
        max_weight_norm: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
    ) -> None:
        self._set_up(locals())

    def _make_groups(self, params: Iterable[Any], values: dict[str, Any]) -> None:
        defaults = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
        defaults["max_weight_norm"] = self.max_weight_norm
        torch.optim.Optimizer.__init__(self, params, defaults | values)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One update on the CPU."""
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._update(weight, group)
        return loss

    def _update(self, weight: Any, group: dict[str, Any]) -> None:
        state, (beta1, beta2) = self.state[weight], group["betas"]
        step = state["step"] = state.get("step", 0) + 1
        mean = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * weight.grad
        square = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * weight.grad**2
        state["exp_avg_sq"] = square
        if self.bias_correction:
            mean, square = mean / (1 - beta1**step), square / (1 - beta2**step)
        direction = mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * weight
        wanted = min(float(weight.norm()), group["max_weight_norm"])
        length = float(direction.norm())
        weight -= group["lr"] * (wanted / length if wanted and length else 1.0) * direction
