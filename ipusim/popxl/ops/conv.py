"""Convolutions, in ONNX's layout and with no bias. Padding lists all starts, then all ends."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import numpy as np
from jax import Array, lax

import ipusim.fp8 as fp8
from ipusim._graphcore.errors import BadType
from ipusim._operators.evaluator import call_operator
from ipusim._operators.standard.convolution import transposed_kernel
from ipusim.popxl._checks import check_one_dtype, check_operands, one_of
from ipusim.popxl._kernels import compute
from ipusim.popxl._tensor import Tensor
from ipusim.popxl.context import op_settings
from ipusim.popxl.ops._matmul import check_float8, partials_name

__all__ = ["PadType", "conv", "conv_pow2scaled", "conv_transpose", "conv_transpose_pow2scaled"]

PadType = Literal["not_set", "same_upper", "same_lower", "valid"]
Sizes = Sequence[int] | None


def conv(
    t: Tensor,
    weight: Tensor,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Sequence[float] | None = None,
    partials_types: Sequence[Any] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    geometry = {**window(stride, padding, dilation, pad_type), "group": groups}
    return _convolve(
        "Conv", t, weight, None, geometry, available_memory_proportions, partials_types
    )


def conv_transpose(
    t: Tensor,
    weight: Tensor,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    available_memory_proportions: Sequence[float] | None = None,
    partials_types: Sequence[Any] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    geometry = {**window(stride, padding, dilation, pad_type), "group": groups}
    geometry |= _output(output_padding, output_shape)
    proportions = available_memory_proportions
    return _convolve("ConvTranspose", t, weight, None, geometry, proportions, partials_types)


def conv_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Sequence[float] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """The float16 convolution of float8 operands, times `2**log2_scale`."""
    check_float8("Conv", log2_scale, t, weight)
    geometry = {**window(stride, padding, dilation, pad_type), "group": groups}
    return _convolve(
        "Conv", t, weight, log2_scale, geometry, available_memory_proportions, ["half"]
    )


def conv_transpose_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    available_memory_proportions: Sequence[float] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    check_float8("ConvTranspose", log2_scale, t, weight)
    geometry = {**window(stride, padding, dilation, pad_type), "group": groups}
    geometry |= _output(output_padding, output_shape)
    proportions = available_memory_proportions
    return _convolve("ConvTranspose", t, weight, log2_scale, geometry, proportions, ["half"])


def window(stride: Sizes, padding: Sizes, dilation: Sizes, pad_type: str) -> dict[str, Any]:
    """ONNX's attributes. Those that change nothing are left out, so defaults suit any rank."""
    auto_pad = one_of("pad_type", pad_type, get_args(PadType)).replace("not_", "not").upper()
    given = {"strides": (stride, 1), "pads": (padding, 0), "dilations": (dilation, 1)}
    return {"auto_pad": auto_pad} | {
        key: tuple(sizes)
        for key, (sizes, neutral) in given.items()
        if sizes is not None and any(size != neutral for size in sizes)
    }


def _output(padding: Sizes, shape: Sizes) -> dict[str, Any]:
    given = {"output_padding": padding, "output_shape": shape}
    return {key: tuple(sizes) for key, sizes in given.items() if sizes is not None and len(sizes)}


def _convolve(
    type: str,
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor | None,
    geometry: dict[str, Any],
    proportions: Any,
    partials: Any,
) -> Tensor:
    check_operands(type, [t, weight])
    settings = {
        "available_memory_proportion": _first(proportions),
        "partials": partials_name(_first(partials)),
    }
    with op_settings(**settings):
        if log2_scale is not None:
            return compute(type, _in_float8, t, weight, log2_scale, op_type=type, **geometry)
        if t.dtype._is_float8 or weight.dtype._is_float8:
            raise BadType(f"{type} does not take float8 without a scale. Use its pow2scaled form.")
        check_one_dtype(type, t, weight)
        return compute(type, apply_standard, t, weight, op_type=type, **geometry)


def _first(values: Any) -> Any:
    return next(iter(values), None) if isinstance(values, list | tuple) else values


def apply_standard(*operands: Array, op_type: str, **attributes: Any) -> Array:
    return call_operator(op_type, *operands, **attributes)


def _in_float8(x: Array, weight: Array, log2_scale: Array, op_type: str, **geometry: Any) -> Array:
    """The geometry is the one that ONNX's operator gives `lax` for floats."""
    floats = [jax.ShapeDtypeStruct(y.shape, np.float32) for y in (x, weight)]
    equations = jax.make_jaxpr(functools.partial(apply_standard, op_type=op_type, **geometry))(
        *floats
    ).eqns
    (params,) = (e.params for e in equations if e.primitive is lax.conv_general_dilated_p)
    if op_type == "ConvTranspose":
        weight = transposed_kernel(weight, geometry["group"])
    keys = ("window_strides", "padding", "lhs_dilation", "rhs_dilation", "feature_group_count")
    return fp8.conv(x, weight, log2_scale, **{key: params[key] for key in keys})
