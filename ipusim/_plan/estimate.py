"""Guesses at the time and memory of every candidate, which decide only what is tried next.

They start as back-of-the-envelope scalings of one report, and each further report corrects them.
"""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from ipusim._plan.sizes import Sizes
from ipusim._plan.space import Space
from ipusim._report import Report
from ipusim.lowering.tiles.constants import LINK_LATENCY_SECONDS, RING_SHARE

Floats = NDArray[np.float64]

_OP_OVERHEAD_CYCLES = 400
_BEST_MATMUL_EFFICIENCY = 0.7
_IMBALANCE = 1.15  # of the fullest or slowest IPU over the mean
_KEPT_BY_RECOMPUTING = 0.2  # of the activations
_PASSING_COPIES = 2.5  # of scores or logits, that are live together
_STAGE_INPUT_SHARE = 0.005  # of the activations


class Probe:
    """What the plainest way to run the program says of it. Bytes are those of one tile."""

    def __init__(self, report: Report, sizes: Sizes, micro_batch: int, micro_batches: int) -> None:
        self.report, self.sizes = report, sizes
        target, ipus = report.target, len(report.ipus)
        sections: Counter[str] = Counter()
        scaling = 0.0
        for op in report.ops:
            sections[op.section] += op.busy_cycles
            if op.section != "update" and op.kind in ("matmul", "conv"):
                best = op.flops / (_BEST_MATMUL_EFFICIENCY * 2 * target.tiles)
                scaling += min(op.busy_cycles, best / target.macs_per_cycle(2, 4))
            elif op.section != "update":
                scaling += max(0, op.busy_cycles - _OP_OVERHEAD_CYCLES * op.runs)
        self.update_cycles = sections.pop("update", 0)
        passes = max(1, sections.total())
        self.forward_share = sections["forward"] / passes
        self.sample_cycles = scaling / (micro_batches * micro_batch)
        self.fixed_cycles = (passes - scaling) / micro_batches

        fullest = report.fullest_ipu
        self.weights, self.state, self.gradients, self.accumulators, self.largest_weight = (
            nbytes / target.tiles
            for nbytes in (
                sizes.weights,
                sizes.state,
                sizes.gradients,
                sizes.accumulators,
                sizes.largest_weight,
            )
        )
        # How often a call reads its weights: once for each token, if it decodes.
        self.uses = sizes.uses
        self.scores, self.logits = sizes.scores / target.tiles, sizes.logits / target.tiles
        self.other = sum(
            use.on_fullest_tile
            for use in fullest.memory
            if use.category not in ("weights", "optimizer_state", "temporary")
        )
        self.working = sum(t.tile_bytes for t in fullest.live_tensors if not t.type)
        # The update has a peak of its own, which says nothing about activations.
        steps = [step for step in report.steps if step.depth or micro_batches == 1] or report.steps
        always = fullest.always_live_bytes[fullest.fullest_tile]
        rise = max((step.live_bytes for step in steps), default=always) - always
        sums = self.accumulators if micro_batches > 1 else 0
        spare = ipus * (rise - self.working) - sums
        passing = _PASSING_COPIES * max(self.scores, self.logits)
        self.sample_bytes = max(spare / micro_batch - passing, 0.2 * spare / micro_batch, 1)


def guess_seconds(space: Space, probe: Probe) -> Floats:
    target = space.problem.target
    replicas, depth, trips = space["replicas"], space["ipus_per_replica"], space["accumulation"]
    width, gathers = space["tensor_parallel"], space["shard_weights"]
    shards = np.where(space["shard_optimizer_state"] | gathers, replicas, 1)
    recomputes = space["recompute"] != "none"

    trip = space["batch_serialization"] * probe.fixed_cycles
    trip = (trip + space["micro_batch"] * probe.sample_cycles / width**0.9) / target.clock_hz
    trip *= (
        1 + 0.08 * (space["attention_serialization"] > 1) + 0.03 * (space["loss_serialization"] > 1)
    )
    trip *= 1 + 0.9 * probe.forward_share * recomputes
    trip *= 1 + 0.02 / space["available_memory_proportion"]
    streaming = 2 * target.tiles / target.streaming_bytes_per_second
    trip += streaming * (
        (
            space.offloads("weights")
            * probe.weights
            * (1 if space.problem.trains else 0.5 * probe.uses)
            + space.offloads("accumulators") * probe.accumulators
        )
        / (width * np.where(gathers, replicas, 1))
        + space.offloads("activations") * _activations(space, probe)
    )
    # Collectives of a pipeline's IPUs take turns, and each waits the longer the deeper it is.
    ring = 2 * RING_SHARE * target.link_bytes_per_second / (depth * np.ceil(depth / 2))
    trip += space["micro_batch"] * probe.sizes.shared * 3 * (1 - 1 / width) / ring
    passes_over_weights = (3 if space.problem.trains else probe.uses) * (1 - 1 / replicas)
    per_replica = ring / np.ceil(width * depth / 2) * np.ceil(depth / 2)
    trip += (
        gathers
        * passes_over_weights
        * probe.weights
        * target.tiles
        / width
        / per_replica
        * (1.5 if probe.sizes.layer else 2.5)
    )
    trip += (depth - 1) * 2 * target.ipu_sync_cycles / target.clock_hz
    filling = (2 if space.problem.trains else 1) * (depth - 1)
    passes = trip * np.where(space["pipeline"], _IMBALANCE * (trips + filling) / depth, trips)

    update = streaming * space.offloads("optimizer_state") * probe.state
    update += probe.update_cycles / target.clock_hz
    hop = LINK_LATENCY_SECONDS + target.ipu_sync_cycles / target.clock_hz
    exchange = replicas * hop * np.where(space["merge_collectives"], 1, 4)
    exchange += 2 * ~gathers * probe.gradients * target.tiles / width / per_replica
    exchange *= (replicas > 1) * space.problem.trains
    seconds = passes + (update / (shards * width) + exchange) / depth
    seconds += probe.report.host_seconds / replicas + 1e-9
    return seconds / space.problem.copies(replicas, replicas * width * depth)


