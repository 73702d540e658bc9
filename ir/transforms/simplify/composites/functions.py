"""The functions that the library has, by their values at the samples of `probes`."""

import math

import numpy as np

from ipusim.ir.transforms.simplify.composites.probes import LABEL, SAMPLES, Other, Probe, erf

_X = SAMPLES
_SIGMOID, _SOFTPLUS = 1 / (1 + np.exp(-_X)), np.log1p(np.exp(_X))
_HARD_SIGMOID = np.clip(_X / 6 + 0.5, 0, 1)
_ACTIVATIONS = (
    ("relu", np.maximum(_X, 0)),
    ("relu6", np.clip(_X, 0, 6)),
    ("sigmoid", _SIGMOID),
    ("tanh", np.tanh(_X)),
    ("swish", _X * _SIGMOID),
    ("swish", _X / (1 + np.exp(-1.702 * _X))),  # the "quick" GELU
    ("gelu", _X * (1 + erf(_X / math.sqrt(2))) / 2),
    ("elu", np.where(_X > 0, _X, np.expm1(_X))),
    ("selu", 1.0507 * np.where(_X > 0, _X, 1.67326 * np.expm1(_X))),
    ("softplus", _SOFTPLUS),
    ("mish", _X * np.tanh(_SOFTPLUS)),
    ("hard_sigmoid", _HARD_SIGMOID),
    ("hard_sigmoid", np.clip(_X / 5 + 0.5, 0, 1)),  # ONNX's
    ("hard_swish", _X * _HARD_SIGMOID),
)
# Wide enough for constants in 16 bits, for an epsilon, and for GELU's two forms.
_TOLERANCE = 0.01
DEVIATION = "deviation"  # no op: the statistic of a norm whose result is not computed


def name_of(probe: Probe) -> str | None:
    """The library op that gives these values. Every norm that centres is a "layer_norm" here."""
    if not np.isfinite(probe.values).all():
        return None
    if not probe.rows:
        return None if probe.others or probe.spread is not None else _activation(probe)
    values, length = probe.values, math.prod(n for n, is_reduced in probe.rows if is_reduced)
    logarithms = _X - np.log(length * np.exp(_X).mean())
    if probe.spread is not None:
        if Other.LABELS in probe.others:
            return "cross_entropy" if _is_near(abs(values[0]), -logarithms[LABEL]) else None
        deviations = (_X.std(), np.sqrt((_X * _X).mean()))
        return DEVIATION if any(_is_near(values[0] * each, 1) for each in deviations) else None
    if probe.others <= {Other.MASK}:
        if _is_near(values / np.exp(logarithms), 1):
            return "softmax"
        if np.allclose(values, logarithms, 0, _TOLERANCE):
            return "log_softmax"
    return _norm(probe, length) if probe.others <= {Other.SCALE, Other.SHIFT} else None


def _activation(probe: Probe) -> str | None:
    values = probe.values
    for name, expected in _ACTIVATIONS:
        if np.allclose(values, expected, _TOLERANCE, _TOLERANCE / 5):
            return "gelu_erf" if name == "gelu" and probe.has_erf else name
    slope = values[0] / _X[0]
    is_leaky = 0 < slope < 0.9 and _is_near(values, np.maximum(_X, slope * _X))
    return "leaky_relu" if is_leaky else None


def _norm(probe: Probe, length: int) -> str | None:
    """The deviation may be the unbiased one, or a length that is not divided by the row's."""
    factors = (1, math.sqrt(1 - 1 / length), 1 / math.sqrt(length))
    for name, centred in (("layer_norm", _X - _X.mean()), ("rms_norm", _X)):
        expected = centred / np.sqrt((centred * centred).mean())
        if any(np.allclose(probe.values / f, expected, _TOLERANCE, _TOLERANCE) for f in factors):
            return name
    return None


def _is_near(values: np.ndarray, expected: np.ndarray | float) -> bool:
    return np.allclose(values, expected, _TOLERANCE, 0)
