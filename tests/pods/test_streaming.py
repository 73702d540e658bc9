import numpy as np
import pytest

import ipusim
from ipusim.ir import Builder
from tests.checks import assert_trees_close
from tests.pods.models import (
    BATCH,
    PARAMS,
    assert_trains_like_optax,
    ops_of,
    plain_loss,
    predict,
    prepared,
    trainer,
    wide_report,
)

EVERYTHING = ("weights", "optimizer_state", "accumulators", "activations")
WEIGHT_BYTES = 8 * (1024 + 1) * 1024 * 4


def remote_names(program):
    return {buffer.name for buffer in program.buffers() if buffer.space == "remote"}


def test_offloaded_variables_become_buffers_of_the_same_name():
    program = prepared(offload=("weights",))
    names = {f"{n}/{part}" for n in range(4) for part in "wb"}
    assert remote_names(program) == names
    assert not names & {x.name for x in program.main.inputs}
    assert len(ops_of(program, "remote_store")) == len(names)


@pytest.mark.parametrize(
    ("kind", "copies"), [("weights", 1), ("optimizer_state", 2), ("accumulators", 1)]
)
def test_offloading_frees_tiles_and_costs_time(kind, copies):
    on, off = wide_report(accumulation=2), wide_report(accumulation=2, offload=(kind,))
    assert off.remote_bytes == copies * WEIGHT_BYTES
    assert on.peak_tile_bytes - off.peak_tile_bytes > 0.6 * copies * WEIGHT_BYTES / 1472
    assert off.streaming_bytes >= 2 * off.remote_bytes and off.cycles > on.cycles


def test_offloading_activations_frees_tiles():
    on, off = (
        wide_report(micro_batch=16384, width=256, offload=kinds) for kinds in ((), ("activations",))
    )
    assert on.peak_tile_bytes - off.peak_tile_bytes > 3 * 16384 * 256 * 4 / 1472
    assert off.cycles > on.cycles


def test_a_serialised_batch_loads_weights_inside_its_loop():
    program = assert_trains_like_optax(plain_loss, offload=EVERYTHING[:2], batch_serialization=2)
    (loop,) = ops_of(program, "loop")
    assert any(op.kind == "remote_load" for op in loop.attrs["body"].ops)


def test_a_pipeline_keeps_its_stashes_off_the_chip():
    options = {"ipus_per_replica": 2, "pipeline": True, "accumulation": 8}
    program = assert_trains_like_optax(offload=EVERYTHING, **options)
    assert not ops_of(program, "dynamic_update")
    assert {b.slots for b in program.buffers() if b.name.startswith("stash/")} == {2, 4, 6}


def test_accumulators_start_each_step_from_zero():
    def run(**options):
        subject = trainer(accumulation=2, device_iterations=3, **options)
        return subject.step(subject.init(PARAMS), BATCH)

    assert_trees_close(run(offload=EVERYTHING), run())


def test_a_function_keeps_its_weights_off_the_chip():
    f = ipusim.jit(predict, options=ipusim.Options(offload=("weights",)))
    assert_trees_close(f(PARAMS, BATCH["x"]), predict(PARAMS, BATCH["x"]))
    assert len(remote_names(f.inspect(PARAMS, BATCH["x"]).program)) == 8


def test_variables_that_are_swapped_and_returned():
    b = Builder()
    first, second = b.variable("first", [1.0, 2.0]), b.variable("second", [3.0, 4.0])
    b.update(first, second)
    b.update(second, b.add(first, second))
    b.output(first, "old")
    executable = ipusim.compile(b, options=ipusim.Options(offload=("weights",)))
    assert not executable.inspect().program.main.inputs
    np.testing.assert_array_equal(
        [executable.run()["old"] for _ in range(3)], [[1, 2], [3, 4], [4, 6]]
    )


def test_nearby_transfers_share_an_exchange():
    def exchanges(merge):
        transfers = ops_of(prepared(offload=EVERYTHING[:2], merge_exchanges=merge), "remote_load")
        return len({op.attrs["merged"] or op for op in transfers})

    assert exchanges(True) < exchanges(False) / 2
    merged, apart = (wide_report(offload=("weights",), merge_exchanges=m) for m in (True, False))
    assert merged.cycles < apart.cycles and merged.streaming_bytes == apart.streaming_bytes
    assert merged.peak_tile_bytes < 1.02 * apart.peak_tile_bytes


def test_phases_run_forwards_and_then_backwards_on_alternating_ipus():
    options = {"execution_phases": 4, "ipus_per_replica": 2, "outline": False}
    program = assert_trains_like_optax(plain_loss, **options)
    turns = [(op.settings.phase, op.settings.ipu) for op in ops_of(program, "matmul")]
    assert list(dict.fromkeys(turns)) == [(phase, phase % 2) for phase in range(7)]
    assert {x.name for x in program.main.inputs if x.size > 1} == {"batch/x", "batch/y"}


def test_more_phases_need_less_memory():
    unplaced = (None,) * 8
    peaks = [wide_report(unplaced, execution_phases=n).peak_tile_bytes for n in (1, 2, 8)]
    assert peaks[0] > peaks[1] > peaks[2]


def test_nothing_to_offload_is_pointed_out():
    notes = prepared(optimizer="sgd", offload=("optimizer_state", "accumulators")).notes
    assert [note.partition(":")[0] for note in notes] == [
        "Offloading optimizer_state has no effect",
        "Offloading accumulators has no effect",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offload": ("weights",), "target": "gc2"}, "offload needs streaming memory, and gc2"),
        ({"execution_phases": 4, "target": "c600"}, "execution_phases needs streaming memory"),
        ({"execution_phases": 2}, "marked as 4 phases or stages"),
        ({"execution_phases": 4, "stage_cuts": (0.5,)}, "needs 3 stage_cuts"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ipusim.Error, match=message):
        prepared(**options)


def test_a_remote_buffer_needs_streaming_memory():
    b = Builder()
    b.output(b.load(b.remote_buffer("table", (4,)), 0))
    with pytest.raises(ipusim.Error, match=r"gc2 has none\. Keep 'table' on the chip"):
        ipusim.compile(b, target="gc2")
