import pytest

from ipusim.lowering.tiles import transfers
from ipusim.lowering.tiles.mapping import linear_layout
from ipusim.lowering.tiles.targets import target

BOW = target("bow")
LARGE = linear_layout((1 << 26,), "float32", BOW)


@pytest.mark.parametrize("ipus", [2, 4, 16])
def test_a_ring_sends_all_but_its_own_part_once_a_phase(ipus):
    share = LARGE.nbytes * (ipus - 1) / ipus
    for kind, phases in (("reduce_scatter", 1), ("all_gather", 1), ("all_reduce", 2)):
        plan = transfers.plan_collective(kind, LARGE, ipus, BOW)
        assert plan.link_bytes == pytest.approx(phases * share, rel=1e-3)
        assert plan.cycles / BOW.clock_hz >= plan.link_bytes / (2 * BOW.link_bytes_per_second)


def test_a_group_of_one_is_free():
    assert transfers.plan_collective("all_reduce", LARGE, 1, BOW).cycles == 0


def test_a_small_collective_is_bound_by_its_steps():
    scalar = linear_layout((), "float32", BOW)
    four, sixteen = (transfers.plan_collective("all_gather", scalar, n, BOW) for n in (4, 16))
    assert sixteen.cycles == pytest.approx(4 * four.cycles, rel=0.01)


def test_host_time_is_kept_apart_from_device_cycles():
    host, streaming = transfers.plan_host_transfer(LARGE, BOW), transfers.plan_streaming(LARGE, BOW)
    assert host.cycles == 0
    assert host.host_seconds == pytest.approx(LARGE.nbytes / BOW.host_bytes_per_second, rel=0.01)
    seconds = LARGE.nbytes / BOW.streaming_bytes_per_second
    assert streaming.cycles == pytest.approx(seconds * BOW.clock_hz, rel=0.01)
