"""Markers by which a builder records shared storage. `ResolveAliases` turns them into values."""

from ipusim.ir.graph import Graph, Spec, Trait
from ipusim.ir.ops.control import Control, results_of
from ipusim.ir.ops.registry import define, require

VIEW_KINDS = ("identity", "stop_gradient", "reshape", "transpose", "slice", "reverse", "concat")


@define("view", Trait.MARKER, Trait.HOLDS_GRAPHS)
class View(Control):
    """The result of `body`, which only re-indexes, in the storage of the operands."""

    body: Graph

    def infer(self, *operands: Spec) -> list[Spec]:
        for op in self.body.ops:
            require(op.kind in VIEW_KINDS, f"{op.kind} is no view; use one of {VIEW_KINDS}")
        require(len(self.body.outputs) == 1, "a view has one result")
        return results_of(self.body, operands)


@define("block", Trait.MARKER, Trait.HOLDS_GRAPHS)
class Block(Control):
    """Runs `body` as one step."""

    body: Graph
    # (result, operand) positions: the result overwrites the operand, and shares its storage.
    writes: tuple[tuple[int, int], ...] = ()
    check_order: bool = True  # if not, uses with no order to these writes run as they were added

    def infer(self, *operands: Spec) -> list[Spec]:
        results = results_of(self.body, operands)
        for result, operand in self.writes:
            new, old = results[result], operands[operand]
            require(new == old, f"a result of type {new} cannot overwrite {old}")
        return results
