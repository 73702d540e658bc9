"""A module as a trainer's parameters. What NNX does not train is carried as model state."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from ipusim._frontends.jax import modules
from ipusim._frontends.jax.modules import Box
from ipusim.ir.errors import Error


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ModuleState:
    """In the place of the model state. `variables` fills the gaps of the parameters."""

    variables: Any
    own: Any
    structure: Any = field(metadata={"static": True})


def packed(params: Any, model_state: Any) -> tuple[Any, Any]:
    """With arrays alone in the place of any modules."""
    if not modules.has_modules(params):
        return params, model_state
    params, nodes = modules.boxed(params)
    trains = iter(modules.is_parameter(nodes) if nodes else ())
    leaves, tree = jax.tree.flatten(params, is_leaf=modules.is_box)
    halves = [_halves(x, trains) if modules.is_box(x) else (x, None) for x in leaves]
    weights, rest = (jax.tree.unflatten(tree, each) for each in zip(*halves, strict=True))
    return weights, ModuleState(rest, model_state, jax.tree.structure(params))


def _halves(box: Box, trains: Any) -> tuple[Box, Box]:
    is_nnx = isinstance(box.structure, modules.Shared)
    mask = [next(trains) if is_nnx else jnp.issubdtype(x.dtype, jnp.inexact) for x in box.arrays]
    pairs = [
        (x, None) if is_weight else (None, x) for x, is_weight in zip(box.arrays, mask, strict=True)
    ]
    # Without its structure, so that an optimizer's state still fits after `model.eval()`.
    weights, rest = (Box(box.names, [pair[n] for pair in pairs], None) for n in (0, 1))
    return weights, rest


def unpacked(params: Any, model_state: Any) -> tuple[Any, Any]:
    """The inverse of `packed`."""
    if not isinstance(model_state, ModuleState):
        return params, model_state
    whole = jax.tree.map(
        lambda a, b: b if a is None else a,
        params,
        model_state.variables,
        is_leaf=lambda x: x is None,
    )
    boxes = jax.tree.unflatten(model_state.structure, jax.tree.leaves(whole))
    return modules.unboxed(boxes)[0], model_state.own


def after_loss(params: Any, own: Any, before: Any) -> Any:
    """The next model state, from the modules as the loss function left them."""
    if not isinstance(before, ModuleState):
        return own
    _, after = packed(params, own)
    if len({jax.tree.structure(each.variables) for each in (before, after)}) > 1:
        raise Error(
            "The loss function added variables to its module, or removed some. Call the module "
            "once before `init`, or take what it sows out again with nnx.pop."
        )
    return dataclasses.replace(after, structure=before.structure)
