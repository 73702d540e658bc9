"""Sessions: devices, streams, weights, streaming memory and what a run prints."""

import numpy as np
import pytest

import ipusim
from ipusim import popart, popxl
from ipusim.popxl import ops, transforms
from tests.popxl.running import assert_same, evaluate, gradients, session, stored


def accumulating(data=(0.0, 0.0), transfers=1, replicas=1):
    """A program that adds each slot of a stream to a variable, and returns the running totals."""
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        w = popxl.variable(data, name="w")
        source, sink = popxl.h2d_stream(w.shape, w.dtype), popxl.d2h_stream(w.shape, w.dtype)
        popxl.h2d_stream((), popxl.int32, "never loaded")

        def step(w: popxl.TensorByRef):
            w += ops.host_load(source)
            ops.host_store(sink, w)

        ops.repeat(ir.create_graph(step, w), transfers, w)
    ir.num_host_transfers = transfers
    return ir, w, source, sink


@pytest.mark.parametrize(("transfers", "replicas"), [(1, 1), (3, 1), (1, 2), (3, 2)])
def test_host_arrays_have_axes_for_transfers_and_replicas(transfers, replicas):
    ir, _, source, sink = accumulating(transfers=transfers, replicas=replicas)
    data = np.arange(transfers * replicas * 2.0).reshape(transfers, replicas, 2)
    assert (ir.get_all_h2d_streams(), ir.get_all_d2h_streams()) == ({source}, {sink})
    with session(ir) as running:
        assert running.expected_inputs() == {source}
        outputs = running.create_host_outputs()
        assert running.run_with_outputs({source: data.squeeze().tolist()}, outputs) is None
    assert_same(outputs[sink], data.cumsum(0).squeeze())


def test_each_stream_has_a_cursor_that_wraps_and_restarts():
    ir = popxl.Ir()
    ir.num_host_transfers = 2
    with ir.main_graph, popxl.in_sequence():
        source = popxl.h2d_stream((), popxl.int64)
        sink = stored(sum(ops.host_load(source) * 10**n for n in range(3)))
    with session(ir, "cpu") as running:
        for _ in range(2):
            result = running.run({source: np.array([1, 2, 9])})[sink]
            assert (result[0], result.shape, result.dtype) == (121, (2,), np.int64)
        with pytest.raises(ValueError, match="do not fit"):
            running.run({source: np.array([2**40, 0])})


def test_weights_move_when_a_device_is_attached_and_detached():
    ir, w, source, sink = accumulating()
    running, ones = session(ir), {source: np.ones(2)}
    live = running.get_tensor_data(w)
    with running:
        with running:
            running.run(ones)
        assert running.is_attached and not w.in_sync_with_ipu and not live.any()
        assert_same(running.get_tensors_data([w])[w], [1.0, 1])
        running.write_variable_data(w, [5, 6])
        assert_same(running.run(ones)[sink], [6.0, 7])
    assert not running.is_attached and w.in_sync_with_ipu
    assert_same(live, [6.0, 7])
    with pytest.raises(KeyError), running:
        running.run(ones)
        raise KeyError
    running.weights_to_host_on_exit = False
    with running:
        assert_same(running.run(ones)[sink], [7.0, 8])
    assert_same(live, [6.0, 7])


def test_a_memory_map_stays_the_storage(tmp_path):
    path = tmp_path / "w.bin"
    ir, _, source, _ = accumulating(np.memmap(path, np.float32, "w+", shape=2))
    with session(ir) as running:
        running.run({source: [1, 2]})
    assert_same(np.fromfile(path, np.float32), [1.0, 2])
    ir, *_ = accumulating(np.memmap(path, np.float32, "r"))
    with session(ir) as running, pytest.raises(ipusim.Error, match="read-only"):
        running.weights_to_host()
    with pytest.raises(ValueError, match="memory-mapped"):
        accumulating(np.memmap(path, np.float64, "r"))


def test_misuse_of_a_session_is_refused():
    ir, w, source, sink = accumulating()
    running, good = session(ir), np.ones(2, np.float32)
    for detached in (running.run, running.weights_to_host, running.weights_from_host):
        with pytest.raises(ValueError, match="attached"):
            detached()
    for kind, mistake in [
        (ValueError, lambda: running.run()),
        (ValueError, lambda: running.run({source: good, sink: good})),
        (ValueError, lambda: running.run({source: np.ones(3)})),
        (ValueError, lambda: running.run_with_outputs({source: good}, {sink: np.ones(3)})),
        (popart.popart_exception, lambda: running.run({source: np.ones(2)}, False)),
        (TypeError, lambda: running.get_tensor_data(ir.main_graph.tensors[1])),
        (TypeError, lambda: running.write_variable_data(w, np.ones(2))),
        (ValueError, lambda: running.write_variable_data(w, good[:1])),
        (RuntimeError, lambda: setattr(ir, "replication_factor", 2)),
    ]:
        with running, pytest.raises(kind):
            mistake()


