"""The six kinds of reduction vertex, and the cheapest set of them for a worker's regions."""

import enum
import itertools
from collections.abc import Sequence

from ipusim.lowering.tiles.mapping import VECTOR_BYTES
from ipusim.lowering.tiles.reduction.operations import SUMS, Kernel
from ipusim.lowering.tiles.reduction.regions import Region

WORD_BYTES = 4
# Counts and strides in a vertex are 16-bit fields.
MAX_FIELD = 0xFFFF
# Assumed: the most pieces in a vertex's list, and the most turns of one hardware loop.
MAX_LIST = 0xFFF
MAX_LOOP = 0xFFF


class Specialisation(enum.StrEnum):
    """The kernel that a reduction vertex runs."""

    DEFAULT = "default"
    SCALAR_OUTPUT_REGIONS = "scalar_output_regions"
    SCALAR_OUTPUT_SINGLE_INPUT = "scalar_output_single_input"
    STRIDED_REDUCE = "strided_reduce"
    STRIDED_REDUCE_OUTER = "strided_reduce_outer"
    ALL_REGIONS_CONTINUOUS = "all_regions_continuous"


GENERAL = (Specialisation.DEFAULT, Specialisation.SCALAR_OUTPUT_REGIONS)
STRIDED = (Specialisation.STRIDED_REDUCE, Specialisation.STRIDED_REDUCE_OUTER)
# These take any number of regions with no more vertex state.
_COMPACT = (*STRIDED, Specialisation.ALL_REGIONS_CONTINUOUS)
_ACCUMULATING = (*SUMS, "log_add")
_VECTORISED = (*_ACCUMULATING, "max", "min")
_GENERAL_HANDICAP = 2

Group = tuple[Specialisation, tuple[Region, ...]]


def state_bytes(specialisation: Specialisation, regions: int) -> int:
    return 20 + 8 * regions if specialisation in GENERAL else 12


def specialise(regions: Sequence[Region], kernel: Kernel) -> Specialisation:
    """The best kernel that can do all these regions in one vertex."""
    single_input = kernel.op in _ACCUMULATING and _is_single_input(regions, kernel)
    # Any single input is also continuous, so that kernel is left only what one loop cannot count.
    if single_input and MAX_LOOP < regions[0].factor <= MAX_FIELD:
        return Specialisation.SCALAR_OUTPUT_SINGLE_INPUT
    if kernel.op in _VECTORISED and _is_continuous(regions, kernel):
        return Specialisation.ALL_REGIONS_CONTINUOUS
    if _is_strided(regions, kernel):
        return _strided_kernel(regions[0], kernel)
    if all(region.width == 1 for region in regions):
        return Specialisation.SCALAR_OUTPUT_REGIONS
    return Specialisation.DEFAULT


def specialise_rows(region: Region, kernel: Kernel) -> Specialisation:
    """The kernel for one row whose outputs each have their `inner` partials side by side."""
    if region.width == 1:
        return specialise([region.one_partial_a_row()], kernel)
    if kernel.op in _VECTORISED:
        return Specialisation.ALL_REGIONS_CONTINUOUS
    return Specialisation.SCALAR_OUTPUT_REGIONS


def group_into_vertices(regions: Sequence[Region], kernel: Kernel) -> list[Group]:
    """Cover one worker's regions with vertices, trading their state against slow kernels."""
    whole = specialise(regions, kernel)
    if whole not in GENERAL or len(regions) == 1:
        return [(whole, tuple(regions))]
    chains = _chains(regions, kernel)
    compact = [chain for chain in chains if chain[0] in _COMPACT]
    rest = tuple(region for kind, chain in chains if kind not in _COMPACT for region in chain)
    if not rest:
        return compact
    together = (specialise(rest, kernel), rest)
    apart = _chains(rest, kernel)
    return compact + (apart if sum(map(_cost, apart)) <= _cost(together) else [together])


