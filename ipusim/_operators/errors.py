"""Errors that speak of one ONNX node."""

import onnx

from ipusim.ir.errors import Error


class NodeError(Error):
    """A node cannot run. The message already names it."""


class DataDependentError(Error):
    """A value that fixes a shape is not known while compiling."""


def node_name(node: onnx.NodeProto) -> str:
    """The node's own name or, since names are optional, that of its first output."""
    return str(node.name or next((name for name in node.output if name), node.op_type))


def describe_node(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {node_name(node)!r}"


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
