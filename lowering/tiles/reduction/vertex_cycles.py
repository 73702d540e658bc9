"""Worker cycles of one reduction vertex. docs/tiles.md says where the constants come from."""

from collections.abc import Sequence

from ipusim.lowering.tiles.mapping import VECTOR_BYTES, ceil_div
from ipusim.lowering.tiles.reduction.operations import LOGICAL, SUMS, Kernel
from ipusim.lowering.tiles.reduction.regions import Region
from ipusim.lowering.tiles.reduction.specialisations import (
    GENERAL,
    STRIDED,
    WORD_BYTES,
    Specialisation,
    lie_end_to_end,
    walks_in_place,
)

# Guessed: a log_add step is an exp, a log and a few adds, one element at a time.
_LOG_ADD_CYCLES = 16
# Guessed: stepping from one piece to the next while copying partials together.
_COPY_PIECE_CYCLES = 2


def vertex_cycles(kind: Specialisation, regions: Sequence[Region], kernel: Kernel) -> int:
    if kernel.op in LOGICAL:
        return 31 + sum(_logical(region) for region in regions)
    if kind in GENERAL:
        cycles = 33 + sum(_general(region, kernel) for region in regions)
    elif kind in STRIDED:
        cycles = _strided(regions, kernel)
    elif kind is Specialisation.SCALAR_OUTPUT_SINGLE_INPUT:
        cycles = _single_input(regions[0], kernel) + _gather(regions, kernel)
    else:
        cycles = _continuous(regions, kernel) + _gather(regions, kernel)
    if kernel.op == "log_add":
        cycles += _LOG_ADD_CYCLES * sum(region.elements for region in regions)
    return cycles


def _logical(region: Region) -> int:
    return region.reductions * (8 + 22 * region.piece_count) + 25 * region.elements


def _general(region: Region, kernel: Kernel) -> int:
    lanes, pieces, partials = kernel.lanes(kernel.source), region.piece_count, region.factor
    store, step = (7, 9) if kernel.op in SUMS else (4, 6)
    vectors, left_over = divmod(region.width // region.reductions, lanes)
    return region.reductions * (
        24
        + 2 * (lanes.bit_length() - 1)
        + vectors * (store + 2 * kernel.result.vector + 10 * pieces + step * partials)
        + left_over.bit_count() * (10 + 10 * pieces + 6 * partials)
    )


def _strided(regions: Sequence[Region], kernel: Kernel) -> int:
    first, is_sum = regions[0], kernel.op in SUMS
    if walks_in_place(first, kernel):
        repeats, rows, copy = first.runs[0].repeats, first.runs[0].rows, 0
    else:
        repeats, rows, copy = 1, first.rows, _gather(regions, kernel)
    store = (4 if kernel.source.size >= 4 else 7) + is_sum
    vectors = ceil_div(sum(region.width for region in regions), kernel.source.vector)
    return copy + 16 + vectors * (3 + store + repeats * (rows + 2))


def _single_input(region: Region, kernel: Kernel) -> int:
    cast = 0 if kernel.result == (4, True) else 5
    partials = region.factor
    return 17 + partials // kernel.source.vector + partials % kernel.lanes(kernel.source) + cast


def _continuous(regions: Sequence[Region], kernel: Kernel) -> int:
    outputs, partials = sum(region.width for region in regions), regions[0].factor
    return 17 + outputs * (12 + partials // kernel.source.vector) + 2 * (partials % 2)


def _gather(regions: Sequence[Region], kernel: Kernel) -> int:
    """Copying scattered partials together, for a kernel that reads one stretch of memory."""
    if regions[0].received or lie_end_to_end(regions):
        return 0
    size = kernel.source.size
    return sum(
        count * (_COPY_PIECE_CYCLES + ceil_div(length * size, _copy_bytes(length * size)))
        for region in regions
        for count, length in region.pieces()
    )


def _copy_bytes(piece_bytes: int) -> int:
    return WORD_BYTES if piece_bytes % VECTOR_BYTES else VECTOR_BYTES
