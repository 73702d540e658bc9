"""What an ATen op says of itself, and how it is called on the twins of traced tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ipusim._torch.tensors import Traced

Named = dict[str, Any]  # an op's arguments
REFUSALS = (RuntimeError, IndexError, AssertionError, ValueError)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_TO_PYTHON = ("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose")
_WIDER = {torch.float16: torch.float32, torch.int32: torch.int64}


def name_of(op: Any) -> str:
    return op.overloadpacket.__name__


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Named:
    names = (each.name for each in op._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def call(function: Any, op: Any, named: Named) -> Any:
    """`function` takes the arguments of `op`."""
    keywords = {each.name for each in op._schema.arguments if each.kwarg_only}
    positional = (x for name, x in named.items() if name not in keywords)
    return function(*positional, **{name: x for name, x in named.items() if name in keywords})


def written_by(op: Any) -> list[str]:
    return [x.name for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]


def has_out(op: Any) -> bool:
    return any(each.is_out for each in op._schema.arguments)


def is_in_place(op: Any) -> bool:
    return op._schema.is_mutable and name_of(op).endswith("_")


def is_composite(op: Any) -> bool:
    return op.has_kernel_for_dispatch_key(_COMPOSITE)


def returns_aliases(op: Any) -> bool:
    return any(each.alias_info for each in op._schema.returns)


def asks_for_values(op: Any) -> bool:
    return name_of(op) in _TO_PYTHON


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.name()


def functional(op: Any) -> Any:
    """The op that returns what `op` writes, if there is one."""
    name = name_of(op)
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    return getattr(getattr(torch.ops, op.namespace), name, None)


def are_known(named: Named) -> bool:
    return all(x.known is not None for x in pytree.tree_leaves(named) if isinstance(x, Traced))


def on_constants(op: Any, named: Named) -> Any:
    return call(op, op, _on(op, pytree.tree_map_only(Traced, lambda x: x.known, named), "cpu"))


def widened(named: Named) -> Named:
    """For operands that PopTorch takes and PyTorch does not: halves with floats, int32 indices."""
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to(_WIDER.get(x.dtype, x.dtype)), named)


def on_meta(op: Any, named: Named, widens: bool = False) -> Any:
    metas = pytree.tree_map_only(Traced, lambda x: x.meta, named)
    return call(op, op, _on(op, widened(metas) if widens else metas, "meta"))


def _on(op: Any, named: Named, device: str) -> Named:
    takes_device = any(each.name == "device" for each in op._schema.arguments)
    return {**named, "device": torch.device(device)} if takes_device else named
