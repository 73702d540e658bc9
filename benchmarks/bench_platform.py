"""Steps of a script that never names ipusim, emulated and not, on four devices."""

import subprocess
import sys

from benchmarks import harness
from tests.drop_in.unchanged import MODELS

STEPS = 20
# Each takes some steps when it is sent a line, so that the two can take turns.
WORKER = f"""
import sys, jax, numpy as np
jax.config.update("jax_platforms", sys.argv[1])
jax.config.update("jax_num_cpu_devices", 4)
from tests.drop_in.unchanged import MODELS
steps = MODELS[sys.argv[2]](np.random.default_rng(0).normal(size=(512, 512)).astype("float32"))
for _ in sys.stdin:
    for _ in range({STEPS}):
        next(steps).block_until_ready()
    print(flush=True)
"""


def worker(platform, name):
    command = [sys.executable, "-c", WORKER, platform, name]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def turn(process):
    print(file=process.stdin, flush=True)
    assert process.stdout.readline()


def ratio(name):
    with worker("ipu", name) as ours, worker("cpu", name) as usual:
        emulated, plain = harness.medians(lambda: turn(ours), lambda: turn(usual))
    return emulated / plain


def main():
    for name in MODELS:
        harness.show(f"A step under JAX_PLATFORMS=ipu: {name}", ratio(name), 1.05, "x")


if __name__ == "__main__":
    main()
