"""`ipusim.Trainer`."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from ipusim._core.batches import BatchSplit
from ipusim._core.options import Options, resolve
from ipusim._core.prepared import Prepared
from ipusim._files import PathLike
from ipusim._frontends.jax import checkpoint as _checkpoint
from ipusim._frontends.jax import module_state, verify
from ipusim._frontends.jax.jit import CompiledFunction
from ipusim._frontends.jax.objective import Objective, TrainState, packed, unpacked
from ipusim._frontends.jax.old_literals import with_stored_literals
from ipusim._frontends.jax.step import StepResult, TracedStep
from ipusim._tracing.shardings import sharding_of
from ipusim.ir.errors import Error, suggest
from ipusim.ir.ports import Anchor
from ipusim.ir.transforms.training.autodiff import GRADIENT_PREFIX
from ipusim.lowering.tiles import targets
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla import heartbeat
from ipusim.lowering.xla.devices import replicated

if TYPE_CHECKING:
    from ipusim._report import Report

Anchors = Mapping[str, Anchor | str] | Iterable[str]


def gradient_of(name: str) -> str:
    """The name under which the gradient of a tensor is anchored."""
    return GRADIENT_PREFIX + name


class Trainer:
    """Trains `loss_fn(params, batch)`, the mean loss of a batch, with an Optax optimizer.

    `loss_fn` may also take `key`, a PRNG key that differs by step, micro-batch and replica, and
    `state`, the model state given to `init`. It returns the loss, then the new state if it has
    one, then auxiliary outputs if `has_aux`. In its place may stand a loaded ONNX model, whose
    output `loss` is minimised. `target` and `options` then default to the model's.

    `frozen` lists weights or their prefixes, or is a test of a weight's name.
    `micro_batch_weight(batch)` counts what the loss averages over, such as a mask's ones.
    With `donate`, a step reuses the host memory of its state, which must not be read again.
    """

    def __init__(
        self,
        loss_fn: Any,
        optimizer: Any,
        *,
        target: str | Target | None = None,
        options: Options | None = None,
        has_aux: bool = False,
        frozen: Sequence[str] | Callable[[str], bool] = (),
        micro_batch_weight: Callable[[Any], Any] | None = None,
        loss: str | None = None,
        donate: bool = False,
    ) -> None:
        self._model = loss_fn if hasattr(loss_fn, "output_names") else None
        if self._model is not None:
            target = self._model.target if target is None else target
            options = self._model.options if options is None else options
            loss_fn = _loss_of_model(self._model, loss, has_aux)
        elif loss is not None:
            raise Error("`loss` names an output of an ONNX model. A loss function needs none.")
        self.target = targets.target("gc200" if target is None else target)
        self.options = resolve(options)
        if not callable(loss_fn):
            raise Error(f"Trainer takes a loss function or a loaded model, not {loss_fn!r}.")
        frozen = [frozen] if isinstance(frozen, str) else frozen
        if isinstance(frozen, Mapping):
            raise Error("`frozen` takes the names of weights or a test of a name, not a mask.")
        optimizer = _checked_optimizer(optimizer)
        declared = () if self._model is None else self._model._batch_axes.items()
        axes = tuple((name, axis) for name, axis in declared if axis != 0)
        self._objective = Objective(loss_fn, optimizer, has_aux, frozen, micro_batch_weight, axes)
        self._donate = donate
        self._steps: dict[Any, CompiledFunction] = {}

    def init(self, params: Any = None, model_state: Any = None) -> TrainState:
        """The state before the first step. An ONNX model brings its own `params` and statistics."""
        state = self._objective.init(*self._given(params, model_state), self.options.seed)
        if self._donate:
            state = jax.tree.map(jnp.copy, state)
        return self._placed(state)

    def step(self, state: TrainState, batch: Any) -> tuple[TrainState, Any]:
        """Train on a global batch. Returns the new state and the mean loss, or `(loss, aux)`."""
        state, loss, aux, _ = self._call(self._compiled(), state, batch)
        return state, (loss, aux) if self._objective.has_aux else loss

    def run(self, state: TrainState, batch: Any, anchors: Anchors = ()) -> StepResult:
        """`step`, which also reads out tensors by name: `{name: Anchor}`, or names for "all"."""
        return self._call(self._compiled(_anchor_items(anchors)), state, batch)

    def evaluate(self, state: TrainState, batch: Any) -> Any:
        """The loss, or `(loss, aux)`, from the forward pass alone, placed as the step's is."""
        _, loss, aux, _ = self._call(self._compiled(trains=False), state, batch)
        return (loss, aux) if self._objective.has_aux else loss

    def params(self, state: TrainState) -> Any:
        return state.params

    def report(self, params: Any, batch: Any, model_state: Any = None) -> "Report":
        """Whether one step fits and how long it takes. Shapes are enough, and so is a state."""
        return self.inspect(params, batch, model_state).report

    def ir(self, params: Any, batch: Any, model_state: Any = None) -> str:
        return self.inspect(params, batch, model_state).text()

    def inspect(self, params: Any, batch: Any, model_state: Any = None) -> Prepared:
        return self._compiled().inspect(self._abstract_state(params, model_state), batch)

    def save(self, state: TrainState, path: PathLike) -> None:
        """Write a checkpoint. Of several hosts only the first does, and the others wait for it."""
        state = packed(state)
        heartbeat.on_first_host(f"save {Path(path).name}", lambda: _checkpoint.save(state, path))

    def restore(self, path: PathLike, params: Any = None, model_state: Any = None) -> TrainState:
        """Read a checkpoint. `params` and `model_state` give the trees; shapes are enough."""
        like = with_stored_literals(
            path, self._abstract_state(params, model_state), self._objective
        )
        state = _checkpoint.restore(path, like)
        return self._placed(state)

    def replace_optimizer(self, state: TrainState, optimizer: Any) -> TrainState:
        """Go on with an optimizer of the same structure, and return the state to go on from.

        One of `ipusim.optimizers` keeps its numbers in the state, so nothing is compiled again.
        """
        old, state = self._objective, packed(state)
        new = dataclasses.replace(old, optimizer=_checked_optimizer(optimizer))
        keeps_program = hasattr(optimizer, "adopt") and hasattr(old.optimizer, "adopt")
        if keeps_program:
            scale = state.loss_scale
            state = dataclasses.replace(
                state,
                optimizer_state=optimizer.adopt(state.optimizer_state),
                loss_scale=new.scaling.adopt(scale) if new.scaling and old.scaling else scale,
            )
        fresh = jax.eval_shape(lambda: new.init(state.params, state.model_state, 0))
        if _structure(fresh) != _structure(state):
            raise Error(
                "The replacement optimizer has another structure, so it cannot take over the "
                "state. Change only hyper-parameters, or start afresh with a new Trainer."
            )
        self._objective = new
        if not keeps_program or _fixed_parts(new.scaling) != _fixed_parts(old.scaling):
            self._steps = {}
        return self._placed(state)

    def verify(
        self, params: Any, batch: Any, model_state: Any = None, *, tolerance: float | None = None
    ) -> verify.Verification:
        """Compare the loss, gradients and state of one step with the untransformed program's.

        Raises `VerificationError` for the first tensor that differs by more than `tolerance` of
        its largest value: 1e-3 by default, or 5e-2 when the step has 16-bit floats.
        """
        if self.options.synthetic_data != "off":
            raise Error('verify compares on your batch, so it needs synthetic_data="off".')
        state = params if isinstance(params, TrainState) else self.init(params, model_state)
        state = packed(state)
        anchors = _anchor_items(verify.gradient_anchors(self._objective, state.params))
        result = self._compiled(anchors)(jax.tree.map(jnp.copy, state), self._checked(batch))
        if tolerance is None:
            tensors = (x for op in self.inspect(state, batch).source.ops() for x in op.outputs)
            is_coarse = any("float" in x.dtype.name and x.dtype.itemsize < 4 for x in tensors)
            tolerance = 5e-2 if is_coarse or self.options.partials == "float16" else 1e-3
        split = BatchSplit.of(self.options)
        return verify.compare(self._objective, split, state, batch, result, tolerance)

    def _under(self, options: Options, target: Target) -> "Trainer":
        """A trainer that shares what this one has traced of the optimizer."""
        twin = copy.copy(self)
        twin.options, twin.target, twin._steps = options, target, {}
        twin._objective = self._objective.for_trials
        return twin

    def _given(self, params: Any, model_state: Any) -> tuple[Any, Any]:
        if self._model is not None:
            params = self._model.weights if params is None else params
            model_state = (self._model.statistics or None) if model_state is None else model_state
        if params is None:
            raise Error("Pass `params`: only an ONNX model brings its own weights.")
        return module_state.packed(params, model_state)

    def _placed(self, state: TrainState) -> TrainState:
        return unpacked(replicated(state, self.options.replicas * self.options.tensor_parallel))

    def _call(self, step: CompiledFunction, state: TrainState, batch: Any) -> StepResult:
        result = step(own := packed(state), self._checked(batch))
        return result if own is state else result._replace(state=unpacked(result.state))

    def _checked(self, batch: Any) -> Any:
        """JAX would wrap the 64-bit integers of an ONNX model's inputs in silence."""
        if self._model is None or not isinstance(batch, Mapping):
            return batch
        from ipusim._operators.values import narrow  # here, so that only ONNX's users import onnx

        return {name: narrow(value, f"Input {name!r}") for name, value in batch.items()}

    def _abstract_state(self, params: Any, model_state: Any) -> TrainState:
        if isinstance(params, TrainState):
            return packed(params)
        params, model_state = self._given(params, model_state)
        state = self._objective.shapes(params, model_state)

        def with_sharding(shape: Any, x: Any) -> Any:
            given = getattr(x, "sharding", None)
            return shape.update(sharding=given) if sharding_of(given, len(shape.shape)) else shape

        return dataclasses.replace(state, params=jax.tree.map(with_sharding, state.params, params))

    def _compiled(
        self, anchors: tuple[tuple[str, Anchor], ...] = (), trains: bool = True
    ) -> CompiledFunction:
        if (anchors, trains) not in self._steps:
            options = self.options if trains else _for_inference(self.options)
            setting = self._objective, dict(anchors), self.target, options, trains

            def train_step(state: TrainState, batch: Any) -> tuple[TrainState, Any]:
                return state, batch

            self._steps[anchors, trains] = CompiledFunction(
                train_step,
                self.target,
                options,
                lambda arguments: TracedStep(arguments, *setting),
                static={},
                jit_arguments={"donate_argnums": (0,) if self._donate and trains else ()},
            )
        return self._steps[anchors, trains]


