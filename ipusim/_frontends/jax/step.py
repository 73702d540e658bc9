"""A `Trainer`'s step for one signature, with the glue that runs its program on pytrees."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipusim._core.batches import BatchSplit
from ipusim._core.feeder import Feeder
from ipusim._core.limits import check_replicas
from ipusim._core.options import Options
from ipusim._core.prepared import Prepared
from ipusim._core.training_step import TrainingStep
from ipusim._frontends.jax import micro_batches
from ipusim._frontends.jax.objective import Objective, TrainState
from ipusim._tracing.arguments import Arguments
from ipusim._tracing.importer import distinguish_names
from ipusim._tracing.shardings import in_automatic_mode
from ipusim._tracing.values import abstract, from_ir, leaf_names, to_ir
from ipusim.ir.editing import Emitter, replace_input
from ipusim.ir.errors import Error, suggest
from ipusim.ir.graph import Residence, Spec, Tensor, constant
from ipusim.ir.ops.exchange import all_replicas
from ipusim.ir.ports import Anchor, Port, Role
from ipusim.ir.program import Program
from ipusim.ir.transforms.training.autodiff import GRADIENT_PREFIX
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla.numerics.faults import checked

STEP_GRADIENTS = "step_gradients/"  # anchors the gradient that the optimizer gets for a weight
_LOSS, _SHARE = "step/loss", "step/share"
_COMBINED_BY = {"b": "or", "i": "rounded_mean", "u": "rounded_mean"}  # model state, by its kind
_ROLES = {
    "params": Role.WEIGHTS,
    "optimizer_state": Role.OPTIMIZER_STATE,
    "model_state": Role.MODEL_STATE,
    "step": Role.SEED,
    "seed": Role.SEED,
}


class StepResult(NamedTuple):
    state: TrainState
    loss: jax.Array
    aux: Any
    anchors: dict[str, jax.Array]


class TracedStep:
    """Traces the loss of one micro-batch, and has a `TrainingStep` complete it if it `trains`."""

    def __init__(
        self,
        arguments: Arguments,
        objective: Objective,
        anchors: Mapping[str, Anchor],
        target: Target,
        options: Options,
        trains: bool = True,
    ) -> None:
        self.arguments, self._objective, self._anchors = arguments, objective, anchors
        check_replicas(options.replicas)
        self._split = BatchSplit.of(options)
        self._state, batch = arguments.call(*arguments.shapes.values())
        if not isinstance(self._state, TrainState):
            raise Error("A step takes the state that `init`, `restore` or the last step returned.")
        objective.require_own(self._state)
        leaves, tree = jax.tree.flatten(batch)
        streams = dict(zip(leaf_names(batch, "batch"), leaves, strict=True))
        self._axes = micro_batches.sample_axes(objective, batch)
        shapes = map(self._split.micro_shape, streams, leaves, self._axes.values())
        self._batch = jax.tree.unflatten(tree, shapes)
        self._trace_forward(batch, trains)
        self._program.samples = micro_batches.sample_count(streams, self._axes, self._split)
        step = TrainingStep(self._program, options, self._loss, self._share())
        loss = step.weighted_loss()
        self._return(_LOSS, loss, Anchor("sum"))
        if trains:
            self._train(step, loss)
        else:
            self._program.main.updates = {}
        distinguish_names(self._program.main)

        def retrace(other: Options) -> Prepared:
            again = objective.for_trials
            return TracedStep(arguments, again, anchors, target, other, trains).prepared

        self.prepared = Prepared(self._program, target, options, retrace)

        self._feeder = Feeder(self.prepared)

    def _trace_forward(self, whole: Any, trains: bool) -> None:
        split, state = self._split, self._state
        forward = micro_batches.trace_forward(self._objective, split, state, whole)
        graph, results = forward.graph, forward.results
        self._loss_type, _, state_types, self._aux = results
        self._program = Program(graph)
        replace_input(graph, graph.inputs[-1], "micro_batch_index")
        tree = jax.tree.structure((state, self._batch))
        self._variables, self._batch_inputs = jax.tree.unflatten(tree, graph.inputs)
        self._declare_ports(trains)
        if split.parts_of_step > 1:
            micro_batches.note_doubtful_split(self._program, forward)

        tree = jax.tree.structure(results)
        self._loss, self._scale, model_state, aux = jax.tree.unflatten(tree, graph.outputs)
        graph.outputs = []
        e, makers = Emitter(graph), graph.producers()
        olds, news = jax.tree.leaves(self._variables.model_state), jax.tree.leaves(model_state)
        for variable, new, own in zip(olds, news, jax.tree.leaves(state_types), strict=True):
            graph.updates[variable] = new
            if split.replicas > 1 and not jnp.issubdtype(own.dtype, jax.dtypes.prng_key):
                combine = _COMBINED_BY.get(new.dtype.kind, "mean")
                with e.like(makers.get(new)):
                    groups = all_replicas(split.replicas)
                    graph.updates[variable] = e.op("all_reduce", new, groups=groups, op=combine)
        self._aux_names = leaf_names(self._aux, "step/aux")
        for name, tensor in zip(self._aux_names, jax.tree.leaves(aux), strict=True):
            self._return(name, tensor, Anchor("all"))

    def _declare_ports(self, trains: bool) -> None:
        program = self._program
        inputs = jax.tree.leaves(self._batch_inputs)
        for x, (name, axis) in zip(inputs, self._axes.items(), strict=True):
            program.declare(x, name, Residence.HOST, Port(Role.BATCH, axis, per_replica=True))
        for field in dataclasses.fields(self._state):
            tree, role = getattr(self._variables, field.name), _ROLES.get(field.name)
            if role is Role.SEED and not trains:  # the step then stays as it is
                role = None
            names = leaf_names(tree, "" if field.name == "params" else field.name)
            for x, name in zip(jax.tree.leaves(tree), names, strict=True):
                while name in program.ports:
                    name += "'"
                program.declare(x, name, Residence.DEVICE, Port(role))
        self._names = [x.name for x in program.main.inputs]
        for name, leaf in zip(self._names, self.arguments.shapes, strict=True):
            program.shard(name, self.arguments.shardings.get(leaf))
        distinguish_names(program.main)

    def _share(self) -> Tensor:
        """This micro-batch's share in the loss of the step."""
        wide = np.promote_types(self._loss.dtype, np.float32)
        if not self._objective.micro_batch_weight:
            return constant(1 / self._split.parts_of_step, wide)
        share = Emitter(self._program.main).parameter(Spec((), wide))
        self._program.declare(share, _SHARE, Residence.HOST, Port(Role.BATCH, per_replica=True))
        return share

    def _train(self, step: TrainingStep, weighted: Tensor) -> None:
        objective, split = self._objective, self._split
        pairs = zip(
            jax.tree.leaves(self._variables.params),
            objective.trains(self._state.params),
            strict=True,
        )
        weights = [weight for weight, trained in pairs if trained]
        asked = self._resolve_anchors()
        gradients = step.differentiate(self._scale, [*asked.values(), *weights], len(asked))
        for name, gradient in zip(asked, gradients, strict=False):
            plain = step.unscaled(gradient, self._scale) if objective.scaling else gradient
            self._return(name, plain, self._anchors[name])
        masked = [step.masked(gradient) for gradient in gradients[len(asked) :]]
        totals, loss = list(map(step.total, masked)), step.total(weighted)

        is_whole = split.parts_of_step == 1
        batch, inputs = (self._batch, self._batch_inputs) if is_whole else (None, None)
        shapes = self._state, [abstract(x.spec) for x in totals], abstract(loss.spec), batch
        given = self._variables, totals, loss, inputs
        new = step.update(objective.update, shapes, *given, earlier=objective.traced_updates)
        jax.tree.map(step.assign, self._variables, new)
        for weight, total in zip(weights, totals, strict=True):
            if (name := STEP_GRADIENTS + weight.name) in self._anchors:
                self._return(name, total, self._anchors[name])

    def _resolve_anchors(self) -> dict[str, Tensor]:
        """Returns the tensors that are anchored, and gives those whose gradient is."""
        named = {"loss": self._loss, **{x.name: x for x in self._program.main.tensors() if x.name}}
        asked = {}
        for name, anchor in self._anchors.items():
            base = name.removeprefix(GRADIENT_PREFIX)
            if name.startswith(STEP_GRADIENTS):
                continue
            if base not in named:
                inner = {x.name for graph in self._program.graphs() for x in graph.tensors()}
                raise Error(
                    f"Cannot anchor {base!r}: it lies inside a loop, a branch or a custom "
                    "derivative. Return it from there, and name the result."
                    if base in inner
                    else f"Cannot anchor {name!r}: there is no tensor {base!r}. Name one with "
                    f"ipusim.name(x, {base!r}). {suggest(base, named)}"
                )
            if base == name:
                self._return(name, named[name], anchor)
            else:
                asked[name] = named[base]
        return asked

    def _return(self, name: str, tensor: Tensor, anchor: Anchor) -> None:
        # An anchor may have the name of an input, and host buffers must differ in name.
        self._program.add_output(tensor, f"out/{name}", anchor)

    def run(self, leaves: Sequence[Any]) -> Any:
        state, (rest, fault) = in_automatic_mode(self._run, leaves, self._state)
        return checked(StepResult(state, *rest), fault)

    def _run(self, *leaves: Any) -> tuple[TrainState, Any]:
        split, source = self._split, self._program
        given = dict(zip(self._names, map(to_ir, leaves), strict=True))
        for name, _ in self._objective.batch_axes:
            if (name := f"batch/{name}") in given and np.ndim(given[name]):
                given[name] = micro_batches.dealt(split, given[name], self._axes[name])
        if self._objective.micro_batch_weight:
            batch = self.arguments.call(*leaves)[1]
            shares = micro_batches.micro_batch_shares(self._objective, split, batch)
            given[_SHARE] = shares.astype(self._feeder.streams[_SHARE].dtype)
        outputs, written, fault = self._feeder.apply(given)
        tensors = dict(zip(source.output_names, source.main.outputs, strict=True))

        def fetch(name: str) -> jax.Array:
            name = f"out/{name}"
            anchor = source.anchors[name]
            steps = 1 if anchor.returns in ("final", "sum") else split.steps // anchor.period
            leading = (steps, self._feeder.slots(name) // steps, split.replicas)
            return jnp.reshape(
                outputs[name], (*(n for n in leading if n > 1), *tensors[name].shape)
            )

        def variable(tensor: Tensor, aval: Any) -> Any:
            return from_ir(written.get(tensor.name, given[tensor.name]), aval)

        aux_types, aux_tree = jax.tree.flatten(self._aux)
        state, *rest = (
            jax.tree.map(variable, self._variables, self._state),
            (fetch(_LOSS).sum() / split.steps).astype(self._loss_type.dtype),
            jax.tree.unflatten(aux_tree, map(from_ir, map(fetch, self._aux_names), aux_types)),
            {name: fetch(name) for name in self._anchors},
        )
        return state, (rest, fault)
