"""Memory and time of small programs whose answers can be worked out by hand."""

import dataclasses

import numpy as np
import pytest

from ipusim._core.options import Options
from ipusim._report import build_report
from ipusim.ir import Buffer, Builder
from ipusim.ir.graph import Purpose
from ipusim.lowering.tiles.targets import target

CHIP = dataclasses.replace(target("gc200"), tiles=16)
SHAPE = (16, 1024)
UNIT = 4096  # what a tensor of SHAPE takes on each tile


def report_of(builder, chip=CHIP, **options):
    return build_report(builder.program(), chip, Options(**options))


def on_tile(report, category="temporary", ipu=0):
    uses = report.ipus[ipu].memory
    return next((use.most_on_a_tile for use in uses if use.category == category), 0)


def chain(builder, x, length, kind="tanh"):
    for _ in range(length):
        x = builder.op(kind, x)
    return x


def chain_graph(length):
    body = Builder("body")
    body.output(chain(body, body.input(SHAPE), length))
    return body


def chain_report(length):
    b = Builder()
    b.output(chain(b, b.stream("x", SHAPE), length))
    return report_of(b)


def test_a_chain_keeps_two_tensors_live_however_long():
    assert on_tile(chain_report(2)) == on_tile(chain_report(20)) == 2 * UNIT
    assert chain_report(20).cycles == 10 * chain_report(2).cycles


def test_a_tensor_is_live_until_its_last_reader():
    b = Builder()
    x = b.stream("x", SHAPE)
    b.output(b.add(chain(b, x, 3), x))
    assert on_tile(report_of(b)) == 3 * UNIT


def test_views_take_no_memory_and_no_time():
    b = Builder()
    turned = b.transpose(b.reshape(b.op("tanh", b.stream("x", SHAPE)), (1024, 16)))
    b.output(b.op("tanh", turned))
    report = report_of(b)
    assert (on_tile(report), report.cycles) == (2 * UNIT, chain_report(2).cycles)


@pytest.mark.parametrize(("read_later", "units"), [(False, 1), (True, 2)])
def test_in_place_shares_a_buffer_only_when_that_is_safe(read_later, units):
    b = Builder()
    x = b.stream("x", SHAPE)
    op = b.emit("tanh", x)
    op.in_place = ((0, 0),)
    b.output(op.output)
    if read_later:
        b.output(x, "again")
    assert on_tile(report_of(b)) == units * UNIT


def test_a_variable_stays_on_the_device_and_its_update_takes_its_place():
    b = Builder()
    w = b.variable("w", np.zeros(SHAPE, np.float32))
    b.update(w, b.op("tanh", b.op("exp", w)))
    report = report_of(b)
    assert (on_tile(report, "variables"), on_tile(report)) == (UNIT, UNIT)
    assert report.host_bytes == report.host_seconds == 0


def test_host_transfers_take_time_but_no_cycles():
    report = chain_report(1)
    assert report.host_bytes == 2 * 16 * UNIT
    assert report.host_seconds > report.host_bytes / CHIP.host_bytes_per_second
    assert report.seconds == pytest.approx(report.cycles / CHIP.clock_hz + report.host_seconds)


def test_small_variables_do_not_pile_up_on_tile_zero():
    b = Builder()
    for index in range(32):
        b.output(b.op("tanh", b.variable(f"bias{index}", np.zeros(32, np.float32))))
    assert on_tile(report_of(b), "variables") == 2 * 128


def test_an_input_is_laid_out_for_the_matmul_that_reads_it_through_a_view():
    def cycles(**options):
        b = Builder()
        b.output(b.matmul(b.stream("x", (64, 256)), b.transpose(b.stream("w", (128, 256)))))
        return report_of(b, **options).cycles

    b = Builder()
    b.output(b.matmul(b.stream("x", (64, 256)), b.stream("w", (256, 128))))
    assert cycles() == report_of(b).cycles != cycles(input_layout="linear")


def test_a_loop_multiplies_time_and_not_memory():
    def looped(count):
        b = Builder()
        b.output(b.loop(chain_graph(3), count, [b.stream("x", SHAPE)])[0])
        return report_of(b)

    assert looped(10**6).cycles == 10**6 * chain_report(3).cycles
    assert looped(10**6).peak_tile_bytes == looped(2).peak_tile_bytes
    assert looped(0).cycles == 0


