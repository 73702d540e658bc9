"""Some of a report's figures, where programs that read PopVision's reports look for them."""

from types import SimpleNamespace as Group

from ipusim._report.parts import IpuReport


def compilation(ipus: tuple[IpuReport, ...]) -> Group:
    """Gaps are known only for the fullest tile, so both totals leave them in."""
    totals = (Group(excludingGaps=n, includingGaps=n) for ipu in ipus for n in ipu.tile_bytes)
    return Group(tiles=[Group(memory=Group(total=total)) for total in totals])


def execution(cycles: int) -> Group:
    return Group(totalCycles=Group(total=cycles))
