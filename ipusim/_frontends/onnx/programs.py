"""Compiles a model for each signature of its inputs, and keeps its weights on the device."""

import contextlib
import ctypes
import functools
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import onnx

from ipusim._core.batches import BatchSplit
from ipusim._core.prepared import Prepared
from ipusim._core.traced_call import TracedCall
from ipusim._frontends.jax.jit import CompiledFunction
from ipusim._operators import protos
from ipusim._frontends.onnx.boundary import Port
from ipusim._operators.errors import NodeError
from ipusim._operators.standard.random import may_draw
from ipusim._frontends.onnx.tracing import ModelFunction, NeedsValue
from ipusim._operators.values import Value, device_dtype, narrow, on_host
from ipusim._frontends.onnx.weights import Weight, aligned
from ipusim._core.options import Options
from ipusim._tracing.arguments import Arguments
from ipusim.ir.errors import Error
from ipusim.lowering.tiles.targets import Target

_KEPT_PROGRAMS = 32
_LARGE_BYTES = 2**24


@dataclass
class _Program:
    function: ModelFunction
    compiled: CompiledFunction
    prepared: Prepared
    weights: Collection[str]
    inputs: Collection[str]
    has_run: bool = False


class Programs:
    """A signature is the shapes of the inputs, and the values of those that fix other shapes."""

    def __init__(
        self,
        model: onnx.ModelProto,
        weights: Mapping[str, Weight],
        outputs: Sequence[Port],
        target: Target,
        options: Options,
    ) -> None:
        self._model, self._outputs, self._target, self._options = model, outputs, target, options
        self._constants = {n: w.read() for n, w in weights.items() if w.is_constant}
        self._weights = {n: w for n, w in weights.items() if not w.is_constant}
        self._on_device: dict[str, jax.Array] = {}
        self._by_value: set[str] = set()
        self._programs: OrderedDict[Hashable, _Program] = OrderedDict()
        self._lock = threading.RLock()
        bodies = (model.graph, *model.functions)
        self._draws = any(may_draw(node) for b in bodies for node in protos.all_nodes(b.node))
        self._runs = itertools.count()

    def prepared(self, inputs: Mapping[str, Value]) -> Prepared:
        return self._program(inputs).prepared

    def run(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        program = self._program(inputs)
        data = {name: narrow(inputs[name], f"Input {name!r}") for name in program.inputs}
        weights = {name: self._device_weight(name) for name in program.weights}
        seed = self._seed(next(self._runs))
        if not program.has_run and sum(x.nbytes for x in weights.values()) > _LARGE_BYTES:
            program.compiled.lower(weights, data, seed).compile()
            _release_freed_memory()
        program.has_run = True
        return program.function.outputs(program.compiled(weights, data, seed))

    def _seed(self, run: int) -> np.ndarray | None:
        return np.array([self._options.seed, run % 2**32], np.uint32) if self._draws else None

    def _program(self, inputs: Mapping[str, Value]) -> _Program:
        with self._lock:
            while (signature := self._signature(inputs)) not in self._programs:
                try:
                    self._programs[signature] = self._compile(inputs)
                except NeedsValue as needed:
                    self._by_value.add(needed.name)
            self._programs.move_to_end(signature)
            if len(self._programs) > _KEPT_PROGRAMS:
                self._programs.popitem(last=False)[1].compiled.clear_cache()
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
        weights = {name: weight for name, weight in self._weights.items() if name not in inputs}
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
        return _trace(describe, shapes, self._target, in_64_bits, self._options)

    def _device_weight(self, name: str) -> jax.Array:
        if name not in self._on_device:
            with self._lock:
                weight = self._weights[name]
                dtype = weight.dtype
                host = aligned(narrow(weight.read(), f"Weight {name!r}"))
                array = jax.device_put(host, may_alias=True)
                # From now on the device's copy is the only one.
                self._weights[name] = Weight(weight.shape, dtype, lambda: np.asarray(array, dtype))
                self._on_device[name] = array
        return self._on_device[name]


def _trace(
    describe: Callable[[bool], ModelFunction],
    shapes: tuple[Any, ...],
    target: Target,
    in_64_bits: bool,
    options: Options,
) -> _Program:
    parts = BatchSplit.of(options).parts
    function = describe(parts > 1)
    analyse = functools.partial(_analyse, target, options)
    compiled = CompiledFunction(function.model, target, options, analyse, {}, {})
    try:
        prepared = compiled.inspect(*shapes)
    except NodeError as error:
        if parts == 1:
            raise
        raise NodeError(
            f"{error}. The options split every input into {parts} micro-batches along its first "
            "axis, and the model must accept one of those"
        ) from error

    def retrace(other: Options) -> Prepared:
        """A function is made for one way to split the batch, so other options need their own."""
        with jax.enable_x64(in_64_bits):
            return _trace(describe, shapes, target, in_64_bits, other).prepared

    prepared.retrace = retrace
    return _Program(function, compiled, prepared, weights=list(shapes[0]), inputs=list(shapes[1]))


def _analyse(target: Target, options: Options, arguments: Arguments) -> TracedCall:
    resident, batch = arguments.names_at([0]), arguments.names_at([1])
    return TracedCall(arguments, target, options, resident, batch, donated=False)


def _abstract(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, device_dtype(x.dtype))


def _release_freed_memory() -> None:
    """Glibc keeps what the compiler has freed, and the first run's memory would come on top."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
