"""What every file that ipusim writes has in common."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipusim
from ipusim import popart
from ipusim._files import atomic_path, write_text


def save_checkpoint(path):
    trainer = ipusim.Trainer(jnp.dot, optax.sgd(0.1))
    trainer.save(trainer.init(1.0), path)


WRITERS = {
    "report": lambda path: ipusim.jit(jnp.sin).report(0.0).save(path),
    "ir": lambda path: ipusim.jit(jnp.sin).inspect(0.0).save(path),
    "checkpoint": save_checkpoint,
    "model": lambda path: popart.Builder().saveModelProto(str(path)),
}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_new_file_obeys_the_umask_and_an_old_one_keeps_its_mode(writer, tmp_path):
    path, link = tmp_path / "a.json", tmp_path / "link.json"
    link.symlink_to(path)
    umask = os.umask(0o027)
    try:
        WRITERS[writer](path)
        assert mode(path) == 0o640
        for kept, name in [(0o600, path), (0o664, link), (0o444, path)]:
            path.chmod(kept)
            WRITERS[writer](name)
            assert mode(path) == kept
    finally:
        os.umask(umask)
    assert link.is_symlink() and len(os.listdir(tmp_path)) == 2


def test_a_save_removes_only_scratch_that_is_abandoned(tmp_path):
    (tmp_path / ".mine.part").write_text("")
    (tmp_path / f".ipusim-{'0' * 32}.part").mkdir()
    with atomic_path(tmp_path / "a") as scratch:
        scratch.write_text("slow")
        write_text(tmp_path / "a", "quick")
    assert (tmp_path / "a").read_text() == "slow"
    assert sorted(os.listdir(tmp_path)) == [".mine.part", "a"]


def test_saves_at_the_same_time_all_succeed(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: write_text(tmp_path / "a", str(n)), range(200)))
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize("folder", ["file", "file/below", "n" * 300, "full"])
def test_a_cache_that_cannot_be_written_warns(folder, tmp_path, monkeypatch):
    def no_room(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "file").write_text("")
    monkeypatch.setattr(os, "fsync", no_room)
    with pytest.warns(ipusim.IpusimWarning, match="not kept in cache_dir"):
        assert ipusim.jit(jnp.cos, options={"cache_dir": tmp_path / folder})(np.float32(0)) == 1
