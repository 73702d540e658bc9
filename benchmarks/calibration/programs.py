"""The rows of programs.csv as programs. docs/accuracy.md lists what is assumed of each."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import ShapeDtypeStruct as Shaped

import ipusim
from benchmarks.calibration.rows import Row
from benchmarks.models import Bert, Gpt, ResNet, VisionTransformer

_DTYPES = {"half": jnp.float16, "float": jnp.float32, "fp8_143": jnp.float8_e4m3fnuz}
_TIMER_CYCLES = 45


def predict(row: Row) -> float | None:
    """The row's figure in its own unit, or None if the row cannot be rebuilt."""
    for pattern, rebuild in _WORKLOADS.items():
        if re.match(pattern, row["workload"]):
            return rebuild(row)
    return None


def _dtype(row: Row) -> Any:
    return _DTYPES[row["dtype"].split()[0]]


def _options(**chosen: Any) -> ipusim.Options:
    return ipusim.Options(when_out_of_memory="ignore", **chosen)


def _matmul(row: Row, target: ipusim.Target) -> ipusim.Report:
    (groups,), (m, k, n), dtype = row.sizes("groups", 1), row.numbers("m", "k", "n"), _dtype(row)
    result = jnp.float32 if dtype == jnp.float32 else jnp.float16
    product = functools.partial(jnp.matmul, preferred_element_type=result)
    jitted = ipusim.jit(product, target=target, options=_options(partials="float16"))
    return jitted.report(Shaped((groups, m, k), dtype), Shaped((groups, k, n), dtype))


def _one_tile_matmul(row: Row) -> float:
    report = _matmul(row, dataclasses.replace(row.target, tiles=1))
    if row["metric"] == "cycles":
        return report.cycles
    return report.flops_per_second * row.target.tiles / 1e12


def _one_tile_add(row: Row) -> float:
    x = Shaped((int(row["shapes"].split()[0]),), _dtype(row))
    report = ipusim.jit(jnp.add, target=dataclasses.replace(row.target, tiles=1)).report(x, x)
    return (report.cycles + _TIMER_CYCLES) / row.target.clock_hz * 1e6


def _matmul_in_a_loop(row: Row) -> float:
    (m, k, n), dtype = row.numbers("m", "k", "n"), _dtype(row)

    def feed_back(weights: jax.Array, x: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, 2000, lambda _, x: weights @ x, x)

    jitted = ipusim.jit(feed_back, target=row.target, options=_options(partials="float16"))
    return jitted.report(Shaped((m, k), dtype), Shaped((k, n), dtype)).flops_per_second / 1e12


def _softmax(row: Row) -> float:
    x = Shaped(tuple(map(int, row["shapes"].split(";")[0].split("x"))), _dtype(row))
    return ipusim.jit(jax.nn.softmax, target=row.target).report(x).cycles


def _chained_matmuls(row: Row) -> float | None:
    sizes = re.findall(r"(\d+)x(\d+)", row["shapes"])
    shapes = [Shaped((int(rows), int(columns)), _dtype(row)) for rows, columns in sizes]
    options = _options(input_layout="linear")
    report = ipusim.jit(lambda a, b, c: a @ b @ c, target=row.target, options=options).report(
        *shapes
    )
    figures = {
        "cycles": report.cycles,
        "fits": report.fits,
        "total_memory_without_gaps": report.total_bytes - report.code_bytes,
    }
    return figures.get(row["metric"])


@functools.cache
def _vision_report(target: ipusim.Target, matmul_dtype: Any) -> ipusim.Report:
    model = VisionTransformer(matmul_dtype=matmul_dtype)
    jitted = ipusim.jit(model.embed, target=target, options=_options(partials="float16"))
    return jitted.report(model.params(), model.batch(1)["images"])


def _vision_transformer(row: Row) -> float | None:
    report = _vision_report(row.target, _dtype(row))
    code = next(use for use in report.ipus[0].memory if use.category == "exchange_code")
    figures = {
        "device_cycles": report.cycles,
        "mean_tile_memory": report.total_bytes / row.target.tiles,
        "max_tile_memory": report.peak_tile_bytes,
        "mean_tile_exchange_code": code.total / row.target.tiles,
        "max_tile_exchange_code": code.most_on_a_tile,
    }
    return figures.get(row["metric"])


def gpt_report(row: Row) -> ipusim.Report:
    micro_batch, sequence = row.numbers("micro_batch", "seq")
    model = Gpt(sequence=sequence, attention_chunks=8 if "chunked" in row["workload"] else 1)
    options = _options(
        replicas=4, accumulation=8, available_memory_proportion=float(row.settings["amp"])
    )
    trainer = ipusim.Trainer(model.loss, optax.adamw(1e-3), target=row.target, options=options)
    return trainer.report(model.params(), model.batch(4 * 8 * micro_batch))


def _gpt(row: Row) -> float:
    report = gpt_report(row)
    return report.fits if row["metric"] == "fits" else report.peak_tile_bytes


def _pod_report(row: Row, model: Any, optimizer: Any, micro_batch: int, **chosen: Any) -> Any:
    pod, (batch,) = ipusim.target(row["target"]), row.numbers("global_batch")
    replicas = (pod.ipus or 1) // chosen.get("ipus_per_replica", 1)
    accumulation = batch // (replicas * micro_batch)
    options = _options(replicas=replicas, accumulation=accumulation, partials="float16", **chosen)
    trainer = ipusim.Trainer(model.loss, optimizer, target=pod, options=options)
    return trainer.report(model.params(), model.batch(batch))


def resnet_report(row: Row) -> ipusim.Report:
    optimizer = optax.sgd(0.1, momentum=0.9)
    model = ResNet(checkpoint_blocks=True)
    return _pod_report(row, model, optimizer, micro_batch=20, merge_collectives=True)


def bert_report(row: Row) -> ipusim.Report:
    return _pod_report(
        row,
        Bert(),
        ipusim.optimizers.LAMB(1e-3),
        micro_batch=2,
        ipus_per_replica=4,
        pipeline=True,
        recompute="pipeline",
        shard_optimizer_state=True,
        offload=("optimizer_state",),
        available_memory_proportion=0.15,
    )


_WORKLOADS: dict[str, Callable[[Row], float | None]] = {
    "one AMP": _one_tile_matmul,
    "on-tile add": _one_tile_add,
    "dense matmul in a": _matmul_in_a_loop,
    "PopLibs matmul, AMP compute set only": lambda row: _matmul(row, row.target).compute_cycles,
    "softmax": _softmax,
    "two chained matmuls": _chained_matmuls,
    "vision transformer inference": _vision_transformer,
    "nanoGPT training": _gpt,
    "ResNet-50 v1.5 training": lambda row: resnet_report(row).samples_per_second,
    "BERT-Large seq 128 training": lambda row: bert_report(row).samples_per_second,
}
