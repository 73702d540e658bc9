"""A plan spelled out element by element: what each tile receives, and where outputs end up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ipusim.lowering.tiles.mapping import Ints, Layout
from ipusim.lowering.tiles.reduction.holdings import Holdings
from ipusim.lowering.tiles.reduction.operations import COMBINERS
from ipusim.lowering.tiles.reduction.patterns import Axes, column_of
from ipusim.lowering.tiles.reduction.stages import ExchangeStage, Stage, enumerate_ranges
from ipusim.lowering.tiles.reduction.tile import TilePlan

Array = NDArray[Any]
UNUSED = -1


class RoutedStage(NamedTuple):
    """A stage takes a table of partials to a table of results, both with one row a holder."""

    stage: Stage
    plans: list[TilePlan]
    # For each partial, its flat index in the table before. None if it is already in place.
    sources: Ints | None

    @property
    def outputs(self) -> int:
        return max(plan.outputs for plan in self.plans)


@dataclass(frozen=True, eq=False)
class Routing:
    # The first table: the flat index in the input of each element of each block.
    blocks: Ints
    stages: list[RoutedStage]
    # For each output, its flat index in the last table.
    outputs: Ints


def route(axes: Axes, holdings: Holdings, stages: Sequence[Stage]) -> Routing:
    blocks = block_table(holdings.layout)
    positions = np.broadcast_to(np.arange(blocks.shape[1]), blocks.shape).copy()
    used = blocks != UNUSED
    columns = np.where(used, holdings.columns_at(positions), UNUSED)
    output_of_column = np.empty(columns.max() + 1, dtype=np.int64)
    output_of_column[columns[used]] = column_of(axes, blocks[used])

    routed = []
    for stage in stages:
        plans = [stage.plan(kind) for kind in range(stage.kinds.max() + 1)]
        sources = _sources(stage, columns) if isinstance(stage, ExchangeStage) else None
        routed.append(RoutedStage(stage, plans, sources))
        received = columns if sources is None else columns.ravel()[sources]
        columns = _result_columns(routed[-1], received)

    places = np.flatnonzero(columns != UNUSED)
    outputs = np.empty_like(output_of_column)
    outputs[output_of_column[columns.ravel()[places]]] = places
    return Routing(blocks, routed, outputs)


def block_table(layout: Layout) -> Ints:
    # Numbering the blocks as tiles keeps apart those that share one.
    numbered = Layout(
        layout.shape, layout.splits, layout.grains, 1, layout.blocks, transposes=layout.transposes
    )
    elements = np.arange(layout.size)
    block, position = numbered.locate(elements)
    table = np.full((layout.blocks, position.max() + 1), UNUSED)
    table[block, position] = elements
    return table


def _sources(stage: ExchangeStage, columns: Ints) -> Ints:
    by_column = np.argsort(columns, axis=None, kind="stable")
    first_of_column = np.searchsorted(columns.ravel()[by_column], np.arange(columns.max() + 1))
    spans = stage.results
    sizes = spans.widths * stage.rows
    span, index = enumerate_ranges(sizes)
    row, column = np.divmod(index, spans.widths[span])
    ranks = first_of_column[spans.start[span] + column] + stage.first_row[span] + row
    lengths = stage.per_holder(sizes)
    table = np.full((len(lengths), lengths.max()), UNUSED)
    table[np.arange(table.shape[1]) < lengths[:, None]] = by_column[ranks]
    return table


def _result_columns(routed: RoutedStage, received: Ints) -> Ints:
    """A result is in the column of any partial that went into it."""
    witness = np.full((len(routed.plans), routed.outputs), UNUSED)
    for kind in range(len(routed.plans)):
        for region in routed.stage.regions(kind):
            first = region.runs[0].offset + np.arange(region.width) * region.inner
            witness[kind, region.output : region.output + region.width] = first
    witness = witness[routed.stage.kinds]
    return np.where(witness == UNUSED, UNUSED, np.take_along_axis(received, witness, axis=1))


def run(routing: Routing, x: Array, partials: np.dtype[Any]) -> Array:
    """Run every vertex, on all the tiles of a kind at once. The outputs stay in `partials`."""
    table = x.ravel()[routing.blocks].astype(partials)
    for routed in routing.stages:
        if routed.sources is not None:
            table = table.ravel()[routed.sources]
        results = np.zeros((len(table), routed.outputs), partials)
        for kind, plan in enumerate(routed.plans):
            holders = routed.stage.kinds == kind
            results[holders, : plan.outputs] = _run_tile(plan, table[holders])
        table = results
    return table.ravel()[routing.outputs]


def _run_tile(plan: TilePlan, partials: Array) -> Array:
    slots = np.zeros((len(partials), plan.outputs + plan.scratch), partials.dtype)
    for vertex in plan.vertices:
        op = vertex.kernel.op
        for region in vertex.regions:
            values = (slots if vertex.step else partials)[:, region.indices()]
            if op == "square_add":
                values = values * values
            # `reduce` would add in pairs, but a worker keeps one running total.
            totals = COMBINERS[op].accumulate(values, axis=-1, dtype=slots.dtype)
            slots[:, region.output : region.output + region.width] = totals[..., -1]
    return slots[:, : plan.outputs]
