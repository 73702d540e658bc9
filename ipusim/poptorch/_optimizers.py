"""A PyTorch optimizer as `ipusim.optimizers`: one for each group of parameters."""

import math
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import torch

from ipusim import optimizers
from ipusim._graphcore.errors import BadValue
from ipusim._torch import dtypes
from ipusim.ir.errors import IpusimWarning
from ipusim.optimizers._clipping import clip_gradients
from ipusim.poptorch import optim
from ipusim.poptorch._errors import Refused

# `AdamW` comes before `Adam`, whose subclass it is.
_KINDS = (optim.LAMB, torch.optim.AdamW, torch.optim.Adam, torch.optim.RMSprop, torch.optim.SGD)
_OWN = (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop)
# What PyTorch and its schedulers keep in an optimizer, and in a group.
_PLAIN_ATTRIBUTES = {"defaults", "state", "param_groups", "step", "variable_attrs"}
_PLAIN_ENTRIES = {"params", "param_names", "initial_lr", "max_lr", "min_lr", "swa_lr"}
_PLAIN_ENTRIES |= {"base_momentum", "max_momentum"}


def kind_of(optimizer: Any, warns: bool = False) -> type:
    kind = next((each for each in _KINDS if isinstance(optimizer, each)), None)
    if kind is None:
        raise Refused(
            f"The optimizer {type(optimizer).__name__} cannot be compiled. Use SGD, Adam, AdamW, "
            "RMSprop or poptorch.optim.LAMB."
        )
    if any(group.get("amsgrad") for group in optimizer.param_groups):
        raise BadValue("amsgrad is not supported. Leave it False.")
    if warns and type(optimizer) not in (*_KINDS, *_OWN):
        message = f"{type(optimizer).__name__} runs as {kind.__name__}: its own step is not used."
        warnings.warn(message, IpusimWarning, stacklevel=4)
    return kind


def unread_names(optimizer: Any) -> set[str]:
    """The attributes, and the entries of groups, that are no setting of this kind of optimizer."""
    kind = kind_of(optimizer)
    own = getattr(optim, kind.__name__)
    attributes = {name for name in vars(optimizer) if not name.startswith("_")}
    entries = {name for group in optimizer.param_groups for name in group}
    unread = attributes - own._attributes.keys() - _PLAIN_ATTRIBUTES
    return unread | (entries - optimizer.defaults.keys() - _PLAIN_ENTRIES)


class Groups:
    """It has the `update` and the `loss_scaling` of one optimizer, whose state is a list.

    Attributes:
        members: The names of each group's weights, of those that are `trained`.
        max_norm: The limit of the gradients' norm, if there is one.
    """

    def __init__(
        self,
        optimizer: Any,
        variables: Mapping[str, torch.Tensor],
        trained: Collection[str],
        is_automatic: bool,
        like: "Groups | None" = None,
    ) -> None:
        names = {id(x): name for name, x in variables.items() if name in trained}
        self.kind, groups = kind_of(optimizer), optimizer.param_groups
        self.members = [[names[id(x)] for x in g["params"] if id(x) in names] for g in groups]
        self.is_combined: bool = getattr(optimizer, "use_combined_accum", False)
        self._signs = [-1 if group.get("maximize") else 1 for group in groups]
        attributes = getattr(optimizer, "variable_attrs", None)
        # A momentum of 0 takes no memory, unless it may change.
        may_move = attributes is not None and not attributes.isConstant("momentum")
        self._has_momentum: bool = (like._has_momentum if like else may_move) or any(
            g.get("momentum") for g in groups
        )
        self.optimizers = [self._translated(optimizer, group) for group in groups]
        scale = float(getattr(optimizer, "loss_scaling", 1.0))
        self.loss_scaling: Any = optimizers.FixedLossScaling(scale)
        if is_automatic:
            self.loss_scaling = optimizers.AutomaticLossScaling(
                scale, max_scale=max(scale, 2.0**15)
            )
        limit = getattr(optimizer, "max_grad_norm", math.inf)
        self.max_norm = None if math.isinf(limit) else float(limit)
        self.accumulator_type = dtypes.on_device(getattr(optimizer, "accum_type", torch.float32))

    @property
    def structure(self) -> Any:
        """What a replacement must keep."""
        facts = [each._facts() for each in self.optimizers]
        return facts, self.members, self._signs, self.max_norm is None, self.accumulator_type

    def update(self, gradients: Any, state: Any, weights: Any) -> tuple[Any, Any]:
        groups, limit = state
        if limit is not None:
            clipped = clip_gradients(
                list(gradients.values()), [list(range(len(gradients)))], [limit]
            )
            gradients = dict(zip(gradients, clipped, strict=True))
        changes: dict[str, Any] = {}
        following = []
        for each, names, sign, old in zip(
            self.optimizers, self.members, self._signs, groups, strict=True
        ):
            own = {name: gradients[name] if sign > 0 else -gradients[name] for name in names}
            used = old._replace(hyperparams=self._as_pytorch(old))
            found, new = each.update(own, used, {name: weights[name] for name in names})
            changes |= found
            following.append(new._replace(hyperparams=old.hyperparams))
        return changes, (following, limit)

    def _as_pytorch(self, state: Any) -> dict[str, Any]:
        """It dampens neither the first step nor one without momentum."""
        values = state.hyperparams
        if "dampening" not in values:
            return values
        is_damped = (state.step > 0) & (values.get("momentum", 0) != 0)
        return {**values, "dampening": jnp.where(is_damped, values["dampening"], 0)}

    def _translated(self, optimizer: Any, group: Mapping[str, Any]) -> Any:
        def state_type(name: str) -> Any:
            return dtypes.on_device(getattr(optimizer, f"{name}_accum_type", torch.float32))

        shared: Any = {
            "learning_rate": float(group["lr"]),
            "weight_decay": float(group["weight_decay"]),
        }
        momentum = float(group.get("momentum", 0)) if self._has_momentum else None
        if self.kind is torch.optim.SGD:
            # Never the combined form, which applies each step's numbers to the next.
            return optimizers.SGD(
                **shared,
                momentum=momentum,
                dampening=float(group["dampening"]),
                velocity_scaling=float(group.get("velocity_scaling", 1.0)),
                nesterov=bool(group["nesterov"]),
                state_dtype=state_type("velocity"),
            )
        first, second = state_type("first_order_momentum"), state_type("second_order_momentum")
        shared |= {"eps": float(group["eps"]), "state_dtype": {"accl1": first, "accl2": second}}
        if self.kind is torch.optim.RMSprop:
            return optimizers.RMSProp(
                **shared,
                momentum=momentum,
                alpha=float(group["alpha"]),
                centered=bool(group["centered"]),
                tf_variant=getattr(optimizer, "use_tf_variant", False),
                weight_decay_mode="l2",
            )
        shared["beta1"], shared["beta2"] = map(float, group["betas"])
        shared["bias_correction"] = getattr(optimizer, "bias_correction", True)
        if self.kind is optim.LAMB:
            return optimizers.LAMB(**shared, max_weight_norm=float(group["max_weight_norm"]))
        is_decoupled = self.kind is torch.optim.AdamW or group.get("decoupled_weight_decay")
        return (optimizers.AdamW if is_decoupled else optimizers.Adam)(**shared)
