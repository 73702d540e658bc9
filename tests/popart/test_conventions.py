"""Graphcore's conventions that its programs rely on."""

import numpy as np
import onnx
import pytest

from ipusim import popart, popxl


def session_of(model, replicas=1):
    options = popart.SessionOptions()
    options.enableReplicatedGraphs, options.replicatedGraphCount = replicas > 1, replicas
    device = popart.DeviceManager().createIpuModelDevice({"numIPUs": replicas})
    flow = popart.DataFlow(1, ["y"])
    session = popart.InferenceSession(model.SerializeToString(), flow, device, userOptions=options)
    session.prepareDevice()
    return session


def shifted(weight, **metadata):
    model = onnx.parser.parse_model(
        '<ir_version: 6, opset_import: ["": 11], producer_name: "maker", doc_string: "shifts">'
        f"g (float[1] x) => (float[1] y) <{weight}> {{ y = Add(x, w) }}"
    )
    onnx.helper.set_model_props(model, metadata)
    return model


def test_a_saved_model_keeps_what_describes_it(tmp_path):
    session_of(shifted("float[1] w = {3}", unit="metres")).modelToHost(tmp_path / "saved.onnx")
    saved = onnx.load(tmp_path / "saved.onnx")
    assert (saved.producer_name, saved.doc_string) == ("maker", "shifts")
    assert [(entry.key, entry.value) for entry in saved.metadata_props] == [("unit", "metres")]


def test_settings_are_read_where_the_sdk_writes_them():
    metadata = {"__comm_group_type/w": "3", "__replicated_stream_mode/x": "1"}
    session = session_of(shifted("float[2,1] w = {3, 5}", **metadata), replicas=2)
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({"x": np.float32([10])}, anchors))
    assert anchors["y"].ravel().tolist() == [13, 15]


def test_a_report_has_popvisions_totals():
    report = session_of(shifted("float[1] w = {3}")).getReport()
    assert sum(t.memory.total.excludingGaps for t in report.compilation.tiles) == report.total_bytes
    assert report.execution.totalCycles.total == report.cycles


@pytest.mark.parametrize("has_start", [False, True])
def test_every_duplicate_of_a_plain_scatter_gets_its_slots_gradient(has_start):
    b = popart.Builder()
    data, start = (b.addInitializedInputTensor(np.ones(3, "float32")) for _ in range(2))
    index, scales = (b.aiOnnx.constant(x) for x in (np.int32([2, 2, 0]), np.float32([2, 3, 5])))
    none, operands = popart.ScatterReduction.NoReduction, [data, index, start][: 2 + has_start]
    y = b.aiGraphcore.scatterreduce(operands, axis_size=3, axis=0, reduction=none)
    loss = b.aiGraphcore.identityloss([b.aiOnnx.mul([y, scales])], popart.ReductionType.Sum)
    ids = [popart.reservedGradientPrefix() + id for id in operands[::2]]
    device = popart.DeviceManager().createCpuDevice()
    session = popart.TrainingSession(
        b.getModelProto(), popart.DataFlow(1, ids), loss, popart.ConstSGD(0.1), device
    )
    session.prepareDevice()
    session.weightsFromHost()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({}, anchors))
    assert [anchors[id].tolist() for id in ids] == [[5, 5, 2], [0, 3, 0]][: 1 + has_start]


def test_results_are_named_after_their_operands():
    with popxl.Ir(replication=2).main_graph:
        w = popxl.variable(np.zeros((2, 2), "float32"), name="w")
        results = [
            popxl.ops.collectives.replica_sharded_slice(w),
            popxl.ops.collectives.replicated_all_reduce(w),
            popxl.ops.cast(w, popxl.float16),
            w.T,
            *popxl.ops.split(w, 2),
        ]
    suffixes = ["sharded_slice", "all_reduce", "float16", "T", "split_0", "split_1"]
    assert [y.name for y in results] == [f"w_{suffix}" for suffix in suffixes]


def test_adams_first_step_is_whole_with_a_float16_moment():
    ir, updates = popxl.Ir(), popxl.ops.var_updates
    with ir.main_graph, popxl.in_sequence():
        m, v, step = (popxl.variable(np.zeros((), t)) for t in ("float16", "float32", "float32"))
        updates.accumulate_moving_average_(m, popxl.constant(4.0), 0.9)
        updates.accumulate_moving_average_square_(v, popxl.constant(4.0), 0.999)
        w = popxl.variable(0.0)
        updates.accumulate_(w, updates.adam_updater(m, v, w, step, 1e-9, 0.9, 0.999))
    with popxl.Session(ir, "ipu_model") as session:
        session.run()
    assert session.get_tensor_data(w) == pytest.approx(1, abs=2e-5)
