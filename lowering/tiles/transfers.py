"""Data that leaves the chip: collectives, copies between IPUs, streaming memory and the host.

Collectives are fitted to step times of whole programs. The rest follow from link rates and guessed
latencies.
"""

import functools

from ipusim.lowering.tiles import constants
from ipusim.lowering.tiles.mapping import Ints, Layout, ceil_div, on_tiles, vector_width
from ipusim.lowering.tiles.op_plan import OpPlan
from ipusim.lowering.tiles.phases import compute_phase, loop_cycles
from ipusim.lowering.tiles.targets import Target

# Data crosses a link or reaches the host in packets, each with a header stored on its tile.
_PACKET_BYTES = 1024
_HEADER_BYTES = 16
_IPUS_OF_A_MACHINE = 4


def plan_collective(
    kind: str, layout: Layout, group_size: int, target: Target, stride: int = 1
) -> OpPlan:
    """A collective among `group_size` IPUs that are `stride` IPUs apart.

    `layout` is that of the whole tensor: a reduce-scatter's input, an all-gather's output.
    """
    if group_size == 1 or not layout.size:
        return OpPlan()
    if kind == "all_reduce":
        scatter = plan_collective("reduce_scatter", layout, group_size, target, stride)
        return scatter.then(plan_collective("all_gather", layout, group_size, target, stride))
    rate, latency = _slowest_hop(group_size, stride, target)

    # Each IPU passes on one fragment a step. A ring that meets in the middle halves the steps,
    # while two opposed rings double the rate, which matters more to a large tensor.
    fragment, on_tile = ceil_div(layout.nbytes, group_size), ceil_div(layout.max_bytes, group_size)
    steps = group_size - 1
    if group_size > 2 and layout.nbytes < _opposed_rings_from(kind, group_size):
        steps = group_size // 2
    elif group_size > 2:
        rate *= 2
    sent, sent_by_tile = (ceil_div(part * (group_size - 1), steps) for part in (fragment, on_tile))
    step = _link_transfer(sent, sent_by_tile, rate, latency, layout, target)
    if kind == "reduce_scatter":
        elements = ceil_div(sent_by_tile, layout.itemsize)
        cycles = loop_cycles(elements, 3, vector_width(layout.itemsize), target)
        step = step.then(compute_phase("add", cycles, layout.tiles_used, target))
    buffers = 2 * ceil_div(layout.bytes_per_tile, group_size)
    return step.repeated(steps).replace(temporary_bytes=buffers)


@functools.lru_cache(maxsize=1024)
def in_turns(collective: OpPlan, ipus: int) -> OpPlan:
    """A collective syncs all `ipus` of a replica, so each also waits for those of the others."""
    return collective.replace(sync_cycles=collective.sync_cycles + (ipus - 1) * collective.cycles)


def plan_ipu_copy(layout: Layout, target: Target, hops: int = 1) -> OpPlan:
    """A copy to the same tiles of an IPU that is `hops` away."""
    rate, latency = target.link_bytes_per_second, max(1, hops) * constants.LINK_LATENCY_SECONDS
    if hops >= target.ipus_per_rack:
        rate, latency = min(rate, _gateway_rate(target)), _rack_latency(target)
    copy = _link_transfer(layout.nbytes, layout.max_bytes, rate, latency, layout, target)
    return copy.replace(output_layouts=(layout.stored(),))


def plan_streaming(layout: Layout, target: Target) -> OpPlan:
    """A load from streaming memory, or a store to it."""
    seconds = layout.nbytes / target.streaming_bytes_per_second
    return OpPlan(
        exchange_cycles=_slower_of(
            seconds + constants.STREAMING_LATENCY_SECONDS, layout.max_bytes, target
        ),
        sync_cycles=target.ipu_sync_cycles,
        exchange_code_bytes=_packet_code(layout),
        streaming_bytes=layout.nbytes,
        output_layouts=(layout.stored(),),
    )


def plan_host_transfer(layout: Layout, target: Target) -> OpPlan:
    """A transfer from the host or to it, which takes time but counts no device cycles."""
    seconds = layout.nbytes / target.host_bytes_per_second + constants.HOST_LATENCY_SECONDS
    return OpPlan(
        exchange_code_bytes=_packet_code(layout),
        host_bytes=layout.nbytes,
        host_seconds=seconds if layout.size else 0.0,
        output_layouts=(layout.stored(),),
    )


def _link_transfer(
    nbytes: int, tile_bytes: int, rate: float, latency: float, layout: Layout, target: Target
) -> OpPlan:
    seconds = nbytes / rate + latency
    return OpPlan(
        exchange_cycles=_slower_of(seconds, tile_bytes, target),
        sync_cycles=target.ipu_sync_cycles,
        exchange_code_bytes=on_tiles(layout.tiles_used, 2 * constants.EXCHANGE_CODE_BYTES, target),
        link_bytes=nbytes,
    )


def _slower_of(seconds: float, tile_bytes: int, target: Target) -> int:
    """Cycles of a transfer that is limited by the link, or else by its busiest tile."""
    return max(target.cycles(seconds), ceil_div(tile_bytes, target.exchange_bytes_per_cycle))


def _slowest_hop(group_size: int, stride: int, target: Target) -> tuple[float, float]:
    """The rate and the latency of the hop that every step of a ring waits for."""
    hops = min(stride, target.ipus_per_rack)
    # Interleaved rings share links. IPUs stand in pairs, so two rings run side by side.
    rate = constants.RING_SHARE * target.link_bytes_per_second / ceil_div(hops, 2)
    latency = hops * constants.LINK_LATENCY_SECONDS
    if group_size * stride <= target.ipus_per_rack:
        return rate, latency
    # Rings leave the rack side by side, and those of one machine share its gateway.
    crossing = _gateway_rate(target) / min(stride, _IPUS_OF_A_MACHINE)
    if stride >= target.ipus_per_rack:
        return crossing, _rack_latency(target)
    return min(rate, crossing), latency + _rack_latency(target)


def _rack_latency(target: Target) -> float:
    return constants.RACK_HOP_CYCLES / target.clock_hz


def _gateway_rate(target: Target) -> float:
    return _IPUS_OF_A_MACHINE * target.rack_link_bytes_per_second


def _opposed_rings_from(kind: str, group_size: int) -> int:
    nbytes = 1_245_184 if group_size <= 4 else 4_980_736 if group_size <= 8 else 39_845_888
    return nbytes // 2 if kind == "all_gather" else nbytes


def _packet_code(layout: Layout) -> Ints:
    return ceil_div(layout.bytes_per_tile, _PACKET_BYTES) * _HEADER_BYTES
