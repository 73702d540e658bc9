"""Adds the gradients and the optimizer's step to a captured model."""

import functools
import warnings
from collections.abc import Collection, Mapping
from typing import Any, Literal

import jax
import numpy as np

from ipusim._core.options import Options
from ipusim._core.training_step import TrainingStep, apply_optimizer, leading_to
from ipusim._tracing.values import abstract
from ipusim.ir.editing import Emitter
from ipusim.ir.errors import IpusimWarning
from ipusim.ir.graph import Residence, Spec, Tensor, is_float
from ipusim.ir.ports import Port, Role
from ipusim.ir.transforms.training.autodiff import GRADIENT_PREFIX
from ipusim.optimizers import SGD
from ipusim.optimizers._base import SLOTS
from ipusim.poptorch._capture import Capture
from ipusim.poptorch._errors import Error
from ipusim.poptorch._optimizers import Groups

UPDATED, STEP, SCALE = "UpdatedVar___", "Step___", "finalLossScale"
_IN_POPART = {"learning_rate": "learningRate", "weight_decay": "weightDecay", "eps": "adamEps"}
_IN_POPART |= {"beta1": "adamBeta1", "beta2": "adamBeta2", "max_weight_norm": "maxWeightNorm"}


def final_loss(capture: Capture) -> Tensor:
    """The one loss that feeds no other, as a scalar."""
    graph = capture.program.main
    lines = {loss: line for loss, line in capture.losses if is_float(loss.dtype)}
    feeding: set[Tensor] = set()
    for op in reversed(graph.ops):
        if not (feeding.isdisjoint(op.outputs) and lines.keys().isdisjoint(op.outputs)):
            feeding.update(op.inputs)
    last = [loss for loss in lines if loss not in feeding]
    if not last:
        raise Error("Couldn't find a loss in graph. Pass yours through poptorch.identity_loss.")
    if len(last) > 1:
        raise Error(
            f"Multiple independent losses found in graph, at {' and '.join(map(lines.get, last))}. "  # type: ignore[arg-type]
            "Add them up, and pass the sum through poptorch.identity_loss."
        )
    (loss,), e = last, Emitter(graph)
    if _is_changed_afterwards(capture, loss):
        warnings.warn(
            f"The model trains on the loss at {lines[loss]}, without what is done to it afterwards."
            " To train on the result, pass it through poptorch.identity_loss.",
            IpusimWarning,
            stacklevel=2,
        )
    with e.like(graph.producers().get(loss)):
        return e.op("reduce", loss, axes=tuple(range(loss.rank)), op="add") if loss.rank else loss


def _is_changed_afterwards(capture: Capture, loss: Tensor) -> bool:
    """Whether the model returns arithmetic on its loss, in place of the loss itself."""
    same = {loss}
    changed: set[Tensor] = set()
    for op in capture.program.main.ops:
        if not changed.isdisjoint(op.inputs):
            changed.update(op.outputs)
        elif not same.isdisjoint(op.inputs):
            is_arithmetic = len(op.inputs) > 1 or op.kind == "reduce"
            (changed if is_arithmetic else same).update(op.outputs)
    results = {x for x in capture.results if isinstance(x, Tensor)}
    return same.isdisjoint(results) and not changed.isdisjoint(results)


