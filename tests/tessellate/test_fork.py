"""The flags of Graphcore's JAX. Devices are made once, so each script has its own process."""

import os
import subprocess
import sys
from pathlib import Path

PRELUDE = "import ipusim.compat; ipusim.compat.install(); import jax\n"


def output(script, **variables):
    finished = subprocess.run(
        [sys.executable, "-c", PRELUDE + script],
        cwd=Path(__file__).parents[2],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.splitlines()


def test_flags_shape_the_devices_until_they_exist():
    script = """
from jax.config import config
import numpy as np
import tessellate_ipu as tess

print(config.FLAGS.jax_ipu_use_model, config.FLAGS.jax_ipu_device_count)
config.FLAGS.jax_ipu_use_model = True
config.FLAGS.jax_platform_name = "ipu"
config.FLAGS.jax_ipu_model_num_tiles = 8
config.update("jax_ipu_device_count", 3)
first, *others = jax.devices()
print(first.platform, len(others), first.num_tiles, tess.is_ipu_model(first))

@jax.jit
def program(x):
    x, start = tess.ipu_cycle_count(tess.tile_put_sharded(x, (7,)))
    return tess.ipu_cycle_count(x)[1].array - start.array

cycles = program(np.ones(1, np.float32))
print(cycles[0, 0], cycles.device() == first, tess.is_ipu_model(jax.devices("cpu")[0]))
config.FLAGS.jax_ipu_device_count = 3
for value in (2, "many"):
    try:
        config.FLAGS.jax_ipu_device_count = value
    except ipusim.Error as error:
        print(config.FLAGS.jax_ipu_device_count, error)
"""
    *facts, late, bad = output(script)
    assert facts == ["False -1", "ipu 2 8 True", "45 True False"]
    assert late.startswith("3 The IPU devices exist already")
    assert bad.startswith("3 JAX_IPU_DEVICE_COUNT must be a whole number")


def test_the_program_that_starts_the_backends_is_emulated():
    script = """
import numpy as np
import tessellate_ipu as tess

jax.config.FLAGS.jax_platform_name = "ipu"

@jax.jit
def program(x):
    x, start = tess.ipu_cycle_count(tess.tile_put_sharded(x, (7,)))
    return tess.ipu_cycle_count(x)[1].array - start.array

print(program(np.ones(1, np.float32))[0, 0])
"""
    assert output(script) == ["45"]


def test_variables():
    script = """
devices = jax.devices("ipu")
print(len(devices), devices[0].target_type.name, jax.config.FLAGS.jax_ipu_visible_devices)
"""
    variables = {"JAX_IPU_USE_MODEL": "true", "JAX_IPU_VISIBLE_DEVICES": "1,4"}
    assert output(script, **variables) == ["2 IPU_MODEL 1,4"]
