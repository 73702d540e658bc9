"""The operators that ONNX Runtime adds to ONNX's. Importing this package registers them."""

from ipusim._operators.microsoft import (  # noqa: F401
    attention,
    block_quantization,
    fusions,
    grouped_attention,
    normalization,
    quantization,
)
