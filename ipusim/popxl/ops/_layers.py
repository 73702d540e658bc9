"""Pooling, normalisation, resizing and losses. Channels are axis 1, and classes the last axis."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ipusim._graphcore.errors import Unsupported
from ipusim._operators.evaluator import call_operator
from ipusim._operators.graphcore.losses import nll
from ipusim._operators.standard import normalization
from ipusim._operators.values import widened
from ipusim.popxl._checks import check_operands, one_of
from ipusim.popxl._kernels import compute, compute_all
from ipusim.popxl._tensor import Tensor
from ipusim.popxl.context import get_ir
from ipusim.popxl.ops._arithmetic import Scalar
from ipusim.popxl.ops.conv import PadType, Sizes, apply_standard, window

_NEAREST_MODES = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "pytorch")
_COORDINATE_MODES = (
    *("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
REDUCTION_TYPE = Literal["mean", "sum", "none"]
_REDUCTIONS = get_args(REDUCTION_TYPE)


def _onnx(op_type: str, *tensors: Tensor, **attributes: Any) -> Tensor:
    return compute(op_type, apply_standard, *tensors, op_type=op_type, **attributes)


def average_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sizes = None,
    padding: Sizes = None,
    out_pads: Sizes = None,
    dilation: Sizes = None,
    in_dilations: Sizes = None,
    auto_pad: PadType = "not_set",
    ceil_mode: bool = False,
) -> Tensor:
    """The stride is 1 by default, and padding is left out of the count."""
    _refuse_spreading(out_pads, in_dilations)
    geometry = window(stride, padding, dilation, auto_pad)
    return _onnx("AveragePool", t, kernel_shape=kernel_size, ceil_mode=int(ceil_mode), **geometry)


def max_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sizes = None,
    padding: Sizes = None,
    out_pads: Sizes = None,
    dilation: Sizes = None,
    in_dilations: Sizes = None,
    auto_pad: PadType = "not_set",
    ceil_mode: bool = False,
    storage_order: str = "row",
) -> Tensor:
    """`storage_order` is that of the indices, which this op does not return."""
    _refuse_spreading(out_pads, in_dilations)
    one_of("storage_order", storage_order, ("row", "column"))
    geometry = window(stride, padding, dilation, auto_pad)
    return _onnx("MaxPool", t, kernel_shape=kernel_size, ceil_mode=int(ceil_mode), **geometry)


def _refuse_spreading(out_pads: Sizes, in_dilations: Sizes) -> None:
    if any(out_pads or ()) or any(gap != 1 for gap in in_dilations or ()):
        raise Unsupported("Pooling takes neither out_pads nor in_dilations. Leave them out.")


def group_norm(
    t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float = 1e-5
) -> Tensor:
    strided = get_ir()._pb_ir.options.groupNormStridedChannelGrouping
    arguments = {"groups": num_groups, "epsilon": float(eps), "strided": strided}
    title = "layer_norm" if num_groups == 1 else "group_norm"

    def gradient(request: Any) -> list[Tensor | None]:
        (x, weight, bias), (_, *statistics) = request.node.inputs, request.node.outputs
        operands = request.given[0], *map(request.value_of, (x, weight, *statistics))
        types: dict[str, Any] = {
            "library_op": f"{title}_grad",
            "wanted": request.wanted,
            "bias": (bias.shape, bias.dtype._device.name),
        }
        found = compute_all(
            "GroupNormalizationGrad", _group_norm_gradient, *operands, strided=strided, **types
        )
        return [found.pop(0) if keep else None for keep in request.wanted]

    operands = t, weight, bias
    return compute(
        "GroupNormalization",
        _group_norm,
        *operands,
        gradient=gradient,
        library_op=title,
        **arguments,
    )


def _group_norm(x: Array, *parameters: Any, **arguments: Any) -> tuple[Array, Array, Array]:
    """Its statistics, which the gradient reads, stay in float32."""
    y, mean, inverse = normalization.group_norm(widened(x), *parameters, **arguments)
    return y.astype(x.dtype), mean, inverse


def _group_norm_gradient(
    dy: Array,
    x: Array,
    weight: Array,
    mean: Array,
    inverse: Array,
    strided: bool,
    wanted: tuple[bool, ...],
    bias: tuple[tuple[int, ...], str],
) -> list[Array]:
    batch, channels = x.shape[:2]
    groups = mean.size // batch
    split = (channels // groups, groups) if strided else (groups, channels // groups)
    within = (1 if strided else 2, 3)
    wide, given = (widened(each).reshape(batch, *split, -1) for each in (x, dy))
    mean, inverse = (
        jnp.expand_dims(each.reshape(batch, groups), within) for each in (mean, inverse)
    )
    white, scaled = (wide - mean) * inverse, given * weight.reshape(*split, 1)
    along = white * (scaled * white).mean(within, keepdims=True)
    gradients = (
        ((scaled - scaled.mean(within, keepdims=True) - along) * inverse, x.shape, x.dtype),
        ((given * white).sum((0, 3)), weight.shape, weight.dtype),
        (given.sum((0, 3)), *bias),
    )
    return [dx.reshape(shape).astype(dtype) for dx, shape, dtype in compress(gradients, wanted)]


def layer_norm(t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """One group: the statistics are over every axis but 0."""
    return group_norm(t, weight, bias, 1, eps)


def batch_norm_inference(
    t: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> Tensor:
    """Normalises by the given statistics."""
    attributes = {"epsilon": float(epsilon), "momentum": float(momentum)}
    return _onnx("BatchNormalization", t, scale, bias, mean, var, **attributes)


def interpolate(
    t: Tensor,
    scale_factor: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    """ONNX's Resize, with a factor for every axis."""
    one_of("mode", mode, ("nearest", "linear", "cubic"))
    one_of("nearest_mode", nearest_mode, _NEAREST_MODES)
    one_of("coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATE_MODES)
    return compute(
        "Resize",
        _resized,
        t,
        scales=scale_factor,
        mode=mode,
        nearest_mode=nearest_mode,
        coordinate_transformation_mode=coordinate_transformation_mode,
    )


def _resized(x: Array, scales: Sequence[float], **attributes: Any) -> Array:
    whole = np.repeat(np.array([0, 1], np.float32), x.ndim)
    return call_operator(
        "Resize", x, whole, np.array(scales, np.float32), opset=11, as_graphcore=1, **attributes
    )


def roi_align(
    t: Tensor,
    rois: Tensor,
    batch_index: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
) -> Tensor:
    """Averages over the bins of each region (x1, y1, x2, y2)."""
    height, width = output_size
    return _onnx(
        "RoiAlign",
        t,
        rois,
        batch_index,
        opset=10,
        output_height=height,
        output_width=width,
        spatial_scale=float(spatial_scale),
        sampling_ratio=max(int(sampling_ratio), 0),
    )


def nll_loss(
    probs: Tensor,
    labels: Tensor,
    ignore_index: int | None = None,
    reduction: str = "mean",
    log_prob: bool = False,
) -> Tensor:
    """The negative log likelihood of probabilities, or with `log_prob` of their logarithms."""
    one_of("reduction", reduction, _REDUCTIONS)
    arguments = {"ignored": ignore_index, "reduction": reduction, "is_log": log_prob}
    return compute("Nll", _nll, probs, labels, **arguments)


def nll_loss_with_softmax_grad(
    probs: Tensor,
    labels: Tensor,
    loss_grad: Scalar = 1,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient at the logits whose softmax is `probs`."""
    one_of("reduction", reduction, _REDUCTIONS)
    check_operands("NlllWithSoftmaxGradDirect", [probs])
    scale = probs._like(loss_grad)
    loss, dx = compute_all(
        "NlllWithSoftmaxGradDirect",
        _nll_and_gradient,
        *(probs, labels, scale),
        library_op="cross_entropy_grad",
        ignored=ignore_index,
        reduction=reduction,
    )
    return loss, dx


def _nll(probs: Array, labels: Array, ignored: int | None, reduction: str, is_log: bool) -> Array:
    losses = nll(probs, labels.reshape(probs.shape[:-1]), reduction.title(), ignored, is_log)
    return losses.reshape(labels.shape) if reduction == "none" else losses


def _nll_and_gradient(
    probs: Array, labels: Array, scale: Array, ignored: int | None, reduction: str
) -> tuple[Array, Array]:
    classes = labels.astype(np.int32).reshape(probs.shape[:-1])
    counted = np.ones(classes.shape, bool) if ignored is None else classes != ignored
    count = jnp.maximum(counted.sum(), 1) if reduction == "mean" else 1
    shares = counted.astype(np.float32) / count
    hot = jax.nn.one_hot(classes, probs.shape[-1], dtype=bool)
    factors = shares * (scale.reshape(()) if scale.size == 1 else scale.reshape(shares.shape))
    dx = (widened(probs) - hot) * factors[..., None]
    return _nll(probs, labels, ignored, reduction, False), dx.astype(probs.dtype)
