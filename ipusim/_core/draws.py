"""Gives each micro-batch its own share of what the unsplit program draws or counts.

A function that is traced for one micro-batch would draw the same numbers for all of them. The
trace for the whole batch shows which of its draws have a row for each sample.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from ipusim._core.rows import integer_sources
from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Shape, Spec, Tensor, Trait, constant
from ipusim.ir.ops.control import Call, Control
from ipusim.ir.ops.exchange import ReplicaIndex
from ipusim.ir.ops.movement import Iota
from ipusim.ir.ops.opaque import Opaque
from ipusim.ir.transforms.distribute.placement.places import ops_inside
from ipusim.ir.transforms.training.replay import Replayed

Shares = dict[Op, Op | None]  # an op, with its twin in the whole trace if that is known


def draws(graph: Graph) -> list[Op]:
    return [op for each in graph.graphs() for op in each.ops if op.has(Trait.RANDOM)]


def counts(graph: Graph) -> list[Op]:
    return [op for each in graph.graphs() for op in each.ops if isinstance(op, Iota)]


def feeding_keys(graph: Graph) -> set[Tensor]:
    """The integers from which the keys of draws are made, as `fold_in` makes one."""
    return integer_sources(graph, (op.inputs[0] for op in graph.ops if op.has(Trait.RANDOM)))


def shared_keys(graph: Graph, own: Collection[Tensor]) -> set[Op]:
    """The draws whose keys follow neither from the tensors `own` nor from the replica's index."""
    varying, found = set(own), set()
    for op in graph.ops:
        if isinstance(op, Control):
            for below in op.subgraphs:
                pairs = zip(below.inputs, op.arguments, strict=True)
                found |= shared_keys(below, [inner for inner, x in pairs if x in varying])
        elif op.has(Trait.RANDOM) and op.inputs[0] not in varying:
            found.add(op)
        # A float that depends on a draw makes no later key differ.
        if isinstance(op, ReplicaIndex) or not varying.isdisjoint(op.inputs):
            varying.update(y for y in op.outputs if y.dtype.kind in "iu")
    return found


def shared_draws(micro: Sequence[Op], whole: Sequence[Op] | None) -> Shares:
    """The draws that grow with the batch while their keys do not. If the traces differ, all."""
    if whole is None or [op.title for op in micro] != [op.title for op in whole]:
        return dict.fromkeys(micro)
    return {
        op: twin
        for op, twin in zip(micro, whole, strict=True)
        if op.inputs[0].shape == twin.inputs[0].shape
        and op.outputs[-1].size != twin.outputs[-1].size
    }


def row_counts(micro: Sequence[Op], whole: Sequence[Op]) -> Shares:
    """The iotas that count samples."""
    pairs = zip(micro, whole, strict=True) if len(micro) == len(whole) else ()
    return {
        op: twin for op, twin in pairs if isinstance(op, Iota) and _grown_axis(op, twin) == op.axis
    }


def take_shares(graph: Graph, shares: Shares, part: Tensor) -> None:
    """`part` is the number of the micro-batch."""

    def rule(e: Emitter, op: Op) -> Sequence[Tensor] | None:
        if isinstance(op, Control) and not shares.keys().isdisjoint(ops_inside(op)):
            for below in op.subgraphs:
                take_shares(below, shares, Emitter(below).parameter(part.spec))
            if isinstance(op, Call) and op.derivative:
                op.derivative = Replayed(op.derivative, len(op.inputs))
            op.inputs.append(part)
        elif op in shares and isinstance(op, Iota):
            first = e.op("mul", part, constant(op.shape[op.axis], part.dtype))
            return [e.op("add", e.op("iota", **op.attrs), e.cast(first, op.dtype))]
        elif op in shares and isinstance(op, Opaque):
            op.function = _share(op, shares[op])
            op.inputs.append(part)
        return None

    rewrite(graph, rule)


def _grown_axis(op: Op, twin: Op) -> int | None:
    small, large = op.outputs[-1].shape, twin.outputs[-1].shape
    axes = [
        axis for axis, sizes in enumerate(zip(small, large, strict=False)) if len(set(sizes)) > 1
    ]
    return axes[0] if len(axes) == 1 and len(small) == len(large) else None


def _share(op: Opaque, twin: Op | None) -> Callable[..., list[Any]]:
    axis = _grown_axis(op, twin) if twin else None
    if not isinstance(twin, Opaque) or axis is None or len(op.inputs + op.outputs) > 2:
        return _OwnKey(op.function)
    is_counted = (
        op.primitive == "random_bits" and op.inputs[0].shape == (2,) and twin.output.size < 2**32
    )
    by_counters = is_counted and op.output.dtype.itemsize <= 4 and jax.threefry_partitionable.value
    return _Rows(twin.function, twin.output.shape, op.output.spec, axis, bool(by_counters))


@dataclass(frozen=True)
class _OwnKey:
    """A draw from a key that differs by micro-batch."""

    draw: Callable[..., list[Any]]

    def __call__(self, key: Any, *operands: Any) -> list[Any]:
        *rest, part = operands
        return self.draw(key + part.astype(key.dtype) * np.asarray(0x9E3779B9, key.dtype), *rest)


@dataclass(frozen=True)
class _Rows:
    """One micro-batch's rows of the whole draw."""

    draw: Callable[..., list[Any]]
    whole: Shape
    own: Spec
    axis: int
    by_counters: bool  # JAX's default generator hashes each position, so the rest need not be drawn

    def __call__(self, key: Any, part: Any) -> list[Any]:
        shape = self.own.shape
        first = part * shape[self.axis]
        if not self.by_counters:
            return [lax.dynamic_slice_in_dim(self.draw(key)[0], first, shape[self.axis], self.axis)]
        positions = jnp.zeros(shape, np.uint32)
        for axis, length in enumerate(self.whole):
            own = lax.broadcasted_iota(np.uint32, shape, axis)
            positions = positions * np.uint32(length) + own
            positions += first.astype(np.uint32) if axis == self.axis else np.uint32(0)
        zero = positions & 0  # JAX's batching rule wants every operand mapped if one is
        high, low = threefry2x32_p.bind(key[0] | zero, key[1] | zero, zero, positions)
        return [(high ^ low).astype(self.own.dtype)]
