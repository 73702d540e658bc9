"""Which forward ops to recompute."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from ipusim.ir.graph import Graph, Op, Section, Tensor, Trait
from ipusim.ir.ops.composites import NORMS, SOFTMAXES, Composite
from ipusim.ir.ops.compute import Reduction
from ipusim.ir.views import is_view, view_bases

POLICIES = ("none", "auto", "norm_only", "pipeline", "all")


def chosen_ops(graph: Graph, policy: str, settled: Collection[Op] = ()) -> set[Op]:
    """For a graph with forward and backward ops. The policy leaves `settled` ops alone."""
    if policy == "none":
        return marked_ops(graph)
    forward = _feeding_backward(graph)
    stages = {op.settings.stage for op in forward if op.settings.stage is not None}
    if policy == "norm_only":
        chosen = _norms(forward)
    elif policy == "auto":
        # The backward pass starts with the last segment, so freeing that one gains nothing.
        chosen = _between_checkpoints(graph, forward, settled, spare_last=True)
    elif policy == "pipeline" and len(stages) > 1:
        chosen = [op for op in forward if op.settings.stage != max(stages)]  # it has no stash
    elif len(stages) > 1 or any(op.settings.recompute == "keep" for op in forward):
        chosen = forward
    else:
        # With no checkpoint at all, the second forward pass would hold all that the first did.
        chosen = _between_checkpoints(graph, forward, settled, spare_last=False) or forward
    return (_allowed(graph, chosen, graph.results) - set(settled)) | marked_ops(graph)


def chosen_in_body(body: Graph, policy: str) -> set[Op]:
    """For the body of a forward loop, where each trip is a segment of its own."""
    chosen = [] if policy == "none" else _norms(body.ops) if policy == "norm_only" else body.ops
    return _allowed(body, chosen, ()) | marked_ops(body)


def repeated_in_gradient(body: Graph, captured: Collection[Tensor]) -> set[Op]:
    """The ops of a loop's body whose results are not stacked for its gradient: those that are
    marked, views, and what is the same in every trip."""
    found, unchanging = marked_ops(body), set(captured)
    inside = {y for op in found for y in op.outputs}
    for op in body.ops:
        is_same = all(x.is_constant or x in unchanging for x in op.inputs)
        unchanging.update(op.outputs if is_same else ())
        # The last op of a checkpoint has no mark, since the next op keeps its result.
        ends_checkpoint = not inside.isdisjoint(op.inputs) and op.outputs[0] in body.outputs
        if is_same or is_view(op) or (ends_checkpoint and _can_repeat(op)):
            found.add(op)
    return found


def marked_ops(graph: Graph) -> set[Op]:
    found = set()
    by_hand: set[Tensor] = set()
    for op in filter(_can_repeat, graph.ops):
        # A view would keep alive the very buffer that the user wants freed.
        if op.settings.recompute == "marked" or (is_view(op) and op.inputs[0] in by_hand):
            by_hand.update(op.outputs)
            found.add(op)
        elif op.settings.recompute == "checkpoint":
            found.add(op)
    return found


def _can_repeat(op: Op) -> bool:
    settings = op.settings
    return settings.section is Section.FORWARD and settings.recompute != "keep" and op.is_repeatable


def _allowed(graph: Graph, ops: Sequence[Op], results: Collection[Tensor]) -> set[Op]:
    """`ops` without those whose results stay anyway, or pass to another IPU, stage or phase."""
    producers, bases = graph.producers(), view_bases(graph)
    kept = set(results)
    for op in graph.ops:
        if op.settings.recompute == "keep":
            kept.update(op.outputs)
        if op.settings.section is Section.FORWARD:
            kept.update(
                x for x in op.inputs if x in producers and place_of(producers[x]) != place_of(op)
            )
    kept.update([bases[tensor] for tensor in kept if tensor in bases])
    return {op for op in ops if _can_repeat(op) and not kept.issuperset(op.outputs)}


def place_of(op: Op) -> tuple[int | None, ...]:
    return op.settings.ipu, op.settings.stage, op.settings.phase


def _feeding_backward(graph: Graph) -> list[Op]:
    """The forward ops that the backward pass depends on, in order."""
    needed: set[Tensor] = set()
    found = []
    for op in reversed(graph.ops):
        if op.settings.section is Section.BACKWARD:
            needed.update(op.inputs)
        elif op.settings.section is Section.FORWARD and not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            found.append(op)
    return found[::-1]


def _between_checkpoints(
    graph: Graph, forward: Sequence[Op], settled: Collection[Op], spare_last: bool
) -> list[Op]:
    """Cut the forward pass into segments, and keep only what passes from one to another.

    More segments mean more checkpoints but less to recompute at once. Several numbers are tried,
    each with its cuts where the fewest bytes are live.
    """
    bases = view_bases(graph)
    made = {x: index for index, op in enumerate(forward) if not is_view(op) for x in op.outputs}
    last_read = dict(made)
    for index, op in enumerate(forward):
        last_read.update((base, index) for x in op.inputs if (base := bases.get(x, x)) in made)
    backward = (op for op in graph.ops if op.settings.section is Section.BACKWARD)
    saved = {bases.get(x, x) for op in backward for x in op.inputs}
    saved.difference_update(x for op in settled for x in op.outputs)
    births, deaths = (np.fromiter(each.values(), np.int64) for each in (made, last_read))
    sizes = np.array([x.nbytes for x in made], np.float64)
    saved_sizes = np.array([x.nbytes * (x in saved) for x in made], np.float64)
    if not saved_sizes.any():
        return []

    # Entry p describes a cut just before op p.
    length = len(forward) + 1
    crossing = np.cumsum(
        np.bincount(births + 1, sizes, length) - np.bincount(deaths + 1, sizes, length)
    )
    progress = np.cumsum(np.bincount(births + 1, saved_sizes, length))

    best_peak, best = math.inf, np.zeros(len(made), bool)
    for count in {round(2 * 1.3**power) for power in range(30)}:
        if count > 2 + 4 * math.sqrt(length):
            continue
        cuts = _cuts(crossing, progress, count)
        segments = np.searchsorted(cuts, births, "right")
        is_kept = segments != np.searchsorted(cuts, deaths, "right")
        checkpoints = np.cumsum(np.bincount(segments, sizes * is_kept))
        peak = (checkpoints + np.bincount(segments, saved_sizes * ~is_kept)).max()
        repeated = ~is_kept & (segments <= len(cuts) - spare_last)
        if peak < best_peak and saved_sizes[repeated].any():
            best_peak, best = peak, repeated
    freed = {tensor for tensor, is_freed in zip(made, best, strict=True) if is_freed}
    return [op for op in forward if any(bases.get(x, x) in freed for x in op.outputs)]


def _cuts(crossing: np.ndarray, progress: np.ndarray, count: int) -> np.ndarray:
    """The cheapest cut near each point that would share the saved bytes out evenly."""
    share = progress[-1] / count
    edges = np.searchsorted(progress, (np.arange(count) + 0.5) * share)
    cuts = []
    for number in range(1, count):
        start, stop = edges[number - 1], min(edges[number], len(crossing) - 1)
        if start < stop:
            distance = np.abs(progress[start:stop] - number * share)
            cuts.append(start + np.lexsort((distance, crossing[start:stop]))[0])
    return np.array(cuts, np.int64)


def _norms(forward: Sequence[Op]) -> list[Op]:
    """Normalisations and the elementwise ops after them, up to the next matmul or residual sum.

    A norm that is no composite op is known by what it does with a mean: it subtracts it from its
    input, or takes its root.
    """
    means: set[Tensor] = set()
    normalised: set[Tensor] = set()
    views: set[Tensor] = set()
    found: list[Op] = []
    for op in forward:
        if isinstance(op, Reduction) and op.op in ("add", "square_add"):
            means.add(op.output)
        if isinstance(op, Composite) and (
            op.name in NORMS or (op.name not in SOFTMAXES and op.inputs[0] in normalised)
        ):
            normalised.add(op.outputs[0])
            found.append(op)
        if not op.has(Trait.ELEMENTWISE) and not is_view(op):
            continue
        if is_view(op):
            views.add(op.output)
        full = [x for x in op.inputs if x.size == op.output.size and not x.is_constant]
        if op.kind in ("sqrt", "rsqrt"):
            is_norm = op.inputs[0] in means
        else:
            is_norm = op.kind == "sub" and op.inputs[1] in means and op.inputs[0] not in means
        is_residual = op.kind == "add" and not all(x in normalised or x in views for x in full)
        if is_norm or (not normalised.isdisjoint(op.inputs) and not is_residual):
            normalised.add(op.output)
            found.append(op)
        elif (is_view(op) and op.inputs[0] in means) or (
            op.kind in _KEEP_A_MEAN and full and means.issuperset(full)
        ):
            means.add(op.output)
    return found


_KEEP_A_MEAN = ("add", "sub", "mul", "div", "max", "cast", "square", "integer_pow")
