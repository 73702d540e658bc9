"""Lets JAX code say "this is one op of the IR"."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ipusim.ir.graph import Spec
from ipusim.lowering.xla import compat

MARKED_OP = compat.transparent_primitive("ipusim_op")


def as_op(
    kind: str, function: Callable[..., Sequence[Any]], operands: Sequence[Any], **attrs: Hashable
) -> list[jax.Array]:
    """`function(*operands)`, which the importer reads as one op of `kind` with `attrs`.

    In plain JAX it is just the function, which returns a sequence and closes over no tracer.
    `jax.grad` and `jax.vmap` see through the mark, so put it inside a `custom_vjp` to keep it.
    """
    arrays = [jnp.asarray(x) for x in operands]
    results = tuple(Spec(x.shape, x.dtype) for x in jax.eval_shape(function, *arrays))
    return MARKED_OP.bind(
        *arrays, kind=kind, function=function, results=results, attrs=tuple(attrs.items())
    )
