"""Plans for Llama-style decoders on a Bow Pod16, from shapes, and how long each takes to find."""

import dataclasses
import time

import jax

import ipusim
from benchmarks import harness
from benchmarks.models.decoder import SIZES

WHERE = {"target": "bow-pod16", "progress": False}


def best_of(name, search):
    start = time.perf_counter()
    best = search()[0]
    assert best.report.fits
    detail = f"{best.report.seconds:.3g} modelled s with {best.options}"
    harness.show(f"Plan {name}", time.perf_counter() - start, 60, "s", detail)
    return best.report


def training(name, model, batch):
    arguments = model.loss, ipusim.optimizers.AdamW(1e-3), model.params(), model.batch(batch)
    return best_of(name, lambda: ipusim.plan(*arguments, **WHERE))


def decoding(name, model):
    arguments = model.decode, model.params(), model.cache(1), jax.ShapeDtypeStruct((1,), "int32")
    roles = {"resident_argnums": 0, "donate_argnums": 1, "batch_argnums": 2}
    return best_of(
        name, lambda: ipusim.plan_inference(*arguments, goal="latency", **roles, **WHERE)
    )


def main():
    scanned = training("150M, scanned", SIZES["150M"], 256)
    flat = training("150M, written out", dataclasses.replace(SIZES["150M"], is_scanned=False), 256)
    harness.show(
        "150M: modelled step, scanned over written out", scanned.seconds / flat.seconds, 1.1
    )
    harness.show("1.2B: modelled step", training("1.2B", SIZES["1.2B"], 256).seconds, 10, "s")
    training("6.7B", SIZES["6.7B"], 128)
    seconds = decoding("6.7B, decoding", SIZES["6.7B"]).seconds
    harness.show("6.7B: modelled time of a token", seconds / 128, 1 / 4, "s")
    harness.show("Host memory for all", harness.peak_gigabytes(), 2, "GB")


if __name__ == "__main__":
    main()