def test_a_loop_holds_its_stacks_whole_and_one_entry_of_each():
    b = Builder()
    b.output(b.loop(chain_graph(1), 8, [], [b.stream("rows", (8, *SHAPE))])[0])
    assert on_tile(report_of(b)) == (8 + 8 + 2) * UNIT


def test_a_while_loop_says_what_was_assumed():
    condition = Builder("condition")
    condition.output(condition.op("lt", condition.reduce(condition.input(SHAPE)), 1.0))
    b = Builder()
    b.output(b.loop(chain_graph(3), condition, [b.stream("x", SHAPE)])[0])
    report = report_of(b)
    assert report.cycles > chain_report(3).cycles
    assert "test_walk.py" in report.notes[0] and "not known" in report.notes[0]


def test_the_costlier_branch_counts():
    def branched(then, otherwise):
        b = Builder()
        which, x = b.stream("which", (), bool), b.stream("x", SHAPE)
        b.output(b.cond(which, chain_graph(then), chain_graph(otherwise), x)[0])
        return report_of(b).cycles

    assert branched(1, 9) == branched(9, 1) == branched(9, 9) > branched(1, 1)


def test_calls_of_one_graph_save_code_and_cost_nothing():
    b, body = Builder(), chain_graph(10)
    x = b.stream("x", SHAPE)
    for _ in range(10):
        (x,) = b.call(body, x)
    b.output(x)
    called, inlined = report_of(b), chain_report(100)
    assert (called.cycles, on_tile(called)) == (inlined.cycles, on_tile(inlined))
    assert on_tile(called, "control_code") < on_tile(inlined, "control_code")


def two_stages(overlapping, trips=32):
    """Each trip does equal work on two IPUs. The second reads this trip's result or the last's."""
    body = Builder("trip")
    x, sent = body.input(SHAPE), body.input(SHAPE)
    sent.purpose = Purpose.STASH
    with body.settings(ipu=0, stage=0):
        y = chain(body, x, 20)
        copied = body.op("ipu_copy", y, source=0, destination=1)
    with body.settings(ipu=1, stage=1):
        z = chain(body, sent if overlapping else copied, 30)
    body.output(y)
    body.output(copied if overlapping else z)
    b = Builder()
    b.output(b.loop(body, trips, [b.stream("x", SHAPE), b.stream("y", SHAPE)])[1])
    return report_of(b)


def test_ipus_overlap_unless_one_waits_for_the_other():
    serial, piped = two_stages(False), two_stages(True)
    assert piped.cycles == 32 * chain_report(30).cycles
    assert serial.cycles == sum(ipu.busy_cycles for ipu in serial.ipus)
    assert piped.bubble == 0 < serial.bubble
    assert piped.slowest_stage == piped.stages[1].ipu == 1
    assert piped.link_bytes == 32 * 16 * UNIT
    assert [ipu.stash_bytes for ipu in piped.ipus] == [0, 16 * UNIT]


def test_io_tiles_hide_a_prefetch():
    def streamed(overlapped):
        body = Builder("trip")
        fetched = body.input(SHAPE)
        x = body.op("tile_copy", fetched, destination="compute")
        with body.settings(tile_set="io"):
            buffer = Buffer("data", SHAPE, np.dtype("float32"), slots=8)
            body.output(body.op("host_load", buffer=buffer, overlapped=overlapped))
        chain(body, x, 100)
        b = Builder()
        b.output(b.reduce(b.loop(body, 8, [b.stream("first", SHAPE)])[0]))
        return report_of(b, io_tiles=4)

    plain, hidden = streamed(False), streamed(True)
    assert plain.cycles == hidden.cycles and plain.hidden_host_seconds < 1e-7
    assert hidden.host_seconds < plain.host_seconds / 4
    assert hidden.host_seconds + hidden.hidden_host_seconds == pytest.approx(plain.host_seconds)
    assert min(hidden.ipus[0].tile_bytes[12:]) >= 4 * UNIT


def test_merged_transfers_share_their_latency():
    def loads(merged):
        b = Builder()
        for name in "abcd":
            buffer = Buffer(name, SHAPE, np.dtype("float32"), space="remote")
            b.output(b.op("remote_load", np.int32(0), buffer=buffer, merged=merged), name + "_out")
        return report_of(b)

    assert loads(0).cycles < loads(None).cycles
    assert loads(0).streaming_bytes == loads(0).remote_bytes == 4 * 16 * UNIT


