"""Runs PyTorch code inside a JAX trace.

While `interpreter.Interpreter` is open, tensors hold JAX values (`tensors`), and each ATen op goes
to its rule in `aten/`. The function is then imported as any JAX function is.
"""
