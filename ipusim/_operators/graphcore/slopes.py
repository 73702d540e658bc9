"""Functions whose gradient at a kink is Graphcore's, and not JAX's."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

Axes = tuple[int, ...]


def magnitude(x: Array) -> Array:
    """`jnp.abs`, with a gradient of 0 at 0."""
    return jnp.abs(jnp.where(x == 0, lax.stop_gradient(x), x) if x.dtype.kind == "f" else x)


@jax.custom_jvp
def largest(*operands: Array) -> Array:
    return functools.reduce(jnp.maximum, operands)


@largest.defjvp
def _largest_slope(operands: Sequence[Array], slopes: Sequence[Array]) -> tuple[Array, Array]:
    """Every operand that ties with the winner gets the whole gradient."""
    y = largest(*operands)
    parts = (jnp.where(x == y, slope, 0) for x, slope in zip(operands, slopes, strict=True))
    return y, functools.reduce(jnp.add, parts)


def with_whole_ties(reduce: Callable[[Array, Axes], Array]) -> Callable[[Array, Axes], Array]:
    """`reduce`, giving the whole gradient to every element that ties with the winner."""
    extreme = jax.custom_jvp(lambda x, axes: reduce(x, axes), nondiff_argnums=(1,))

    @extreme.defjvp
    def slope(axes: Axes, xs: Sequence[Array], slopes: Sequence[Array]) -> tuple[Array, Array]:
        y = extreme(xs[0], axes)
        return y, jnp.where(xs[0] == jnp.expand_dims(y, axes), slopes[0], 0).sum(axes)

    return extreme
