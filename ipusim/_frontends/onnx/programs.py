"""Compiles a model for each signature of its inputs, and keeps its weights on the device."""

import contextlib
import ctypes
import functools
import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import onnx

from ipusim._core.batches import BatchSplit
from ipusim._core.collector import paused_collector
from ipusim._core.functions import Batch, Function, trace_by_rows
from ipusim._core.options import Options
from ipusim._core.prepared import Prepared
from ipusim._core.rows import BatchAxes
from ipusim._core.runner import Runner
from ipusim._frontends.onnx.boundary import Port
from ipusim._frontends.onnx.inference import combined_weights, for_inference
from ipusim._frontends.onnx.tracing import ModelFunction, NeedsValue
from ipusim._frontends.onnx.weights import Weight
from ipusim._operators import protos
from ipusim._operators.errors import NodeError
from ipusim._operators.node import SMALL
from ipusim._operators.standard.random import may_draw
from ipusim._operators.values import Value, device_dtype, narrow, on_host
from ipusim._tracing.values import leaf_names
from ipusim.ir import ports
from ipusim.ir.errors import Error
from ipusim.ir.ports import Role
from ipusim.lowering.tiles.targets import Target

_SEED = "seed"
_KEPT_PROGRAMS = 32
_LARGE_BYTES = 2**24


class _NeedsConstants(Exception):
    """Tracing must start again, with the weights of these names as constants."""


@dataclass
class _Program:
    function: ModelFunction
    traced: Function
    runner: Runner
    weights: dict[str, str]  # the model's name for each of the program's
    inputs: Collection[str]
    results: dict[str, str]  # likewise
    has_run: bool = False


