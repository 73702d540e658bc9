"""What is trained and how, as plain JAX functions of a `TrainState`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ipusim._core.training_step import apply_optimizer, conformed
from ipusim._frontends.jax import module_state
from ipusim._frontends.jax.modules import has_modules
from ipusim._tracing.values import leaf_names
from ipusim.ir.errors import Error
from ipusim.optimizers._values import select_weights


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainState:
    """Everything that a run needs to go on. It is a pytree."""

    params: Any
    optimizer_state: Any
    model_state: Any
    loss_scale: Any
    step: jax.Array
    seed: jax.Array


def packed(state: TrainState) -> TrainState:
    """As a step takes it, if the user's has modules."""
    if not isinstance(state, TrainState) or not has_modules(state.params):
        return state
    params, model_state = module_state.packed(state.params, state.model_state)
    return dataclasses.replace(state, params=params, model_state=model_state)


def unpacked(state: TrainState) -> TrainState:
    params, model_state = module_state.unpacked(state.params, state.model_state)
    return dataclasses.replace(state, params=params, model_state=model_state)


@dataclass(frozen=True)
class Objective:
    loss_fn: Callable[..., Any]
    optimizer: Any
    has_aux: bool
    frozen: Sequence[str] | Callable[[str], bool]
    micro_batch_weight: Callable[[Any], Any] | None
    batch_axes: tuple[tuple[str, int | None], ...] = ()  # by key of the batch, where it is not 0
    traced_updates: dict[Hashable, Any] | None = dataclasses.field(default=None, compare=False)

    @property
    def scaling(self) -> Any:
        return getattr(self.optimizer, "loss_scaling", None)

    def init(self, params: Any, model_state: Any, seed: int) -> TrainState:
        params, model_state = jax.tree.map(_strong, (params, model_state))
        return TrainState(
            params=params,
            optimizer_state=jax.tree.map(_strong, self.optimizer.init(self.trainable(params))),
            model_state=model_state,
            loss_scale=self.scaling.init() if self.scaling else None,
            step=jnp.zeros((), jnp.int32),
            seed=jnp.asarray(seed, jnp.uint32),
        )

    def shapes(self, params: Any, model_state: Any) -> TrainState:
        return self._jitted_init.eval_shape(params, model_state, 0)

    @functools.cached_property
    def _jitted_init(self) -> Any:
        return jax.jit(self.init)  # which keeps its traces

    @functools.cached_property
    def for_trials(self) -> "Objective":
        """For reports under many options, which then trace the optimizer once."""
        is_ready = self.traced_updates is not None
        return self if is_ready else dataclasses.replace(self, traced_updates={})

    def require_own(self, state: TrainState) -> None:
        fresh = self.shapes(state.params, state.model_state)
        if len({jax.tree.structure(fresh), jax.tree.structure(state)}) > 1:
            raise Error(
                "This state belongs to an optimizer of another structure, or to other frozen "
                "weights. Start from this trainer's `init(state.params)`."
            )

    def trains(self, params: Any) -> list[bool]:
        """For each weight, whether it is trained."""
        names, frozen = leaf_names(params), self.frozen
        if callable(frozen):
            mask = [not frozen(name) for name in names]
        else:
            chosen = {n for each in frozen for n in select_weights(each, names, "`frozen`")}
            mask = [position not in chosen for position in range(len(names))]
        for name, weight, trained in zip(names, jax.tree.leaves(params), mask, strict=True):
            if trained and not jnp.issubdtype(weight.dtype, jnp.inexact):
                raise Error(
                    f"Weight {name!r} has the type {weight.dtype}, which has no gradient. Cast it "
                    f"to a float, or leave it untrained with Trainer(frozen=[{name!r}])."
                )
        if not any(mask):
            raise Error("There is nothing to train: `params` is empty or wholly frozen.")
        return mask

    def trainable(self, params: Any) -> Any:
        """The tree of weights that the optimizer sees: None stands for each frozen one."""
        weights, tree = jax.tree.flatten(params)
        mask = self.trains(params)
        return jax.tree.unflatten(
            tree, [w if trained else None for w, trained in zip(weights, mask, strict=True)]
        )

    def with_trained(self, params: Any, trained: Any) -> Any:
        weights, tree = jax.tree.flatten(params)
        fresh, mask = iter(jax.tree.leaves(trained)), self.trains(params)
        return jax.tree.unflatten(
            tree, [next(fresh) if t else w for w, t in zip(weights, mask, strict=True)]
        )

    def forward(self, state: TrainState, batch: Any, part: Any) -> tuple[Any, Any, Any]:
        """The loss, the next model state and the auxiliary outputs, for the step's micro-batch
        number `part`, counted over all replicas."""
        params, own = module_state.unpacked(state.params, state.model_state)
        extra, stateful = {}, own is not None
        parameters = _parameters(self.loss_fn)
        if stateful:
            if "state" not in parameters:
                raise Error("With a model state, the loss function needs a parameter `state`.")
            extra["state"] = own
        if "key" in parameters:
            step_key = jax.random.fold_in(jax.random.key(state.seed), state.step)
            extra["key"] = jax.random.fold_in(step_key, part)
        for name, parameter in parameters.items():
            if name not in extra and parameter.default is parameter.empty:
                raise Error(
                    f"The loss function has a parameter {name!r} that Trainer cannot fill. After "
                    "params and batch it may take `key`, and `state` if `init` got a model state."
                )
        _require_signature(self.loss_fn, extra)
        result = self.loss_fn(params, batch, **extra)

        wanted = ["loss", *["new_state"] * stateful, *["aux"] * self.has_aux]
        if len(wanted) > 1 and not (isinstance(result, tuple) and len(result) == len(wanted)):
            raise Error(f"The loss function must return the tuple ({', '.join(wanted)}).")
        parts = dict(zip(wanted, result if len(wanted) > 1 else [result], strict=True))
        new = module_state.after_loss(params, parts.get("new_state"), state.model_state)
        model_state = conformed(new, state.model_state, "The loss function")
        return _scalar_loss(parts["loss"], self.loss_fn), model_state, parts.get("aux")

    def scale(self, state: TrainState) -> Any:
        return self.scaling.scale(state.loss_scale) if self.scaling else jnp.float32(1)

    def update(self, state: TrainState, scaled: Sequence[Any], loss: Any, batch: Any) -> TrainState:
        """One step of the optimizer. `batch` is None unless the step has just one micro-batch."""
        weights = self.trainable(state.params)
        scaled = jax.tree.unflatten(jax.tree.structure(weights), scaled)

        def loss_at(trial: Any) -> Any:
            if batch is None:
                raise Error(
                    "This optimizer evaluates the loss itself, so it needs the whole batch at "
                    "once. Set accumulation and replicas to 1."
                )
            moved = dataclasses.replace(state, params=self.with_trained(state.params, trial))
            return self.forward(moved, batch, 0)[0]

        def extras(gradients: Any) -> dict[str, Any]:
            return _taken_by(self.optimizer, value=loss, grad=gradients, value_fn=loss_at)

        held = state.optimizer_state, state.loss_scale
        trained, optimizer_state, scale, _ = apply_optimizer(
            self.optimizer, weights, scaled, *held, extras
        )
        params = self.with_trained(state.params, trained)
        return TrainState(
            params, optimizer_state, state.model_state, scale, state.step + 1, state.seed
        )


