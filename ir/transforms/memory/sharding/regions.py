"""Groups sharded ops into regions: runs that one shard can finish before the next begins."""

from collections.abc import Hashable, Mapping

from ipusim.ir.dependencies import predecessors
from ipusim.ir.graph import Graph, Op
from ipusim.ir.ops.markers import Gradient
from ipusim.ir.transforms.memory.sharding.forms import Cut, flows


def regions(graph: Graph, cuts: Mapping[Op, Cut]) -> list[list[Op]]:
    """As few regions as the dependencies allow, with little passing between them.

    Each op gets a level, which rises wherever a whole tensor is needed. An op takes the level of
    its latest reader if nothing needs it sooner. So a forward pass shares a region with its
    backward pass even when that one waits for a count over the batch.
    """
    edges = _edges(graph, cuts)
    levels = dict.fromkeys(graph.ops, 0)
    _push_later(levels, edges)
    deadlines = dict.fromkeys(graph.ops, max((levels[op] for op in cuts), default=0))
    bound = set(cuts)  # the ops that some region waits for
    for op in reversed(graph.ops):
        if op not in bound:
            continue
        levels[op] = min(levels[op], deadlines[op])
        for earlier, rise in edges[op]:
            bound.add(earlier)
            deadlines[earlier] = min(deadlines[earlier], deadlines[op] - rise)
            if op in cuts and earlier in cuts and not rise:
                levels[earlier] = max(levels[earlier], levels[op])
    _push_later(levels, edges)

    found: dict[Hashable, list[Op]] = {}
    for op in graph.ops:
        if op in cuts:
            found.setdefault((levels[op], _place(op)), []).append(op)
    return list(found.values())


def _place(op: Op) -> Hashable:
    """Ops share a region only if they run in one place, and in one step of a pipeline or phase."""
    settings = op.settings
    is_staged = settings.stage is not None or settings.phase is not None
    section = settings.section if is_staged else None
    return settings.ipu, settings.stage, settings.phase, settings.tile_set, section


def _edges(graph: Graph, cuts: Mapping[Op, Cut]) -> dict[Op, list[tuple[Op, bool]]]:
    """For each op, its predecessors, and whether each must finish all its shards first."""
    producers = graph.producers()
    forms = {t: f for op, cut in cuts.items() for t, f in zip(op.outputs, cut.outputs, strict=True)}
    # A tensor has a gradient only if the loss is computed from the whole of it.
    differentiated = {t for op in graph.ops if isinstance(op, Gradient) for t in op.inputs}
    edges = {}
    for op, earlier in predecessors(graph).items():
        blocking = {each for each in earlier if each in cuts}
        if op in cuts:
            blocking = {each for each in blocking if _place(each) != _place(op)}
            for tensor, want in zip(op.inputs, cuts[op].inputs, strict=True):
                if tensor in forms and (tensor in differentiated or not flows(forms[tensor], want)):
                    blocking.add(producers[tensor])
        edges[op] = [(each, each in blocking) for each in earlier]
    return edges


def _push_later(levels: dict[Op, int], edges: Mapping[Op, list[tuple[Op, bool]]]) -> None:
    for op, earlier in edges.items():
        levels[op] = max([levels[op], *(levels[each] + rise for each, rise in earlier)])
