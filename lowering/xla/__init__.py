"""Execution: a prepared program as a JAX function."""

from ipusim.lowering.xla import convolution  # noqa: F401  (registers its rule)
