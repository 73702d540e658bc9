"""Markers by which a builder records shared storage. `ResolveAliases` turns them into values."""

from ipusim.ir.graph import Graph, Spec
from ipusim.ir.ops.registry import Family, define, require

VIEW_KINDS = ("identity", "stop_gradient", "reshape", "transpose", "slice", "reverse", "concat")


def _results(body: Graph, operands: tuple[Spec, ...]) -> list[Spec]:
    wanted = tuple(x.spec for x in body.inputs)
    require(wanted == operands, f"graph {body.name} takes ({', '.join(map(str, wanted))})")
    return [y.spec for y in body.outputs]


@define("view", Family.MARKER)
def _view(*operands: Spec, body: Graph) -> list[Spec]:
    """The result of `body`, which only re-indexes, in the storage of the operands."""
    for op in body.ops:
        require(op.kind in VIEW_KINDS, f"{op.kind} is no view; use one of {VIEW_KINDS}")
    require(len(body.outputs) == 1, "a view has one result")
    return _results(body, operands)


@define("block", Family.MARKER)
def _block(
    *operands: Spec, body: Graph, writes: tuple[tuple[int, int], ...] = (), check_order: bool = True
) -> list[Spec]:
    """Runs `body` as one step. For each (result, operand) pair of positions in `writes`, the
    result overwrites the operand and shares its storage from then on. Without `check_order`,
    uses that have no order to these writes run as they were added."""
    results = _results(body, operands)
    for result, operand in writes:
        fits = results[result] == operands[operand]
        require(fits, f"a result of type {results[result]} cannot overwrite {operands[operand]}")
    return results
