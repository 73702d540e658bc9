"""Data that leaves the chip: collectives, copies between IPUs, streaming memory and the host.

No measurement stands behind these costs. They follow from link rates and guessed latencies.
"""

from ipusim.lowering.tiles import constants
from ipusim.lowering.tiles.mapping import Ints, Layout, ceil_div, on_tiles, vector_width
from ipusim.lowering.tiles.op_plan import OpPlan
from ipusim.lowering.tiles.phases import compute_phase, loop_cycles
from ipusim.lowering.tiles.targets import Target

# Data crosses a link or reaches the host in packets, each with a header stored on its tile.
_PACKET_BYTES = 1024
_HEADER_BYTES = 16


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
    rate = _ring_rate(group_size, stride, target)

    # Each IPU passes on one fragment a step. A ring that meets in the middle halves the steps,
    # while two opposed rings double the rate, which matters more to a large tensor.
    fragment, on_tile = ceil_div(layout.nbytes, group_size), ceil_div(layout.max_bytes, group_size)
    steps = group_size - 1
    if group_size > 2 and layout.nbytes < _opposed_rings_from(kind, group_size):
        steps = group_size // 2
    elif group_size > 2:
        rate *= 2
    sent, sent_by_tile = (ceil_div(part * (group_size - 1), steps) for part in (fragment, on_tile))
    step = _link_transfer(sent, sent_by_tile, rate, stride, layout, target)
    if kind == "reduce_scatter":
        elements = ceil_div(sent_by_tile, layout.itemsize)
        cycles = loop_cycles(elements, 3, vector_width(layout.itemsize), target)
        step = step.then(compute_phase("add", cycles, layout.tiles_used, target))
    buffers = 2 * ceil_div(layout.bytes_per_tile, group_size)
    return step.repeated(steps).replace(temporary_bytes=buffers)


def plan_ipu_copy(layout: Layout, target: Target, hops: int = 1) -> OpPlan:
    """A copy to the same tiles of an IPU that is `hops` away."""
    rate = target.link_bytes_per_second
    copy = _link_transfer(layout.nbytes, layout.max_bytes, rate, hops, layout, target)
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
    nbytes: int, tile_bytes: int, rate: float, hops: int, layout: Layout, target: Target
) -> OpPlan:
    seconds = nbytes / rate + max(1, hops) * constants.LINK_LATENCY_SECONDS
    return OpPlan(
        exchange_cycles=_slower_of(seconds, tile_bytes, target),
        sync_cycles=target.ipu_sync_cycles,
        exchange_code_bytes=on_tiles(layout.tiles_used, 2 * constants.EXCHANGE_CODE_BYTES, target),
        link_bytes=nbytes,
    )


def _slower_of(seconds: float, tile_bytes: int, target: Target) -> int:
    """Cycles of a transfer that is limited by the link, or else by its busiest tile."""
    return max(target.cycles(seconds), ceil_div(tile_bytes, target.exchange_bytes_per_cycle))


def _ring_rate(group_size: int, stride: int, target: Target) -> float:
    # Interleaved rings share links. IPUs stand in pairs, so two rings run side by side.
    rate = target.link_bytes_per_second / ceil_div(min(stride, target.ipus_per_rack), 2)
    if group_size * stride > target.ipus_per_rack:
        # Every IPU of a ring within a rack lends its share of the links between racks.
        in_rack = max(1, target.ipus_per_rack // stride)
        rate = min(rate, in_rack * target.rack_link_bytes_per_second)
    return rate


def _opposed_rings_from(kind: str, group_size: int) -> int:
    nbytes = 1_245_184 if group_size <= 4 else 4_980_736 if group_size <= 8 else 39_845_888
    return nbytes // 2 if kind == "all_gather" else nbytes


def _packet_code(layout: Layout) -> Ints:
    return ceil_div(layout.bytes_per_tile, _PACKET_BYTES) * _HEADER_BYTES