def test_a_program_that_overflows_names_the_tile_the_step_and_the_tensors():
    b = Builder()
    small = b.stream("small", (4096, 8))
    b.output(b.reduce(b.matmul(small, b.transpose(small), name="scores")))
    report = report_of(b)
    ipu = report.fullest_ipu
    assert not report.fits and ipu.live_tensors[0].name == "scores"
    assert report.steps[ipu.peak_step].live_bytes == report.peak_tile_bytes
    for expected in (f"Tile {ipu.fullest_tile} ", f"step {ipu.peak_step}", "test_walk.py:"):
        assert expected in report.overflow_message() and expected in str(report)


def random_graph(rng, depth, inputs):
    b = Builder(f"graph{rng.integers(10**9)}")
    main = depth == 0
    pool = [b.stream(f"x{i}", (32, 32)) if main else b.input((32, 32)) for i in range(inputs)]
    for _ in range(rng.integers(12)):
        x, y = (pool[i] for i in rng.integers(len(pool), size=2))
        with b.settings(**({"ipu": int(rng.integers(2))} if rng.random() < 0.2 else {})):
            match rng.integers(9 if depth < 2 else 5):
                case 0:
                    pool.append(b.matmul(x, y))
                case 1:
                    op = b.emit("add", x, y)
                    op.in_place = ((0, int(rng.integers(2))),)
                    pool.append(op.output)
                case 2:
                    pool.append(b.transpose(x))
                case 3:
                    pool.append(b.op("broadcast", b.reduce(x, [0]), shape=(32, 32), axes=(1,)))
                case 4:
                    pool.append(b.constant(np.ones((32, 32), np.float32)))
                case 5:
                    body = random_graph(rng, depth + 1, 2)
                    pool += b.call(body, x, y) + b.call(body, y, pool[-1])
                case 6:
                    pool += b.loop(random_graph(rng, depth + 1, 2), 3, [x, y])
                case 7:
                    rows = b.op("broadcast", y, shape=(3, 32, 32), axes=(1, 2))
                    last, stack = b.loop(random_graph(rng, depth + 1, 2), 3, [x], [rows])
                    pool += [last, b.reduce(stack, [0])]
                case 8:
                    branches = [random_graph(rng, depth + 1, 2) for _ in range(2)]
                    pool += b.cond(b.constant(True), *branches, x, y)
    for index in range(2):
        b.output(pool[-rng.integers(1, 3)], f"out{index}")
    return b


@pytest.mark.parametrize("seed", range(4))
def test_the_parts_of_any_report_add_up(seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        builder = random_graph(rng, 0, 3)
        report = report_of(builder)
        assert report == report_of(builder)
        assert min((min(op[7:]) for op in report.ops), default=0) >= 0
        assert sum(report.cycles_by("line").values()) == report.cycles
        busy = [ipu.busy_cycles for ipu in report.ipus]
        assert max(busy) <= report.cycles <= sum(busy)
        assert report.flops_per_second <= len(report.ipus) * CHIP.peak_flops(4, 4)
        for ipu in report.ipus:
            assert sum(use.on_fullest_tile for use in ipu.memory) == ipu.peak_tile_bytes
            assert sum(use.total for use in ipu.memory) == sum(ipu.tile_bytes)
            curve = [step.live_bytes for step in report.steps if step.ipu == ipu.index]
            assert max(curve, default=0) <= ipu.peak_tile_bytes
        if len(report.ipus) == 1:
            assert report.steps[report.ipus[0].peak_step].live_bytes == report.peak_tile_bytes


def test_a_sum_that_starts_as_a_broadcast_zero_is_filled_in_once():
    body = Builder("accumulate")
    x, total = body.input((64, 64)), body.input((64, 64))
    body.output(body.add(body.matmul(x, body.op("exp", x)), total))
    b = Builder()
    x, total = b.stream("x", (64, 64)), b.op("broadcast", np.float32(0), shape=(64, 64), axes=())
    for _ in range(5):
        (total,) = b.call(body, x, total)
    b.output(total)
    assert sum(op.runs for op in report_of(b).ops if op.kind == "rearrange") == 1
