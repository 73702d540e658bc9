"""Ops with subgraphs, and the markers that training passes replace."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ipusim.ir.graph import Graph, Origin, Spec, Tensor, is_float
from ipusim.ir.ops.registry import Family, define, require


def _specs(tensors: Sequence[Tensor]) -> list[Spec]:
    return [tensor.spec for tensor in tensors]


def _require_arguments(graph: Graph, arguments: Sequence[Spec]) -> None:
    if _specs(graph.inputs) != list(arguments):
        wanted = ", ".join(map(str, _specs(graph.inputs)))
        require(False, f"graph {graph.name} takes ({wanted})")


@define("call", Family.CONTROL)
def _call(
    *arguments: Spec,
    body: Graph,
    derivative: Callable[..., Any] | None = None,
    origins: tuple[Origin, ...] = (),
    carried: int = 0,
) -> list[Spec]:
    """`derivative` is a JAX function equal to the body, whose gradient rule replaces the body's.

    `origins` says, of an outlined call, what each op of the body stands for here. The first
    `carried` arguments come back, changed, as the first results, so the body may overwrite them.
    """
    _require_arguments(body, arguments)
    results = _specs(body.outputs)
    require(results[:carried] == list(arguments[:carried]), "must return what it carries")
    return results


@define("loop", Family.CONTROL)
def _loop(
    *operands: Spec,
    body: Graph,
    carried: int,
    count: int | None = None,
    sliced: int = 0,
    reverse: bool = False,
    condition: Graph | None = None,
    unroll: int = 1,
    role: str = "",
) -> list[Spec]:
    """Runs `body` `count` times, or while `condition`, which takes the same inputs, holds.

    The operands are the `carried` values, then `sliced` ones, of which each trip sees one entry
    of the leading axis, then those that every trip sees whole. The body returns the next carried
    values, then any that the loop stacks. `role` names a loop that a pass made.
    """
    require((count is None) != (condition is None), "needs either a count or a condition")
    require(count is None or count >= 0, "the count must not be negative")
    state, sequences = operands[:carried], operands[carried : carried + sliced]
    require(all(x.shape[:1] == (count,) for x in sequences), f"sliced operands need {count} rows")
    entries = [Spec(x.shape[1:], x.dtype) for x in sequences]
    arguments = [*state, *entries, *operands[carried + sliced :]]
    _require_arguments(body, arguments)
    results = _specs(body.outputs)
    require(
        results[:carried] == list(state), "the body must return what it carries, unchanged in type"
    )
    if condition is not None:
        _require_arguments(condition, arguments)
        require(_specs(condition.outputs) == [((), np.dtype(bool))], "the condition gives one bool")
        require(len(results) == carried, "a loop with a condition stacks nothing")
    return [*state, *(Spec((count or 0, *x.shape), x.dtype) for x in results[carried:])]


@define("if", Family.CONTROL)
def _if(which: Spec, *arguments: Spec, branches: tuple[Graph, ...]) -> list[Spec]:
    """Runs `branches[which]`, so the branch for False comes first. The index is clamped."""
    require(which.shape == () and which.dtype.kind in "biu", "needs a bool or integer scalar")
    results = _specs(branches[0].outputs)
    for branch in branches:
        _require_arguments(branch, arguments)
        require(_specs(branch.outputs) == results, "the branches must return the same types")
    return results


@define("gradient", Family.MARKER)
def _gradient(loss: Spec, seed: Spec, *wrt: Spec, required: tuple[int, ...] = ()) -> Sequence[Spec]:
    """The gradients of `loss`, times `seed`. Where there is no path to the loss they are zero,
    or an error at the positions in `required`."""
    require(is_float(loss.dtype) and seed == loss, "the loss and its seed must be floats, alike")
    return wrt


@define("accumulate", Family.MARKER)
def _accumulate(x: Spec, *, dtype: np.dtype | None = None) -> Spec:
    """The sum of `x` over the micro-batches of a step, for the update section to read."""
    return Spec(x.shape, x.dtype if dtype is None else np.dtype(dtype))


@define("micro_batch_index", Family.MARKER)
def _micro_batch_index() -> Spec:
    return Spec((), np.dtype(np.int32))
