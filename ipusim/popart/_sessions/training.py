"""Adds the gradients and the optimizer's step to a forward program."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Literal

import jax
import numpy as np

from ipusim import optimizers
from ipusim._core.options import Options
from ipusim._core.training_step import TrainingStep, apply_optimizer
from ipusim._graphcore.errors import popart_exception
from ipusim._graphcore.session_options import MeanReductionStrategy, ReductionType, SessionOptions
from ipusim._operators import protos
from ipusim._operators.errors import describe_node
from ipusim._tracing.values import abstract
from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Graph, Residence, Spec, Tensor, constant, is_float
from ipusim.ir.ports import Port, Role
from ipusim.ir.transforms.training.activity import dependents
from ipusim.popart import _names
from ipusim.popart._optimizers import Adam, Optimizer
from ipusim.popart._sessions.forward import Forward
from ipusim.popart._sessions.model import Model

_SCALE = _names.LOSS_SCALING + "FLOAT"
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
        asked: Collection[str],
    ) -> None:
        self._forward, self._model, self._options = forward, model, options

        self._accumulator_type = optimizer._accumulator_type
        self._micro_batches = options.getAccumulationFactor()
        target = _loss_tensor(forward, loss)
        program = forward.program
        self._step = TrainingStep(program, chosen, target)
        on_path = _leading_to(program.main, target)
        trained = {x.name for x in on_path if program.port(x).role == Role.WEIGHTS} - model.literals
        self.weights = [
            id for id in model.weights if id in trained and forward.tensors[id] in on_path
        ]
        self.tensors: dict[str, Tensor] = {}
        self.counts_steps = isinstance(optimizer, Adam) and not optimizer._mode.name.endswith(
            "NoBias"
        )

        self._optimizer, self._constants = self._built(optimizer), optimizer._constants()
        self._add_state()
        differentiable = forward.leading_to(loss)
        sources = [
            id for id in asked if id in differentiable and not forward.tensors[id].is_constant
        ]
        _refuse_partial_scatters(forward, differentiable)
        wrt = {id: forward.tensors[id] for id in (*sources, *self.weights)}
        found = self._step.differentiate(self._state[_SCALE], list(wrt.values()))
        gradients = dict(zip(wrt, found, strict=True))
        self.tensors |= {_names.GRADIENT + id: gradient for id, gradient in gradients.items()}
        self._update([self._total(id, gradients[id]) for id in self.weights])

    def hyper_parameters(self, replacement: Optimizer) -> dict[str, np.ndarray]:
        """The variables that change when `replacement` takes over."""
        before, after = self._constants, replacement._constants()
        for key in sorted(before.keys() | after.keys()):
            if before.get(key) != after.get(key):
                raise popart_exception(
                    f"Can not replace the optimizer: {key[1]} is constant in one of the two, and "
                    "differs in the other. Give it as (value, False) in both."
                )
        built = self._built(replacement)
        state = built.adopt(self._template)
        names, scale = self._names[0], built.loss_scaling

        values = _by_name(*([getattr(each, f) for f in _SET_BY_HOST] for each in (names, state)))
        if not self._options.automaticLossScalingSettings.enabled:
            values[_SCALE] = np.asarray(scale.init().scale)
        return {name: value for name, value in values.items() if name in self.initial}

    def _built(self, optimizer: Optimizer) -> optimizers.Optimizer:
        built, auto = optimizer._build(self.weights), self._options.automaticLossScalingSettings
        if not auto.enabled:
            return built
        first = optimizer.getLossScalingVal()
        scaling = optimizers.AutomaticLossScaling(
            first,
            bin_edge=auto.binEdgeLocation,
            threshold=auto.thresholdUpperCountProportion,
            period=auto.updatePeriod,
            max_scale=max(first, optimizers.AutomaticLossScaling.max_scale),
        )
        return dataclasses.replace(built, loss_scaling=scaling)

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
        self._names = (
            _state_names(state),
            type(scale)(_SCALE, *(_names.LOSS_SCALING + f for f in scale._fields[1:])),
        )
        self._template = state._replace(accl=None, accl1=None, accl2=None, accl3=None)
        self.initial = _by_name(self._names, (state, scale))
        self.owners = {
            p + id: id
            for id in self.weights
            for p in _names.SLOTS.values()
            if p + id in self.initial
        }

        fixed = [_hyper_name(id, field) for id, field in self._constants]
        if ("", "lossScaling") in self._constants and len(scale) == 1:
            fixed.append(_SCALE)
        self._state = {
            name: constant(self.initial.pop(name)) for name in fixed if name in self.initial
        }
        for name, value in self.initial.items():
            x = self._state[name] = Emitter(program.main).parameter(Spec(value.shape, value.dtype))
            role = Role.OPTIMIZER_STATE if name in self.owners else Role.MODEL_STATE
            port = Port(role, per_replica=self.owners.get(name) in model.groupings)
            program.declare(x, name, Residence.DEVICE, port)

    def _total(self, id: str, gradient: Tensor) -> Tensor:
        """The step's gradient of a weight, with the loss scale still in it."""
        options, grouping = self._options, self._model.groupings.get(id)
        mean: Literal["running", "final"] | None = None
        if options.accumulationAndReplicationReductionType is ReductionType.Mean:
            strategy = options.meanAccumulationAndReplicationReductionStrategy
            mean = "running" if strategy is MeanReductionStrategy.Running else "final"
        groups = grouping.groups if grouping else None
        total = self._step.total(gradient, mean, groups, self._accumulator_type)
        if self._micro_batches > 1:
            self.tensors[_names.ACCUMULATOR + id] = self._step.accumulators[gradient]
        return total

    def _update(self, gradients: list[Tensor]) -> None:
        weights = {id: self._forward.tensors[id] for id in self.weights}
        arguments = weights, dict(zip(self.weights, gradients, strict=True)), self._state
        shapes = jax.tree.map(lambda x: abstract(x.spec), arguments)
        variables = weights | self._state
        for name, new in self._step.update(self._next_values, shapes, *arguments).items():
            if name in variables:
                self._step.assign(variables[name], new)
            self.tensors[_names.UPDATED + name if name in weights else name] = new
        self.tensors["finalLossScale"] = self._state[_SCALE]
        for id in self.weights:
            self.tensors[_names.STEP + id] = self.tensors[_names.STEP]
            # As in PopART, an anchored weight has had its update unless that is put off.
            if self._micro_batches == 1:
                self.tensors[id] = self.tensors[_names.UPDATED + id]

    def _next_values(
        self, weights: dict[str, Any], gradients: dict[str, Any], values: Mapping[str, Any]
    ) -> dict[str, Any]:
        state, scale = jax.tree.map(values.__getitem__, self._names)
        new, next_state, next_scale, unscaled = apply_optimizer(
            self._optimizer, weights, gradients, state, scale
        )
        next_state = next_state._replace(**{field: getattr(state, field) for field in _SET_BY_HOST})
        leaves = jax.tree.leaves(self._names), jax.tree.leaves((next_state, next_scale))
        new[_SCALE + "16"] = scale.scale.astype(np.float16)
        if "dampening" in state.hyperparams:
            new |= _sgd_intermediates(state, unscaled, scale.scale)
        return new | dict(zip(*leaves, strict=True))


