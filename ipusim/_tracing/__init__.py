"""Traces a JAX function and imports its jaxpr as a graph."""