def walks_in_place(region: Region, kernel: Kernel) -> bool:
    """Whether a strided vertex can follow the region's own strides, with no copy first."""
    run, size = region.runs[0], kernel.source.size
    return region.regular and all(
        stride * size % VECTOR_BYTES == 0 and stride * size // VECTOR_BYTES <= MAX_FIELD
        for stride in (run.stride, run.repeat_stride)
    )


def _cost(group: Group) -> int:
    kind, regions = group
    return state_bytes(kind, len(regions)) + (_GENERAL_HANDICAP if kind in GENERAL else 0)


def _chains(regions: Sequence[Region], kernel: Kernel) -> list[Group]:
    """Cut the regions wherever two neighbours cannot share a compact vertex."""
    chains = [[regions[0]]]
    for pair in itertools.pairwise(regions):
        if specialise(pair, kernel) in _COMPACT:
            chains[-1].append(pair[1])
        else:
            chains.append([pair[1]])
    return [(specialise(chain, kernel), tuple(chain)) for chain in chains]


def _packs_into_words(pieces: list[tuple[int, int]], size: int) -> bool:
    """Whether the pieces can be joined by word copies: only the very last may end mid-word."""
    broken = [count for count, length in pieces if length * size % WORD_BYTES]
    return not broken or (broken == [1] and pieces[-1][1] * size % WORD_BYTES != 0)


def _is_single_input(regions: Sequence[Region], kernel: Kernel) -> bool:
    region = regions[0]
    if len(regions) > 1 or region.width > 1 or kernel.adjusts:
        return False
    if region.regular:
        return kernel.source.size % WORD_BYTES == 0
    return _packs_into_words(region.pieces(), kernel.source.size)


def lie_end_to_end(regions: Sequence[Region]) -> bool:
    """Whether all the regions' partials make up one unbroken stretch of memory."""
    end = regions[0].runs[0].offset
    for region in regions:
        if region.piece_count > 1 or region.runs[0].offset != end:
            return False
        end += region.elements
    return True


def _is_continuous(regions: Sequence[Region], kernel: Kernel) -> bool:
    first, factor = regions[0].output, regions[0].factor
    for index, region in enumerate(regions):
        if region.width != 1 or region.output != first + index or region.factor != factor:
            return False
    if not kernel.reads_input or lie_end_to_end(regions):
        return True
    # A regular region is judged by one of its rows alone, however many it has.
    pieces = [
        piece
        for region in regions
        for piece in ([(1, region.inner)] if region.regular else region.pieces())
    ]
    return _packs_into_words(pieces, kernel.source.size)


def _is_strided(regions: Sequence[Region], kernel: Kernel) -> bool:
    first, size = regions[0], kernel.source.size
    if first.width * kernel.result.size % WORD_BYTES:
        return False
    if sum(region.width for region in regions) * size % VECTOR_BYTES:
        return False
    if len(regions) > 1 and not _side_by_side(regions, size):
        return False
    if first.regular:
        return first.width * size % WORD_BYTES == 0
    return not kernel.reads_input or _packs_into_words(first.pieces(), kernel.result.size)


def _side_by_side(regions: Sequence[Region], size: int) -> bool:
    """Whether the regions are neighbouring columns of one regular matrix."""
    run = regions[0].runs[0]
    if run.stride * size % VECTOR_BYTES:
        return False
    offset = run.offset
    for region in regions:
        if not region.regular or region.inner != 1 or region.runs[0] != (offset, *run[1:]):
            return False
        offset += region.width
    return True


def _strided_kernel(first: Region, kernel: Kernel) -> Specialisation:
    in_place = walks_in_place(first, kernel)
    rows = first.runs[0].rows if in_place else first.rows
    if (
        kernel.op not in _VECTORISED
        or not kernel.result.floating
        or first.width * kernel.source.size % VECTOR_BYTES
        or rows > MAX_FIELD
    ):
        return Specialisation.DEFAULT
    if in_place and first.runs[0].repeats > 1:
        return Specialisation.STRIDED_REDUCE_OUTER
    return Specialisation.STRIDED_REDUCE
