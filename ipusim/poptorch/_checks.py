"""Finds where a captured model would not compute what it does in PyTorch, and says so."""

import itertools
import warnings
from collections.abc import Collection, Iterable

import numpy as np
import torch

from ipusim._core.batches import BatchSplit
from ipusim.ir.errors import IpusimWarning
from ipusim.ir.graph import Graph, Tensor
from ipusim.ir.views import is_view
from ipusim.poptorch._capture import Capture
from ipusim.poptorch._errors import Error

_KEEPS_A_SUM = ("add", "sub", "mul", "neg", "cast", "identity")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size


def _following(graph: Graph, sources: Iterable[Tensor]) -> set[Tensor]:
    found = set(sources)
    for op in graph.ops:
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def _varying_by_micro_batch(capture: Capture) -> set[Tensor]:
    graph = capture.program.main
    return _following(graph, set(graph.inputs) - {capture.tensors[n] for n in capture.variables})


def require_whole_writes(capture: Capture, trained: Collection[str], split: BatchSplit) -> None:
    """A parameter has one value on all replicas and, if it is trained, throughout a step."""
    for name, new in capture.written.items():
        if not isinstance(capture.variables.get(name), torch.nn.Parameter):
            continue
        if name in trained and split.micro_batches > 1:
            reason = "a trained weight keeps its value while gradients are accumulated"
        elif split.replicas > 1 and new in _varying_by_micro_batch(capture):
            reason = "each replica would give it a value of its own"
        else:
            continue
        raise Error(
            f"{name} is overwritten at {capture.write_lines[name]}, but {reason}. Compute with a "
            "changed copy, or change it between calls and call copyWeightsToDevice()."
        )


def warn_of_shared_memory(capture: Capture, trained: Collection[str]) -> None:
    """Each tensor gets memory of its own on the device, which shows once one of them changes."""
    changed = {*trained, *capture.written}
    storages: dict[int, dict[str, np.ndarray]] = {}
    for name, x in capture.variables.items():
        if x.is_cpu and x.element_size() in _INTEGERS:
            elements = x.detach().view(_INTEGERS[x.element_size()]).numpy()
            storages.setdefault(x.untyped_storage().data_ptr(), {})[name] = elements
    for views in storages.values():
        for one, other in itertools.combinations(views, 2):
            if changed & {one, other} and np.shares_memory(views[one], views[other]):
                warnings.warn(
                    f"{one} and {other} share memory, but on the device neither sees the other "
                    "change. To tie them, assign the Parameter itself, and not its .data. To part "
                    "them, clone one.",
                    IpusimWarning,
                    stacklevel=2,
                )
                break


def warn_of_averaged_sum(capture: Capture, loss: Tensor, parts: int) -> None:
    """For a step that is cut into `parts`. A sum that is then divided is taken for a mean."""
    makers, varying = capture.program.main.producers(), _varying_by_micro_batch(capture)
    terms, seen = [loss], set()
    while terms:
        x = terms.pop()
        if x in seen or x not in varying or x not in makers:
            continue
        seen.add(x)
        op = makers[x]
        is_sum = op.kind == "reduce" and op.attrs["op"] == "add"
        if op.kind in _KEEPS_A_SUM or is_view(op) or (is_sum and not op.inputs[0].rank):
            terms += op.inputs
        elif is_sum:
            warnings.warn(
                f"The loss has a sum at {op.origin}, but its gradients are averaged over the "
                f"{parts} micro-batches of a step. If it is a sum over samples, give a "
                "poptorch.Options whose Training.accumulationAndReplicationReductionType is Sum, "
                "and ipusim's options as `overrides`.",
                IpusimWarning,
                stacklevel=2,
            )
            return


def require_rising_stages(graph: Graph) -> None:
    """The passes refuse this too, but know nothing of blocks."""
    makers, varying = graph.producers(), _following(graph, graph.inputs)
    for op in graph.ops:
        for source in (makers[x] for x in op.inputs if x in makers and x in varying):
            stage, earlier = source.settings.stage, op.settings.stage
            if stage is None or earlier is None or stage <= earlier or is_view(source):
                continue
            raise Error(
                f"The op at {op.origin}, on IPU {op.settings.ipu}, needs the result of a later "
                f"stage, at {source.origin}. To return to an IPU, give each block a stage of its "
                "own: setExecutionStrategy(PipelinedExecution(AutoStage.AutoIncrement))."
            )
