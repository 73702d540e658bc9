"""A result as the text of a golden file, in three sections: values, report and IR."""

import re
from collections import defaultdict
from pathlib import Path

import jax
import numpy as np

_FIGURES = """
    name replicas samples fits peak_tile_bytes total_bytes always_live_bytes code_bytes stash_bytes
    cycles compute_cycles exchange_cycles sync_cycles rough_cycles flops host_seconds
    hidden_host_seconds host_bytes link_bytes streaming_bytes remote_bytes
"""
_OP_FIGURES = ("runs", "compute_cycles", "exchange_cycles", "sync_cycles", "busy_cycles", "flops")
_MOST_ELEMENTS = 16
_MOST_LIVE_TENSORS = 3
_OWN_FILES = {path.name for path in (Path(__file__).parent / "programs").glob("*.py")}
_PLACE = re.compile(r"(?:[^\s(]*/)?([\w.-]+\.py):\d+")


def sections(result):
    """The lines of each section."""
    return {
        "values": [line for name in result.values for line in _values(name, result.values[name])],
        "report": [_without_places(line) for line in _report(result.report)],
        "ir": _without_places(result.ir).splitlines(),
    }


def join(parts):
    return "\n".join("\n".join([f"## {name}", *lines, ""]) for name, lines in parts.items())


def split(text):
    _, *pieces = re.split(r"^## (\w+)\n", text, flags=re.MULTILINE)
    return {
        name: body.rstrip("\n").splitlines()
        for name, body in zip(pieces[::2], pieces[1::2], strict=True)
    }


def _without_places(text):
    """Line numbers shift, and the files of ipusim and its dependencies move."""
    return _PLACE.sub(lambda place: place[1] if place[1] in _OWN_FILES else "library", text)


def _values(name, tree):
    for path, leaf in jax.tree.leaves_with_path(tree):
        array = np.asarray(leaf)
        label = name + "".join(f"/{jax.tree_util.keystr([key], simple=True)}" for key in path)
        numbers = " ".join(f"{x:.6g}" for x in _condensed(array.astype(np.float64).ravel()))
        yield f"{label} {array.dtype}{list(array.shape)}: {numbers}"


def _condensed(flat):
    """A large array gives sums of interleaved parts, with weights so that order counts too."""
    if flat.size <= _MOST_ELEMENTS:
        return flat
    weighted = flat * np.linspace(1, 2, flat.size)
    return [weighted[start::7].sum() for start in range(7)]


def _report(report):
    yield f"target: {report.target.name}"
    yield " ".join(["options:", *(f"{name}={value}" for name, value in report.options.items())])
    for name in _FIGURES.split():
        value = getattr(report, name)
        yield f"{name}: {value:.6g}" if isinstance(value, float) else f"{name}: {value}"
    yield f"steps: {len(report.steps)}"
    yield f"timeline: {len(report.timeline)}"
    for note in report.notes:
        yield f"note: {note}"
    for stage in report.stages:
        yield f"stage {stage.stage}: {stage.cycles} cycles on ipu {stage.ipu}"
    for ipu in report.ipus:
        yield from _ipu(ipu)
    yield from _ops(report.ops)


def _ipu(ipu):
    yield f"ipu {ipu.index}: busy_cycles {ipu.busy_cycles}, stash_bytes {ipu.stash_bytes}"
    yield (
        f"  peak: {ipu.peak_tile_bytes} on tile {ipu.fullest_tile}"
        f" at step {ipu.peak_step}, {ipu.peak_op}"
    )
    yield "  memory (on_fullest_tile most_on_a_tile total)"
    for use in ipu.memory:
        yield f"    {use.category}: {use.on_fullest_tile} {use.most_on_a_tile} {use.total}"
    yield "  largest live tensors (tile_bytes bytes)"
    for x in ipu.live_tensors[:_MOST_LIVE_TENSORS]:
        yield f"    {x.name} {x.type} {x.category}: {x.tile_bytes} {x.bytes}"


def _ops(ops):
    """Summed over source lines, and sorted by name so that a change of cost moves no row."""
    groups = defaultdict(list)
    for op in ops:
        words = (f"ipu{op.ipu}", op.section, op.kind, op.module, op.node, "rough" * op.rough)
        groups[" ".join(filter(None, words))].append(op)
    yield f"ops ({' '.join(_OP_FIGURES)})"
    for label, group in sorted(groups.items()):
        sums = (sum(getattr(op, name) for op in group) for name in _OP_FIGURES)
        yield f"  {label}: {' '.join(map(str, sums))}"
