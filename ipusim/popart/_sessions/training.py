"""Adds the gradients and the optimizer's step to a forward program."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ipusim._core.options import Options
from ipusim._core.training_step import TrainingStep, apply_optimizer, leading_to
from ipusim._graphcore.errors import popart_exception
from ipusim._graphcore.session_options import MeanReductionStrategy, ReductionType, SessionOptions
from ipusim._operators import protos
from ipusim._operators.errors import describe_node
from ipusim._tracing.importer import trace
from ipusim._tracing.values import abstract
from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Residence, Section, Spec, Tensor, constant, is_float
from ipusim.ir.ports import Port, Role
from ipusim.popart import _names
from ipusim.popart._optimizers import Adam, Optimizer
from ipusim.popart._sessions import scalars
from ipusim.popart._sessions.forward import Forward
from ipusim.popart._sessions.loss_scaling import AutomaticScaling
from ipusim.popart._sessions.model import Model

_SCALE = _names.LOSS_SCALING + "FLOAT"
_BINS = _names.ACCUMULATOR + "autoLossScaleStats"
_SET_BY_HOST = ("hyperparams", "per_weight", "max_norms")  # of an optimizer's state


class Training:
    """The backward pass and the update.

    Attributes:
        tensors: What can be anchored beyond the forward pass: gradients, new weights and state.
        initial: The first value of each variable that the optimizer adds.
        owners: The weight that each of those belongs to, if any.
    """

    def __init__(
        self,
        forward: Forward,
        model: Model,
        loss: str,
        optimizer: Optimizer,
        options: SessionOptions,
        chosen: Options,
        anchors: Collection[str],
    ) -> None:
        self._forward, self._model, self._options = forward, model, options

        self._accumulator_type = optimizer._accumulator_type
        self._micro_batches = options.getAccumulationFactor()
        target = _loss_tensor(forward, loss)
        program = forward.program
        self._step = TrainingStep(program, chosen, target)
        on_path = leading_to(program.main, target)
        trained = {x.name for x in on_path if program.port(x).role == Role.WEIGHTS} - model.literals
        self.weights = [
            id for id in model.weights if id in trained and forward.tensors[id] in on_path
        ]
        self.tensors: dict[str, Tensor] = {}
        self.counts_steps = isinstance(optimizer, Adam) and not optimizer._mode.name.endswith(
            "NoBias"
        )

        self._optimizer, self._constants = optimizer._build(self.weights), optimizer._constants()
        differentiable = forward.leading_to(loss)
        auto = options.automaticLossScalingSettings
        self._scaling = (
            AutomaticScaling(auto, forward, self.weights, differentiable) if auto.enabled else None
        )
        tracked = self._scaling.tracked if self._scaling else []
        self._add_state()
        asked = (
            id.removeprefix(_names.GRADIENT) for id in anchors if id.startswith(_names.GRADIENT)
        )
        sources = [
            id for id in asked if id in differentiable and not forward.tensors[id].is_constant
        ]
        _refuse_partial_scatters(forward, differentiable)
        wrt = {id: forward.tensors[id] for id in (*sources, *tracked, *self.weights)}
        scale = self.tensors["finalLossScale"] = self._final_scale(target)
        found = self._step.differentiate(scale, list(wrt.values()))
        gradients = dict(zip(wrt, found, strict=True))
        self.tensors |= {_names.GRADIENT + id: gradient for id, gradient in gradients.items()}
        self._derived = set(anchors) - {*forward.tensors, *self.tensors}
        counts = self._count_large([gradients[id] for id in tracked])
        self._update([self._total(id, gradients[id]) for id in self.weights], counts)

    def hyper_parameters(self, replacement: Optimizer) -> dict[str, np.ndarray]:
        """The variables that change when `replacement` takes over."""
        before, after = self._constants, replacement._constants()
        for key in sorted(before.keys() | after.keys()):
            if before.get(key) != after.get(key):
                raise popart_exception(
                    f"Can not replace the optimizer: {key[1]} is constant in one of the two, and "
                    "differs in the other. Give it as (value, False) in both."
                )
        built = replacement._build(self.weights)
        state, names = built.adopt(self._template), self._names[0]
        values = _by_name(*([getattr(each, f) for f in _SET_BY_HOST] for each in (names, state)))
        values[_SCALE] = np.asarray(built.loss_scaling.init().scale)
        return {name: value for name, value in values.items() if name in self.initial}

    def _add_state(self) -> None:
        model, program = self._model, self._forward.program
        rows = {
            id: model.weights[id].reshape(-1, *model.weight_specs[id].shape)
            for id in self.weights
            if id in model.groupings
        }
        state = self._optimizer.init(
            {id: rows[id][0] if id in rows else model.weights[id] for id in self.weights}
        )
        scale = self._optimizer.loss_scaling.init()
        self._names = _state_names(state), type(scale)(_SCALE)
        self._template = state._replace(accl=None, accl1=None, accl2=None, accl3=None)
        self.initial = _by_name(self._names, (state, scale))
        self.initial |= self._scaling.initial if self._scaling else {}
        self.owners = {
            p + id: id
            for id in self.weights
            for p in _names.SLOTS.values()
            if p + id in self.initial
        }

        fixed = [_hyper_name(id, field) for id, field in self._constants]
        if ("", "lossScaling") in self._constants:
            fixed.append(_SCALE)
        self._state = {
            name: constant(self.initial.pop(name)) for name in fixed if name in self.initial
        }
        for name, value in self.initial.items():
            x = self._state[name] = Emitter(program.main).parameter(Spec(value.shape, value.dtype))
            role = Role.OPTIMIZER_STATE if name in self.owners else Role.MODEL_STATE
            port = Port(role, per_replica=self.owners.get(name) in model.groupings)
            program.declare(x, name, Residence.DEVICE, port)

    def _final_scale(self, loss: Tensor) -> Tensor:
        if not self._scaling:
            return self._state[_SCALE]
        graph = self._forward.program.main
        e = Emitter(graph)
        with e.like(graph.producers().get(loss), recompute=None):
            return e.op("mul", self._state[_SCALE], self._state[_names.SCALE_FACTOR])

    def _count_large(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """For each watched gradient, its elements in the upper bin over the whole step."""
        if not self._scaling:
            return []
        counts = [self._backward(self._scaling.count_large, x) for x in gradients]
        size = sum(x.size for x in gradients)
        self._watched = size * self._micro_batches * self._options.getGlobalReplicationFactor()
        if _BINS in self._derived:
            self._add_bins(counts, size)
        return [self._step.total(count, dtype=count.dtype) for count in counts]

    def _add_bins(self, counts: Sequence[Tensor], size: int) -> None:
        """The sizes of the two bins so far in this step, on each replica."""

        def grown(bins: Any, *parts: Any) -> Any:
            upper = jnp.stack(parts).astype(np.uint32).sum()
            kept = jnp.where(bins.sum() == np.uint32(size * self._micro_batches), 0, bins)
            return kept + jnp.stack([np.uint32(size) - upper, upper])

        program, replicas = self._forward.program, self._options.getGlobalReplicationFactor()
        bins = Emitter(program.main).parameter(Spec((2,), np.dtype(np.uint32)))
        program.declare(bins, "bins", Residence.DEVICE, Port(Role.MODEL_STATE, per_replica=True))
        self.initial["bins"] = np.zeros((replicas, 2) if replicas > 1 else 2, np.uint32)
        self._step.assign(bins, new := self._backward(grown, bins, *counts))
        self.tensors[_BINS] = self._backward(lambda x: x.astype(np.float32), new)

    def _backward(self, function: Callable[..., Any], *operands: Tensor) -> Tensor:
        e = Emitter(self._forward.program.main)
        with e.like(section=Section.BACKWARD):
            return e.inline(trace(function, *(abstract(x.spec) for x in operands)).graph, operands)[
                0
            ]

    def _total(self, id: str, gradient: Tensor) -> Tensor:
        """The step's gradient of a weight, with the loss scale still in it."""
        options, grouping = self._options, self._model.groupings.get(id)
        mean: Literal["running", "final"] | None = None
        if options.accumulationAndReplicationReductionType is ReductionType.Mean:
            strategy = options.meanAccumulationAndReplicationReductionStrategy
            mean = "running" if strategy is MeanReductionStrategy.Running else "final"
        groups = grouping.groups if grouping else None
        total = self._step.total(gradient, mean, groups, self._accumulator_type)
        self.tensors[_names.REDUCED + id] = total
        if self._micro_batches > 1:
            self.tensors[_names.ACCUMULATOR + id] = self._step.accumulators[gradient]
        return total

    def _update(self, gradients: list[Tensor], counts: list[Tensor]) -> None:
        weights = {id: self._forward.tensors[id] for id in self.weights}
        arguments = weights, dict(zip(self.weights, gradients, strict=True)), self._state, counts
        shapes = jax.tree.map(lambda x: abstract(x.spec), arguments)
        variables = weights | self._state
        for name, new in self._step.update(self._next_values, shapes, *arguments).items():
            if name in variables:
                self._step.assign(variables[name], new)
            self.tensors[_names.UPDATED + name if name in weights else name] = new
        for id in self.weights:
            self.tensors[_names.STEP + id] = self.tensors[_names.STEP]
            # As in PopART, an anchored weight has had its update unless that is put off.
            if self._micro_batches == 1:
                self.tensors[id] = self.tensors[_names.UPDATED + id]

    def _next_values(
        self,
        weights: dict[str, Any],
        gradients: dict[str, Any],
        values: Mapping[str, Any],
        counts: list[Any],
    ) -> dict[str, Any]:
        state, scale = jax.tree.map(values.__getitem__, self._names)
        final = scale.scale * values[_names.SCALE_FACTOR] if self._scaling else scale.scale
        new, next_state, _, unscaled = apply_optimizer(
            self._optimizer, weights, gradients, state, scale._replace(scale=final)
        )
        if self._scaling:
            is_finite = jnp.array([jnp.isfinite(x).all() for x in gradients.values()], bool).all()
            new, next_state = jax.tree.map(
                lambda *both: jnp.where(is_finite, *both), (new, next_state), (weights, state)
            )
            share = sum(counts) / np.float32(max(self._watched, 1))
            new |= self._scaling.next_values(values, final, share, is_finite)
        next_state = next_state._replace(**{field: getattr(state, field) for field in _SET_BY_HOST})
        leaves = jax.tree.leaves(self._names), jax.tree.leaves((next_state, scale))
        new[_SCALE + "16"] = scale.scale.astype(np.float16)
        new |= scalars.intermediates(state, unscaled, final, self._derived)
        return new | dict(zip(*leaves, strict=True))


