"""ONNX's operators, a family to a module. Importing this package registers them.

An operator that is missing here, and that ONNX defines as a function of others, runs by that
definition.
"""

from ipusim._operators.registry import find_refusal, find_schema, refuse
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
    sequences,
    shapes,
    signal,
)

refuse(
    "its output has a data-dependent shape, and an IPU needs static shapes",
    *("Compress", "ImageDecoder", "NonMaxSuppression", "NonZero", "Unique"),
)
refuse(
    "it works on strings, and an IPU has no string type",
    *("RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit"),
)


def why_unsupported(domain: str, op_type: str, opset: int) -> str:
    if reason := find_refusal(domain, op_type):
        return reason
    if find_schema(domain, op_type, opset):
        return "ipusim does not implement this operator"
    return f"the domain {domain or 'ai.onnx'!r} has no such operator in version {opset}"