class Training:
    """
    Attributes:
        tensors: The gradients, new weights and state that can be anchored.
        weights: The names of the weights that are trained.
    """

    def __init__(
        self,
        capture: Capture,
        loss: Tensor,
        optimizer: Any,
        options: Options,
        mean: Literal["running", "final"] | None,
        is_automatic: bool,
        anchored: Collection[str],
    ) -> None:
        self._capture, program = capture, capture.program
        self.scales_automatically = is_automatic
        on_path = leading_to(program.main, loss)
        variables = capture.variables
        free = [name for name in capture.differentiated if capture.tensors[name] in on_path]
        self._translate = functools.partial(
            Groups, variables=variables, trained=free, is_automatic=is_automatic
        )
        self.groups = self._translate(optimizer)
        known = set(map(id, variables.values()))
        if stray := sum(id(x) not in known for g in optimizer.param_groups for x in g["params"]):
            warnings.warn(
                f"{stray} of the optimizer's tensors are no parameters of the model, and are not "
                "trained. Keep layers in an nn.ModuleList, and build the optimizer on this model.",
                IpusimWarning,
                stacklevel=2,
            )
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            warnings.warn("The optimizer's step hooks have no effect.", IpusimWarning, stacklevel=2)
        self.weights = [name for names in self.groups.members for name in names]
        self._names = self._name_state()
        state = self._declare_state()

        step = TrainingStep(program, options, loss)
        asked = [name for name in capture.tensors if GRADIENT_PREFIX + name in anchored]
        wrt = list(dict.fromkeys([*asked, *self.weights]))
        found = step.differentiate(state[1].scale, [capture.tensors[name] for name in wrt])
        gradients = dict(zip(wrt, found, strict=True))
        totals = {name: step.total(gradients[name], mean) for name in self.weights}
        weights = {name: capture.written.get(name, capture.tensors[name]) for name in self.weights}
        arguments = weights, totals, *state
        shapes = jax.tree.map(lambda x: abstract(x.spec), arguments)
        new, *new_state = step.update(self._next_values, shapes, *arguments)
        for name in self.weights:
            step.assign(capture.tensors[name], new[name])
        jax.tree.map(step.assign, state, tuple(new_state))
        self.tensors = {GRADIENT_PREFIX + name: x for name, x in gradients.items()}
        self.tensors |= {UPDATED + name: x for name, x in new.items()}
        self.tensors |= _by_name(self._names, tuple(new_state)) | {
            SCALE: state[1].scale,
            "loss": loss,
        }

    def _next_values(self, *arguments: Any) -> Any:
        return tuple(apply_optimizer(self.groups, *arguments)[:3])

    def _first_state(self, groups: Groups, weights: Mapping[str, Any]) -> Any:
        pairs = zip(groups.optimizers, groups.members, strict=True)
        states = [each.init({name: weights[name] for name in names}) for each, names in pairs]
        limit = None if groups.max_norm is None else np.float32(groups.max_norm)
        return (states, limit), groups.loss_scaling.init()

    @functools.cached_property
    def _shapes(self) -> Any:
        weights = {name: abstract(self._capture.tensors[name].spec) for name in self.weights}
        return jax.eval_shape(functools.partial(self._first_state, self.groups), weights)

    def _name_state(self) -> Any:
        """The state, with a variable's name for each of its leaves."""
        (states, limit), scale = self._shapes
        prefixes = {field: field.title() for field in SLOTS}
        if self.groups.is_combined:
            prefixes["accl1"] = "Accl"

        def named(number: int, state: Any) -> Any:
            slots = {
                field: {name: f"{prefixes[field]}___{name}" for name in getattr(state, field)}
                for field in SLOTS
                if getattr(state, field) is not None
            }
            values = {field: f"{field}___group{number}" for field in state.hyperparams}
            return state._replace(step=f"{STEP}group{number}", hyperparams=values, **slots)

        scales = type(scale)(*(f"lossScaling_{field}" for field in scale._fields))
        groups = [named(*each) for each in enumerate(states)]
        return (groups, None if limit is None else "maxNorm___"), scales

    def _declare_state(self) -> Any:
        program = self._capture.program

        def declare(name: str, shape: Any) -> Tensor:
            x = Emitter(program.main).parameter(Spec(shape.shape, shape.dtype))
            role = Role.OPTIMIZER_STATE if name.startswith("Accl") else Role.MODEL_STATE
            program.declare(x, name, Residence.DEVICE, Port(role))
            return x

        return jax.tree.map(declare, self._names, self._shapes)

    # The host's side

    def first_values(self, weights: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return _by_name(
            self._names, jax.jit(functools.partial(self._first_state, self.groups))(weights)
        )

    def adopt(self, optimizer: Any) -> dict[str, Any]:
        """Take over another optimizer's numbers, and give the variables that change."""
        old, new = self.groups, self._translate(optimizer, like=self.groups)
        if new.structure != old.structure:
            raise Error(
                "The optimizer differs from the one that was compiled beyond its numbers: in "
                "its kind, groups, types, momentum or clipping. Call destroy() first."
            )
        self.groups = new
        before, after = (self._set_by_host(groups) for groups in (old, new))
        return {name: np.float32(x) for name, x in after.items() if x != before[name]}

    def _set_by_host(self, groups: Groups) -> dict[str, float]:
        (states, limit), scale = self._names
        values = {limit: groups.max_norm} if limit else {}
        for each, names in zip(groups.optimizers, states, strict=True):
            values |= {name: getattr(each, field) for field, name in names.hyperparams.items()}
        scaling = groups.loss_scaling
        return values | {scale.scale: getattr(scaling, "value", None) or scaling.initial}  # type: ignore[return-value]

    @property
    def state_names(self) -> list[Any]:
        """Each group's state, with a variable's name for each of its leaves."""
        return self._names[0][0]

    @property
    def stored_names(self) -> dict[str, str]:
        """The variable behind each entry of a state dictionary's `ipu_state`."""
        found: dict[str, str] = {}
        for state, weights in zip(self.state_names, self.groups.members, strict=True):
            slots = jax.tree.leaves([getattr(state, field) for field in SLOTS])
            found |= {name: name for name in slots}
            found |= {STEP + name: state.step for name in weights if slots}
        return found

    def velocity_scales(self, parameters: Mapping[str, Any] | None = None) -> dict[str, float]:
        """What each of SGD's velocities is multiplied by: now, or under stored `parameters`."""
        found = {}
        for each, state in zip(self.groups.optimizers, self.state_names, strict=True):
            if isinstance(each, SGD) and state.accl1:
                for weight, name in state.accl1.items():
                    key = _specific("velocity_scaling", weight)
                    found[name] = float((parameters or {}).get(key, each.velocity_scaling))
        return found

    def parameters(self) -> dict[str, float]:
        """A state dictionary's `ipu_param`, under PopART's names."""
        found: dict[str, float] = {}
        for each, weights in zip(self.groups.optimizers, self.groups.members, strict=True):
            values = {_IN_POPART.get(field, field): x for field, x in each._defaults().items()}
            if "dampening" in values and "momentum" not in values:
                rate = each.learning_rate
                values = {
                    "scaledLearningRate0": rate,
                    "weightDecayScaleFactor0": 1 - rate * each.weight_decay,
                }
            found |= {_specific(key, name): x for key, x in values.items() for name in weights}
        return found


def _specific(key: str, weight: str) -> str:
    return f"{key}___specific___{weight}"


def _by_name(names: Any, values: Any) -> dict[str, Any]:
    return dict(zip(jax.tree.leaves(names), jax.tree.leaves(values), strict=True))
