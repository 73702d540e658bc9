"""Traces a model into the program of one micro-batch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from ipusim._operators import protos
from ipusim._operators.errors import node_name
from ipusim._operators.graphcore.domain import DOMAIN, Surroundings, surrounded_by
from ipusim._operators.node import SMALL
from ipusim._operators.standard.random import may_draw
from ipusim._operators.values import Value, narrow, on_host
from ipusim._tracing import scopes
from ipusim._tracing.importer import trace
from ipusim._tracing.values import abstract
from ipusim.ir.graph import Residence, Spec, Tensor, is_float
from ipusim.ir.ports import Port, Role
from ipusim.ir.program import Program
from ipusim.popart import _hints, _names
from ipusim.popart._semantics import SEARCHES, PopartEvaluator, declared_dtypes
from ipusim.popart._sessions.model import Model

KEY = Spec((2,), np.dtype(np.uint32))  # what the host streams as randomness for each micro-batch
Nodes = Sequence[onnx.NodeProto]
SettingsOf = Callable[[onnx.NodeProto], Mapping[str, Any]]


class Forward:
    """The traced model.

    Attributes:
        tensors: The IR's tensor for each input, weight and wanted id, and for those of `halves`
            that are float16.
        specs: The type of every id, with 64-bit types as the model has them.
    """

    def __init__(
        self,
        model: Model,
        nodes: Nodes,
        wanted: Collection[str],
        settings_of: SettingsOf,
        surroundings: Surroundings,
        training: bool,
        constant_weights: bool,
        halves: Collection[str] = (),
    ) -> None:
        self._model, self.nodes, self._settings_of = model, nodes, settings_of
        self._training = training
        self.specs = {**model.streams, **model.weight_specs}
        self._varying = {*model.streams, *(() if constant_weights else model.weights)}
        self._constants = {
            id: array
            for id, array in model.weights.items()
            if constant_weights and array.size <= SMALL and id not in model.groupings
        }
        # Large constant weights stay variables that nothing writes, which compiles sooner.
        inputs = {id: spec for id, spec in self.specs.items() if id not in self._constants}
        self.draws = any(_draws(node, training) for node in protos.all_nodes(nodes))
        if self.draws:
            inputs[_names.RANDOM_SEED] = KEY
        written = {} if constant_weights else _written_variables(nodes, model.weights)
        defined = {*self.specs, *(id for node in nodes for id in node.output)}
        results = [id for id in dict.fromkeys([*wanted, *written.values()]) if id in defined]

        def evaluate(*values: Value) -> list[Value]:
            found = self._evaluate(dict(zip(inputs, values, strict=True)))
            known = (id for id in halves if id in self.specs and id not in results)
            results.extend([id for id in known if self.specs[id].dtype == np.float16])
            return [jnp.asarray(narrow(found[id], f"Tensor {id!r}")) for id in results]

        with surrounded_by(surroundings):
            graph = trace(evaluate, *map(abstract, inputs.values()), name="maingraph").graph
        self.tensors: dict[str, Tensor] = dict(zip(results, graph.outputs, strict=True))
        graph.outputs = []
        self.program = program = Program(graph, batch_is_guessed=True)
        for id, tensor in zip(inputs, graph.inputs, strict=True):
            self.tensors[id] = tensor
            if id in model.weights:
                role = Role.MODEL_STATE if id in written else Role.WEIGHTS
                program.declare(
                    tensor, id, Residence.DEVICE, Port(role, None, id in model.groupings)
                )
            elif id in model.streams:
                port = Port(Role.BATCH, 0 if tensor.shape else None, id not in model.broadcast)
                program.declare(tensor, id, Residence.HOST, port)
            else:
                program.declare(tensor, id, Residence.HOST, Port(Role.SEED, per_replica=True))
        graph.updates = {self.tensors[id]: self.tensors[new] for id, new in written.items()}

    def find_recurrent_batch(self, parts: int) -> None:
        """For a batch to be cut into `parts`: a recurrent layer has its samples on axis 1."""
        layers = (node for node in self.nodes if node.op_type in ("GRU", "LSTM", "RNN"))
        read = (id for node in layers for id in (node.input[0], *node.input[3:]))
        streams, ports = self._model.streams, self.program.ports
        for id in read:
            shape = streams[id].shape if id in streams else ()
            if parts > 1 and len(shape) == 3 and shape[1] % parts == 0:
                ports[id] = dataclasses.replace(ports[id], batch_axis=1)
                self.program.batch_is_guessed = False

    def needed(self, wanted: Collection[str]) -> list[onnx.NodeProto]:
        """The nodes behind `wanted`, apart from those that only compute constants."""
        ids, nodes = set(wanted), []
        for node in reversed(self.nodes):
            if not ids.isdisjoint(node.output) and not self._varying.isdisjoint(node.output):
                ids.update(protos.names_read(node))
                nodes.append(node)
        return nodes[::-1]

    def leading_to(self, loss: str) -> set[str]:
        """The ids that have a gradient, if only one of zeros."""
        ids = {loss}
        for node in reversed(self.nodes):
            if node.op_type != "Detach" and not ids.isdisjoint(node.output):
                read = (id for id in protos.names_read(node) if id in self.specs)
                ids.update(id for id in read if is_float(self.specs[id].dtype))
        return ids

    def _evaluate(self, given: dict[str, Value]) -> Mapping[str, Value]:
        model = self._model
        key = (
            jax.random.wrap_key_data(given[_names.RANDOM_SEED], impl="threefry2x32")
            if self.draws
            else None
        )
        evaluator = PopartEvaluator(
            model.opsets,
            model.proto.functions,
            key=key,
            around=self._around,
            label=scopes.name,
            training=self._training,
        )
        for id in (model.weights.keys() & given.keys()) - model.groupings.keys():
            evaluator.provenance.record_source(
                given[id],
                functools.partial(model.weights.__getitem__, id),
                varies=id in self._varying,
            )
        values = evaluator.evaluate(onnx.GraphProto(node=self.nodes), {**self._constants, **given})
        for node in self.nodes:
            self._record(node, values)
        return values

    def _around(self, node: onnx.NodeProto) -> contextlib.AbstractContextManager[None]:
        return scopes.annotate(node=node_name(node), **self._settings_of(node))

    def _record(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> None:
        outputs: list[Value] = [values.get(id) for id in node.output]
        if not all(map(on_host, outputs)) and not self._varying.isdisjoint(protos.names_read(node)):
            self._varying.update(node.output)
        inputs = [self.specs[id].dtype if id in self.specs else None for id in node.input]
        computed = [getattr(value, "dtype", np.dtype(bool)) for value in outputs]
        dtypes = declared_dtypes(node, self._model.opsets[""], inputs, computed)
        if node.op_type in SEARCHES:
            dtypes[-1] = np.dtype(np.int32)
        for id, value, dtype in zip(node.output, outputs, dtypes, strict=True):
            if hasattr(value, "shape"):
                self.specs[id] = Spec(tuple(value.shape), dtype)


def _draws(node: onnx.NodeProto, training: bool) -> bool:
    return may_draw(node) or (training and node.op_type in ("Dropout", "ShapedDropout"))


def _written_variables(nodes: Nodes, weights: Collection[str]) -> dict[str, str]:
    """The weights that a forward pass overwrites, with the id of each one's next value."""
    pairs: list[tuple[str, str]] = []
    for node in nodes:
        if node.op_type == "BatchNormalization":
            pairs += zip(node.input[3:], node.output[1:], strict=False)
        elif node.op_type == "CopyVarUpdate":
            pairs.append((node.input[0], node.output[0]))
    return {id: new for id, new in pairs if id in weights and new}


