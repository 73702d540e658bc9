"""Reductions are mapped as JAX's own primitives, so only a name for Poplar is left here."""

from ipusim.tessellate_ipu._primitives import poplar_only

make_continuous_reduce_vertex_fullname = poplar_only("make_continuous_reduce_vertex_fullname")
