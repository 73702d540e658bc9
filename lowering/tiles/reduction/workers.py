"""How one tile's reductions are shared among its workers."""

from collections.abc import Sequence

from ipusim.lowering.tiles.mapping import ceil_div
from ipusim.lowering.tiles.reduction.operations import Kernel
from ipusim.lowering.tiles.reduction.regions import Region
from ipusim.lowering.tiles.reduction.specialisations import MAX_FIELD, MAX_LIST

_VERTEX_OVERHEAD = 30
_MIN_CYCLES_PER_PIECE = 4


def even_shares(total: int, parts: int) -> list[int]:
    """Shares that differ by at most one, the larger first."""
    share, extra = divmod(total, parts)
    return [share + 1] * extra + [share] * (parts - extra)


def rough_cycles(region: Region, kernel: Kernel) -> int:
    """Enough of an estimate to compare regions, before their kernels are known."""
    lanes = kernel.lanes(kernel.result)
    # An output narrower than a vector, and dividing it, is folded to fill the vector.
    rate = lanes if lanes % region.width == 0 else min(lanes, region.width & -region.width)
    return ceil_div(region.elements, rate)


def split_columns(regions: Sequence[Region], kernel: Kernel, workers: int) -> list[Region]:
    """Cut wide regions at whole grains, where there are too few to go round."""
    if len(regions) >= workers:
        return list(regions)
    grain = kernel.lanes(kernel.source)
    grains = sum(ceil_div(region.width, grain) for region in regions)
    step = ceil_div(grains, workers) * grain
    return [
        region.columns(first, min(step, region.width - first))
        for region in regions
        for first in range(0, region.width, step)
    ]


def deal_regions(regions: Sequence[Region], kernel: Kernel, workers: int) -> list[list[Region]]:
    """Whole regions for each worker."""
    cycles = [rough_cycles(region, kernel) for region in regions]
    mean = sum(cycles) / len(cycles)
    slack = max(8.0, 0.1 * mean)
    if int(max(0.0, mean - slack)) <= min(cycles) and max(cycles) <= int(mean + slack):
        # Nothing to gain by balancing, and neighbours kept together can share a compact vertex.
        shares = even_shares(len(regions), workers)
        owners = [worker for worker, share in enumerate(shares) for _ in range(share)]
    else:
        # Cheapest first, as IPUs do it, though dearest first would balance better.
        owners, loads = [0] * len(regions), [0] * workers
        for index in sorted(range(len(regions)), key=cycles.__getitem__):
            owners[index] = loads.index(min(loads))
            loads[owners[index]] += cycles[index]
    hands: list[list[Region]] = [[] for _ in range(workers)]
    for region, owner in zip(regions, owners, strict=True):
        hands[owner].append(region)
    return [hand for hand in hands if hand]


def fewest_row_splits(region: Region) -> int:
    """The pieces that a region must be cut into for its counts to fit a vertex's fields."""
    listed = 1 if region.regular else region.piece_count  # regular partials are one tensor
    return max(ceil_div(listed, MAX_LIST), ceil_div(region.factor, MAX_FIELD))


def choose_row_splits(regions: Sequence[Region], kernel: Kernel, workers: int) -> list[int]:
    """How many workers share each region: idle ones help the slowest, while that pays."""
    fewest = [fewest_row_splits(region) for region in regions]
    splits = list(fewest)
    work = [rough_cycles(region, kernel) for region in regions]
    cycles = [_VERTEX_OVERHEAD + amount for amount in work]
    most = [
        min(region.factor // 2, estimate // _MIN_CYCLES_PER_PIECE)
        for region, estimate in zip(regions, cycles, strict=True)
    ]
    unsplit = max(cycles)
    for _ in range(workers - len(regions)):
        slowest = cycles.index(max(cycles))
        pieces = splits[slowest] + 1
        shared = 2 * _VERTEX_OVERHEAD + work[slowest] // pieces
        if pieces >= most[slowest] or shared >= cycles[slowest]:
            break
        splits[slowest], cycles[slowest] = pieces, shared
    return splits if max(cycles) < unsplit else fewest


def split_rows(rows: int, workers: int, grain: int = 1) -> list[int]:
    """Rows for each worker, using no more workers than shorten the longest share.

    Nine rows for four workers go 3, 3, 3 and not 3, 2, 2, 2.
    """
    if rows <= 3 or workers <= 1:
        return [rows]
    used = min(rows // 2, ceil_div(rows, ceil_div(rows, workers)))
    grains, left_over = divmod(rows, grain)
    shares = [share * grain for share in even_shares(grains, used)]
    shares[-1] += left_over
    return [share for share in shares if share]


def split_outputs(outputs: int, workers: int) -> list[int]:
    """Outputs for each worker. Two short shares join where that makes no share the longest."""
    shares = even_shares(outputs, min(workers, outputs))
    while len(shares) > 1 and (shares[0] - shares[-1]) in shares[:-1]:
        last = shares.pop()
        shares[shares.index(shares[0] - last)] += last
    return shares


def column_splits(region: Region, kernel: Kernel, workers: int) -> int:
    """The most equal parts of a region, up to `workers`, whose rows are still whole vectors."""
    return max(
        parts
        for parts in range(1, workers + 1)
        if parts == 1
        or (
            region.width % parts == 0
            and region.width // parts * region.inner % kernel.source.vector == 0
        )
    )