def with_fused_softmax(nodes: Nodes, asked: Collection[str]) -> list[onnx.NodeProto]:
    """Nll of a softmax reads the logits, so that no small probability is divided by.

    A softmax whose gradient is `asked` for has to stay on the way to the loss.
    """
    makers = {id: node for node in nodes for id in node.output}
    fused = []
    for node in nodes:
        softmax = (
            makers.get(node.input[0]) if (node.op_type, node.domain) == ("Nll", DOMAIN) else None
        )
        if (
            softmax is not None
            and softmax.op_type == "Softmax"
            and softmax.output[0] not in asked
            and not protos.attributes_of(node).get("inputIsLogProbability")
            and "SoftmaxGradDirect"
            not in _hints.hints_of(softmax).get(_hints.EXCLUDED_PATTERNS, ())
        ):
            logarithm, loss = onnx.NodeProto(), onnx.NodeProto()
            logarithm.CopyFrom(softmax)
            loss.CopyFrom(node)
            logarithm.op_type = "LogSoftmax"
            logarithm.output[0] = loss.input[0] = f"{node.output[0]}/log_probabilities"
            kept = [each for each in node.attribute if each.name != "inputIsLogProbability"]
            loss.ClearField("attribute")
            loss.attribute.extend([*kept, onnx.helper.make_attribute("inputIsLogProbability", 1)])
            fused += [logarithm, loss]
        else:
            fused.append(node)
    return fused
