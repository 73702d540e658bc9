"""Primitives of several operands that JAX does not have."""

from typing import Any

from jax import lax

from ipusim.tessellate_ipu._primitives import in_place, vertex

add_inplace_p = in_place(lax.add)
atan2_inplace_p = in_place(lax.atan2)
div_inplace_p = in_place(lax.div)
max_inplace_p = in_place(lax.max)
min_inplace_p = in_place(lax.min)
mul_inplace_p = in_place(lax.mul)
pow_inplace_p = in_place(lax.pow)
rem_inplace_p = in_place(lax.rem)
sub_inplace_p = in_place(lax.sub)


def scaled_add(a: Any, b: Any, sb: Any) -> Any:
    """`a` plus `sb` times `b`, in the type of `a`."""
    return (a + b * sb).astype(a.dtype)


def scaled_sub(a: Any, b: Any, sb: Any) -> Any:
    """`a` less `sb` times `b`, in the type of `a`."""
    return (a - b * sb).astype(a.dtype)


# A vector takes two loads, one of which shares its instruction with the store.
scaled_add_p = vertex("scaled_add", scaled_add, passes=2)
scaled_sub_p = vertex("scaled_sub", scaled_sub, passes=2)
