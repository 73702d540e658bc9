import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ipusim
from ipusim._files import atomic_path
from ipusim.ir import Graph
from tests.training.models import BATCH, PARAMS, trainer


def test_importing_loads_no_jax_and_every_public_name_resolves():
    script = "import sys, ipusim, ipusim.ir; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
    assert all(getattr(ipusim, name) is not None for name in ipusim.__all__)


@pytest.mark.parametrize("replicas", [1, 4])
def test_threads_share_a_compiled_function(replicas):
    function = ipusim.jit(lambda x: jnp.tanh(x) * 2, options=ipusim.Options(replicas=replicas))
    inputs = [np.full(4 + 4 * (n % 3), n / 50, np.float32) for n in range(50)]
    with ThreadPoolExecutor(4) as threads:
        for x, y in zip(inputs, threads.map(function, inputs), strict=True):
            np.testing.assert_allclose(y, np.tanh(x) * 2, 1e-5)


def test_threads_share_a_step_with_collectives():
    shared = trainer(replicas=4)
    state = shared.init(PARAMS)
    with ThreadPoolExecutor(4) as threads:
        losses = set(threads.map(lambda _: float(shared.step(state, BATCH)[1]), range(100)))
    assert len(losses) == 1


def census():
    for _ in range(3):  # one collection empties JAX's weak caches, which frees more
        gc.collect()
    return len(jax.live_arrays()), sum(type(x) is Graph for x in gc.get_objects())


def test_a_thousand_steps_leave_nothing_behind():
    training = trainer()
    state, _ = training.step(training.init(PARAMS), BATCH)
    before = census()
    for _ in range(1000):
        state, _ = training.step(state, BATCH)
    assert all(now <= then + 1 for now, then in zip(census(), before, strict=True))


@pytest.mark.parametrize("count", [10, pytest.param(100, marks=pytest.mark.slow)])
def test_compiles_leave_nothing_behind(count):
    def compile_one(n):
        ipusim.jit(lambda x: jax.nn.relu(x * n))(np.ones(n + 1, np.float32))

    compile_one(0)
    before = census()
    for n in range(count):
        compile_one(n)
    assert all(now <= then + 4 for now, then in zip(census(), before, strict=True))


@pytest.mark.parametrize(
    ("accident", "raised"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt),
        (OSError(28, "No space left on device"), ipusim.Error),
    ],
)
def test_an_interrupted_write_leaves_the_old_file(accident, raised, tmp_path):
    (tmp_path / "out").write_text("old")
    with pytest.raises(raised), atomic_path(tmp_path / "out") as scratch:
        scratch.write_text("ha")
        raise accident
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
