"""Joining and cutting batches, each a tensor or a structure of tensors."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from ipusim._graphcore.errors import BadValue
from ipusim.poptorch._arguments import _parser_of


def joined(batches: Iterable[Any], count: int, drop_last: bool) -> Iterator[Any]:
    """Every `count` batches as one."""
    source = iter(batches)
    while group := list(itertools.islice(source, count)):
        if len(group) == count or not drop_last:
            yield _map(torch.cat, group)


def regrouped(batches: Iterable[Any], size: int, drop_last: bool) -> Iterator[Any]:
    """The same samples in the same order, `size` at a time."""
    waiting, rows = [], 0
    for batch in batches:
        waiting.append(batch)
        rows += _count_rows(batch)
        if rows < size:
            continue
        whole = _map(torch.cat, waiting)
        for start in range(0, rows - size + 1, size):
            yield _cut(whole, slice(start, start + size))
        left = rows % size
        waiting, rows = [_cut(whole, slice(-left, None))] if left else [], left
    if rows and not drop_last:
        yield _map(torch.cat, waiting)


def _cut(batch: Any, rows: slice) -> Any:
    return _map(lambda tensors: tensors[0][rows], [batch])


def _count_rows(batch: Any) -> int:
    lengths = set()

    def note(tensors: list[Any]) -> Any:
        lengths.add(len(tensors[0]) if tensors[0].ndim else None)
        return tensors[0]

    def refuse(value: Any) -> Any:
        raise BadValue(
            f"Only tensors can be rebatched, and a batch holds a {type(value).__name__}. "
            "Leave it out, or use DataLoaderMode.Sync."
        )

    _map(note, [batch], refuse)
    if len(lengths) != 1 or None in lengths:
        raise BadValue(
            f"To be rebatched, the tensors of a batch need one common length, not {lengths}. "
            "Use DataLoaderMode.Sync."
        )
    return lengths.pop() or 0


def _map(
    combine: Callable[[list[Any]], Any],
    batches: list[Any],
    other: Callable[[Any], Any] = lambda value: value,
) -> Any:
    """One structure from several alike. What is not a tensor comes from the last, by `other`."""
    last = batches[-1]
    if parser := _parser_of(last):
        columns = zip(*map(parser.yieldTensors, batches), strict=True)
        return parser.reconstruct(last, iter([combine(list(each)) for each in columns]))
    if isinstance(last, torch.Tensor):
        return combine(batches)
    if isinstance(last, Mapping):
        kind: Any = type(last)
        return kind({key: _map(combine, [each[key] for each in batches], other) for key in last})
    if isinstance(last, tuple | list):
        kind = getattr(last, "_make", type(last))
        return kind(_map(combine, list(each), other) for each in zip(*batches, strict=True))
    return other(last)
