"""What `modelToHost` and the builder write, and what is read back."""

import numpy as np
import onnx
import pytest

from ipusim import popart
from ipusim._graphcore import strictness
from ipusim.popart._files import external
from tests.popart.running import SUM, Model, assert_same, device, normal, run, weights_of

W, X = normal(3), normal(3, seed=1)
MOMENTUM = {"defaultLearningRate": (0.5, True), "defaultMomentum": (0.5, True)}


def product(dtype=np.float32):
    m = Model()
    y = m.onnx.mul([m.input(X.astype(dtype), "x"), m.weight(W.astype(dtype), "w")])
    return m, m.graphcore.identityloss([y], SUM)


def tensors_of(path):
    return {each.name: each for each in onnx.load(path, load_external_data=False).graph.initializer}


def read_back(source):
    session = popart.InferenceSession(source, popart.DataFlow(1, ["w"]), device())
    array = np.empty(3, session.getInfo("w").data_type_lcase())
    session.readWeights(popart.PyWeightsIO({"w": array}))
    return array


@pytest.mark.parametrize("keeps_state", [True, False])
def test_values_lie_in_typed_fields_and_accumulators_are_left_out(tmp_path, keeps_state):
    m, loss = product()
    accumulation = {"enableGradientAccumulation": True, "accumulationFactor": 2}
    session = m.session(
        [], loss, popart.Adam(), disableOptimizerStateTensorStreams=not keeps_state, **accumulation
    )
    run(session, {"x": np.stack([X, X])})
    session.modelToHost(tmp_path / "model.onnx")
    saved = tensors_of(tmp_path / "model.onnx")
    assert saved.keys() == ({"w", "Accl1___w", "Accl2___w", "Step___w"} if keeps_state else {"w"})
    assert_same(np.float32(saved["w"].float_data), W - np.float32(0.1) * np.sign(X), tolerance=1e-4)


def test_an_untouched_model_is_saved_as_it_came(tmp_path):
    m, loss = product()
    raw = onnx.load_from_string(m.builder.getModelProto())
    raw.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(W, "w"))
    for proto in (m.builder.getModelProto(), raw.SerializeToString()):
        popart.InferenceSession(proto, popart.DataFlow(1, [loss]), device()).modelToHost(
            tmp_path / "model.onnx"
        )
        assert (tmp_path / "model.onnx").read_bytes() == proto


@pytest.mark.parametrize("is_strict", [False, True])
def test_halves_are_packed_only_to_be_strict(monkeypatch, is_strict):
    monkeypatch.setattr(strictness, "is_strict", is_strict)
    proto = product(np.float16)[0].builder.getModelProto()
    (tensor,) = onnx.load_from_string(proto).graph.initializer
    stored = np.int32(tensor.int32_data).tobytes() if is_strict else tensor.raw_data
    assert stored[:6] == W.astype(np.float16).tobytes()
    assert_same(read_back(proto), W.astype(np.float16), tolerance=0)


def test_external_files_follow_the_training(tmp_path, monkeypatch):
    first, second, elsewhere = tmp_path / "first.bin", tmp_path / "second.bin", tmp_path / "sub"
    elsewhere.mkdir()
    first.write_bytes(b"stale")
    m, loss = product()
    m.builder.saveInitializersExternally(["w"], first)
    session = m.session([], loss, popart.SGD(MOMENTUM))
    run(session, m.inputs)
    session.modelToHost(tmp_path / "model.onnx")
    assert_same(np.fromfile(first, np.float32), np.concatenate([W - X / 2, X / 2]))

    session.updateExternallySavedTensorLocations(first, second)
    run(session, m.inputs)
    for folder in (tmp_path, elsewhere):
        session.modelToHost(folder / "later.onnx")
    assert tensors_of(tmp_path / "later.onnx")["w"].external_data[0].value == str(second)
    for old, new in ((second, first), (tmp_path / "none.bin", tmp_path / "third.bin")):
        with pytest.raises(popart.popart_exception, match=r"exists|keeps no tensor"):
            session.updateExternallySavedTensorLocations(old, new)

    monkeypatch.setattr(external, "_WRITTEN", {})  # as in another process
    assert_same(read_back(tmp_path / "model.onnx"), W - X / 2)
    for folder in (tmp_path, elsewhere):
        assert_same(read_back(folder / "later.onnx"), *weights_of(session, "w"))
    (tmp_path / "model.onnx").rename(elsewhere / "model.onnx")
    with pytest.raises(popart.popart_exception, match="outside the model's folder"):
        read_back(elsewhere / "model.onnx")


def test_a_file_from_another_process_is_not_overwritten(tmp_path, monkeypatch):
    m, loss = product()
    m.builder.saveInitializersExternally(["w"], tmp_path / "w.bin")
    m.builder.saveModelProto(path := tmp_path / "model.onnx")
    monkeypatch.setattr(external, "_WRITTEN", {})
    session = popart.TrainingSession(path, popart.DataFlow(), loss, popart.ConstSGD(1), device())
    session.writeWeights(popart.PyWeightsIO({"w": X}))
    session.modelToHost(tmp_path / "new.onnx")
    assert_same(read_back(tmp_path / "new.onnx"), X)
    assert_same(read_back(path), W)


def test_a_numerics_report_compares_two_changes(tmp_path):
    paths = [tmp_path / f"{n}.onnx" for n in range(4)]
    for path, values in zip(paths, ([1, 1], [4, 1], [0, 0], [0, 4]), strict=True):
        (m := Model()).weight(np.float32(values), "w")
        m.builder.saveModelProto(path)
    report = popart.NumericsReport(*paths)
    assert report.getRelativeErrors() == {"w": pytest.approx(25 / 12)}
    assert report.report("w") in report.fullReport()
