import pytest

import ipusim
from ipusim.ir import Builder
from tests.checks import assert_trees_close
from tests.pods.models import (
    BATCH,
    PARAMS,
    assert_moves_are_explicit,
    ops_of,
    predict,
    prepared,
    trainer,
    wide_report,
)

MODES = ("just_in_time", "inner_loop", "all_loops")


def test_transfers_go_through_the_io_tiles():
    program = prepared(io_tiles=32, accumulation=2)
    loads = ops_of(program, "host_load")
    assert [(op.settings.tile_set, op.attrs["overlapped"]) for op in loads] == [("io", False)] * 2
    assert len(ops_of(program, "tile_copy")) == 2
    assert_moves_are_explicit(program)


def test_a_trip_loads_for_the_next_and_stores_for_the_last():
    options = ipusim.Options(io_tiles=32, overlap_io="inner_loop", device_iterations=6)
    f = ipusim.jit(predict, options=options)
    assert_trees_close(f(PARAMS, BATCH["x"]), predict(PARAMS, BATCH["x"]))
    (loop,) = ops_of(f.inspect(PARAMS, BATCH["x"]).program, "loop")
    body = loop.attrs["body"]
    ops = {op.kind: op for op in body.ops}
    assert loop.attrs["count"] == 4
    assert ops["host_store"].inputs[0] in body.inputs
    assert set(ops["call"].inputs) <= set(body.inputs)


@pytest.mark.parametrize(
    "options",
    [
        {"overlap_io": "all_loops"},
        pytest.param({"overlap_io": "inner_loop", "ipus_per_replica": 2}, marks=pytest.mark.slow),
        pytest.param(
            {"overlap_io": "all_loops", "ipus_per_replica": 2, "pipeline": True},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_overlap_keeps_every_micro_batch_in_its_place(options):
    def run(**changes):
        subject = trainer(accumulation=4, device_iterations=3, **changes)
        return subject.run(subject.init(PARAMS), BATCH, ["loss"])

    assert_trees_close(run(io_tiles=32, **options), run())


def test_overlap_hides_host_time():
    reports = [
        wide_report(io_tiles=32, overlap_io=mode, accumulation=4, device_iterations=4)
        for mode in MODES
    ]
    waiting, inner, across = reports
    assert waiting.hidden_host_seconds == 0
    assert across.host_seconds < 0.5 * inner.host_seconds < 0.25 * waiting.host_seconds
    assert across.seconds < inner.seconds < waiting.seconds
    assert len({(report.host_bytes, report.flops) for report in reports}) == 1


def test_each_stream_has_its_own_mode():
    program = prepared(io_tiles=32, accumulation=4, overlap_streams={"batch/x": "inner_loop"})
    modes = {op.attrs["buffer"].name: op.attrs["overlapped"] for op in ops_of(program, "host_load")}
    assert modes == {"batch/x": True, "batch/y": False}


def test_overlap_without_a_loop_is_pointed_out():
    assert "has no effect" in prepared(io_tiles=32, overlap_io="inner_loop").notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overlap_io": "inner_loop"}, "needs IO tiles"),
        ({"overlap_streams": {"batch/x": "all_loops"}}, "needs IO tiles"),
        ({"overlap_streams": {"batch/z": "all_loops"}, "io_tiles": 32}, "no stream is 'batch/z'"),
        ({"io_tiles": 1472}, "leaves none of the 1472 tiles"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ipusim.Error, match=message):
        prepared(accumulation=2, **options)


def test_an_op_on_io_tiles_that_do_not_exist():
    b = Builder()
    with b.settings(tile_set="io"):
        b.output(b.op("neg", b.stream("x", (2,))))
    with pytest.raises(ipusim.Error, match=r"test_io_tiles.py:\d+ needs IO tiles"):
        ipusim.compile(b)
