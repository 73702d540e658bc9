"""Calls an op's JAX rule, and gives its results PyTorch's types, strides and aliasing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.utils import _pytree as pytree

from ipusim._torch import aten, dtypes, schemas, slices
from ipusim._torch.aten.registry import Rule, Writing
from ipusim._torch.run import SMALL, Run
from ipusim._torch.schemas import Named
from ipusim._torch.tensors import Array, Traced
from ipusim.ir.errors import Error


def shape_from_data(run: Run, op: Any) -> Error:
    return Error(
        f"The shape of the result of {op.name()} at {run.where()} depends on data, and an IPU "
        "needs every shape when it compiles. Mask with torch.where instead of selecting."
    )


def call_rule(run: Run, rule: Rule, op: Any, named: Named, written: list[str]) -> Any:
    metas, is_plain = _types(run, op, named) if rule.is_typed else (None, False)
    out = pytree.tree_map_only(torch.Tensor, _spec, metas)
    first = next(iter(named.values()), None)
    with run.located():
        values = pytree.tree_map_only(Traced, run.read, named)
        if torch.Tag.pointwise in op.tags or rule.promotes:
            values = aten.promoted(op, named, values, out)
        try:
            results = rule(values, out=out, draw=run.next_key, op=op, torch_arguments=named)
        except (Error, NotImplementedError, OverflowError, TypeError, ValueError) as error:
            raise Error(f"{op.name()} at {run.where()}: {error}") from error
        if isinstance(results, Writing):
            for name, new in results.writes.items():
                run.write(named[name], new)
            results = results.result
        if metas is None:
            return pytree.tree_map_only(jax.Array, _wrap_like(run, named), results)
        parts = list(map(_fitted, pytree.tree_leaves(results), pytree.tree_leaves(out)))
        is_small = all(part.size <= SMALL for part in parts)
        is_known = is_plain and is_small and schemas.are_known(named)
        is_known = is_known and not schemas.is_random(op)
        if not is_known:
            _check_gradient(run, parts)
        constants = pytree.tree_leaves(schemas.on_constants(op, named)) if is_known else []
        if schemas.is_in_place(op):
            return run.write(named[written[0]], parts[0], is_known)

    made = []
    for position, (part, meta) in enumerate(zip(parts, pytree.tree_leaves(metas), strict=True)):
        if isinstance(first, Traced) and meta.untyped_storage() is first.meta.untyped_storage():
            view = functools.partial(_viewed, rule, values, out, named, position)
            is_detached = schemas.name_of(op) == "detach" or not torch.is_grad_enabled()
            put = aten.inverse_of(op, view, values)
            cell = first.cell.viewed(part, view, put, is_detached and run.trains)
        else:
            cell = run.cell(part)
            cell.is_known = is_known
        made.append(Traced(cell, meta, constants[position] if is_known else None))
    if len(made) == 1:
        made[0].terms = slices.terms_of(op, named, made[0])
    return pytree.tree_unflatten(made, pytree.tree_structure(metas))


def _check_gradient(run: Run, results: Sequence[Array]) -> None:
    if run.trains and torch.is_grad_enabled() and any(map(jnp.iscomplexobj, results)):
        raise Error(
            f"No gradient passes through the complex numbers at {run.where()}. Keep the real "
            "and imaginary parts in tensors of their own."
        )


def _wrap_like(run: Run, named: Named) -> Callable[[Array], Traced]:
    """For results that PyTorch has not typed: the 64-bit types that the device narrows."""
    first = next(x for x in pytree.tree_leaves(named) if isinstance(x, Traced))
    wide = {dtypes.on_device(dtype): dtype for dtype in (first.dtype, torch.int64)}
    return lambda value: run.wrap(value, wide.get(value.dtype))


def _types(run: Run, op: Any, named: Named) -> tuple[Any, bool]:
    """The results on the meta device, and whether PyTorch takes the operands as they are. As
    in PopTorch, halves mix with floats, and int32 does for an index."""
    try:
        return schemas.on_meta(op, named), True
    except schemas.REFUSALS as error:
        if "nonzero" in str(error):
            raise shape_from_data(run, op) from None
        try:
            return schemas.on_meta(op, named, widens=True), False
        except schemas.REFUSALS:
            raise error from None


def _spec(meta: torch.Tensor) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(meta.shape), dtypes.on_device(meta.dtype))


def _fitted(value: Any, spec: jax.ShapeDtypeStruct) -> Array:
    x = jnp.asarray(value).astype(spec.dtype)
    return x.reshape(spec.shape) if x.size == spec.size else jnp.broadcast_to(x, spec.shape)


def _viewed(
    rule: Rule, values: dict[str, Any], out: Any, named: dict[str, Any], position: int, x: Array
) -> Array:
    results = rule({**values, next(iter(values)): x}, out=out, draw=None, torch_arguments=named)
    return pytree.tree_leaves(results)[position].reshape(pytree.tree_leaves(out)[position].shape)
