"""Fitting the machine model's few free constants, on the rows that are not held out."""

import sys
from collections import defaultdict

import numpy as np

from benchmarks.calibration import kernels
from benchmarks.calibration.rows import Row
from ipusim.lowering.tiles import constants, planner

_DENSE = ("matmul_plus_c", "fc_train", "conv_train")
# Each constant, and the workloads whose rows decide it.
FITTED = {
    "EXCHANGE_START_CYCLES": (*_DENSE, "reduce"),
    "REGROUP_START_CYCLES": _DENSE,
    "TRANSPOSE_CYCLES": _DENSE,
    "COPY_RUN_CYCLES": ("conv_train",),
    "CONVOLUTION_ROW_CYCLES": ("conv_train",),
    "VECTOR_MAC_CYCLES": ("conv_train",),
    "GATHER_START_CYCLES": ("gather",),
    "GATHER_SECOND_STAGE_CYCLES": ("gather",),
    "GATHER_WORD_CYCLES": ("gather",),
    "SCATTER_START_CYCLES": ("scatter_add",),
    "SCATTER_WORD_CYCLES": ("scatter_add",),
    "REDUCTION_START_CYCLES": ("reduce",),
    "POOL_TAP_CYCLES": ("maxpool_fwd_bwd",),
}
_FACTORS = (1.4, 1.15)
_MOST_ROWS = 120
# A step must gain this much, so that a constant which the rows hardly see stays where it is.
_LEAST_GAIN = 0.0005


def print_fit(rows: list[Row]) -> None:
    """Coordinate descent from the present values. Copy the result into constants.py."""
    training = defaultdict(list)
    for row in rows:
        if not row.held_out:
            training[row["workload"]].append(row)
    for factor in _FACTORS:
        for name, workloads in FITTED.items():
            chosen = [_thinned(training[workload]) for workload in workloads if training[workload]]
            if chosen:
                _descend(name, factor, chosen)
    for name in FITTED:
        print(f"{name} = {getattr(constants, name)}")


def _thinned(rows: list[Row]) -> list[Row]:
    order = np.random.default_rng(0).permutation(len(rows))
    return [rows[index] for index in order[:_MOST_ROWS]]


def _descend(name: str, factor: float, workloads: list[list[Row]]) -> None:
    value = start = getattr(constants, name)
    best = _loss(name, value, workloads)
    for step in (factor, 1 / factor):
        while (loss := _loss(name, _rounded(value * step), workloads)) < best - _LEAST_GAIN:
            best, value = loss, _rounded(value * step)
        if value != start:
            break
    setattr(constants, name, value)


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _loss(name: str, value: float, workloads: list[list[Row]]) -> float:
    """The mean absolute logarithm of predicted over published cycles, each workload alike."""
    setattr(constants, name, value)
    forget_plans()
    errors = ([kernels.errors(row).cycles for row in rows] for rows in workloads)
    return float(np.mean([np.abs(np.log1p(each)).mean() for each in errors]))


def forget_plans() -> None:
    planner._plans.clear()
    for name, module in list(sys.modules.items()):
        if name.startswith("ipusim.lowering.tiles"):
            for cached in vars(module).values():
                if hasattr(cached, "cache_clear"):
                    cached.cache_clear()
