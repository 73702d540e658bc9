"""A module as a trainer's parameters. What is not trained of it is carried as model state.

The optimizer sees what it would in the module's own library, so that its masks work: the
`nnx.State` of the parameters, or an Equinox module with None for all but its float arrays.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from ipusim._frontends.jax import modules
from ipusim.ir.errors import Error


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ModuleState:
    """In the place of the model state, which is its `own`."""

    variables: Any  # the state of all NNX objects that is not trained
    remainders: Any  # for each leaf of `tree`, a `Box` of what is not trained of an Equinox module
    own: Any
    tree: Any = field(metadata={"static": True})  # of the parameters, with modules as leaves
    places: tuple[int, ...] = field(metadata={"static": True})  # of the NNX objects among those
    graph: Any = field(metadata={"static": True})


def packed(params: Any, model_state: Any) -> tuple[Any, Any]:
    """With arrays alone in the place of any modules."""
    if not modules.has_modules(params):
        return params, model_state
    leaves, tree = jax.tree.flatten(params, is_leaf=modules.is_whole)
    places = tuple(n for n, x in enumerate(leaves) if modules.is_nnx(x))
    remainders: list[Any] = [None] * len(leaves)
    graph = variables = None
    for n, x in enumerate(leaves):
        if modules.needs_filter(x):
            leaves[n] = jax.tree.map(lambda y: y if _is_trained(y) else None, x)
            remainders[n] = modules.filtered(
                jax.tree.map(lambda y: None if _is_trained(y) else y, x)
            )
    if places:
        nnx = modules.nnx()
        graph, weights, variables = nnx.split([leaves[n] for n in places], nnx.Param, ...)
        for number, n in enumerate(places):
            leaves[n] = weights.get(number, nnx.State({}))
    state = ModuleState(variables, remainders, model_state, tree, places, graph)
    return jax.tree.unflatten(tree, leaves), state


def _is_trained(x: Any) -> bool:
    return modules.is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def unpacked(params: Any, state: Any) -> tuple[Any, Any]:
    """The inverse of `packed`."""
    if not isinstance(state, ModuleState):
        return params, state
    leaves = state.tree.flatten_up_to(params)
    for n, box in enumerate(state.remainders):
        if box is not None:
            halves = leaves[n], modules.unboxed(box)[0]
            leaves[n] = jax.tree.map(_either, *halves, is_leaf=lambda x: x is None)
    if state.places:
        nnx = modules.nnx()
        weights = nnx.State({number: leaves[n] for number, n in enumerate(state.places)})
        nodes = nnx.merge(state.graph, weights, state.variables, copy=True)
        for n, node in zip(state.places, nodes, strict=True):
            leaves[n] = node
    return jax.tree.unflatten(state.tree, leaves), state.own


def _either(first: Any, second: Any) -> Any:
    return second if first is None else first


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
    return dataclasses.replace(after, graph=before.graph)
