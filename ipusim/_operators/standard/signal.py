"""Fourier transforms and mel filters. A complex number is a last axis of two."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx
from jax import lax

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.values import Tensor, normalize_axis, numpy_dtype, widened
from ipusim.ir.errors import Error


def _to_complex(x: Tensor) -> Tensor:
    if x.shape[-1] not in (1, 2):
        raise Error(f"the last axis holds real and imaginary parts, so it cannot be {x.shape[-1]}")
    x = jnp.asarray(widened(x))
    return x[..., 0] if x.shape[-1] == 1 else lax.complex(x[..., 0], x[..., 1])


def _to_pairs(z: Tensor, dtype: np.dtype) -> Tensor:
    return jnp.stack([z.real, z.imag], -1).astype(dtype)


def _forward(z: Tensor, length: int | None, axis: int, onesided: int) -> Tensor:
    spectrum = jnp.fft.fft(z, length, axis)
    bins = spectrum.shape[axis] // 2 + 1
    return lax.slice_in_dim(spectrum, 0, bins, axis=axis) if onesided else spectrum


@operator("DFT", static=["dft_length", "axis"])
def dft(
    node: Node,
    x: Tensor,
    dft_length: Tensor = None,
    axis: Any = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    axis = normalize_axis((1 if node.opset < 20 else -2) if axis is None else axis, x.ndim)
    length = None if dft_length is None else node.allocate([dft_length.item()])[0]
    z = _to_complex(x)
    if inverse and onesided:
        return jnp.fft.irfft(z, length, axis)[..., None].astype(x.dtype)
    result = jnp.fft.ifft(z, length, axis) if inverse else _forward(z, length, axis, onesided)
    return _to_pairs(result, x.dtype)


@operator("STFT", static=["frame_step", "frame_length"])
def stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor = None,
    frame_length: Tensor = None,
    *,
    onesided: int = 1,
) -> Tensor:
    z = _to_complex(signal if signal.ndim == 3 else signal[..., None])
    length = z.shape[1] if window is None else len(window)
    length, step = length if frame_length is None else frame_length.item(), frame_step.item()
    if step < 1 or not 0 < length <= z.shape[1]:
        raise Error(f"frames of {length} with a step of {step} do not suit {z.shape[1]} samples")
    starts = jnp.arange((z.shape[1] - length) // step + 1) * step
    frames = jnp.take(z, starts[:, None] + jnp.arange(length), 1, mode="clip")
    frames = frames if window is None else frames * widened(window)
    return _to_pairs(_forward(frames, None, 2, onesided), signal.dtype)


@operator("MelWeightMatrix", static=["bands", "dft_length", "sample_rate", "low", "high"])
def mel_weight_matrix(
    node: Node,
    bands: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    low: Tensor,
    high: Tensor,
    *,
    output_datatype: int = onnx.TensorProto.FLOAT,
) -> Tensor:
    count, bins = bands.item(), dft_length.item() // 2 + 1
    node.allocate_on_host(bins, count + 2)
    lowest, highest = (2595 * np.log10(1 + edge.item() / 700) for edge in (low, high))
    mels = lowest + np.arange(count + 2) * (highest - lowest) / (count + 2)
    edges = (dft_length.item() + 1) * 700 * (10 ** (mels / 2595) - 1) // sample_rate.item()
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    place = np.arange(bins)[:, None]
    rising = (place - left) / np.maximum(centre - left, 1)
    falling = (right - place) / np.maximum(right - centre, 1)
    weights = np.where(place == centre, 1, np.where(place < centre, rising, falling))
    return weights.clip(min=0).astype(numpy_dtype(output_datatype))