def _sgd_intermediates(state: Any, gradients: Mapping[str, Any], scale: Any) -> dict[str, Any]:
    """What PopART's SGD computes on the way, so that it can be anchored."""
    found = {}
    for id in ("", *gradients):
        own = {**state.hyperparams, **state.per_weight.get(id, {})}
        kept = 1 - own["dampening"]
        rate = own["learning_rate"] * kept
        if not id or id in state.per_weight:
            suffix = _hyper_name(id, "") + ("" if id else "FLOAT")
            found["scaledLearningRate0" + suffix] = rate / scale
            found["weightDecayScaleFactor0" + suffix] = 1 - rate * own["weight_decay"]
        if (before := (state.accl or {}).get(id)) is not None:
            velocity = before + kept * own["velocity_scaling"] * gradients[id]
            found[_names.TO_UPDATE + id] = velocity.astype(before.dtype)
    return found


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


def _leading_to(graph: Graph, loss: Tensor) -> set[Tensor]:
    """The tensors that the loss varies with. Other weights do not even decay."""
    found = {loss}
    for op in reversed(graph.ops):
        if op.kind == "stop_gradient" or found.isdisjoint(op.outputs):
            continue
        floats = [x for x in op.inputs if is_float(x.dtype) and not x.is_constant]
        if op.subgraphs:
            floats = [x for x in floats if not found.isdisjoint(dependents([op], [x]) - {x})]
        found.update(floats)
    return found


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
