"""The op kinds, by family. Each is defined by its shape rule; semantics follow `jax.lax`."""

from ipusim.ir.ops import compute, control, elementwise, exchange, movement, scatter_reduce
from ipusim.ir.ops.registry import Family, define, definition, family, infer

__all__ = [
    "Family",
    "compute",
    "control",
    "define",
    "definition",
    "elementwise",
    "exchange",
    "family",
    "infer",
    "movement",
    "scatter_reduce",
]
