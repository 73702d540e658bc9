"""Scatter-reduce in JAX, with PopART's conventions."""
