"""Indexing by integers that only the device knows: `x[t]`, and `x[t : t + 2]`."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ipusim._torch.tensors import Traced

Terms = Counter[Hashable]  # a sum, as the factor of each unknown. That of None is the constant.
_KEEPING = ("_to_copy", "clone", "view", "squeeze", "unsqueeze", "detach", "alias")


def _terms(x: Any) -> Terms:
    if isinstance(x, Traced) and x.known is None:
        return x.terms or Counter({(x.cell, x.cell.root.writes): 1})
    value: Any = x.known if isinstance(x, Traced) else x
    return Counter({None: value.sum().item() if isinstance(value, torch.Tensor) else value})


def _combined(*parts: tuple[Terms, Any]) -> Terms:
    total: Terms = Counter()
    for terms, factor in parts:
        total.update({unknown: n * factor for unknown, n in terms.items()})
    return Counter({unknown: n for unknown, n in total.items() if n})


def terms_of(op: Any, named: dict[str, Any], result: Traced) -> Terms | None:
    """Equal expressions get equal unknowns, so that they cancel."""
    if result.numel() != 1 or result.is_floating_point() or result.known is not None:
        return None
    name, first = op.overloadpacket.__name__, next(iter(named.values()))
    if name in _KEEPING and not first.is_floating_point():
        return _terms(first)
    if name in ("add", "sub"):
        factor = named.get("alpha", 1) * (1 if name == "add" else -1)
        return _combined((_terms(first), 1), (_terms(named["other"]), factor))
    for a, b in (named.values(), reversed(named.values())) if name == "mul" else ():
        if _terms(b).keys() == {None}:
            return _combined((_terms(a), _terms(b)[None]))
    if torch.Tag.nondeterministic_seeded in op.tags:
        return None
    operands = (
        frozenset(_terms(x).items())
        if isinstance(x, Traced) and x.known is None
        else repr(getattr(x, "known", x))
        for x in pytree.tree_leaves(named)
    )
    return Counter({(op, *operands): 1})


def is_unknown(x: Any) -> bool:
    return isinstance(x, Traced) and x.known is None


def is_dynamic(part: Any) -> bool:
    if isinstance(part, slice):
        return is_unknown(part.start) or is_unknown(part.stop)
    return is_unknown(part) and part.dim() == 0 and part.dtype != torch.bool


def length_of(part: slice) -> int | None:
    """From the start to the stop, if that is the same whatever the data."""
    if part.start is None or part.stop is None:
        return None
    difference = _combined((_terms(part.stop), 1), (_terms(part.start), -1))
    return int(difference[None]) if difference.keys() <= {None} else None


def axes_of(parts: tuple[Any, ...], rank: int) -> list[int]:
    """The axis at which each part of an index starts."""

    def width(part: Any) -> int:
        is_mask = isinstance(part, torch.Tensor) and part.dtype == torch.bool
        return part.dim() if is_mask else int(part is not None and part is not ...)

    rest, axis, axes = rank - sum(map(width, parts)), 0, []
    for part in parts:
        axes.append(axis)
        axis += rest if part is ... else width(part)
    return axes


def cut(
    x: torch.Tensor, parts: tuple[Any, ...], window: Callable[..., torch.Tensor]
) -> tuple[torch.Tensor, tuple[Any, ...]]:
    """`x` after the dynamic parts of an index, and the static index that remains.

    `window(x, axis, start, length)` makes each cut. A length of None cannot be had.
    """
    static = list(parts)
    for position, (part, axis) in enumerate(zip(parts, axes_of(parts, x.dim()), strict=True)):
        if is_dynamic(part) and isinstance(part, slice):
            x, static[position] = (
                window(x, axis, part.start, length_of(part)),
                slice(None, None, part.step),
            )
        elif is_dynamic(part):
            x, static[position] = window(x, axis, part, 1), 0
    return x, tuple(static)
