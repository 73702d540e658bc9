"""Operators as `jax.numpy` functions, written once for every front end."""
