"""Replicas as a mesh of named axes, numbered in row-major order."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ipusim.ir.ops.exchange import Groups

Mesh = tuple[tuple[str, int], ...]  # each axis with its size, the outermost first
# The axes that options make. No name that a user gives JAX looks like these.
REPLICAS, TENSOR_PARALLEL = "<replicas>", "<tensor_parallel>"
SPOKEN_AXES = {REPLICAS: "replicas", TENSOR_PARALLEL: "tensor_parallel"}


class Sharding(NamedTuple):
    """What a user has said of a tensor, as JAX's `NamedSharding` does."""

    mesh: Mesh
    # For each axis of the tensor, those of the mesh that cut it, or None if it is left open.
    spec: tuple[tuple[str, ...] | None, ...]


def size_of(mesh: Mesh) -> int:
    return math.prod(size for _, size in mesh)


def users_axes(mesh: Mesh) -> list[str]:
    """Those that come from the user's shardings and maps, and not from options."""
    return [name for name, _ in mesh if name not in (REPLICAS, TENSOR_PARALLEL)]


def groups_along(mesh: Mesh, axes: Iterable[str]) -> Groups:
    """The replicas that differ only along these axes. One that the mesh lacks has size 1."""
    names = [name for name, _ in mesh]
    moved = [names.index(axis) for axis in axes if axis in names]
    numbers = np.arange(size_of(mesh)).reshape([size for _, size in mesh])
    rows = np.moveaxis(numbers, moved, range(-len(moved), 0))
    return tuple(map(tuple, rows.reshape(-1, math.prod(mesh[n][1] for n in moved)).tolist()))
