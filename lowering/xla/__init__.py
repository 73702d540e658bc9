"""Execution: a prepared program as a JAX function."""
