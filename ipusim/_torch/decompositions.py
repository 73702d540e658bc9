"""Ops written with other PyTorch ops, where PyTorch's own way reads values or is missing."""

import functools
import math
from typing import Any

import torch
from torch._decomp import decomposition_table

from ipusim._torch import schemas
from ipusim.ir.errors import Error

_ATEN = torch.ops.aten
_OWN: dict[Any, Any] = {}
_OVER_LISTS = {
    f"_foreach_{name}": getattr(_ATEN, name)
    for name in ("add", "sub", "mul", "div", "lerp", "copy")
}


class NotConstant(Error):
    """The values of an operand decide a shape."""


def find(op: Any) -> Any:
    if op in _OWN:
        return _OWN[op]
    if single := _OVER_LISTS.get(schemas.name_of(op)):
        return functools.partial(_for_each, single)
    return op.decompose if schemas.is_composite(op) else decomposition_table.get(op)


def _of(*ops: Any) -> Any:
    def register(function: Any) -> Any:
        _OWN.update(dict.fromkeys(ops, function))
        return function

    return register


def _for_each(single: Any, xs: list[torch.Tensor], *others: Any, **kwargs: Any) -> Any:
    columns = [each if isinstance(each, list) else [each] * len(xs) for each in others]
    return [single(*operands, **kwargs) for operands in zip(xs, *columns, strict=True)]


def _numbers(x: Any) -> Any:
    if x.known is None:
        raise NotConstant
    with torch._C._DisableTorchDispatch():
        return x.known.tolist()


@_of(_ATEN._pack_padded_sequence.default)
def _pack(x: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> tuple[torch.Tensor, ...]:
    counts = _numbers(lengths)
    if sorted(counts, reverse=True) != counts or counts[-1] <= 0:
        raise RuntimeError(f"The lengths to pack must be positive and descending, not {counts}.")
    is_live = torch.arange(counts[0])[:, None] < lengths
    return (x.transpose(0, 1) if batch_first else x)[: counts[0]][is_live], is_live.sum(1)


@_of(_ATEN._pad_packed_sequence.default)
def _unpack(
    x: torch.Tensor, batch_sizes: torch.Tensor, batch_first: bool, value: Any, total_length: int
) -> tuple[torch.Tensor, ...]:
    sizes = _numbers(batch_sizes)
    is_live = torch.arange(sizes[0]) < batch_sizes[:, None]
    padded = x.new_full((max(total_length, len(sizes)), sizes[0], *x.shape[1:]), value)
    padded[is_live.nonzero(as_tuple=True)] = x
    return padded.transpose(0, 1) if batch_first else padded, is_live.sum(0)


@_of(_ATEN.tensor_split.tensor_indices_or_sections)
def _tensor_split(x: torch.Tensor, where: torch.Tensor, dim: int = 0) -> Any:
    return x.tensor_split(_numbers(where), dim)


@_of(_ATEN.masked_select.default)
def _masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x[mask]


@_of(_ATEN.index_fill.int_Scalar, _ATEN.index_fill.int_Tensor)
def _index_fill(x: torch.Tensor, dim: int, index: torch.Tensor, value: Any) -> torch.Tensor:
    """An index may be negative, and one that is repeated gives `value` no more gradient."""
    sizes = [n if axis == dim % x.dim() else 1 for axis, n in enumerate(x.shape)]
    is_hit = torch.zeros(math.prod(sizes), dtype=torch.bool)
    is_hit[index] = True
    return x.masked_fill(is_hit.view(sizes), value)


@_of(_ATEN.diagonal_scatter.default)
def _diagonal_scatter(x: torch.Tensor, src: torch.Tensor, *where: int) -> torch.Tensor:
    y = x.clone()
    y.diagonal(*where).copy_(src)
    return y


@_of(_ATEN.narrow.Tensor)
def _narrow(x: torch.Tensor, dim: int, start: Any, length: int) -> torch.Tensor:
    if start.known is not None:
        return x.narrow(dim, _numbers(start), length)
    return x.index_select(dim, start % x.shape[dim] + torch.arange(length))