class Programs:
    """A signature is the shapes of the inputs, and the values of those that fix other shapes."""

    def __init__(
        self,
        model: onnx.ModelProto,
        stored: Mapping[str, Weight],
        overridable: Collection[str],
        outputs: Sequence[Port],
        batch: Batch,
        target: Target,
        options: Options,
    ) -> None:
        model, weights = for_inference(model, stored, overridable)
        self._model, self._outputs, self._target, self._options = model, outputs, target, options
        self._constants = {n: w.read() for n, w in weights.items() if w.is_constant}
        self._weights = {n: w for n, w in weights.items() if not w.is_constant}
        # As in PopART, a compiler may compute with small weights, and with any Constant node.
        small = {n for n, w in self._weights.items() if w.size <= SMALL or n not in stored}
        self._foldable = small - set(overridable)
        self._batch = batch
        self._by_value: set[str] = set()
        self._programs: OrderedDict[Hashable, _Program] = OrderedDict()
        self._lock = threading.RLock()
        bodies = (model.graph, *model.functions)
        self._draws = any(may_draw(node) for b in bodies for node in protos.all_nodes(b.node))
        self._runs = itertools.count()

    def prepared(self, inputs: Mapping[str, Value]) -> Prepared:
        return self._program(inputs).runner.prepared

    def run(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        program = self._program(inputs)
        data = {name: narrow(inputs[name], f"Input {name!r}") for name in program.inputs}
        traced, seed = program.traced, self._seed(next(self._runs))
        given = {name: traced.dealt(name, x) for name, x in _named({}, data, seed).items()}
        given.update(
            zip((x.name for x in traced.program.main.inputs[::-1]), traced.captured, strict=False)
        )
        with self._lock:
            if not program.has_run:
                self._upload(program, given)
        outputs = program.runner.run(given)
        results = traced.joined([np.asarray(outputs[name]) for name in program.results])
        return program.function.outputs(dict(zip(program.results.values(), results, strict=True)))

    def _upload(self, program: _Program, given: Mapping[str, Any]) -> None:
        runner = program.runner
        runner.announce()
        weights = (runner.variables[name] for name in program.weights)
        is_large = sum(math.prod(shape) * dtype.itemsize for shape, dtype in weights) > _LARGE_BYTES
        if is_large:
            runner.compile(given)
            _release_freed_memory()
        for name, own in program.weights.items():
            runner.hold(name, self._weights[own].on_device(own, runner.layout(name)))
        if is_large:
            _release_freed_memory()
        program.has_run = True

    def _seed(self, run: int) -> np.ndarray | None:
        return np.array([self._options.seed, run % 2**32], np.uint32) if self._draws else None

    def _program(self, inputs: Mapping[str, Value]) -> _Program:
        with self._lock:
            while (signature := self._signature(inputs)) not in self._programs:
                try:
                    self._programs[signature] = self._compile(inputs)
                except NeedsValue as needed:
                    self._by_value.add(needed.name)
                except _NeedsConstants as needed:
                    self._constants |= {name: self._weights[name].read() for name in needed.args}
                    self._foldable -= set(needed.args)
            self._programs.move_to_end(signature)
            if len(self._programs) > _KEPT_PROGRAMS:
                self._programs.popitem(last=False)
            return self._programs[signature]

    def _signature(self, inputs: Mapping[str, Value]) -> Hashable:
        def describe(name: str, value: Value) -> Hashable:
            if value is None:
                return None
            if isinstance(value, list):
                return tuple(describe(name, item) for item in value)
            if name not in self._by_value:
                return value.shape, value.dtype
            if not on_host(value):
                raise Error(
                    f"The value of the input {name!r} fixes a shape, so its shape is not enough. "
                    "Give example inputs, or run the model first."
                )
            return value.shape, value.dtype, value.tobytes()

        return tuple((name, describe(name, value)) for name, value in inputs.items())

    def _compile(self, inputs: Mapping[str, Value]) -> _Program:
        fixed = {n: jax.tree.map(np.array, v) for n, v in inputs.items() if n in self._by_value}
        data = {name: value for name, value in inputs.items() if name not in fixed}
        weights = {
            name: weight
            for name, weight in self._weights.items()
            if name not in inputs and name not in self._constants
        }
        describe = functools.partial(
            ModelFunction,
            self._model,
            self._outputs,
            self._weights,
            self._constants | fixed,
            {name: [x.dtype for x in jax.tree.leaves(value)] for name, value in data.items()},
        )
        shapes = jax.tree.map(_abstract, (weights, data, self._seed(0)))
        in_64_bits = device_dtype(np.int64) == np.int64
        return _trace(
            describe,
            shapes,
            self._batch_of(data),
            self._target,
            in_64_bits,
            self._options,
            self._foldable,
        )

    def _batch_of(self, inputs: Mapping[str, Value]) -> Batch:
        """By the names of the program's ports. An input that names no batch may have one first."""
        known, stated_by, _ = self._batch
        lengths = {
            x.shape[axis]
            for name, value in inputs.items()
            for x in jax.tree.leaves(value)
            if (axis := known.get(name)) is not None and axis < len(x.shape)
        }
        axes: BatchAxes = {}
        for name, value in inputs.items():
            for own, x in _named({}, {name: value}, None).items():
                axis = known.get(name)
                if axis is not None and axis < len(x.shape):
                    # Despite its name, one row beside longer inputs is broadcast to them all.
                    if not (stated_by and x.shape[axis] == 1 < max(lengths)):
                        axes[own] = axis
                elif stated_by and not (lengths and x.shape and x.shape[0] not in lengths):
                    axes[own] = 0 if x.shape else None
        return Batch(axes, stated_by)


def _named(weights: Any, inputs: Any, seed: Any) -> dict[str, Any]:
    """The leaves of a `ModelFunction`'s arguments, by the names of the program's ports."""
    trees = {"weights": weights, "inputs": inputs, _SEED: seed}
    names = [name for prefix, tree in trees.items() for name in leaf_names(tree, prefix)]
    return dict(zip(names, jax.tree.leaves((weights, inputs, seed)), strict=True))


def _trace(
    describe: Callable[[bool], ModelFunction],
    shapes: tuple[Any, ...],
    batch: Batch,
    target: Target,
    in_64_bits: bool,
    options: Options,
    foldable: Collection[str] = (),
) -> _Program:
    split, tree = BatchSplit.of(options), jax.tree.structure(shapes)
    function, parts = describe(split.parts > 1), split.parts
    weights = dict(zip(_named(shapes[0], {}, None), sorted(shapes[0]), strict=True))

    def call(*leaves: Any) -> Any:
        return function.model(*jax.tree.unflatten(tree, leaves))

    def is_check(output: str) -> bool:
        return output == f"result/{function.checks_key}"

    try:
        with paused_collector():
            traced = trace_by_rows(call, _named(*shapes), "model", split, weights, batch, is_check)
    except NodeError as error:
        if parts == 1:
            raise
        raise NodeError(
            f"{error}. The options split the inputs into {parts} micro-batches, and the model "
            "must accept one of those. `batch_axes` says along which axes"
        ) from error

    def retrace(other: Options) -> Prepared:
        """A function is made for one way to split the batch, so other options need their own."""
        with jax.enable_x64(in_64_bits):
            return _trace(describe, shapes, batch, target, in_64_bits, other).runner.prepared

    program = traced.program
    small = [x for x in program.main.inputs if weights.get(x.name) in foldable]
    if combined := combined_weights(program.main, small):
        raise _NeedsConstants(*(weights[x.name] for x in combined))
    results = dict(zip(program.output_names, sorted(traced.results), strict=True))
    roles = dict.fromkeys(weights, Role.CONSTANT)

    roles |= {} if shapes[2] is None else {_SEED: Role.SEED}
    program.ports |= {name: ports.Port(role) for name, role in roles.items()}
    program.may_reassociate = True
    runner = Runner(Prepared(program, target, options, retrace))
    return _Program(function, traced, runner, weights, list(shapes[1]), results)


def _abstract(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, device_dtype(x.dtype))


def _release_freed_memory() -> None:
    """Glibc keeps what has been freed, and the memory of the next stage would come on top."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
