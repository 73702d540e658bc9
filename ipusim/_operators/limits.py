"""Bounds on what a model may ask for. Each is far above real use; docs/onnx.md lists them."""

NESTING = 24
"""Levels of subgraphs and function calls."""

NODES = 1_000_000
"""Nodes, with every function call expanded and every unrolled iteration counted."""

UNROLLED_ITERATIONS = 10_000
"""Iterations of a loop that cannot stay a loop, and tensors in a sequence."""

RANK = 32
"""Axes of a tensor."""

AXIS_LENGTH = 2**31 - 1
"""Elements along one axis, since indices have 32 bits."""

FOLDED_ELEMENTS = 2**26
"""Elements of a tensor that has to be computed on the host while compiling."""

PER_VALUE_ELEMENTS = 256
"""Elements of an input whose value, not only its shape, a program is compiled for."""