def guess_tile_bytes(space: Space, probe: Probe) -> Floats:
    depth, proportion = space["ipus_per_replica"], space["available_memory_proportion"]
    width, trains, tiles = (
        space["tensor_parallel"],
        space.problem.trains,
        space.problem.target.tiles,
    )
    gathered = np.where(space["shard_weights"], space["replicas"], 1)
    shards = np.where(space["shard_optimizer_state"], space["replicas"], gathered)
    # What is offloaded visits the tiles a layer at a time or, if there is no scan, a stage's.
    visiting = (
        0.15 if not probe.sizes.layer else 2 * probe.sizes.layer / max(1, probe.sizes.weights)
    )
    held = space.least_bytes() / tiles * np.where(depth > 1, _IMBALANCE, 1.05)
    once = probe.gradients * (space["accumulation"] == 1) * ~space.offloads("accumulators")
    streamed = (
        space.offloads("weights") * probe.weights
        + space.offloads("accumulators") * probe.accumulators
    )
    held += (once + visiting * streamed) / (width * depth * gathered)
    kept = _activations(space, probe) * np.where(space.offloads("activations"), 0.4, 1.0) / depth

    rows = space["micro_batch"] / space["batch_serialization"]
    parts = (
        probe.scores / space["attention_serialization"],
        probe.logits / space["loss_serialization"],
    )
    passing = _PASSING_COPIES * rows * np.maximum(*parts) / width
    working = np.minimum(probe.working, 0.55 * proportion * space.problem.target.bytes_per_tile)
    # The largest weight, such as an embedding, lies whole on one IPU of a pipeline.
    largest = probe.largest_weight / width
    whole = largest * ((gathered > 1) + trains * (1 + 2 * (space["loss_serialization"] > 1)))
    updating = trains * largest * np.where(space.offloads("optimizer_state"), 8, 4) / shards
    # Flat shards of state have no rows, so a stack of weights is then updated whole.
    updating += (
        space["shard_optimizer_state"] * 3 * probe.sizes.largest_stack / (tiles * width * depth)
    )
    # Layers that are written out share no code once each has transfers of its own.
    is_apart = (gathered > 1) | space.offloads("weights")
    code = probe.other * np.where(is_apart & (not probe.sizes.layer), 2, 1) / depth**0.25
    peak = np.maximum(kept + passing + working + whole, updating)
    return held + peak + (depth > 1) * largest * (1 + 2 * trains) / gathered + code + 1


def _activations(space: Space, probe: Probe) -> Floats:
    """The bytes of activations on a tile, summed over a replica's IPUs."""
    depth, policy = space["ipus_per_replica"], space["recompute"]
    # Stages pass on and stash whole micro-batches, however they work through them.
    parts = np.where((depth > 1) & space.problem.trains, 1, space["batch_serialization"])
    whole = (
        probe.sample_bytes * space["micro_batch"] / parts * (0.6 + 0.4 / space["tensor_parallel"])
    )
    if not space.problem.trains:
        return whole * depth
    in_flight = np.where(space["pipeline"], np.minimum(2 * depth - 1, space["accumulation"]), 1)
    by_stage = 1 + in_flight * depth * _STAGE_INPUT_SHARE
    by_layer = _KEPT_BY_RECOMPUTING / 2 * (in_flight + np.sqrt(depth))
    return whole * np.select(
        [policy == "none", policy == "pipeline"], [in_flight, by_stage], by_layer
    )


class Guesses:
    """Logarithms of seconds and of tile bytes, with how unsure they are.

    A report shows how far off the guess at its candidate was. Similar candidates are taken to be
    off similarly: the errors are a Gaussian process, conditioned on one report at a time.
    """

    _SPREAD = 0.25  # of the first guesses' logarithms

    def __init__(self, space: Space, probe: Probe) -> None:
        self.logs = np.log([guess_seconds(space, probe), guess_tile_bytes(space, probe)])
        sizes = (
            "replicas",
            "tensor_parallel",
            "ipus_per_replica",
            "micro_batch",
            "batch_serialization",
        )
        features = [
            *(np.log2(space[name]) / 2 for name in sizes),
            np.log2(space["available_memory_proportion"]) / 4,
            space["pipeline"],
            space["recompute"] != "none",
            (space["recompute"] == "pipeline") / 2,
            space["shard_optimizer_state"] / 2,
            space["shard_weights"],
            space["serialises"] / 2,
            space["merge_collectives"] / 2,
            *(space.offloads(what) / 2 for what in ("weights", "optimizer_state", "activations")),
        ]
        self._features = np.array(features, dtype=np.float32)
        self._variance = np.ones(len(space), dtype=np.float32)
        self._explained: list[NDArray[np.float32]] = []

    @property
    def deviation(self) -> Floats:
        return self._SPREAD * np.sqrt(np.maximum(self._variance, 1e-4))

    def correct(self, index: int, seconds: float | None, tile_bytes: float) -> None:
        distance = np.abs(self._features - self._features[:, index, None]).sum(axis=0)
        covariance = np.exp(-distance / 4)
        for column in self._explained:
            covariance -= column * column[index]
        scale = np.sqrt(max(covariance[index], 0) + 1e-3)
        column = (covariance / scale).astype(np.float32)
        self._explained.append(column)
        self._variance -= column**2
        for logs, value in zip(self.logs, (seconds, tile_bytes), strict=True):
            if value:
                logs += column * (np.log(value) - logs[index]) / scale
