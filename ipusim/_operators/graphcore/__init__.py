"""The operators of the domain "ai.graphcore". Importing this package registers them."""

from ipusim._operators.graphcore import (  # noqa: F401
    arithmetic,
    collectives,
    effects,
    indexing,
    layers,
    losses,
    sequences,
)
