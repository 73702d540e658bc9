"""Replicated tensor sharding: each replica keeps and updates one part of the optimizer's state.

The all-reduce of a gradient becomes a reduce-scatter. From there, elementwise ops run on flat
shards, a reduction of a whole tensor combines the replicas' parts, and whatever else needs a
whole tensor gathers it. So any optimizer stays right, and the new weights are gathered last.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Op, Residence, Section, Shape, Tensor, Trait, constant, is_float
from ipusim.ir.mesh import REPLICAS, groups_along
from ipusim.ir.ops.compute import Reduction
from ipusim.ir.ops.elementwise import Cast
from ipusim.ir.ops.exchange import AllReduce, Groups
from ipusim.ir.ops.markers import Accumulate
from ipusim.ir.passes import Pass
from ipusim.ir.ports import Role
from ipusim.ir.program import Program
from ipusim.ir.transforms.distribute.partition.reshards import rank_in
from ipusim.ir.transforms.simplify.prune import prune

# What padding must hold so as not to change a reduction.
_NEUTRAL = {"add": 0, "square_add": 0, "mul": 1, "max": -np.inf, "min": np.inf, "and": 1, "or": 0}


@dataclass(frozen=True)
class ShardOptimizerState(Pass):
    """With `repeats_last`, padding repeats the last element, so no check can fail on it alone.

    With `accumulators`, each micro-batch's gradients are scattered, and only shards are summed.
    """

    repeats_last: bool = False
    accumulators: bool = False

    follows = ("Autodiff",)
    precedes = ("Offload", "MainLoops")

    def run(self, program: Program) -> None:
        if len(_groups(program)[0]) == 1:
            program.note("shard_optimizer_state has no effect with one replica.")
        elif not any(op.settings.section is Section.UPDATE for op in program.main.ops):
            program.note("shard_optimizer_state has no effect: only a Trainer has such state.")
        else:
            _Sharder(program, self.repeats_last, self.accumulators).run()


def _groups(program: Program) -> Groups:
    return groups_along(program.mesh or ((REPLICAS, program.replicas),), [REPLICAS])


def _index_type(x: Tensor) -> np.dtype:
    return np.dtype(np.int32 if x.size < 2**30 else np.int64)


class _Sharder:
    def __init__(self, program: Program, repeats_last: bool, accumulators: bool) -> None:
        self._program, self._groups, self._repeats_last = program, _groups(program), repeats_last
        self._count = len(self._groups[0])
        self._shards: dict[Tensor, Tensor] = {}  # of the whole tensors that were gathered from one
        self._slices: dict[Tensor, Tensor] = {}  # of those that every replica holds anyway
        self._state: dict[Tensor, Tensor] = {}
        graph = program.main
        reads, self._makers = graph.reads(), graph.producers()
        markers = (op for op in graph.ops if isinstance(op, Accumulate) and accumulators)
        self._sums = {op.output: op for op in markers if reads[op.output] == 1}
        casts = (op for op in graph.ops if isinstance(op, Cast) and reads[op.output] == 1)
        self._sums |= {
            op.output: self._sums[op.inputs[0]] for op in casts if op.inputs[0] in self._sums
        }
        # A gradient is reduced whole if all the state of its size must stay so.
        ports = [(x.size, program.port(x)) for x in graph.updates]
        state = [(size, port) for size, port in ports if port.role == Role.OPTIMIZER_STATE]
        self._whole_sizes = {size for size, _ in state}
        self._whole_sizes -= {size for size, port in state if not port.stays_whole}

    def run(self) -> None:
        program, graph = self._program, self._program.main
        readers = graph.consumers()
        for variable in graph.updates:
            port = program.port(variable)
            sections = {op.settings.section for op in readers.get(variable, ())}
            is_own = port.per_replica or port.stays_whole or variable in graph.results
            is_state = port.role == Role.OPTIMIZER_STATE and sections <= {Section.UPDATE}
            if is_state and not is_own and variable.size >= self._count:
                shard = self._state[variable] = Tensor((self._part(variable),), variable.dtype)
                port = dataclasses.replace(port, shard_of=variable.shape)
                program.declare(shard, variable.name, Residence.DEVICE, port)
        graph.inputs = [self._state.get(x, x) for x in graph.inputs]
        rewrite(graph, self._shard)
        e, makers = Emitter(graph), graph.producers()
        for variable, shard in self._state.items():
            new = graph.updates.pop(variable)
            with e.like(makers.get(new), section=Section.UPDATE):
                graph.updates[shard] = self._shard_of(e, new, new.shape)
        prune(graph)

    def _shard(self, e: Emitter, op: Op) -> Sequence[Tensor] | None:
        if op.settings.section is not Section.UPDATE:
            return None
        op.inputs = [
            self._whole(e, self._state[x], x.shape) if x in self._state else x for x in op.inputs
        ]
        if isinstance(op, AllReduce) and op.groups == self._groups:
            if min(x.size for x in op.inputs) < self._count:
                return None
            if op.op == "add" and all(x in self._sums for x in op.inputs):
                return [self._sum_of_shards(e, self._sums[x], x.dtype) for x in op.inputs]
            if all(x.size in self._whole_sizes for x in op.inputs):
                return None
            terms = [self._padded(e, x) if self._repeats_last else x for x in op.inputs]
            parts = e.emit("reduce_scatter", terms, **op.attrs).outputs
            return [self._whole(e, part, x.shape) for part, x in zip(parts, op.inputs, strict=True)]
        if not any(x in self._shards for x in op.inputs):
            return None
        x = op.inputs[0]
        if op.kind in ("reshape", "identity"):
            return [self._whole(e, self._shards[x], op.output.shape)]
        if op.has(Trait.ELEMENTWISE):
            shape = op.output.shape
            operands = [
                self._shard_of(e, x, shape) if x.size > 1 else e.reshape(x, ()) for x in op.inputs
            ]
            return [self._whole(e, e.op(op.kind, *operands, **op.attrs), shape)]
        if (
            isinstance(op, Reduction)
            and op.output.size == 1
            and op.op in _NEUTRAL
            and (is_float(x.dtype) or x.dtype == bool)
        ):
            return [e.reshape(self._reduce(e, x, op.op), op.output.shape)]
        return None

    def _sum_of_shards(self, e: Emitter, marker: Accumulate, dtype: np.dtype) -> Tensor:
        term = marker.inputs[0]
        with e.like(self._makers.get(term), section=Section.BACKWARD, recomputed=False):
            flat = self._padded(e, term) if self._repeats_last else term
            part = e.op("reduce_scatter", flat, groups=self._groups)
        return self._whole(e, e.cast(e.op("accumulate", part, **marker.attrs), dtype), term.shape)

    def _reduce(self, e: Emitter, x: Tensor, combine: str) -> Tensor:
        shard = self._shards[x]
        if x.size % self._count:
            index = _index_type(x)
            places = e.op(
                "add", e.op("iota", shape=shard.shape, dtype=index, axis=0), self._start(e, x)
            )
            is_data = e.op("lt", places, constant(x.size, index))
            shard = e.op("select", is_data, constant(_NEUTRAL[combine], x.dtype), shard)
        own = e.op("reduce", shard, axes=(0,), op=combine)
        return e.op("all_reduce", own, groups=self._groups, op=combine.removeprefix("square_"))

    def _part(self, x: Tensor) -> int:
        return -(-x.size // self._count)

    def _start(self, e: Emitter, x: Tensor) -> Tensor:
        index = _index_type(x)
        return e.op("mul", e.cast(rank_in(e, self._groups), index), constant(self._part(x), index))

    def _padded(self, e: Emitter, x: Tensor) -> Tensor:
        """Flat, and as long as all the shards together."""
        flat, padding = e.reshape(x, (x.size,)), -x.size % self._count
        if not padding:
            return flat
        value = constant(0, x.dtype)
        if self._repeats_last:
            value = e.reshape(e.slice_axis(flat, 0, x.size - 1, x.size), ())
        return e.op("pad", flat, value, padding=((0, padding, 0),))

    def _whole(self, e: Emitter, shard: Tensor, shape: Shape) -> Tensor:
        """The gathered tensor. Nothing is gathered if all its readers take the shard instead."""
        flat = e.reshape(
            e.op("all_gather", shard, groups=self._groups), (shard.size * self._count,)
        )
        whole = e.op("reshape", e.slice_axis(flat, 0, 0, math.prod(shape)), shape=shape)
        self._shards[whole] = shard
        return whole

    def _shard_of(self, e: Emitter, x: Tensor, shape: Shape) -> Tensor:
        """This replica's part of `x`, stretched to `shape`."""
        if x.shape != shape:
            x = e.op("broadcast", x, shape=shape, axes=tuple(range(x.rank)))
        if x in self._shards:
            return self._shards[x]
        if x not in self._slices:
            flat = self._padded(e, x)
            self._slices[x] = e.op("dynamic_slice", flat, self._start(e, x), sizes=(self._part(x),))
        return self._slices[x]
