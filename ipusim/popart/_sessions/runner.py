"""The device's side of a session: the compiled program and its variables."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipusim._core.prepared import Prepared, dispatcher
from ipusim._operators.values import narrow
from ipusim.ir.graph import Kind, Spec
from ipusim.lowering.xla.host_passes.checks import FAULT_OUTPUT
from ipusim.lowering.xla.numerics.faults import checked


class Runner:
    """Streams arrive, and outputs leave, as [micro-batches x replicas, ...]."""

    def __init__(self, prepared: Prepared) -> None:
        self._prepared = prepared
        source, program, options = prepared.source, prepared.program, prepared.options
        self._replicas = options.replicas
        slots = options.device_iterations * options.accumulation
        self.variables = {x.name: x.spec for x in source.main.inputs if x.kind is Kind.VARIABLE}
        read = {x.name for x in program.main.inputs} | {each.name for each in program.buffers()}
        self.streams = {
            x.name: Spec((slots * self.copies(x.name), *x.shape), x.dtype)
            for x in source.main.inputs
            if x.kind is Kind.STREAM and x.name in read
        }
        # The program takes these, but never looks at them.
        reached = {*program.main.consumers(), *program.main.results}
        self.unread = {x.name for x in program.main.inputs if x not in reached}
        self.written = {x.name for x in source.main.updates}
        self._changing: dict[str, jax.Array] = {}
        self._fixed: dict[str, jax.Array] = {}
        # A run that fails must leave the variables as they were.
        may_fail = options.floating_point_checks or any(
            op.attrs.get("effects") for op in program.ops()
        )
        donated = () if may_fail or self._replicas > 1 or options.execution != "fused" else (0,)
        self._jitted = jax.jit(self._trace, donate_argnums=donated)
        self._call = dispatcher(self._jitted, options)

    def copies(self, name: str) -> int:
        """How many replicas have a value of their own."""
        return self._replicas if name in self._prepared.source.per_replica else 1

    def compile(self) -> None:
        streams = {name: jax.ShapeDtypeStruct(*spec) for name, spec in self.streams.items()}
        self._jitted.lower(self._changing, self._fixed, streams).compile()

    def write(self, name: str, array: np.ndarray) -> None:
        held = self._changing if name in self.written else self._fixed
        held[name] = jax.device_put(np.array(narrow(array, f"Weight {name!r}")))

    def read(self, name: str) -> np.ndarray:
        return np.array((self._changing if name in self.written else self._fixed)[name])

    def run(self, streams: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs, changing = self._call(self._changing, self._fixed, streams)
        if self._replicas > 1:  # or the next call would compile again, for their new devices
            changing = jax.tree.map(lambda x: jax.device_put(np.asarray(x)), changing)
        results = {name: np.asarray(x) for name, x in outputs.items()}
        # The caller may refill its inputs as soon as this returns.
        for x in () if results else changing.values():
            x.block_until_ready()
        self._changing = changing
        return results

    def _trace(
        self, changing: dict[str, Any], fixed: dict[str, Any], streams: dict[str, Any]
    ) -> Any:
        prepared, replicas = self._prepared, self._replicas
        for name, x in streams.items():
            if self.copies(name) > 1:
                streams[name] = x.reshape(len(x) // replicas, replicas, *x.shape[1:]).swapaxes(0, 1)
        outputs, state = prepared.run({**fixed, **changing, **streams})
        fault = outputs.pop(FAULT_OUTPUT, None)
        source, results = prepared.source, {}
        for name, tensor in zip(source.output_names, source.main.outputs, strict=True):
            x = jnp.asarray(outputs[name])
            x = x if replicas > 1 else x[None]
            x = x if x.ndim > tensor.rank + 1 else x[:, None]
            anchor, options = source.anchors[name], prepared.options
            if anchor.returns in ("all", "every_n"):
                count = options.device_iterations // anchor.period * options.accumulation
                if x.shape[1] < count:  # it is made once a step
                    x = jnp.repeat(x, count // x.shape[1], 1)
            results[name] = x.swapaxes(0, 1).reshape(x.shape[0] * x.shape[1], *tensor.shape)
        return checked((results, {name: state.get(name, x) for name, x in changing.items()}), fault)
