"""A plane rotation of two rows."""

import jax

from ipusim.tessellate_ipu._primitives import vertex


def rotation2d(cs: jax.Array, first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rows, turned by the angle whose cosine and sine are `cs`."""
    cosine, sine = cs
    return cosine * first - sine * second, sine * first + cosine * second


rotation2d_p = vertex("rotation2d", rotation2d, passes=4)
