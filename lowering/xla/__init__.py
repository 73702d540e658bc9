"""Execution: a prepared program as a JAX function."""

# Importing these registers their rules.
import ipusim.lowering.xla.convolution
import ipusim.lowering.xla.numerics.rules
import ipusim.lowering.xla.pooling
import ipusim.lowering.xla.scatter_reduce.op  # noqa: F401
