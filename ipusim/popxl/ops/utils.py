"""Helpers for people who write ops."""

from ipusim.popxl._checks import check_in_graph, check_tensor_ipu_and_tile_set
from ipusim.popxl._tensor import Tensor
from ipusim.popxl.ops._arithmetic import cast_if_needed

__all__ = [
    "cast_if_needed",
    "check_in_graph",
    "check_tensor_ipu_and_tile_set",
    "convert_optional_float",
    "handle_negative_axis",
]


def convert_optional_float(v: float | None) -> float | None:
    return None if v is None else float(v)


def handle_negative_axis(t: Tensor, axis: int) -> int:
    return axis + t.rank if axis < 0 else axis