def _taken_by(optimizer: Any, **extras: Any) -> dict[str, Any]:
    """The extra arguments that an optimizer's `update` accepts."""
    if not isinstance(optimizer, optax.GradientTransformationExtraArgs):
        return {}
    parameters = inspect.signature(optimizer.update).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in extras.items() if takes_any or name in parameters}


def _strong(x: Any) -> jax.Array:
    """An array without a weak type, which would be lost in the first step and force a retrace."""
    try:
        array = jnp.asarray(x)
    except (TypeError, ValueError):
        raise Error(f"Weights and state must be arrays, not {x!r}.") from None
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def _parameters(loss_fn: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Those after params and batch."""
    try:
        parameters = list(inspect.signature(loss_fn).parameters.values())
    except (TypeError, ValueError):
        return {}
    return {
        p.name: p for p in parameters[2:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    }


def _require_signature(loss_fn: Callable[..., Any], extra: dict[str, Any]) -> None:
    try:
        inspect.signature(loss_fn).bind(None, None, **extra)
    except TypeError as error:
        raise Error(
            f"A loss function takes (params, batch), but this one cannot: {error}."
        ) from None
    except ValueError:  # it has no signature to check
        pass


def _scalar_loss(loss: Any, loss_fn: Callable[..., Any]) -> jax.Array:
    code = getattr(loss_fn, "__code__", None)
    where = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
    if isinstance(loss, tuple | list | dict) or loss is None:
        raise Error(
            f"The loss function{where} must return a scalar, not a {type(loss).__name__}. "
            "To return (loss, aux), pass has_aux=True."
        )
    loss = jnp.asarray(loss)
    if loss.shape or not jnp.issubdtype(loss.dtype, jnp.floating):
        raise Error(
            f"The loss function{where} must return a float scalar, but gives {loss.dtype} of "
            f"shape {loss.shape}. Return the mean, as a float."
        )
    return loss
