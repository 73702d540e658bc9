"""The domain's name, and what ipusim says of the parts of it that it lacks."""

import functools
import inspect

import onnx

from ipusim._operators import protos
from ipusim._operators.registry import canonical_domain, find_operator, operator
from ipusim.ir.errors import Error

DOMAIN = "com.microsoft"

microsoft = functools.partial(operator, domain=DOMAIN)

PORTABLE = (
    "Load the original model, or have ONNX Runtime save it with graph_optimization_level set to "
    "ORT_ENABLE_EXTENDED or lower"
)
UNFUSED = "Export the model without this fusion, in ONNX's standard operators"

_IN_STANDARD_DOMAIN = ("LayerNormalization", "SimplifiedLayerNormalization")
"""ONNX Runtime writes these as if they were ONNX's, in any opset."""
_LAYOUT_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")
_LAYOUT_OPERATORS = ("NhwcConv", "NhwcFusedConv", "NhwcMaxPool", "QLinearConv")


def is_from_runtime(node: onnx.NodeProto) -> bool:
    """For a node to which ONNX gives no schema: whether ONNX Runtime defines it."""
    domain = canonical_domain(node.domain)
    return domain in (DOMAIN, *_LAYOUT_DOMAINS) if domain else node.op_type in _IN_STANDARD_DOMAIN


def why_refused(node: onnx.NodeProto) -> str | None:
    """There are no schemas to check against, so an operator's signature stands in for one."""
    if node.domain in _LAYOUT_DOMAINS or node.op_type in _LAYOUT_OPERATORS:
        return f"its layout is for the processor that optimized the file. {PORTABLE}"
    found = find_operator(canonical_domain(node.domain), node.op_type, 1)
    if found is None:
        return f"ipusim does not implement this operator of ONNX Runtime's. {UNFUSED}"
    given = {attribute.name: None for attribute in protos.own_attributes(node)}
    inputs = list(node.input)
    while inputs and not inputs[-1]:
        inputs.pop()
    try:
        inspect.signature(found.function).bind(*[node] * found.takes_node, *inputs, **given)
    except TypeError as error:
        return f"ipusim does not implement this form of it ({error}). {UNFUSED}"
    return None


def refuse(way_out: str, **settings: object) -> None:
    """Raises for the first of the attributes or inputs that is in use, which is to say true."""
    for name, is_used in settings.items():
        if is_used:
            raise Error(f"ipusim does not implement this use of its {name}. {way_out}")
