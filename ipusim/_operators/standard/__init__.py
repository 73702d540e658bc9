"""ONNX's operators, a family to a module. Importing this package registers them.

An operator that is missing here, and that ONNX defines as a function of others, runs by that
definition.
"""

from ipusim._operators.registry import find_schema
from ipusim._operators.standard import (  # noqa: F401
    attention,
    casts,
    control_flow,
    convolution,
    elementwise,
    indexing,
    linear,
    losses,
    ngrams,
    normalization,
    optimizers,
    pooling,
    quantization,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    signal,
)

_ON_STRINGS = ("RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit")


def why_unsupported(domain: str, op_type: str, opset: int) -> str:
    if not domain and op_type == "ImageDecoder":
        return "its output has a data-dependent shape, and an IPU needs static shapes"
    if not domain and op_type in _ON_STRINGS:
        return "it works on strings, and an IPU has no string type"
    if find_schema(domain, op_type, opset):
        return "ipusim does not implement this operator"
    return f"the domain {domain or 'ai.onnx'!r} has no such operator in version {opset}"
