"""The candidates of a search: every sensible combination of options, as columns of a table."""

import copy
import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ipusim._core.options import OFFLOADABLE, Options
from ipusim._plan.sizes import Sizes
from ipusim.lowering.tiles.targets import Target

# The values to try of each option that does not depend on the batch or on the machine.
_TRAINING: dict[str, tuple[Any, ...]] = {
    "recompute": ("none", "auto", "pipeline"),
    "batch_serialization": (1, 2, 4),
    "shard_optimizer_state": (False, True),
    "shard_weights": (False, True),
    "merge_collectives": (False, True),
    "offload": ((), ("optimizer_state",), ("optimizer_state", "activations"), OFFLOADABLE),
    "serialises": (False, True),  # attention and the loss, by factors that follow from their sizes
    "available_memory_proportion": (0.6, 0.3, 0.1),
}
_INFERENCE = _TRAINING | {
    "recompute": ("none",),
    "shard_optimizer_state": (False,),
    "merge_collectives": (False,),
    "offload": ((), ("weights",)),
}
_SPLITS = ("replicas", "tensor_parallel", "ipus_per_replica", "pipeline", "accumulation")
_SERIALISED = {"attention_serialization": "scores", "loss_serialization": "logits"}
SETTINGS = (*(name for name in _TRAINING if name != "serialises"), *_SERIALISED, "io_tiles")
SEARCHED = (*_SPLITS, *SETTINGS)
# Of the many sizes that may divide a batch, those tried are at least this far apart.
_SIZE_RATIO = 1.3
# Serialised scores or logits take at most this share of a chip, in at most so many parts.
_SERIAL_SHARE, _MOST_PARTS = 1 / 48, 256


@dataclass(frozen=True)
class Problem:
    target: Target
    ipus: int
    batch: int  # samples in one step
    goal: str  # "training", "throughput" or "latency"
    base: Options
    kept: dict[str, Any]  # the options that the user has set

    @property
    def trains(self) -> bool:
        return self.goal == "training"

    def copies(self, replicas: Any, ipus: Any) -> Any:
        """How many of a program could run side by side, where that is what counts."""
        return np.where(
            (self.goal == "throughput") & (replicas == self.batch), self.ipus // ipus, 1
        )


