"""The candidates of a search: every sensible combination of options, as columns of a table."""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ipusim._core.options import OFFLOADABLE, Options
from ipusim.lowering.tiles.targets import Target

# The values to try of each option that does not depend on the batch or on the machine.
_TRAINING: dict[str, tuple[Any, ...]] = {
    "recompute": ("none", "auto", "pipeline"),
    "batch_serialization": (1, 2, 4),
    "shard_optimizer_state": (False, True),
    "merge_collectives": (False, True),
    "offload": ((), ("optimizer_state",), ("optimizer_state", "activations"), OFFLOADABLE),
    "available_memory_proportion": (0.6, 0.3, 0.1),
}
_INFERENCE = _TRAINING | {
    "recompute": ("none",),
    "shard_optimizer_state": (False,),
    "merge_collectives": (False,),
    "offload": ((), ("weights",)),
}
_SPLITS = ("replicas", "ipus_per_replica", "pipeline", "accumulation")
SETTINGS = tuple(_TRAINING)
SEARCHED = (*_SPLITS, *SETTINGS)
# Of the many sizes that may divide a batch, those tried are at least this far apart.
_SIZE_RATIO = 1.3


@dataclass(frozen=True)
class Problem:
    target: Target
    ipus: int
    batch: int  # samples in one step
    trains: bool
    base: Options
    kept: dict[str, Any]  # the options that the user has set


class Space:
    """`space[name]` is a column with one entry a candidate."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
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
        if name in _SPLITS:
            return np.array([split[name] for split in self._splits])[self._split]
        return np.array([setting[name] for setting in self._settings])[self._setting]

    def offloads(self, what: str) -> NDArray[np.bool_]:
        return np.array([what in setting["offload"] for setting in self._settings])[self._setting]

    def keep(self, which: NDArray[Any]) -> None:
        self._split, self._setting = self._split[which], self._setting[which]

    def options(self, index: int) -> Options:
        chosen = self._splits[self._split[index]] | self._settings[self._setting[index]]
        return dataclasses.replace(self.problem.base, **chosen)

    def _is_sensible(self) -> NDArray[np.bool_]:
        """Leaves out what cannot work or can make no difference, unless the user asked for it."""
        replicated = self["replicas"] > 1
        rules = {
            "recompute": (self["recompute"] != "pipeline") | self["pipeline"],
            "shard_optimizer_state": ~self["shard_optimizer_state"] | replicated,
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
    for depth in values("ipus_per_replica", [stages] if stages > 1 else depths):
        counts = _thinned([count for count in divisors(batch) if count * depth <= most])
        for replicas in values("replicas", counts):
            sizes = _thinned(divisors(batch // replicas))
            for accumulation, pipeline in itertools.product(
                values("accumulation", [batch // replicas // size for size in sizes]),
                values("pipeline", [False, True] if depth > 1 else [False]),
            ):
                works = replicas * depth <= most and batch % (replicas * accumulation) == 0
                if works and (not pipeline or accumulation >= depth):
                    split = (replicas, depth, pipeline, accumulation)
                    found.append(dict(zip(_SPLITS, split, strict=True)))
    return found
