"""Compiles and runs a prepared program, for the front ends that JAX does not trace."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ipusim._core import halves, progress
from ipusim._core.feeder import Feeder, Values
from ipusim._core.options import Options
from ipusim._core.prepared import Prepared
from ipusim._tracing.values import abstract
from ipusim.ir.errors import Error
from ipusim.ir.graph import Spec
from ipusim.ir.ops.exchange import RemoteStore
from ipusim.ir.ops.opaque import Opaque
from ipusim.ir.ports import Port, Role
from ipusim.ir.program import Program
from ipusim.lowering.xla.devices import on_replicas, serialised
from ipusim.lowering.xla.host_passes.constants import Layout
from ipusim.lowering.xla.numerics.faults import Checked, checked, unwrap

RUN_COUNT = "<runs>"  # a seed that a front end may declare, and the runner then counts
_NO_WAIT = contextlib.nullcontext()


class Runner(Feeder):
    """Keeps the variables between one `run` and the next."""

    def __init__(self, prepared: Prepared) -> None:
        super().__init__(prepared)
        self._changing: dict[str, jax.Array] = {}
        self._fixed: dict[str, jax.Array] = {}
        self._as_given: dict[str, np.ndarray] = {}  # those whose layout has no exact way back
        self._runs = 0
        self._lock = threading.Lock()

    def read(self, name: str, copy: bool = True) -> np.ndarray:
        """A variable. Without `copy`, it is good only until the next run."""
        if name in self._as_given:
            return self._as_given[name].copy()
        with self._lock:
            x = np.array(self._home(name)[name], copy=copy or None)
        return self.layout(name).restored(x)

    def write(self, name: str, value: np.ndarray) -> None:
        """Give a variable a copy of `value`."""
        is_separate = self.prepared.source.port(name).per_replica
        if (layout := self.layout(name)).winograd:
            self._as_given[name] = np.array(value)
        self.hold(name, on_replicas(np.array(layout.stored(value)), self._replicas, is_separate))

    def hold(self, name: str, array: jax.Array) -> None:
        """`write` for an array that is on the device, and in its `layout`."""
        with self._lock:
            self._home(name)[name] = array

    def _home(self, name: str) -> dict[str, jax.Array]:
        return self._changing if name in self.written else self._fixed

    @progress.shown("compiling")
    def compile(self, given: Values) -> None:
        """Do now what the first `run` on values of these types would. Constants may follow."""
        if self._half:
            given = halves.halved(given, self._batch)
        changing, scratch, fixed, given = self._arguments(given)
        stored = {x.name: x.spec for x in self.prepared.runnable.main.inputs}
        unset = {
            name: abstract(spec if self.layout(name) == Layout() else stored[name])
            for name, spec in self.variables.items()
            if name not in changing and name not in fixed
        }
        self._jitted.lower(changing, scratch, {**fixed, **unset}, given).compile()

    def run(self, given: Values) -> dict[str, jax.Array]:
        """The outputs. Once they are read, the caller may refill the arrays that it gave."""
        with self._lock, _NO_WAIT if self._runs else progress.shown("compiling"):
            if self._half:
                return self._run_halves(given)
            outputs, changing, self._scratch = self._call(*self._arguments(given))
            if self._may_fail:
                jax.block_until_ready((outputs, changing))
            self._changing, self._runs = changing, self._runs + 1
            if not outputs:
                jax.block_until_ready(changing)
        return outputs

    def _run_halves(self, given: Values) -> Any:
        if not self._runs:  # or each thread would compile it
            self.compile(given)
        self._runs += 1
        return halves.run_halves(lambda x: self._call(*self._arguments(x))[0], given, self._batch)

    @functools.cached_property
    def _half(self) -> Program | None:
        self._admit()
        return self.prepared.runnable_half

    @property
    def _batch(self) -> set[str]:
        return {x.name for x in self.prepared.program.batch_inputs()}

    def _arguments(self, given: Values) -> tuple[Values, ...]:
        if RUN_COUNT in self.prepared.source.ports:
            given = {RUN_COUNT: np.uint32(self._runs % 2**32), **given}
        return self._changing, self._scratch, self._fixed, given

    @functools.cached_property
    def _scratch(self) -> Values:
        if self._half or not self._donates:
            return {}
        inputs = self.prepared.runnable_in_place.main.inputs
        extra = inputs[len(self.prepared.runnable.main.inputs) :]
        return jax.device_put({x.name: np.zeros(x.shape, x.dtype) for x in extra}, may_alias=False)

    @functools.cached_property
    def _donates(self) -> bool:
        prepared = self.prepared
        is_plain = prepared.program.replicas == 1 and prepared.options.execution == "fused"
        return is_plain and not self._may_fail

    @functools.cached_property
    def has_effects(self) -> bool:
        return any(isinstance(op, Opaque) and op.effects for op in self.prepared.program.ops())

    @functools.cached_property
    def _may_fail(self) -> bool:
        """A run that fails must leave the variables as they were."""
        ops = (op for op in self.prepared.program.ops() if isinstance(op, Opaque))
        return bool(self.prepared.runnable.faults) or any(op.may_raise for op in ops)

    @functools.cached_property
    def _jitted(self) -> Any:
        prepared = self.prepared
        program = self._half or (prepared.runnable_in_place if self._scratch else prepared.runnable)

        def run(changing: Values, scratch: Values, fixed: Values, given: Values) -> Any:
            outputs, state, fault = self._apply(program, {**fixed, **changing, **given}, scratch)
            following = (
                {k: state.get(k, x) for k, x in old.items()} for old in (changing, scratch)
            )
            return checked((outputs, *following), fault)

        donated = (0, 1) if self._donates else ()
        return jax.jit(run, donate_argnums=donated, keep_unused=bool(self._scratch))

    @functools.cached_property
    def _call(self) -> Callable[..., Any]:
        return dispatcher(self._jitted, self.prepared.options)


def checked_array(name: str, value: Any, spec: Spec) -> np.ndarray:
    """A user's value for a stream or a variable, in its type."""
    if value is None:
        raise Error(f"Input {name!r} is missing. Pass an array of type {spec}.")
    array = np.asarray(value)
    if array.shape != spec.shape:
        raise Error(f"{name!r} takes an array of shape {spec.shape}, not {array.shape}.")
    if array.dtype == spec.dtype:
        return array
    converted = array.astype(spec.dtype) if array.dtype.kind in "biufV" else None
    must_be_exact = spec.dtype.kind in "biu"
    if converted is None or (must_be_exact and not np.array_equal(converted, array)):
        raise Error(f"{name!r} takes {spec.dtype}, which these {array.dtype} values do not fit.")
    return converted


def counting_runs(program: Program, options: Options) -> Program:
    """The program, with the count of its runs as a seed if one run leaves anything to the next."""
    stores = (op for op in program.transfers() if isinstance(op, RemoteStore))
    if not options.stochastic_rounding or not (program.main.updates or any(stores)):
        return program
    return dataclasses.replace(program, ports=program.ports | {RUN_COUNT: Port(Role.SEED)})


def dispatcher(
    jitted: Callable[..., Any], options: Options, mapped: bool = False
) -> Callable[..., Any]:
    """How to call a jitted function that returns what `checked` made of a runner's results."""
    uses_devices = (
        mapped or options.replicas * options.tensor_parallel > 1 or options.execution == "tiled"
    )
    call = serialised(jitted) if uses_devices else jitted

    def guarded_call(*args: Any, **kwargs: Any) -> Any:
        returned = call(*args, **kwargs)
        return unwrap(returned) if type(returned) is Checked else returned

    return guarded_call
