"""Model files and external weights."""

import io
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest

import ipusim
from tests.checks import normal
from tests.onnx_models.models import load, parse

W, X = normal(3, 5), normal(4, 3)
MODEL = parse("g (float[4,3] x) => (float[4,5] y) { y = MatMul(x, w) }", w=W)


def with_external_weights(folder, **entries):
    model = onnx.ModelProto.FromString(MODEL.SerializeToString())
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def assert_computes(source):
    np.testing.assert_allclose(load(source).run({"x": X})["y"], X @ W, 1e-5)


def test_paths_bytes_and_open_files_load(tmp_path):
    path = tmp_path / "mon modèle (1).ONNX"
    path.write_bytes(MODEL.SerializeToString())
    for source in (path, str(path), path.read_bytes(), io.BytesIO(path.read_bytes())):
        np.testing.assert_array_equal(load(source).weights["w"], W)


def test_every_truncation_is_refused():
    whole = MODEL.SerializeToString()
    for length in range(len(whole) - 12):  # the last bytes import a domain that is not used
        with pytest.raises(ipusim.Error, match="ONNX model"):
            load(whole[:length])


@pytest.mark.parametrize("content", [None, b"", b"hello\r\n", b"\xef\xbb\xbf{}", b"PK\x03\x04"])
def test_other_files_are_refused_by_name(tmp_path, content):
    if content is not None:
        (tmp_path / "notes.onnx").write_bytes(content)
    with pytest.raises(ipusim.Error, match=r"notes\.onnx"):
        load(tmp_path / "notes.onnx")


def test_external_weights_are_read_from_inside_the_folder(tmp_path):
    path = with_external_weights(tmp_path, location="data/poids é.bin", offset=3, length=W.nbytes)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/poids é.bin").write_bytes(b"pad" + W.tobytes())
    assert_computes(path)
    with pytest.raises(ipusim.Error, match="loaded by its path"):
        load(path.read_bytes())


def test_a_download_cache_may_link_both_files_into_one_store(tmp_path):
    stored = with_external_weights(tmp_path / "blobs", location="w.bin")
    (tmp_path / "blobs/1234").write_bytes(W.tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.onnx").symlink_to(stored)
    (tmp_path / "snapshot/w.bin").symlink_to("../blobs/1234")
    assert_computes(tmp_path / "snapshot/model.onnx")


@pytest.mark.parametrize("location", ["../w.bin", "{outside}", "link.bin", "a/../../w.bin"])
def test_external_weights_outside_the_folder_are_refused(tmp_path, location):
    outside = tmp_path / "w.bin"
    outside.write_bytes(W.tobytes())
    path = with_external_weights(tmp_path / "model", location=location.format(outside=outside))
    (tmp_path / "model/link.bin").symlink_to(outside)
    with pytest.raises(ipusim.Error, match="outside the model's folder"):
        load(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone.bin"}, "No such file"),
        ({"location": "."}, "not a regular file"),
        ({"location": "w.bin", "offset": 4}, "truncated"),
        ({"location": "w.bin", "offset": "x"}, "malformed"),
        ({"location": "w.bin", "length": 2**50}, "shape and type need 60"),
    ],
)
def test_broken_references_name_the_cause(tmp_path, entries, message):
    (tmp_path / "w.bin").write_bytes(W.tobytes())
    with pytest.raises(ipusim.Error, match=message):
        load(with_external_weights(tmp_path, **entries))


def test_packed_sub_byte_weights_are_unpacked():
    values = np.array([-8, -1, 0, 3, 7], ml_dtypes.int4)
    model = parse("g (float s) => (float[5] y) { y = DequantizeLinear(q, s) }", 21, q=values)
    result = load(model.SerializeToString()).run({"s": np.float32(0.5)})["y"]
    np.testing.assert_array_equal(result, [-4, -0.5, 0, 1.5, 3.5])


def test_a_report_reads_no_large_external_weights(tmp_path):
    path = with_external_weights(tmp_path, location="w.bin")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].dims[1] = model.graph.output[0].type.tensor_type.shape.dim[
        1
    ].dim_value = 2**25
    path.write_bytes(model.SerializeToString())
    with (tmp_path / "w.bin").open("wb") as file:
        file.truncate(12 * 2**25)
    tracemalloc.start()
    loaded = load(path)
    loaded.ir()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**26
    (tmp_path / "w.bin").write_bytes(b"")
    with pytest.raises(ipusim.Error, match="changed since"):
        loaded.run({"x": X})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\xef\xbb\xbf" + MODEL.SerializeToString(), "byte-order mark"),
        (str(MODEL).encode(), "binary form"),
    ],
    ids=["pointer", "marked", "text"],
)
def test_a_file_that_stands_in_for_a_model_is_recognised(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ipusim.Error, match=cause):
        load(tmp_path / "model.onnx")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with_external_weights(tmp_path, location="w.bin")
    W.tofile(tmp_path / "w.bin")
    np.testing.assert_allclose(load("~/model.onnx").run({"x": X})["y"], X @ W, atol=1e-5)
