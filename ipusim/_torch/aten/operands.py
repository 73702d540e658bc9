"""What is done to the operands of an op before its rule sees them."""

from typing import Any

import jax
import numpy as np
import torch

from ipusim._torch import dtypes
from ipusim._torch.aten.shapes import number_for
from ipusim._torch.schemas import Named, is_in_place, name_of

_SELECTORS = ("condition", "mask", "pred")
_INDEXING = ("index", "index_put", "index_put_")
_ONLY_COMPARING = ("lt", "le", "gt", "ge", "eq", "ne", "where", "clamp", "clamp_min", "clamp_max")
_LAYERS = (
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
    *("linear", "bilinear", "prelu"),
)


def prepared(name: str, named: Named) -> Named:
    """A mask that is a constant becomes positions. As in PopTorch, the weights of a layer take
    the type of its activations."""
    if name in _LAYERS and (x := next(iter(named.values()))).is_floating_point():
        others = (k for k, y in named.items() if getattr(y, "dtype", x.dtype) != x.dtype)
        return named | {k: named[k].to(x.dtype) for k in others}
    if name not in _INDEXING:
        return named
    indices: list[Any] = []
    for each in named["indices"]:
        mask = each.bool() if each is not None and each.dtype == torch.uint8 else each
        is_static = mask is not None and mask.dtype == torch.bool and mask.known is not None
        indices += mask.nonzero().unbind(1) if is_static and mask.dim() else [mask]
    return {**named, "indices": indices}


def promoted(op: Any, named: Named, values: Named, out: Any) -> Named:
    """The operands in the type of the result, or in their common one where that can differ."""
    names = [k for k, x in named.items() if isinstance(x, torch.Tensor) and k not in _SELECTORS]
    dtype = jax.tree.leaves(out)[0].dtype
    if (dtype.kind == "b" or is_in_place(op)) and {"self", "other"} <= named.keys():
        operands: Any = (getattr(named[name], "meta", named[name]) for name in ("self", "other"))
        dtype = dtypes.on_device(torch.result_type(*operands))
    elif dtype.kind == "b" or any(named[name].is_complex() for name in names):
        return values
    if name_of(op) in _ONLY_COMPARING:
        values = {
            k: number_for(x, np.empty((), dtype)) if type(x) is int else x
            for k, x in values.items()
        }
    return {name: x.astype(dtype) if name in names else x for name, x in values.items()}
