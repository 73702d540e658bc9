"""Bounds, well above real use, past which a program is refused at once."""

import os

from ipusim._core.options import Options
from ipusim.ir.errors import Error
from ipusim.ir.graph import Graph
from ipusim.ir.ops.compute import Matmul
from ipusim.ir.ops.movement import Broadcast, Slice
from ipusim.ir.program import Program
from ipusim.lowering.tiles.targets import Target

MAX_NESTING = 48  # JAX traces each level of control flow with a dozen Python frames
MAX_IPUS = 2**16  # a report lists every tile of each
MAX_REPLICAS = 2**20  # a collective lists each
MAX_STAGES = 512  # timing a pipeline's fill and flush grows with the square
MAX_UNROLLED_SHARDS = 2**14
MAX_BYTES = 2**62  # of all tensors together, which a report adds up in 64 bits
_MEMORY_VARIABLE = "IPUSIM_MAX_TENSOR_BYTES"


def check_program(program: Program, target: Target, options: Options) -> None:
    """Refuse what the passes or a report would not finish."""
    check_ipus(options.ipus_per_replica)
    if options.tensor_parallel > 1 or options.shard_weights:
        check_replicas(options.replicas * options.tensor_parallel)
    _check_nesting(program)
    _check_shards(program, options)
    check_sizes(program, target)
    if options.pipeline:
        check_stages(program)


def check_ipus(count: int) -> None:
    _require_few(count, MAX_IPUS, "IPUs", "Use fewer.")


def check_replicas(count: int) -> None:
    _require_few(count, MAX_REPLICAS, "replicas", "Use fewer, and give each more of the batch.")


def check_stages(program: Program) -> None:
    stages = {op.settings.stage for op in program.ops()} - {None}
    _require_few(len(stages), MAX_STAGES, "pipeline stages", "Put more layers in each.")


def check_sizes(program: Program, target: Target) -> None:
    # A layout multiplies a tensor's size by the number of a tile, in 64 bits.
    most = (2**63 - 1) // max(target.tiles, 1024)
    stored = {x for graph in program.graphs() for x in (*graph.inputs, *graph.results)}
    for op in program.ops():
        if not isinstance(op, (Broadcast, Slice)):  # what only these see is never laid out
            stored.update(op.inputs, op.outputs)
    total = sum(x.nbytes for x in stored)
    if total > most and (largest := max(stored, key=lambda x: x.size)):
        _require_few(largest.size, most, f"elements in {largest.spec}", "Use smaller shapes.")
    _require_few(total, MAX_BYTES, "bytes in a program's tensors", "Use smaller shapes.")


def _check_shards(program: Program, options: Options) -> None:
    if options.shard_method == "loop":
        return
    factors = [options.batch_serialization]
    for op in program.ops():
        splits = op.settings.serialize_matmul or options.matmul_serialization
        if isinstance(op, Matmul) and isinstance(splits, tuple | list):
            factors += [factor for factor in splits if isinstance(factor, int)]
    way_out = 'Use a smaller factor, or shard_method="loop".'
    _require_few(max(factors), MAX_UNROLLED_SHARDS, "unrolled shards", way_out)


def _require_few(count: int, limit: int, what: str, way_out: str) -> None:
    if count > limit:
        raise Error(f"{count:,} {what} are past the limit of {limit:,}. {way_out}")


def _check_nesting(program: Program) -> None:
    depth: dict[Graph, int] = {}
    for graph in program.graphs():
        depth[graph] = max((depth[g] + 1 for op in graph.ops for g in op.subgraphs), default=0)
    if depth[program.main] > MAX_NESTING:
        raise Error(
            f"Calls, loops and branches nest {depth[program.main]} deep, past the limit of "
            f"{MAX_NESTING}. Flatten the program."
        )


def check_allocations(program: Program) -> None:
    """Refuse to run a program with a tensor that this machine cannot hold."""
    limit = _largest_tensor()
    for op in program.ops():
        for tensor in op.outputs:
            if tensor.nbytes > limit:
                _require_room(tensor.nbytes, limit, f"The result {tensor.spec} of {op}")
    for tensor in program.main.results:
        _require_room(tensor.nbytes, limit, f"The output {tensor.spec}")
    for buffer in program.buffers():
        _require_room(buffer.slots * buffer.slot_bytes, limit, f"The buffer {buffer}")


def _require_room(needed: int, limit: int, what: str) -> None:
    if needed > limit:
        raise Error(
            f"{what} needs {needed:,} bytes, past the limit of {limit:,} for one tensor in a run. "
            f"Ask for a report, which allocates nothing, or set {_MEMORY_VARIABLE}."
        )


def _largest_tensor() -> int:
    """This machine's memory, unless the environment says otherwise."""
    if given := os.environ.get(_MEMORY_VARIABLE):
        if not given.isdecimal():
            raise Error(f"{_MEMORY_VARIABLE} must be a number of bytes, not {given!r}.")
        return int(given)
    return (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if hasattr(os, "sysconf")
        else 2**36
    )
