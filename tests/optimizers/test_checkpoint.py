import os
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from ipusim._frontends.jax import checkpoint
from ipusim.ir.errors import Error
from ipusim.optimizers import Adam

WEIGHTS = {"dense": {"kernel": np.arange(12, dtype=np.float32).reshape(3, 4)}, "b": np.ones(4)}


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "mödel one.safetensors"
    checkpoint.save(WEIGHTS, path, {"step": 3})
    return path


def raw(leaf):
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
    return getattr(leaf, "dtype", type(leaf)), array.shape, array.tobytes()


def test_every_kind_of_leaf_comes_back_bit_for_bit(tmp_path):
    tree = {
        "keys": [jax.random.split(jax.random.key(1)), jax.random.key(2, impl="rbg")],
        "narrow": [jnp.asarray([1.5, np.nan], t) for t in (jnp.bfloat16, jnp.float8_e4m3fnuz)],
        "python": (3, 0.1, True, 2**40, 1j),
        "scalar": jnp.bfloat16(2),
        "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        "empty": np.zeros((0, 3), np.int8),
        "a/b": np.float32(1),
        "a": {"b": np.float32(2)},
        "optimizer": Adam().init({"w": jnp.ones(2)}),
    }
    checkpoint.save(tree, tmp_path / "c")
    restored = checkpoint.restore(tmp_path / "c", tree)
    assert jax.tree.structure(restored) == jax.tree.structure(tree)
    assert list(map(raw, jax.tree.leaves(restored))) == list(map(raw, jax.tree.leaves(tree)))


def test_shapes_are_enough_to_restore(tmp_path):
    tree = {"key": jax.random.key(5), "w": jnp.arange(3.0)}
    checkpoint.save(tree, tmp_path / "c")
    restored = checkpoint.restore(tmp_path / "c", jax.eval_shape(lambda: tree))
    assert jax.tree.map(raw, restored) == jax.tree.map(raw, tree)


def test_it_is_an_ordinary_safetensors_file(saved):
    kernel = safetensors.numpy.load_file(saved)["dense/kernel"]
    np.testing.assert_array_equal(kernel, WEIGHTS["dense"]["kernel"])
    assert read_metadata(saved) == {"step": 3}


@pytest.mark.parametrize(
    ("dtype", "code", "shape"),
    [
        ("bfloat16", "BF16", [2, 3]),
        ("float8_e4m3fn", "F8_E4M3", [2, 3]),
        ("float8_e5m2", "F8_E5M2", [2, 3]),
        ("float8_e4m3fnuz", "F8_E4M3FNUZ", [2, 3]),
        ("float8_e5m2fnuz", "F8_E5M2FNUZ", [2, 3]),
        ("float8_e8m0fnu", "F8_E8M0", [2, 3]),
        ("complex64", "C64", [2, 3]),
        ("complex128", "U8", [2, 3, 16]),
    ],
)
def test_other_readers_see_the_real_type(dtype, code, shape, tmp_path):
    tree = {"w": np.array([[1, 2, 4], [8, 0.5, 0.25]]).astype(dtype)}
    checkpoint.save(tree, tmp_path / "c")
    ((_, stored),) = safetensors.deserialize((tmp_path / "c").read_bytes())
    assert (stored["dtype"], stored["shape"], stored["data"]) == (code, shape, tree["w"].tobytes())
    assert raw(checkpoint.restore(tmp_path / "c", tree)["w"]) == raw(tree["w"])


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({**WEIGHTS, "b": np.ones(5)}, r"'b' was saved as float64\[4\], but float64\[5\]"),
        ({**WEIGHTS, "b": np.ones(4, np.float16)}, "'b' was saved as float64.*float16"),
        ({**WEIGHTS, "c": np.ones(1)}, "no tensor 'c'"),
        ({"b": WEIGHTS["b"]}, "'dense/kernel' that is not expected"),
    ],
)
def test_a_mismatch_names_the_tensor(saved, like, message):
    with pytest.raises(Error, match=message):
        checkpoint.restore(saved, like)


def test_damage_names_the_tensor(saved):
    whole = saved.read_bytes()
    for damaged in (whole[:-1] + b"\xff", whole[:-5]):
        saved.write_bytes(damaged)
        with pytest.raises(Error, match=r"damaged.*'dense/kernel'"):
            checkpoint.restore(saved, WEIGHTS)


def test_other_files_are_refused(saved, tmp_path):
    saved.write_bytes(saved.read_bytes().replace(b'"version":"2"', b'"version":"7"'))
    safetensors.numpy.save_file({"b": np.ones(4)}, tmp_path / "foreign")
    for name, message in [(saved.name, "version 7"), ("foreign", "no ipusim"), ("x", "no check")]:
        with pytest.raises(Error, match=message):
            checkpoint.restore(tmp_path / name, WEIGHTS)


def test_a_failed_save_changes_nothing(saved):
    with pytest.raises(Error, match="'label' is str"):
        checkpoint.save({"label": "cat"}, saved)
    with pytest.raises(Error, match="Cannot write"):
        checkpoint.save(WEIGHTS, saved.parent / "absent" / "c")
    assert os.listdir(saved.parent) == [saved.name]
    assert read_metadata(saved) == {"step": 3}


def test_fuzzed_files_restore_exactly_or_raise(saved):
    rounds = 400 * int(os.environ.get("IPUSIM_FUZZ_SCALE", 1))
    whole, rng, refused = saved.read_bytes(), np.random.default_rng(rounds), 0
    for _ in range(rounds):
        content = bytearray(whole)
        at = int(rng.integers(len(content)))
        match rng.integers(4):
            case 0:
                content[at] ^= 1 << int(rng.integers(8))
            case 1:
                content[at] = rng.choice(list(b'0123456789FIU"{}[],'))
            case 2:
                del content[at : at + int(rng.integers(1, 200))]
            case 3:
                content[at:at] = rng.bytes(int(rng.integers(1, 9)))
        saved.write_bytes(content)
        try:
            restored = checkpoint.restore(saved, WEIGHTS)
        except Error:
            refused += 1
        else:
            assert jax.tree.map(raw, restored) == jax.tree.map(raw, WEIGHTS)
    assert refused > rounds * 0.9


SAVE_FOR_EVER = """
import itertools, sys
import numpy as np
from ipusim._frontends.jax.checkpoint import save
for step in itertools.count():
    save({"w": np.full(2_000_000, step, np.int32)}, sys.argv[1], {"step": step})
"""


def test_a_process_killed_while_saving_leaves_the_last_checkpoint_whole(tmp_path):
    path = tmp_path / "c"
    process = subprocess.Popen([sys.executable, "-c", SAVE_FOR_EVER, str(path)])
    try:
        # A second file beside a finished checkpoint is a save in progress.
        while not (path.exists() and len(os.listdir(tmp_path)) > 1):
            assert process.poll() is None
            time.sleep(0.001)
    finally:
        process.kill()
        process.wait()
    restored = checkpoint.restore(path, {"w": np.empty(2_000_000, np.int32)})
    assert np.all(restored["w"] == read_metadata(path)["step"])
    checkpoint.save(WEIGHTS, tmp_path / "next")
    assert sorted(os.listdir(tmp_path)) == ["c", "next"]


def read_metadata(path):
    with checkpoint._opened(path) as (_, manifest):
        return manifest.metadata
