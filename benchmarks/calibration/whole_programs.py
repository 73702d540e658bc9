"""The rows of whole_programs.csv: Graphcore's published configurations, as reports."""

import functools
from typing import Any

import jax.numpy as jnp

import ipusim
from benchmarks.calibration.networks import NETWORKS
from benchmarks.calibration.rows import Configuration

_CODE = ("vertex_state", "vertex_code", "exchange_code", "control_code")


def is_rebuilt(config: Configuration) -> bool:
    return config["model"] in NETWORKS and config.get("rebuild") != "no"


@functools.cache
def report(config: Configuration) -> ipusim.Report:
    network, options = NETWORKS[config["model"]](config), _options(config)
    micro_batches = options.replicas * options.accumulation * options.device_iterations
    arguments = network.params(), network.batch(config.count("micro_batch") * micro_batches)
    machine = {"target": config["target"], "options": options}

    def keyless(params: Any, batch: Any) -> Any:
        return network(params, batch)

    if not config.trains:
        return ipusim.jit(keyless, batch_argnums=1, **machine).report(*arguments)
    loss = (lambda p, batch, key: network(p, batch, key)) if config.share("dropout") else keyless
    return ipusim.Trainer(loss, _optimizer(config), **machine).report(*arguments)


def predict(config: Configuration, table: dict[str, Configuration]) -> float | None:
    """The row's figure in its own unit, or None if the row cannot be rebuilt."""
    metric = config["metric"]
    if config["model"] == "all_reduce_and_update":
        return _update_milliseconds(config, table)
    if not is_rebuilt(config):
        return None
    found = report(config)
    if metric in _CODE:
        return next(use.total for use in found.ipus[0].memory if use.category == metric)
    return {
        "throughput": (found.samples_per_second or 0) * (config.share("sequences_per_row") or 1),
        "step_time": found.seconds / config.count("device_iterations"),
        "variables": found.total_bytes - found.code_bytes,
        "fits": found.fits,
    }.get(metric)


def _update_milliseconds(config: Configuration, table: dict[str, Configuration]) -> float | None:
    """Derived from the step times of other rows, in the way that the published figure was."""
    sources = [table.get(name) for name in config.each("from", str)]
    if not sources or None in sources:
        return None
    if len(sources) == 1:
        sources.append(sources[0].changed(replicas=config["ipus"]))
    first, second = (1e3 * report(source).seconds for source in sources)
    if config["metric"] == "extra_time":
        return second - first
    many, few = (source.count("accumulation") for source in sources)
    return second - few * (first - second) / (many - few)


def _options(config: Configuration) -> ipusim.Options:
    counts = ("replicas", "accumulation", "device_iterations", "ipus_per_replica")
    io_tiles = config.count("io_tiles", 0)
    overlaps = io_tiles and config.count("device_iterations") > 1
    return ipusim.Options(
        **{name: config.count(name) for name in counts},
        pipeline=config.count("ipus_per_replica") > 1,
        partials="float16" if config.get("partials") == "half" else "float32",
        accumulator_dtype=jnp.dtype(config.dtype).name if config.trains else "float32",
        available_memory_proportion=min(config.each("amp", float), default=0.6),
        recompute="pipeline" if config.get("recompute") == "stage" else "none",
        shard_optimizer_state=config.flag("sharded_state") and config.count("replicas") > 1,
        offload=("optimizer_state",) if config.get("optimizer_state") == "streaming" else (),
        merge_collectives=config.flag("merge_collectives"),
        io_tiles=io_tiles,
        overlap_io="inner_loop" if overlaps else "just_in_time",
        outline=config.get("outline") != "0",
        when_out_of_memory="ignore",
    )


def _optimizer(config: Configuration) -> Any:
    state = jnp.float16 if config.get("state_dtype") == "half" else jnp.float32
    name = config.get("optimizer")
    if name in ("sgd", "lars"):  # LARS keeps the same state
        return ipusim.optimizers.SGD(0.1, momentum=0.9, state_dtype=state)
    kind = ipusim.optimizers.LAMB if name == "lamb" else ipusim.optimizers.AdamW
    return kind(1e-3, weight_decay=0.01, state_dtype=state)
