"""Recomputation: the backward pass reads second copies of forward ops, so the first can be freed.

`policies` chooses the ops. `copies` duplicates them in one graph, and `loops` from the body of a
forward loop into that of its backward loop.
"""

from dataclasses import dataclass

from ipusim.ir.errors import GraphError, suggest
from ipusim.ir.graph import Section
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.memory.recompute.copies import duplicate
from ipusim.ir.transforms.memory.recompute.loops import recompute_across_loops
from ipusim.ir.transforms.memory.recompute.policies import POLICIES, chosen_ops

__all__ = ["POLICIES", "Recompute"]

_NOTHING_LEFT = "what it would choose is not kept for the backward pass, or is recomputed already"


@dataclass(frozen=True)
class Recompute(Pass):
    """Acts on the marks in `Settings.recompute`, and on what `policy` chooses."""

    policy: str = "none"

    follows = ("Autodiff", "MergeDuplicates")  # which would merge some of the copies again
    precedes = ("Offload", "MainLoops")

    def __post_init__(self) -> None:
        if self.policy not in POLICIES:
            hint = suggest(self.policy, POLICIES)
            raise GraphError(f"Unknown recomputation policy {self.policy!r}. {hint}")

    def run(self, program: Program) -> None:
        marks = {op.settings.recompute: op for op in reversed(list(program.ops()))}
        if self.policy != "none" and "marked" in marks:
            raise GraphError(
                f"{marks['marked']} is marked for recomputation by hand, and "
                f'recompute="{self.policy}" chooses by itself. Use the marks or the policy. '
                "jax.checkpoint combines with any policy."
            )
        if self.policy == "none" and not marks.keys() & {"marked", "checkpoint"}:
            return
        changed = False
        for graph in program.graphs():
            if any(op.settings.section is Section.BACKWARD for op in graph.ops):
                moved, loops = recompute_across_loops(graph, self.policy)
                changed |= moved | duplicate(graph, chosen_ops(graph, self.policy, settled=loops))
        if self.policy != "none" and not changed:
            has_backward = any(op.settings.section is Section.BACKWARD for op in program.ops())
            why = _NOTHING_LEFT if has_backward else "the program has no backward pass"
            program.note(f'recompute="{self.policy}" has no effect: {why}.')
