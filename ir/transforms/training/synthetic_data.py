"""Replaces what the host would send with data that lies on the device, to take IO out of a run."""

import zlib
from dataclasses import dataclass

import numpy as np

from ipusim.ir.editing import Emitter, rewrite, substitute_results
from ipusim.ir.graph import Kind, Op, Spec, Tensor, constant, is_float
from ipusim.ir.ops.exchange import HostLoad
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program


@dataclass(frozen=True)
class SyntheticData(Pass):
    """Every micro-batch gets the same data. Random integers are 0 or 1, to be valid as indices."""

    mode: str
    seed: int

    precedes = ("Offload", "MainLoops")

    def run(self, program: Program) -> None:
        main = program.main
        # Only a batch is replaced: the weights of a jitted function arrive by stream too.
        streams = [x for x in program.batch_inputs() or main.inputs if x.kind is Kind.STREAM]
        data = {x: self._make(x.name, x.spec) for x in streams}
        main.inputs = [x for x in main.inputs if x not in data]

        def replace(_: Emitter, op: Op) -> list[Tensor] | None:
            op.inputs = [data.get(x, x) for x in op.inputs]
            if not isinstance(op, HostLoad):
                return None
            return [self._make(op.buffer.name, op.output.spec)]

        for graph in program.graphs():
            rewrite(graph, replace)
        substitute_results(main, data)

    def _make(self, name: str, spec: Spec) -> Tensor:
        random = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        values: np.ndarray
        if self.mode == "zeros":
            values = np.zeros(spec.shape)
        elif not is_float(spec.dtype):
            values = random.integers(0, 2, spec.shape)
        elif self.mode == "normal":
            values = random.standard_normal(spec.shape)
        else:
            values = random.uniform(-1, 1, spec.shape)
        return constant(values.astype(spec.dtype), name=name)
