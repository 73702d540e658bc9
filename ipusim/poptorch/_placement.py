"""From a model's blocks and marks to the settings of its ops."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from ipusim.ir.graph import Op, Trait
from ipusim.ir.ops.lookups import Gather
from ipusim.ir.program import Program
from ipusim.ir.views import is_view


def apply_marks(program: Program, marks: Mapping[str, Mapping[str, Any]]) -> None:
    """A proportion is for the last product or lookup on the way to its tensor."""
    for graph in program.graphs():
        makers = graph.producers()
        for x in (x for x in graph.tensors() if x.name in marks):
            settings, op = marks[x.name], makers.get(x)
            is_found = _is_planned if "available_memory_proportion" in settings else _computes
            while op and not is_found(op) and op.inputs and op.inputs[0] in makers:
                op = makers[op.inputs[0]]
            if op:
                _with_settings(op, **settings)
            x.name = ""


def _is_planned(op: Op) -> bool:
    return op.has(Trait.PRODUCT) or isinstance(op, Gather) or "scatter" in op.kind


def _computes(op: Op) -> bool:
    return not is_view(op) and op.kind != "identity"


def place(program: Program, mode: str | None) -> dict[str, Any]:
    """Number the stages or phases that have ops from 0, and give the fields of `Options` for them.

    `mode` is the strategy's. With None, the blocks are dropped.
    """
    ops = [op for op in program.ops() if op.settings.ipu is not None]
    ipus = 1 + max((op.settings.ipu or 0 for op in ops), default=0) if mode else 1
    phases = sorted({op.settings.phase or 0 for op in ops}) if "phases" in (mode or "") else [0]
    turns = sorted({(op.settings.stage or 0, op.settings.ipu) for op in ops})
    # Blocks that follow each other on one IPU are one stage.
    runs = itertools.groupby(turns, key=lambda turn: turn[1])
    stages = {turn: number for number, (_, run) in enumerate(runs) for turn in run}
    is_pipelined = mode == "pipelined" and len(set(stages.values())) > 1
    for op in ops:
        s = op.settings
        _with_settings(
            op,
            ipu=s.ipu if ipus > 1 else None,
            stage=stages[s.stage or 0, s.ipu] if is_pipelined else None,
            phase=phases.index(s.phase or 0) if len(phases) > 1 else None,
        )
    return {"ipus_per_replica": ipus, "pipeline": is_pipelined, "execution_phases": len(phases)}


def stage_count(program: Program) -> int:
    return 1 + max((op.settings.stage or 0 for op in program.ops()), default=0)


def share_memory(program: Program, proportions: Mapping[int, float]) -> None:
    for op in program.ops() if proportions else ():
        if op.settings.available_memory_proportion is None and _is_planned(op):
            _with_settings(op, available_memory_proportion=proportions.get(op.settings.ipu or 0))


def _with_settings(op: Any, **changes: Any) -> None:
    op.settings = dataclasses.replace(op.settings, **changes)
