"""Checkpoints that hold an ONNX model's literals among their weights."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp

from ipusim import _literals
from ipusim._files import PathLike
from ipusim._frontends.jax import checkpoint
from ipusim._frontends.jax.objective import Objective, TrainState
from ipusim._tracing.values import leaf_names
from ipusim.ir.errors import IpusimWarning


def with_stored_literals(path: PathLike, like: TrainState, objective: Objective) -> TrainState:
    """The shapes of a state that has a place for each literal in the file, and none for the
    parameters that were taken for settings when it was written."""
    stored = checkpoint.read_types(path)
    literals = {literal for own in _literals.BY_MODEL.values() for literal in own}

    unmerged = {name for own in _literals.UNMERGED.values() for name in own}

    def completed(keys: Any, node: Any) -> Any:
        if type(node) is not dict:
            return node
        node = {key: walk(child, (*keys, key)) for key, child in node.items()}
        for literal in literals - node.keys():
            name = jax.tree_util.keystr((*keys, literal), simple=True, separator="/")
            if name in stored:
                shape, dtype = stored[name]
                node[literal] = jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))
        for parameter in unmerged & node.keys():
            if jax.tree_util.keystr((*keys, parameter), simple=True, separator="/") not in stored:
                del node[parameter]
        return node

    def walk(tree: Any, above: Any) -> Any:
        return jax.tree.map_with_path(
            lambda keys, node: completed((*above, *keys), node),
            tree,
            is_leaf=lambda node: type(node) is dict,
        )

    params = walk(like.params, ("params",))
    added = set(leaf_names(params)) - set(leaf_names(like.params))
    lacking = sorted(set(leaf_names(like.params)) - set(leaf_names(params)))
    if not added and not lacking:
        return like
    if lacking:
        warnings.warn(
            f"The checkpoint lacks the parameters {', '.join(lacking)}, so they keep the model's "
            "values. To train them too, start from `trainer.init(model.weights | state.params)`.",
            IpusimWarning,
            stacklevel=3,
        )
    if trained := sorted(added.intersection(leaf_names(objective.trainable(params)))):
        warnings.warn(
            f"The checkpoint holds literals of the ONNX model as weights, so they go on being "
            f"trained: {', '.join(trained)}. To train only the parameters, start from "
            "`trainer.init({name: state.params[name] for name in model.weights})`.",
            IpusimWarning,
            stacklevel=3,
        )
    return jax.eval_shape(objective.init, params, like.model_state, 0)
