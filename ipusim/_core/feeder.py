"""Feeds a prepared program and collects its results, for every front end."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from ipusim._core import limits, runs, tiled
from ipusim._core.prepared import Prepared
from ipusim.ir.errors import IpusimWarning, OutOfMemoryError
from ipusim.ir.graph import Residence, Shape, Spec, Tensor
from ipusim.ir.ops.exchange import HostStore, RemoteStore
from ipusim.ir.ports import Buffer, Role
from ipusim.ir.program import Program
from ipusim.lowering.xla.execute import Results, execute
from ipusim.lowering.xla.host_passes.constants import Layout
from ipusim.lowering.xla.host_passes.rounding import RUN_SEED
from ipusim.lowering.xla.numerics.rules import digest

Values = Mapping[str, Any]


class Feeder:
    """Values go by name. `apply` is a pure function of all of them, which JAX can trace.

    An array has leading axes for slots (steps times micro-batches, or a buffer's own) and for
    replicas, in that order, each left out when it is 1. Only a `per_replica` input has replicas.

    Attributes:
        streams: The type of each array that a run is sent.
        variables: The type of each array that stays: the variables and the remote buffers.
        written: The variables that a run changes.
    """

    def __init__(self, prepared: Prepared) -> None:
        if (run := runs.of_process) and run.is_report_only:
            run.add(prepared.report, prepared.hash)
            raise runs.Reported
        self.prepared = prepared
        source, options = prepared.source, prepared.options
        self._replicas = options.replicas
        self._slots = {buffer.name: buffer.slots for buffer in prepared.program.buffers()}
        self.streams: dict[str, Spec] = {}
        self.variables: dict[str, Spec] = {}
        self._parts: dict[str, tuple[int, int, Shape]] = {}  # of a stream: slots, replicas, shape
        for x in source.main.inputs:
            self._declare(x, options.device_iterations * options.accumulation)
        transfers = source.transfers()
        for buffer in dict.fromkeys(op.buffer for op in transfers if not isinstance(op, HostStore)):
            self._declare(buffer, buffer.slots)
        self.written = {x.name for x in source.main.updates}
        self.written.update(op.buffer.name for op in transfers if isinstance(op, RemoteStore))
        self._is_announced = False

    def _declare(self, x: Tensor | Buffer, slots: int) -> None:
        copies = self._replicas if self.prepared.source.port(x).per_replica else 1
        if x.residence is Residence.HOST:
            self._parts[x.name] = slots, copies, x.shape
            self.streams[x.name] = Spec((*_leading(slots, copies), *x.shape), x.dtype)
        else:
            entries = (slots,) if isinstance(x, Buffer) else ()
            self.variables[x.name] = Spec((*_leading(copies), *entries, *x.shape), x.dtype)

    def slots(self, output: str) -> int:
        """How many values of an output each replica gives in a run."""
        return self._slots.get(output, 1)

    def announce(self) -> None:
        """Tell the user, once, what the passes noted and if the program would not fit."""
        if self._is_announced:
            return
        prepared, policy = self.prepared, self.prepared.options.when_out_of_memory
        if (run := runs.current()) and run.is_read:
            run.add(prepared.report, prepared.hash)
        for note in prepared.program.notes:
            warnings.warn(note, IpusimWarning, stacklevel=2)
        if policy != "ignore" and not prepared.report.fits:
            if policy == "raise":
                raise OutOfMemoryError(prepared.overflow_message())
            warnings.warn(prepared.overflow_message(), IpusimWarning, stacklevel=2)
        self._is_announced = True

    def apply(self, values: Values) -> Results:
        """A stream may have any shape of its size. One entry alone goes to all its slots."""
        self._admit()
        stored = {name: self.layout(name).stored(x) for name, x in values.items()}
        return self._apply(self.prepared.runnable, stored)

    def _admit(self) -> None:
        self.announce()
        limits.check_allocations(self.prepared.program)

    def layout(self, name: str) -> Layout:
        """How a variable lies on the device, which a host pass may have changed."""
        may_differ = self.prepared.program.port(name).role == Role.CONSTANT
        return Layout.of(self.prepared.runnable.port(name)) if may_differ else Layout()

    def _apply(self, program: Program, values: Values, scratch: Values | None = None) -> Results:
        fed = {
            name: self._dealt(name, x) if name in self._parts else x for name, x in values.items()
        }
        if RUN_SEED in program.ports:
            # A program is a pure function, so without seeds it can differ only as its inputs do.
            seeds = [x for name, x in values.items() if program.port(name).role == Role.SEED]
            fed[RUN_SEED] = digest(seeds or values.values(), self.prepared.options.seed)
        fed.update(scratch or {})
        is_tiled = self.prepared.options.execution == "tiled"
        results = tiled.execute_tiled(self.prepared, fed) if is_tiled else execute(program, fed)
        buffers = {buffer.name for buffer in program.buffers()} - set(program.output_names)
        for name in results.outputs.keys() & buffers:
            x = results.outputs[name]
            x = jnp.swapaxes(x, 0, 1) if self._replicas > 1 else x
            results.outputs[name] = x[0] if len(x) == 1 else x
        return results

    def _dealt(self, name: str, x: Any) -> Any:
        """The lowering takes a stream by replica, and then by slot."""
        slots, copies, shape = self._parts[name]
        if slots * copies == 1:
            return x
        if np.shape(x) == shape:
            x = jnp.broadcast_to(x, (slots, copies, *shape))
        return jnp.swapaxes(jnp.reshape(x, (slots, copies, *shape)), 0, 1)


def _leading(*counts: int) -> Shape:
    return tuple(count for count in counts if count > 1)