class Space:
    """`space[name]` is a column with one entry a candidate."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.sizes: Sizes | None = None  # known once the program has been probed
        choices = dict(_TRAINING if problem.trains else _INFERENCE)
        if not problem.target.streaming_bytes:
            choices["offload"] = ((),)
        choices |= {name: (value,) for name, value in problem.kept.items() if name in choices}
        self._splits = _splits(problem)
        self._settings: list[dict[str, Any]] = [
            dict(zip(choices, values, strict=True))
            for values in itertools.product(*choices.values())
        ]
        pairs = np.indices((len(self._splits), len(self._settings)), dtype=np.int32)
        self._split, self._setting = pairs.reshape(2, -1)
        if len(self):
            self.keep(self._is_sensible())

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name == "micro_batch":
            return self.problem.batch // (self["replicas"] * self["accumulation"])
        if name in _SERIALISED:
            return self._parts(name)
        if name in _SPLITS:
            return np.array([split[name] for split in self._splits])[self._split]
        return np.array([setting[name] for setting in self._settings])[self._setting]

    def offloads(self, what: str) -> NDArray[np.bool_]:
        return np.array([what in setting["offload"] for setting in self._settings])[self._setting]

    def _parts(self, option: str) -> NDArray[np.int64]:
        """The least power of two that makes the scores, or the logits, small enough."""
        if option in self.problem.kept or self.sizes is None:
            return np.full(len(self), getattr(self.problem.base, option))
        rows = self["micro_batch"] / (self["batch_serialization"] * self["tensor_parallel"])
        room = _SERIAL_SHARE * self.problem.target.memory_bytes
        needed = np.clip(rows * getattr(self.sizes, _SERIALISED[option]) / room, 1, _MOST_PARTS)
        return np.where(self["serialises"], 2 ** np.ceil(np.log2(needed)), 1).astype(np.int64)

    def keep_possible(self, sizes: Sizes) -> None:
        """Leaves out what could not help, and what is sure not to fit, unless all is."""
        self.sizes = sizes
        splits = [self[name] > 1 for name in _SERIALISED if name not in self.problem.kept]
        self.keep(np.logical_or.reduce([~self["serialises"], *splits]))
        if not (sizes.shared and sizes.weights) and "tensor_parallel" not in self.problem.kept:
            self.keep(self["tensor_parallel"] == 1)
        if sizes.is_checkpointed and "recompute" not in self.problem.kept:
            self.keep(self["recompute"] != "auto")
        if sizes.layer and self.problem.trains and "batch_serialization" not in self.problem.kept:
            self.keep(self["batch_serialization"] == 1)  # it would sum whole stacks of gradients
        least = self.least_bytes()
        self.keep(least <= max(self.problem.target.memory_bytes, least.min()))

    def least_bytes(self) -> NDArray[np.float64]:
        """A lower bound on what the fullest IPU holds of weights, accumulators and state."""
        assert self.sizes is not None
        sizes, replicas = self.sizes, self["replicas"]
        is_wide = self.problem.base.accumulator_dtype == "float32"
        sums = (sizes.accumulators if is_wide else sizes.gradients) * (self["accumulation"] > 1)
        shared = sizes.weights * ~self.offloads("weights") + sums * ~self.offloads("accumulators")
        state = sizes.state * ~self.offloads("optimizer_state")
        state = state / np.where(self["shard_optimizer_state"] | self["shard_weights"], replicas, 1)
        held = shared / np.where(self["shard_weights"], replicas, 1) + state
        return held / (self["tensor_parallel"] * self["ipus_per_replica"])

    def keep(self, which: NDArray[Any]) -> None:
        self._split, self._setting = self._split[which], self._setting[which]

    def options(self, index: int) -> Options:
        chosen = self._splits[self._split[index]] | self._settings[self._setting[index]]
        del chosen["serialises"]
        one = copy.copy(self)
        one.keep(np.array([index]))
        chosen |= {name: int(one[name][0]) for name in _SERIALISED}
        return dataclasses.replace(self.problem.base, **chosen)

    def _is_sensible(self) -> NDArray[np.bool_]:
        """Leaves out what cannot work or can make no difference, unless the user asked for it."""
        replicated = self["replicas"] > 1
        rules = {
            "recompute": (self["recompute"] != "pipeline") | self["pipeline"],
            "shard_optimizer_state": ~self["shard_optimizer_state"] | replicated,
            "shard_weights": ~self["shard_weights"] | (replicated & ~self["shard_optimizer_state"]),
            # A loop over parts of the batch would hold all the gathered weights.
            "batch_serialization": (self["batch_serialization"] == 1) | ~self["shard_weights"],
            "merge_collectives": ~self["merge_collectives"] | replicated,
        }
        divides = self["micro_batch"] % self["batch_serialization"] == 0
        free = [rule for name, rule in rules.items() if name not in self.problem.kept]
        return np.logical_and.reduce([divides, *free])


def divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})


def _thinned(sizes: list[int]) -> list[int]:
    """Fewer of these rising sizes, from the largest down. Powers of two always stay."""
    kept: list[int] = []
    for size in reversed(sizes):
        if not kept or size * _SIZE_RATIO <= kept[-1] or size.bit_count() == 1:
            kept.append(size)
    return kept[::-1]


def _splits(problem: Problem) -> list[dict[str, Any]]:
    """The ways to share out the batch and the IPUs."""
    batch, most = problem.batch, problem.ipus

    def values(name: str, free: list[Any]) -> list[Any]:
        return [problem.kept[name]] if name in problem.kept else free

    depths = [n for n in range(1, most + 1) if n <= 4 or most % n == 0 or n.bit_count() == 1]
    stages = len(problem.base.stage_cuts) + 1
    found = []
    widths = [n for n in depths if n.bit_count() == 1]
    for width, depth in itertools.product(
        values("tensor_parallel", widths),
        values("ipus_per_replica", [stages] if stages > 1 else depths),
    ):
        counts = _thinned([count for count in divisors(batch) if count * width * depth <= most])
        # A batch that could fill more of the IPUs is worth trying on few only in the plainest ways.
        counts = [count for count in counts if width == 1 or count == counts[-1]]
        for replicas in values("replicas", counts):
            sizes = _thinned(divisors(batch // replicas))
            for accumulation, pipeline in itertools.product(
                values("accumulation", [batch // replicas // size for size in sizes]),
                values("pipeline", [False, True] if depth > 1 else [False]),
            ):
                works = replicas * width * depth <= most and batch % (replicas * accumulation) == 0
                if works and (not pipeline or accumulation >= depth):
                    split = (replicas, width, depth, pipeline, accumulation)
                    found.append(dict(zip(_SPLITS, split, strict=True)))
    return found
