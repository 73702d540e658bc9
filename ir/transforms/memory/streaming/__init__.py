"""Streaming memory: tensors live off the chip, and visit the tiles while ops need them."""

from dataclasses import dataclass, replace

from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Kind, Section, Tensor
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.memory.streaming.buffers import is_worth_moving
from ipusim.ir.transforms.memory.streaming.layers import offload_gradient_stacks, update_by_layers
from ipusim.ir.transforms.memory.streaming.phases import NumberPhases
from ipusim.ir.transforms.memory.streaming.temporaries import (
    offload_accumulators,
    offload_activations,
)
from ipusim.ir.transforms.memory.streaming.variables import offload_variables

__all__ = ["NumberPhases", "Offload", "RequireStreamingMemory"]

_WHY_NONE = {
    "weights": "the program has no weights that stay on the device",
    "optimizer_state": "the program has no optimizer state larger than a scalar",
    "accumulators": "only training with accumulation has any",
    "activations": "none waits for a backward pass",
}


@dataclass(frozen=True)
class Offload(Pass):
    """Scalars stay on the chip."""

    kinds: tuple[str, ...]
    micro_batches: int = 1
    steps: int = 1
    pipeline: bool = False  # which keeps its activations in stashes, and offloads those itself
    is_implied: bool = False  # the user did not name these kinds, so need not hear of absent ones

    follows = ("Autodiff", "NumberPhases")
    precedes = ("MainLoops",)

    def run(self, program: Program) -> None:
        found = {kind: self._variables(program, kind) for kind in self.kinds}
        acted = {kind for kind in self.kinds if found[kind]}
        if acted or "accumulators" in self.kinds:
            update_by_layers(program.main)
        accumulates = "accumulators" in self.kinds and self.micro_batches > 1
        if accumulates and offload_accumulators(program.main):
            acted.add("accumulators")
        if "accumulators" in self.kinds and offload_gradient_stacks(
            program.main, self.micro_batches
        ):
            acted.add("accumulators")
        if acted & {"weights", "optimizer_state"}:
            offload_variables(program.main, dict.fromkeys(x for xs in found.values() for x in xs))
            _use_io_tiles(program)
        if "activations" in self.kinds and self._activations(program):
            acted.add("activations")
        for kind in self.kinds:
            if kind not in acted and not self.is_implied:
                program.note(f"Offloading {kind} has no effect: {_WHY_NONE[kind]}.")

    def _activations(self, program: Program) -> bool:
        if self.pipeline:
            return any(op.settings.section is Section.BACKWARD for op in program.ops())
        return offload_activations(program)

    def _variables(self, program: Program, role: str) -> list[Tensor]:
        inputs = [x for x in program.main.inputs if is_worth_moving(x)]
        held = [x for x in inputs if x.kind is Kind.VARIABLE]
        if not held and program.batch_inputs() and self.micro_batches * self.steps == 1:
            # A plain function is sent everything with each call. Its weights hold no samples.
            ports = {x: program.port(x) for x in inputs}
            held = [
                x for x, port in ports.items() if port.batch_axis is None and not port.per_replica
            ]
        movable = (x for x in held if not program.port(x).stays_on_chip)
        return [x for x in movable if (program.port(x).category or "weights") == role]


def _use_io_tiles(program: Program) -> None:
    for op in program.transfers():
        if program.port(op.buffer).via_io_tiles:
            op.settings = replace(op.settings, tile_set="io")


@dataclass(frozen=True)
class RequireStreamingMemory(Pass):
    """For a target that has none."""

    target: str

    def run(self, program: Program) -> None:
        for op in program.transfers():
            if op.buffer.space == "remote":
                raise GraphError(
                    f"{op} uses streaming memory, and {self.target} has none. Keep "
                    f'{op.buffer.name!r} on the chip, or use a target such as "gc200".'
                )
