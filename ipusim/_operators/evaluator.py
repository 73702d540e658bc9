"""Runs an ONNX graph as an ordinary JAX function, which can be traced and differentiated."""

import contextlib
import dataclasses
import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx

from ipusim._operators import functions, limits, protos
from ipusim._operators.errors import DataDependentError, NodeError, describe_node, first_line
from ipusim._operators.node import SMALL, Check, Frame, Node, TooBigToFold, check_shape
from ipusim._operators.overflow import require_no_overflow
from ipusim._operators.padding.follow import follow
from ipusim._operators.padding.values import Padded
from ipusim._operators.provenance import Provenance
from ipusim._operators.registry import Operator, canonical_domain, find_operator, find_schema
from ipusim._operators.standard import why_unsupported
from ipusim._operators.typing_rules import DeclaredTypes, check_input_types
from ipusim._operators.values import Tensor, Value, describe_value, narrow, on_host
from ipusim.ir.errors import Error
from ipusim.ir.graph import is_float

Around = Callable[[onnx.NodeProto], contextlib.AbstractContextManager[Any]]


class Evaluator:
    """Evaluates nodes in order. It serves one trace: make a new one for each.

    NumPy arrays are constants, and arithmetic on small ones folds on the host in true int64.
    Anything else is data.

    Args:
        opsets: The version of each domain; the standard one is "".
        local_functions: The model's own functions.
        key: The PRNG key of the random operators.
        around: Gives a context in which to evaluate a node, in subgraphs too.
        label: Is passed each traced float tensor that a node makes, with its name.
        training: Every Dropout drops, whatever its `training_mode`.
        strict: Enforce ONNX's type constraints, and collect in `checks` the conditions that can
            only be tested at run time: indices in range, 64-bit results within 32 bits.
    """

    dialect = ""
    """A domain whose operators stand in for the standard ones of the same names."""

    def __init__(
        self,
        opsets: Mapping[str, int],
        local_functions: Iterable[onnx.FunctionProto] = (),
        *,
        key: jax.Array | None = None,
        around: Around = contextlib.nullcontext,
        label: Callable[[Tensor, str], Tensor] | None = None,
        training: bool = False,
        strict: bool = False,
    ) -> None:
        self.provenance = Provenance()
        self.declared_types = DeclaredTypes()
        self.checks: list[Check] | None = [] if strict else None
        self.draws = 0
        self.training = training
        self._label = label
        self._top = Frame(opsets, {}, key, checks=self.checks)
        self._functions = {functions.function_key(each): each for each in local_functions}
        self._around = around
        self._strict = strict
        self._applied = itertools.count(1)

    def evaluate(
        self, graph: onnx.GraphProto, given: Mapping[str, Value], frame: Frame | None = None
    ) -> Mapping[str, Value]:
        """Every value of `graph` by name. `given` holds its inputs and overrides initializers."""
        frame = frame or self._top
        stored = {t.name: protos.to_array(t) for t in graph.initializer if t.name not in given}
        stored |= {s.values.name: protos.to_dense(s) for s in graph.sparse_initializer}
        scope = ChainMap({**stored, **given}, frame.scope)  # type: ignore[arg-type]
        self._run(graph.node, scope, frame)
        return scope

    def apply(
        self, proto: onnx.NodeProto, inputs: Sequence[Value], frame: Frame | None = None
    ) -> list[Value]:
        """The outputs of one node, one for each of its output names."""
        try:
            outputs = self._dispatch(proto, inputs, frame or self._top)
            if any(proto.output[len(outputs) :]):
                raise Error(f"it has {len(outputs)} outputs, not {len(proto.output)}")
            for tensor in jax.tree.leaves(outputs):
                check_shape(tensor.shape)
        except NodeError:
            raise
        except Error as error:
            raise NodeError(f"{describe_node(proto)}: {error}") from error
        except Exception as error:
            given = ", ".join(map(describe_value, inputs[:8])) or "no inputs"
            raise NodeError(
                f"{describe_node(proto)} cannot run on {given}: {first_line(error)}"
            ) from error
        return [*outputs, *[None] * len(proto.output)][: len(proto.output)]

    def infer(
        self,
        proto: onnx.NodeProto,
        inputs: Sequence[Value],
        scope: Mapping[str, Value] | None = None,
    ) -> list[Value]:
        """`apply` on `jax.ShapeDtypeStruct`s and constants. Outputs that fold stay constants.

        `scope` holds, in the same form, the names that the node's subgraphs read from outside.
        """
        leaves, tree = jax.tree.flatten((list(inputs), dict(scope or {})))
        folded: list[Value] = []

        def trace(*traced: Tensor) -> list[Value]:
            remaining = iter(traced)
            operands, names = jax.tree.unflatten(
                tree, [x if on_host(x) else next(remaining) for x in leaves]
            )
            frame = Frame(self._top.opsets, names, jax.random.key(0))
            outputs = self.apply(proto, operands, frame)
            folded.extend(jax.tree.map(lambda x: x if on_host(x) else False, outputs))
            return jax.tree.map(lambda x: False if on_host(x) else x, outputs)

        shapes = jax.eval_shape(trace, *[leaf for leaf in leaves if not on_host(leaf)])
        return jax.tree.map(lambda value, shape: value if on_host(value) else shape, folded, shapes)

    def _run(
        self,
        nodes: Iterable[onnx.NodeProto],
        scope: MutableMapping[str, Value],
        frame: Frame,
    ) -> None:
        if frame.depth > 2 * limits.NESTING:
            raise Error(f"subgraphs and functions nest past the limit of {limits.NESTING} levels")
        frame = dataclasses.replace(frame, scope=scope)
        for proto in nodes:
            if next(self._applied) > limits.NODES:
                raise Error(f"the model unfolds past the limit of {limits.NODES:,} nodes")
            if missing := [name for name in proto.input if name and name not in scope]:
                raise NodeError(f"{describe_node(proto)} reads {missing[0]!r}, which has no value")
            with self._around(proto) if frame.named else contextlib.nullcontext():
                outputs = self.apply(proto, [scope[n] if n else None for n in proto.input], frame)
                for name, value in zip(proto.output, outputs, strict=True):
                    if name:
                        scope[name] = self._labelled(value, name) if frame.named else value

    def _labelled(self, value: Value, name: str) -> Value:
        if not (self._label and isinstance(value, jax.core.Tracer) and is_float(value.dtype)):
            return value
        labelled = self._label(value, name)
        self.provenance.record(list, [value], [labelled])
        self.declared_types.declare(labelled, self.declared_types.of(value))
        return labelled

    def _dispatch(
        self, proto: onnx.NodeProto, inputs: Sequence[Value], frame: Frame
    ) -> list[Value]:
        domain = canonical_domain(proto.domain)
        opset = frame.opsets.get(domain, 1)
        if function := self._functions.get(functions.function_key(proto)):
            return self._call(function, proto, inputs, frame)
        schema = find_schema(domain, proto.op_type, opset)
        if schema and self._strict:
            check_input_types(schema, inputs)
        in_dialect = find_operator(domain or self.dialect, proto.op_type, opset)
        if operator := in_dialect or find_operator(domain, proto.op_type, opset):
            node = Node(proto, opset, self, frame)
            operate = functools.partial(self._operate, operator, schema, node)
            if (outputs := follow(node, inputs, operate)) is None:
                return operate(inputs)
            if schema:
                attributes = protos.attributes_of(proto)
                self.declared_types.propagate(schema, attributes, inputs, outputs)
            return outputs
        if schema and functions.has_standard_body(schema):
            body = functions.standard_body(schema, opset, proto, inputs)
            try:
                return self._call(body, proto, inputs, dataclasses.replace(frame, named=False))
            except NodeError as error:
                raise Error(f"in its definition, {error}") from error
        raise Error(why_unsupported(domain, proto.op_type, opset))

    def _call(
        self,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        inputs: Sequence[Value],
        frame: Frame,
    ) -> list[Value]:
        scope = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        opsets = {**frame.opsets, **protos.opsets_of(function)}
        frame = dataclasses.replace(frame, opsets=opsets, depth=frame.depth + 1)
        self._run(functions.instantiate(function, call), scope, frame)
        return [scope.get(name) for name in function.output]

    def _operate(
        self,
        operator: Operator,
        schema: onnx.defs.OpSchema | None,
        node: Node,
        inputs: Sequence[Value],
    ) -> list[Value]:
        attributes = protos.attributes_of(node.proto)
        operands = [
            self._static_operand(node, index, value) if index in operator.static else value
            for index, value in enumerate(inputs)
        ]
        while operands and operands[-1] is None:
            operands.pop()

        def invoke(node: Node, operands: Sequence[Value]) -> list[Value]:
            arguments = [node, *operands] if operator.takes_node else operands
            results = operator.function(*arguments, **attributes)
            results = list(results) if isinstance(results, tuple) else [results]
            return jax.tree.map(_as_tensor, results)

        def fold(operands: Sequence[Value], limit: int) -> list[Value]:
            with np.errstate(all="ignore"):
                return invoke(dataclasses.replace(node, xp=np, fold_limit=limit), operands)

        def replay(known: Sequence[Value]) -> list[Value]:
            operands, scope = known
            if operator.folds:
                return fold(operands, limits.FOLDED_ELEMENTS)
            frame = dataclasses.replace(node.frame, scope=scope, checks=None)
            with jax.ensure_compile_time_eval(), jax.enable_x64(True):
                return invoke(dataclasses.replace(node, frame=frame), to_device(operands))

        def in_floats(indices: Collection[int]) -> Tensor:
            kept = {*operator.static, *indices}
            floats = [
                value if value is None or index in kept else value.astype(np.float32)
                for index, value in enumerate(operands)
            ]
            unchecked = dataclasses.replace(node.frame, checks=None)
            return invoke(dataclasses.replace(node, frame=unchecked), floats)[0]

        def to_device(operands: Sequence[Value]) -> list[Value]:
            return [
                value if index in operator.static or not operator.narrows else narrow(value)
                for index, value in enumerate(operands)
            ]

        if operator.folds and all(
            on_host(x) and x.size <= SMALL for x in jax.tree.leaves(operands)
        ):
            with contextlib.suppress(TooBigToFold):
                return fold(operands, SMALL)
        draws_before = self.draws
        outputs = invoke(node, to_device(operands))
        if self.draws == draws_before:
            outer = {name: node.frame.scope.get(name) for name in protos.captured(node.proto)}
            self.provenance.record(replay, [operands, outer], outputs)
        if schema and self._strict:
            self.declared_types.propagate(schema, attributes, inputs, outputs)
            require_no_overflow(node, operands, outputs[0], in_floats)
        return outputs

    def _static_operand(self, node: Node, index: int, value: Value) -> Value:
        try:
            return self.provenance.host_value(value)
        except DataDependentError as error:
            name = node.proto.input[index] if index < len(node.proto.input) else index
            raise DataDependentError(f"{error} (through its input {name!r})") from None


def _as_tensor(x: Any) -> Value:
    return x if isinstance(x, jax.Array | Padded) else np.asarray(x)


def call_operator(
    op_type: str, *inputs: Value, opset: int | None = None, outputs: int = 1, **attributes: Any
) -> Any:
    """Applies one standard operator to arrays, by default in its newest version."""
    proto = onnx.helper.make_node(
        op_type,
        [f"input {index}" for index in range(len(inputs))],
        [f"{op_type}:{index}" for index in range(outputs)],
        **attributes,
    )
    results = Evaluator({"": opset or onnx.defs.onnx_opset_version()}).apply(proto, inputs)
    return results[0] if outputs == 1 else tuple(results)
