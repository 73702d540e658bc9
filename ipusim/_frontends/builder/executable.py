"""Running a program that was built at the level of the IR."""

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from ipusim._core.prepared import Prepared, dispatcher
from ipusim._core.options import Options, resolve
from ipusim.ir.builder import Builder
from ipusim.ir.errors import Error, suggest
from ipusim.ir.graph import Kind, Spec
from ipusim.ir.program import Program
from ipusim.lowering.xla.host_passes.checks import FAULT_OUTPUT
from ipusim.ir.verifier import verify
from ipusim.lowering.tiles import targets
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla.numerics.faults import checked

if TYPE_CHECKING:
    from ipusim._report import Report


class Executable:
    """A prepared program with the present values of its variables and remote buffers.

    Host arrays have leading axes for slots (steps times micro-batches, or a buffer's own) and
    for replicas, in that order, each left out when it is 1.
    """

    def __init__(self, program: Program, target: Target, options: Options) -> None:
        verify(program)
        self._prepared = Prepared(program, target, options)
        self._replicas = options.replicas
        self._lock = threading.Lock()
        self._run = dispatcher(jax.jit(self._traced_run), options)
        slots = options.device_iterations * options.accumulation
        self._streams = {
            x.name: self._host_spec(x.name, slots, x.spec)
            for x in program.main.inputs
            if x.kind is Kind.STREAM and options.synthetic_data == "off"
        }
        self._state: dict[str, Any] = {}
        for variable in (x for x in program.main.inputs if x.kind is Kind.VARIABLE):
            self._allocate(variable.name, variable.spec, variable.data)
        loaded = {op.attrs["buffer"] for op in program.ops() if op.kind == "host_load"}
        for buffer in program.buffers():
            if buffer.space == "remote":
                self._allocate(buffer.name, Spec((buffer.slots, *buffer.shape), buffer.dtype), None)
            elif buffer in loaded:
                self._streams[buffer.name] = self._host_spec(buffer.name, buffer.slots, buffer.spec)

    def run(self, inputs: Mapping[str, Any] | None = None) -> dict[str, np.ndarray]:
        """Run once on an array for each stream, and return the outputs by name."""
        given = dict(inputs or {})
        for name in given.keys() - self._streams.keys():
            raise Error(f"The program has no input {name!r}. {suggest(name, self._streams)}")
        arrays = {name: _checked(name, given.get(name), s) for name, s in self._streams.items()}
        with self._lock:
            outputs, state = self._run(self._state, arrays)
            self._state = {**self._state, **state}
        return {name: np.array(x) for name, x in outputs.items()}

    def read(self, name: str) -> np.ndarray:
        """A copy of a variable or a remote buffer."""
        return np.array(self._stored(name))

    def write(self, name: str, value: Any) -> None:
        old = self._stored(name)
        new = jax.device_put(np.array(_checked(name, value, Spec(old.shape, old.dtype))))
        with self._lock:
            self._state = {**self._state, name: new}

    def report(self) -> "Report":
        return self._prepared.report

    def ir(self) -> str:
        return self._prepared.text()

    def inspect(self) -> Prepared:
        return self._prepared

    def _stored(self, name: str) -> Any:
        if name not in self._state:
            raise Error(f"The program has no variable {name!r}. {suggest(name, self._state)}")
        return self._state[name]

    def _is_separate(self, name: str) -> bool:
        return self._replicas > 1 and name in self._prepared.source.per_replica

    def _host_spec(self, name: str, slots: int, spec: Spec) -> Spec:
        leading = (slots, self._replicas if self._is_separate(name) else 1)
        return Spec((*(n for n in leading if n > 1), *spec.shape), spec.dtype)

    def _allocate(self, name: str, spec: Spec, data: np.ndarray | None) -> None:
        shape, dtype = self._host_spec(name, 1, spec)
        value = np.zeros((), dtype) if data is None else data
        self._state[name] = jax.device_put(np.broadcast_to(value, shape).copy())

    def _traced_run(self, state: dict[str, Any], inputs: dict[str, Any]) -> Any:
        prepared = self._prepared
        prepared.announce()
        for name, x in inputs.items():
            if self._is_separate(name) and self._slots(name) > 1:
                inputs[name] = jnp.swapaxes(x, 0, 1)
        outputs, new_state = prepared.run({**state, **inputs})
        fault = outputs.pop(FAULT_OUTPUT, None)
        for name in outputs.keys() - set(prepared.program.output_names):
            x = jnp.swapaxes(outputs[name], 0, 1) if self._replicas > 1 else outputs[name]
            outputs[name] = x[0] if len(x) == 1 else x
        return checked((outputs, new_state), fault)

    def _slots(self, name: str) -> int:
        buffers = self._prepared.program.buffers()
        return next((b.slots for b in buffers if b.name == name and b.space == "host"), 1)


def _checked(name: str, value: Any, spec: Spec) -> np.ndarray:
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


def compile(
    program: Program | Builder, *, target: str | Target = "gc200", options: Options | None = None
) -> Executable:
    """Prepare a program made with `ipusim.ir.Builder` to run."""
    if not isinstance(program, Program | Builder):
        raise Error(
            f"ipusim.compile takes an ipusim.ir.Builder or Program, not {program!r}. "
            "For a JAX function use ipusim.jit, and for ONNX ipusim.load."
        )
    built = program.program() if isinstance(program, Builder) else program
    return Executable(built, targets.target(target), resolve(options))