def _loss_tensor(forward: Forward, loss: str) -> Tensor:
    if loss not in forward.tensors:
        raise popart_exception(f"Could not find loss tensor '{loss}' in the main graph.")
    tensor = forward.tensors[loss]
    if tensor.size != 1 or not is_float(tensor.dtype):
        raise popart_exception(
            f"Loss tensor, '{loss}', must be a scalar tensor of floats, not {tensor.spec}. "
            "aiGraphcore.identityloss reduces it."
        )
    return tensor


def _refuse_partial_scatters(forward: Forward, differentiable: Collection[str]) -> None:
    for node in forward.needed(differentiable):
        if node.op_type == "ScatterReduce" and node.output[0] in differentiable:
            data, indices = (forward.specs[id].shape for id in node.input[:2])
            if data != indices and not protos.attributes_of(node).get("enable_index_broadcast", 1):
                raise popart_exception(
                    f"{describe_node(node)}: without index broadcast, the backward pass needs data "
                    f"and indices of one shape, not {list(data)} and {list(indices)}."
                )


def _hyper_name(weight: str, field: str) -> str:
    return f"{field}___specific___{weight}" if weight else f"{field}___default___"


def _state_names(state: Any) -> Any:
    """An optimizer's state with a variable's name for each of its leaves."""
    slots = {
        field: {id: None if slot is None else prefix + id for id, slot in own.items()}
        for field, prefix in _names.SLOTS.items()
        if (own := getattr(state, field)) is not None
    }
    return state._replace(
        step=_names.STEP,
        hyperparams={field: _hyper_name("", field) for field in state.hyperparams},
        per_weight={
            id: {f: _hyper_name(id, f) for f in own} for id, own in state.per_weight.items()
        },
        max_norms=tuple(f"maxNorm___{group}" for group in range(len(state.max_norms))),
        **slots,
    )


def _by_name(names: Any, values: Any) -> dict[str, np.ndarray]:
    return dict(zip(jax.tree.leaves(names), map(np.asarray, jax.tree.leaves(values)), strict=True))
