"""A JAX-backed emulator of Graphcore's IPU."""
