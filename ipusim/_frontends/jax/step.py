"""A training step of one signature, as a program with the glue that runs it on pytrees."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipusim._core.batches import BatchSplit
from ipusim._core.prepared import Prepared
from ipusim._core.options import Options
from ipusim._tracing.arguments import Arguments
from ipusim._tracing.collectives import ReplicaAxis
from ipusim._tracing.importer import distinguish_names, trace
from ipusim._tracing.values import abstract, from_ir, leaf_names, to_ir
from ipusim._frontends.jax.objective import REPLICA_AXIS, Objective, TrainState
from ipusim.ir.editing import Emitter
from ipusim.ir.errors import Error, suggest
from ipusim.ir.graph import Kind, Origin, Section, Spec, Tensor, constant, is_float
from ipusim.ir.ops.exchange import all_replicas
from ipusim.ir.program import Anchor, Program
from ipusim.ir.transforms.training.autodiff import GRADIENT_PREFIX
from ipusim.lowering.xla.host_passes.checks import FAULT_OUTPUT
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla.numerics.faults import checked

STEP_GRADIENTS = "step_gradients/"  # anchors the gradient that the optimizer gets for a weight
_LOSS, _SHARE = "step/loss", "step/share"
_FLOAT, _INDEX = np.dtype(np.float32), np.dtype(np.int32)
_ROLES = {"params": "weights", "optimizer_state": "optimizer_state", "model_state": "model_state"}


class StepResult(NamedTuple):
    state: TrainState
    loss: jax.Array
    aux: Any
    anchors: dict[str, jax.Array]


class TrainingStep:
    """Builds the graph of one micro-batch, with markers where the passes take over."""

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
        self._split = BatchSplit.of(options)
        self._state, batch = arguments.call(*arguments.shapes.values())
        if not isinstance(self._state, TrainState):
            raise Error("A step takes the state that `init`, `restore` or the last step returned.")
        objective.require_own(self._state)
        leaves, self._batch_tree = jax.tree.flatten(batch)
        streams = dict(zip(leaf_names(batch, "batch"), leaves, strict=True))
        self._batch = jax.tree.unflatten(self._batch_tree, self._split.micro_shapes(streams))
        self._streams = list(streams)

        self._trace_forward()
        self._program.samples = _sample_count(streams, self._split)
        self._program.batch_axes = {name: 0 for name, x in streams.items() if x.shape}
        self._program.per_replica = {*streams, _SHARE}
        share, loss = self._weigh_loss()
        if trains:
            self._update(*self._differentiate(share, loss))
        else:
            self._program.main.updates = {}
        distinguish_names(self._program.main)

        def retrace(other: Options) -> Prepared:
            return TrainingStep(arguments, objective, anchors, target, other, trains).prepared

        self.prepared = Prepared(self._program, target, options, retrace)

    def _trace_forward(self) -> None:
        split, state = self._split, self._state

        def forward(state: TrainState, batch: Any, micro_batch: Any) -> Any:
            part = micro_batch * split.replicas + jax.lax.axis_index(REPLICA_AXIS)
            loss, model_state, aux = self._objective.forward(state, batch, part)
            return loss, self._objective.scale(state), model_state, aux

        axis, index = ReplicaAxis(REPLICA_AXIS, split.replicas), abstract(Spec((), _INDEX))
        graph, results, captured = trace(
            forward, state, self._batch, index, name="train_step", axis=axis
        )
        if captured:
            raise Error("The loss function closes over a traced value. Pass it in the batch.")
        self._loss_type, _, _, self._aux = results
        self._program = Program(graph)
        self._e = e = Emitter(graph)
        e.emit("micro_batch_index", []).outputs = [graph.inputs.pop()]
        graph.ops.insert(0, graph.ops.pop())

        inputs = iter(graph.inputs)
        self._variables: TrainState = jax.tree.map(lambda _: next(inputs), state)
        self._batch_inputs = list(inputs)
        for tensor, name in zip(self._batch_inputs, self._streams, strict=True):
            tensor.name, tensor.kind = name, Kind.STREAM
        taken = set(self._streams)
        for field in dataclasses.fields(state):
            tree = getattr(self._variables, field.name)
            names = leaf_names(tree, "" if field.name == "params" else field.name)
            for tensor, name in zip(jax.tree.leaves(tree), names, strict=True):
                while name in taken:
                    name += "'"
                taken.add(name)
                tensor.name, tensor.kind = name, Kind.VARIABLE
                if field.name in _ROLES:
                    self._program.roles[name] = _ROLES[field.name]
        distinguish_names(graph)

        self._loss, self._scale, *rest = graph.outputs
        graph.outputs = []
        self._makers = graph.producers()
        for variable in jax.tree.leaves(self._variables.model_state):
            new = rest.pop(0)
            with e.like(self._makers.get(new)):
                graph.updates[variable] = self._across(new, "mean") if is_float(new.dtype) else new
        self._aux_names = leaf_names(self._aux, "step/aux")
        for name, tensor in zip(self._aux_names, rest, strict=True):
            self._return(name, tensor, Anchor("all"))

    def _weigh_loss(self) -> tuple[Tensor, Tensor]:
        """This micro-batch's share in the loss of the step, and what it adds to that."""
        e, split, wide = self._e, self._split, np.promote_types(self._loss.dtype, _FLOAT)
        if self._objective.micro_batch_weight:
            share = e.parameter(Spec((), wide), _SHARE, Kind.STREAM)
        else:
            share = constant(1 / (split.micro_batches * split.replicas), wide)
        with e.like(self._makers.get(self._loss), recompute=None):
            weighted = self._unless_empty(e.op("mul", e.cast(self._loss, wide), share), share)
        self._return(_LOSS, weighted, Anchor("sum"))
        return share, weighted

    def _differentiate(self, share: Tensor, weighted: Tensor) -> tuple[list[Tensor], Tensor]:
        """The step's gradients, still scaled, and its loss."""
        e, loss = self._e, self._loss
        maker = self._makers.get(loss)
        if maker and maker.kind == "cast" and maker.inputs[0].dtype == _FLOAT:
            loss = maker.inputs[0]  # so that the loss scale never passes through a half
        trains = self._objective.trains(self._state.params)
        weights = jax.tree.leaves(self._variables.params)
        self._weights = [w for w, trained in zip(weights, trains, strict=True) if trained]
        asked = self._resolve_anchors()
        with e.like(maker, recompute=None):
            seed = e.cast(e.op("mul", e.cast(self._scale, share.dtype), share), loss.dtype)
            required = tuple(range(len(asked)))
            wrt = [*asked.values(), *self._weights]
            gradients = e.emit("gradient", [loss, seed, *wrt], required=required).outputs
        with e.like(section=Section.BACKWARD):
            for name, gradient in zip(asked, gradients, strict=False):
                self._return(name, self._unscaled(gradient), self._anchors[name])
            gradients = [self._unless_empty(g, share) for g in gradients[len(asked) :]]
        with e.like(section=Section.UPDATE):
            e.origin = Origin(module="optimizer")
            *totals, value = (self._across(e.op("accumulate", g)) for g in (*gradients, weighted))
        return totals, value

    def _unless_empty(self, x: Tensor, share: Tensor) -> Tensor:
        """Zero for a micro-batch of no weight, whose mean may be 0 / 0."""
        if share.is_constant:
            return x
        is_empty = self._e.op("eq", share, constant(0, share.dtype))
        return self._e.op("select", is_empty, x, constant(0, x.dtype))

    def _unscaled(self, gradient: Tensor) -> Tensor:
        if not self._objective.scaling:
            return gradient
        return self._e.op("div", self._e.cast(gradient, _FLOAT), self._scale)

    def _across(self, x: Tensor, combine: str = "add") -> Tensor:
        replicas = self._split.replicas
        if replicas == 1:
            return x
        return self._e.op("all_reduce", x, groups=all_replicas(replicas), op=combine)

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

    def _update(self, gradients: list[Tensor], loss: Tensor) -> None:
        e, graph, split = self._e, self._program.main, self._split
        is_whole = split.micro_batches * split.replicas == 1
        shapes = [abstract(g.spec) for g in gradients], abstract(loss.spec)
        batch, batch_inputs = (self._batch, self._batch_inputs) if is_whole else (None, [])
        axis = ReplicaAxis(REPLICA_AXIS, split.replicas)
        update = trace(self._objective.update, self._state, *shapes, batch, axis=axis).graph
        variables = jax.tree.leaves(self._variables)
        for op in (op for each in update.graphs() for op in each.ops):
            op.origin = dataclasses.replace(op.origin, module="optimizer")
            op.settings = dataclasses.replace(op.settings, section=Section.UPDATE)
        results = e.inline(update, [*variables, *gradients, loss, *batch_inputs])
        graph.updates.update(
            (v, new) for v, new in zip(variables, results, strict=True) if new is not v
        )
        for weight, gradient in zip(self._weights, gradients, strict=True):
            if (name := STEP_GRADIENTS + weight.name) in self._anchors:
                self._return(name, gradient, self._anchors[name])

    def _return(self, name: str, tensor: Tensor, anchor: Anchor) -> None:
        # An anchor may have the name of an input, and host buffers must differ in name.
        name = f"out/{name}"
        self._program.main.outputs.append(tensor)
        self._program.output_names.append(name)
        self._program.anchors[name] = anchor

    def run(self, leaves: Sequence[Any]) -> Any:
        self.prepared.announce()
        split, source = self._split, self.prepared.source
        variables = jax.tree.leaves(self._variables)
        given = {v.name: to_ir(x) for v, x in zip(variables, leaves, strict=False)}
        batch = leaves[len(variables) :]
        for name, x in zip(self._streams, batch, strict=True):
            given[name] = split.deal(to_ir(x), shared=name not in source.batch_axes)
        if self._objective.micro_batch_weight:
            wide = np.promote_types(self._loss.dtype, _FLOAT)
            whole = jax.tree.unflatten(self._batch_tree, batch)
            shares = micro_batch_shares(self._objective, split, whole)
            given[_SHARE] = split.deal(shares.astype(wide))
        outputs, written = self.prepared.run(given)
        shapes = dict(zip(source.output_names, source.main.outputs, strict=True))

        def fetch(name: str) -> jax.Array:
            x = split.collect(outputs[f"out/{name}"], shapes[f"out/{name}"].shape)
            anchor = source.anchors[f"out/{name}"]
            steps = 1 if anchor.returns in ("final", "sum") else split.steps // anchor.period
            leading = (steps, len(x) // steps, split.replicas)
            return x.reshape((*(n for n in leading if n > 1), *x.shape[2:]))

        def variable(tensor: Tensor, aval: Any) -> Any:
            return from_ir(written.get(tensor.name, given[tensor.name]), aval)

        aux_types, aux_tree = jax.tree.flatten(self._aux)
        result = StepResult(
            jax.tree.map(variable, self._variables, self._state),
            (fetch(_LOSS).sum() / split.steps).astype(self._loss_type.dtype),
            jax.tree.unflatten(aux_tree, map(from_ir, map(fetch, self._aux_names), aux_types)),
            {name: fetch(name) for name in self._anchors},
        )
        return checked(result, outputs.get(FAULT_OUTPUT))


def in_parts(batch: Any, split: BatchSplit) -> Any:
    """A global batch with a leading axis of micro-batches."""
    return jax.tree.map(
        lambda x: (
            jnp.reshape(x, (split.parts, -1, *x.shape[1:]))
            if jnp.ndim(x)
            else jnp.broadcast_to(x, (split.parts,))
        ),
        batch,
    )


def micro_batch_shares(objective: Objective, split: BatchSplit, batch: Any) -> jax.Array:
    """Each micro-batch's weight in its step. The host works these out, since a replica needs
    the total before it has seen the other micro-batches."""
    weigh = objective.micro_batch_weight or (lambda _: 1)
    weights: Any = jax.vmap(weigh, axis_size=split.parts)(in_parts(batch, split))
    if jnp.shape(weights) != (split.parts,):
        raise Error("micro_batch_weight must return one number, such as the sum of a mask.")
    by_step = weights.astype(float).reshape(split.steps, -1)
    totals = by_step.sum(1, keepdims=True)
    return (by_step / jnp.where(totals == 0, 1, totals)).ravel()


def _sample_count(streams: Mapping[str, Any], split: BatchSplit) -> int | None:
    sizes = {name: x.shape[0] for name, x in streams.items() if x.shape}
    if split.parts > 1 and len(set(sizes.values())) != 1:
        listing = ", ".join(f"{name} has {size}" for name, size in sizes.items()) or "it has none"
        raise Error(
            f"To be split into {split.parts} micro-batches, the batch needs arrays that are all "
            f"equally long, but {listing}. Close over what all samples share."
        )
    return next(iter(sizes.values()), None)