def _for_inference(options: Options) -> Options:
    return dataclasses.replace(
        options,
        recompute="none",
        shard_optimizer_state=False,
        merge_updates="none",
        merge_collectives=False,
        merged_collectives=(),
        shard_accumulators=False,
        offload=tuple(
            kind for kind in options.offload if kind not in ("accumulators", "activations")
        ),
    )


def _checked_optimizer(optimizer: Any) -> Any:
    has_methods = hasattr(optimizer, "init") and hasattr(optimizer, "update")
    if not has_methods or isinstance(optimizer, type):
        raise Error(
            f"{optimizer!r} is no optimizer. Pass one of Optax's, such as optax.adam(1e-3), or "
            "one of ipusim.optimizers."
        )
    return optimizer


def _loss_of_model(model: Any, loss: str | None, has_aux: bool) -> Callable[..., Any]:
    names = list(model.output_names)
    if loss is None and len(names) == 1:
        loss = names[0]
    if loss not in names:
        raise Error(f"Name the model's output to minimise with `loss`. {suggest(loss, names)}")

    def loss_fn(params: Any, batch: Any, key: jax.Array, state: Any = None) -> Any:
        if not isinstance(batch, Mapping):
            raise Error(f"A batch is a dictionary of the model's inputs: {model.input_names}.")
        outputs, statistics = model.apply_with_statistics(params, state or {}, batch, key)
        value = outputs.pop(loss)
        value = value.reshape(()) if value.size == 1 else value
        extras = [statistics] * (state is not None) + [outputs] * has_aux
        return (value, *extras) if extras else value

    return loss_fn


def _anchor_items(anchors: Anchors) -> tuple[tuple[str, Anchor], ...]:
    if not isinstance(anchors, Mapping):
        anchors = dict.fromkeys([anchors] if isinstance(anchors, str) else anchors, "all")
    return tuple((k, v if isinstance(v, Anchor) else Anchor(v)) for k, v in anchors.items())


def _structure(state: TrainState) -> Any:
    leaves, tree = jax.tree.flatten(state)
    return tree, [(x.shape, x.dtype) for x in leaves]


def _fixed_parts(scaling: Any) -> Any:
    """What a compiled step has built in of a loss scaling: all but a fixed scale's value."""
    return scaling if hasattr(scaling, "period") else type(scaling)
