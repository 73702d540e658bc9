"""Completes a forward program to a training step, for every front end that trains."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ipusim._core.options import Options
from ipusim._tracing.collectives import REPLICA_AXIS, ReplicaAxis
from ipusim._tracing.importer import Traced, trace
from ipusim.ir.editing import Emitter
from ipusim.ir.errors import Error
from ipusim.ir.graph import Graph, Origin, Section, Tensor, changed, constant, is_float
from ipusim.ir.ops.elementwise import Cast
from ipusim.ir.ops.exchange import Groups, all_replicas
from ipusim.ir.program import Program
from ipusim.ir.transforms.training.activity import dependents

_FLOAT = np.dtype(np.float32)


class TrainingStep:
    """Writes the step for one micro-batch, with markers where the passes take over.

    Call `differentiate`, then `total` for each weight, then `update`.

    Args:
        share: This micro-batch's weight in the step, if the step is a weighted mean.

    Attributes:
        accumulators: For each term given to `total`, its sum over one replica's micro-batches.
    """

    def __init__(
        self, program: Program, options: Options, loss: Tensor, share: Tensor | None = None
    ) -> None:
        self._program, self._options, self._loss, self._share = program, options, loss, share
        self._e = Emitter(program.main)
        self._maker = program.main.producers().get(loss)
        self.accumulators: dict[Tensor, Tensor] = {}

    def weighted_loss(self) -> Tensor:
        """What this micro-batch adds to the loss of the step."""
        e, share = self._e, self._share
        assert share is not None
        with e.like(self._maker, recompute=None):
            return self._unless_empty(e.op("mul", e.cast(self._loss, share.dtype), share))

    def differentiate(
        self, scale: Tensor, wrt: Sequence[Tensor], required: int = 0
    ) -> list[Tensor]:
        """The gradients of the loss times `scale`. The first `required` must lead to the loss."""
        e, loss, maker, share = self._e, self._loss, self._maker, self._share
        with e.like(maker, recompute=None):
            if share is not None:
                if isinstance(maker, Cast) and maker.inputs[0].dtype == _FLOAT:
                    loss = maker.inputs[0]  # so that the weighted scale never passes through a half
                scale = e.op("mul", e.cast(scale, share.dtype), share)
            seed = e.reshape(e.cast(scale, loss.dtype), loss.shape)
            return e.emit("gradient", [loss, seed, *wrt], required=tuple(range(required))).outputs

    def unscaled(self, gradient: Tensor, scale: Tensor) -> Tensor:
        with self._e.like(section=Section.BACKWARD):
            return self._e.op("div", self._e.cast(gradient, _FLOAT), scale)

    def masked(self, gradient: Tensor) -> Tensor:
        with self._e.like(section=Section.BACKWARD):
            return self._unless_empty(gradient)

    def total(
        self,
        term: Tensor,
        mean: Literal["running", "final"] | None = None,
        groups: Groups | None = None,
        dtype: np.dtype | None = None,
    ) -> Tensor:
        """The sum over the step's micro-batches, in `dtype`, and over each group of replicas.

        A "running" mean divides each term, and a "final" one the sum.
        """
        e, groups = self._e, groups or all_replicas(self._options.replicas)
        count = self._options.accumulation * len(groups[0])

        def divided(x: Tensor, when: str) -> Tensor:
            return e.op("div", x, constant(count, x.dtype)) if mean == when and count > 1 else x

        with e.like(section=Section.BACKWARD):
            part = divided(term, "running")
        with e.like(section=Section.UPDATE):
            e.origin = Origin(module="optimizer")
            total = self.accumulators[term] = e.op("accumulate", part, dtype=dtype)
            if len(groups[0]) > 1:
                total = e.op("all_reduce", total, groups=groups)
            return divided(total, "final")

    def update(
        self,
        function: Callable[..., Any],
        shapes: Sequence[Any],
        *tensors: Any,
        earlier: dict[Hashable, Traced] | None = None,
    ) -> Any:
        """Trace `function(*shapes)` as the update section, on the leaves of `tensors`.

        Returns its result as a tree of tensors, from which to `assign`. `earlier` keeps the last
        trace of this same function, which then serves other options too.
        """
        axis = ReplicaAxis(REPLICA_AXIS, self._options.replicas)
        if earlier is None:
            graph, results, _ = _trace_update(function, shapes, axis)
        else:
            leaves, tree = jax.tree.flatten(shapes)
            if (key := (axis.size, tree, *map(jax.typeof, leaves))) not in earlier:
                earlier.clear()
                earlier[key] = _trace_update(function, shapes, axis)
            graph, results, _ = earlier[key]
        outputs = self._e.inline(graph, jax.tree.leaves(tensors))
        return jax.tree.unflatten(jax.tree.structure(results), outputs)

    def assign(self, variable: Tensor, new: Tensor) -> None:
        if new is not variable:
            self._program.main.updates[variable] = new

    def _unless_empty(self, x: Tensor) -> Tensor:
        """Zero for a micro-batch of no weight, whose mean may be 0 / 0."""
        share = self._share
        if share is None or share.is_constant:
            return x
        is_empty = self._e.op("eq", share, constant(0, share.dtype))
        return self._e.op("select", is_empty, x, constant(0, x.dtype))


def _trace_update(function: Callable[..., Any], shapes: Sequence[Any], axis: ReplicaAxis) -> Traced:
    traced = trace(function, *shapes, axis=axis)
    for op in (op for each in traced.graph.graphs() for op in each.ops):
        op.origin = changed(op.origin, module="optimizer")
        op.settings = changed(op.settings, section=Section.UPDATE)
    return traced


def leading_to(graph: Graph, loss: Tensor) -> set[Tensor]:
    """The tensors that the loss varies with. In PopART and PyTorch, other weights do not decay."""
    found = {loss}
    for op in reversed(graph.ops):
        if op.kind == "stop_gradient" or found.isdisjoint(op.outputs):
            continue
        floats = [x for x in op.inputs if is_float(x.dtype) and not x.is_constant]
        if op.subgraphs:
            floats = [x for x in floats if not found.isdisjoint(dependents([op], [x]) - {x})]
        found.update(floats)
    return found


class Updated(NamedTuple):
    weights: Any
    state: Any
    loss_scale: Any
    gradients: Any  # without the loss scale


def apply_optimizer(
    optimizer: Any,
    weights: Any,
    scaled: Any,
    state: Any,
    loss_scale: Any,
    extras: Callable[[Any], Mapping[str, Any]] = lambda gradients: {},
) -> Updated:
    """One update, in JAX. It changes nothing but the loss scale if the gradients overflowed.

    `extras` gives further arguments for the optimizer.
    """
    scaling, gradients = getattr(optimizer, "loss_scaling", None), scaled
    if scaling:
        gradients = jax.tree.map(
            lambda g: g.astype(jnp.promote_types(g.dtype, _FLOAT)) / scaling.scale(loss_scale),
            scaled,
        )
    given = _for_lookahead(gradients) if isinstance(state, optax.LookaheadState) else gradients
    changes, following = optimizer.update(given, state, weights, **extras(gradients))
    new = optax.apply_updates(weights, changes), conformed(following, state, "The optimizer")
    if scaling:
        loss_scale, finite = scaling.update(loss_scale, scaled)
        if finite is not True:
            new = jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, (weights, state))
    return Updated(*new, loss_scale, gradients)


def _for_lookahead(gradients: Any) -> Any:
    if not isinstance(gradients, optax.LookaheadParams):
        raise Error(
            "optax.lookahead keeps two sets of weights. Start from "
            "optax.LookaheadParams.init_synced(params), and read `params.fast` in the loss."
        )
    return gradients.fast


def conformed(new: Any, old: Any, maker: str) -> Any:
    """`new` in the types of `old`: state lives in fixed buffers."""
    trees = {jax.tree.structure(new), jax.tree.structure(old)}
    if len(trees) > 1 or jax.tree.map(jnp.shape, new) != jax.tree.map(jnp.shape, old):
        raise Error(
            f"{maker} must return a state like the one that it was given. It got "
            f"{jax.tree.map(jnp.shape, old)} and returned {jax.tree.map(jnp.shape, new)}."
        )
    return jax.tree.map(lambda a, b: jnp.asarray(a).astype(b.dtype), new, old)
