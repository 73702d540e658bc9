"""Bounds, well above real use, past which a program is refused at once."""

import os

from ipusim.ir.errors import Error
from ipusim.ir.graph import Graph
from ipusim.ir.program import Program

MAX_NESTING = 48  # JAX traces each level of control flow with a dozen Python frames
_MEMORY_VARIABLE = "IPUSIM_MAX_TENSOR_BYTES"


def check_nesting(program: Program) -> None:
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
