"""ONNX inference beside ONNX Runtime, and the memory that loading and running takes."""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import ipusim
from benchmarks import harness
from benchmarks.models import onnx_exports

# Neither model fits one chip at this batch size, which is not what is measured here.
OPTIONS = {"when_out_of_memory": "ignore"}


def compare(name, path, inputs, limit):
    import onnxruntime

    model, session = ipusim.load(path, options=OPTIONS), onnxruntime.InferenceSession(path)
    for ours, theirs in zip(model.run(inputs).values(), session.run(None, inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())
    harness.compare(
        name, lambda: model.run(inputs), "ONNX Runtime", lambda: session.run(None, inputs), limit
    )


def resident_bytes(field):
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


def peak_over_idle(path, inputs):
    """An idle process has imported ipusim's ONNX front end and started JAX."""
    import jax

    load = ipusim.load
    jax.numpy.zeros(1).block_until_ready()
    idle = resident_bytes("VmRSS")
    load(path).run(inputs)
    return resident_bytes("VmHWM") - idle


def show_memory(name, path, inputs):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        peak = fresh.submit(peak_over_idle, path, inputs).result()
    weights = path.stat().st_size
    detail = f"{peak / 1e6:.0f} MB; weights {weights / 1e6:.0f} MB"
    harness.show(f"{name}: peak memory over its weights", peak / weights, 2.5, "x", detail)


def main():
    with tempfile.TemporaryDirectory() as folder:
        for name, (path, inputs), limit in (
            ("MiniLM, 8 x 128", onnx_exports.minilm(), 0.9),
            (
                "ResNet-50 from ONNX, batch 8",
                onnx_exports.export("resnet-50", folder, batch=8),
                1.1,
            ),
        ):
            compare(name, path, inputs, limit)
            if sys.platform == "linux":
                show_memory(name, path, inputs)


if __name__ == "__main__":
    main()
