"""Which chip would suit this model? Sweep tile count and memory, and plot the predictions.

Writes sweep.html, or the path given as an argument. Needs plotly: `pip install "ipusim[profile]"`.
"""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import optax
import plotly.graph_objects as go

import ipusim

TILES = (184, 368, 736, 1472, 2944)
KIB_PER_TILE = (128, 256, 624, 1024)
WIDTH, DEPTH, BATCH = 2048, 4, 512


def loss(params, batch):
    x = batch
    for weights in params:
        x = jax.nn.relu(x @ weights)
    return jnp.square(x - batch).mean()


def predict(tiles, kib):
    target = dataclasses.replace(ipusim.target("bow"), tiles=tiles, bytes_per_tile=1024 * kib)
    options = ipusim.Options(partials="float16", available_memory_proportion=0.3)
    trainer = ipusim.Trainer(loss, optax.sgd(0.01, momentum=0.9), target=target, options=options)
    params = [jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.float16)] * DEPTH
    return trainer.report(params, jax.ShapeDtypeStruct((BATCH, WIDTH), jnp.float16))


def main(path="sweep.html"):
    figure = go.Figure()
    print("Modelled milliseconds a step on the device; * does not fit")
    print(f"{'tiles':>9}" + "".join(f"{tiles:>9}" for tiles in TILES))
    for kib in KIB_PER_TILE:
        reports = [predict(tiles, kib) for tiles in TILES]
        times = [1e3 * report.cycles / report.target.clock_hz for report in reports]
        marks = [" " if report.fits else "*" for report in reports]
        print(f"{kib:>5} KiB " + "".join(map("{:>8.2f}{}".format, times, marks)))
        symbols = ["circle" if report.fits else "x-open" for report in reports]
        marker = {"symbol": symbols, "size": 11}
        figure.add_scatter(x=TILES, y=times, name=f"{kib} KiB a tile", marker=marker)
    figure.update_layout(
        title="Modelled time of one training step. A cross does not fit.",
        xaxis={"title": "Tiles", "type": "log", "tickvals": TILES},
        yaxis={"title": "Milliseconds", "type": "log"},
        template="plotly_white",
    )
    figure.write_html(path)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