def test_devices_are_emulated_at_the_size_that_the_program_needs():
    ir, *_ = accumulating(replicas=3)
    assert session(ir, "ipu_hw").device.numIpus == 4
    assert session(ir, "bow-pod16").device.target.name == "bow-pod16"
    manager = popart.DeviceManager()
    device = manager.createIpuModelDevice({"numIPUs": 4, "tilesPerIPU": 16})
    assert session(ir, device).inspect().target.tiles == 16
    for kind, description in [
        (ValueError, "cpu"),
        (ValueError, "tpu"),
        (ValueError, 3),
        (popart.popart_exception, manager.createIpuModelDevice({"numIPUs": 2})),
    ]:
        with pytest.raises(kind):
            session(ir, description)


def test_a_session_reports_and_follows_its_options():
    small, large = (session(accumulating(np.zeros(n))[0]).report() for n in (2, 2**22))
    assert small.fits and 0 < small.peak_tile_bytes < large.peak_tile_bytes
    ir, *_ = accumulating()
    options = ir._pb_ir.getSessionOptions()
    options.numIOTiles, options.engineOptions["debug.instrument"] = 32, "true"
    with pytest.warns(ipusim.IpusimWarning, match="engineOptions"):
        assert session(ir).inspect().options.io_tiles == 32


def test_remote_variables_are_slots_of_a_buffer():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        buffer = popxl.remote_buffer((2,), popxl.float32, entries=3)
        first, last = (popxl.remote_variable([n, 1.0], buffer, n) for n in (0, 2))
        total = ops.remote_load(buffer, popxl.variable(2)) + ops.remote_load(buffer, 1)
        ops.remote_store(buffer, 1, total)
        target = ops.init((2,), popxl.float32)
        ops.remote_load_(buffer, 1, target)
        ops.remote_store(buffer, 0, target * 10)
        ops.remote_code_load(ir.create_empty_graph(), "executable")
    assert buffer.remote_buffer_id == 1 and first.location_info.isRemote()
    with session(ir) as running:
        running.run()
        running.run()
    assert_same(running.get_tensor_data(first), [40.0, 20])
    assert_same(running.get_tensor_data(last), [2.0, 1])
    buffer.entries = 1
    with pytest.raises(popart.popart_exception, match="outside"):
        session(ir)


def test_transfers_merge_on_the_io_tiles():
    ir = popxl.Ir()
    ir._pb_ir.getSessionOptions().numIOTiles = 32
    with ir.main_graph, popxl.in_sequence():
        sources = [popxl.h2d_stream((), popxl.float32) for _ in range(2)]
        with transforms.io_tile_exchange():
            loaded = [ops.host_load(source) for source in sources]
        result = ops.io_tile_copy(ops.sub(*map(ops.io_tile_copy, loaded)))
        with popxl.io_tiles():
            sink = stored(result)
    with session(ir) as running:
        assert running.run(dict(zip(sources, (5, 3), strict=True)))[sink] == 2
    loads = [op for op in running.inspect().program.ops() if op.kind == "host_load"]
    assert [(op.attrs["merged"], op.settings.tile_set) for op in loads] == [(0, "io")] * 2
    with pytest.raises(RuntimeError, match="More than one"):  # noqa: SIM117
        with ir.main_graph, transforms.io_tile_exchange():
            stored(ops.host_load(sources[0]))


def test_a_graph_and_its_gradient_span_ipus():
    def model(x, w):
        hidden = (x * x).copy_to_ipu(1)
        with popxl.ipu(1):
            return hidden * w

    def build():
        y, (dx, dw) = gradients(model, [popxl.variable(3.0), popxl.variable(2.0)], 1)
        assert (y.ipu, dx.ipu, dw.ipu) == (1, 0, 1)
        return y.copy_to_ipu(0), dx, dw.copy_to_ipu(0)

    assert evaluate(build) == (18, 12, 9)


def test_tensors_and_gradients_print(capfd):
    style = {"digits": 1, "float_format": "fixed", "separator": ",", "open_bracket": "("}

    def build():
        x = popxl.variable([1.0, 2.5], name="x")
        ops.print_tensor(x)
        ops.print_tensor(x, "silent", print_self=False)
        return gradients(lambda x: ops.print_tensor(x, "y", False, True, **style), [x], 7)[0]

    assert_same(evaluate(build), [1.0, 2.5])
    assert sorted(capfd.readouterr().err.splitlines()) == [
        "print_x: [1 2.5]",
        "y_gradient: (7.0,7.0]",
    ]
