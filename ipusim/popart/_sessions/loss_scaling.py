"""PopART's automatic loss scaling: the optimizer's scale, times a factor that halves or doubles."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx

from ipusim._graphcore.errors import popart_exception
from ipusim._graphcore.session_options import (
    AutomaticLossScalingSettings,
    GradientTensorTrackingMethod,
    SessionOptions,
)
from ipusim._graphcore.strictness import object_to
from ipusim._operators import protos
from ipusim.popart import _names
from ipusim.popart._optimizers import Optimizer
from ipusim.popart._sessions.forward import Forward

_LARGEST_HALF, _SMALLEST_HALF = 65504.0, 2.0**-14
_PRODUCTS = ("Conv", "ConvTranspose", "MultiConv", "MatMul", "Gemm")
_VIEWS = ("Concat", "Flatten", "Identity", "Nop", "Reshape", "Reverse", "Slice", "Split")
_VIEWS_OF_AXES = ("Squeeze", "Subsample", "Transpose", "Unsqueeze")
# PopART also passes over the gradients that it computes straight from a weight or the scale.
_NORMS = ("BatchNormalization", "GroupNormalization", "InstanceNormalization")
_LOSSES = ("Ctc", "IdentityLoss", "L1", "Nll")
_UNWATCHED = {*_VIEWS, *_VIEWS_OF_AXES, *_NORMS, *_LOSSES}


def problems(given: SessionOptions, optimizer: Optimizer | None) -> Iterator[str]:
    """Why PopART would not scale the loss of this session."""
    settings = given.automaticLossScalingSettings
    if optimizer is None:
        yield "Only a training session has a loss to scale: turn automatic loss scaling off."
        return
    if optimizer.lossScaling().is_const:
        yield "A constant loss scale cannot be automatic: give lossScaling as (value, False)."
    if optimizer._has_scaled_state:
        yield "Scaled optimizer state needs a fixed loss scale: drop one of the two."
    if given.enablePipelining and not given.enableGradientAccumulation:
        yield "A pipeline scales its loss automatically only if it accumulates gradients."
    by_name = GradientTensorTrackingMethod.GradientsOfUserSpecifiedTensors
    if settings.toTrackTensors is not None and not settings.toTrackTensors:
        yield "toTrackTensors is empty: name some tensors, or leave it at None."
    elif bool(settings.toTrackTensors) != (settings.gradientTensorTrackingMethod is by_name):
        yield f"toTrackTensors and the method {by_name.name} go together: set both or neither."


def candidates(
    settings: AutomaticLossScalingSettings, nodes: Sequence[onnx.NodeProto]
) -> list[str]:
    """The ids whose gradients are watched, if they turn out to be halves on the way to a weight."""
    if settings.toTrackTensors:
        return list(dict.fromkeys(settings.toTrackTensors))
    method = settings.gradientTensorTrackingMethod
    if method is GradientTensorTrackingMethod.AllNonViewChangingGradientTensors:
        scored = {node.input[0] for node in nodes if node.op_type == "Nll"}
        chosen = [
            node
            for node in nodes
            if node.op_type not in _UNWATCHED
            and not (node.op_type.endswith("Softmax") and node.output[0] in scored)
        ]
    else:
        chosen = [node for node in nodes if node.op_type in _PRODUCTS]
    return list(dict.fromkeys(id for node in chosen for id in node.input if id))


class AutomaticScaling:
    """Watches some gradients, and moves the factor so that they stay just below overflow.

    Attributes:
        tracked: The ids whose gradients are watched.
        initial: The first value of each of its variables.
    """

    def __init__(
        self,
        settings: AutomaticLossScalingSettings,
        forward: Forward,
        weights: Sequence[str],
        differentiable: Collection[str],
    ) -> None:
        for name in ("binEdgeLocation", "thresholdUpperCountProportion"):
            if not 0 <= (value := getattr(settings, name)) <= 1:
                raise popart_exception(f"{name} is {value}: keep it from 0 to 1.")
        if not isinstance(settings.updatePeriod, int | np.integer) or settings.updatePeriod < 1:
            raise popart_exception(f"updatePeriod is {settings.updatePeriod!r}: make it 1 or more.")
        self._settings = settings
        self.tracked = self._tracked(forward, weights, differentiable)
        self.initial = {_names.SCALE_FACTOR: np.ones((), np.float32)}
        if settings.updatePeriod > 1:
            self.initial[_names.SCALE_COUNTER] = np.array(-1, np.int32)

    def _tracked(
        self, forward: Forward, weights: Sequence[str], differentiable: Collection[str]
    ) -> list[str]:
        on_path = [
            node for node in forward.nodes if any(id in differentiable for id in node.output)
        ]
        halves = [
            id
            for id in candidates(self._settings, on_path)
            if id in differentiable and forward.specs[id].dtype == np.float16
            if not forward.tensors[id].is_constant
        ]
        if named := self._settings.toTrackTensors:
            if others := [id for id in named if id not in halves]:
                object_to(f"{others} have no float16 gradients: take them out of toTrackTensors.")
            return halves or list(weights)
        trained = set(weights)
        for node in forward.nodes:
            if not trained.isdisjoint(protos.names_read(node)):
                trained.update(node.output)
        if not (halves := [id for id in halves if id in trained]):
            object_to("Automatic loss scaling finds no float16 gradient to watch: turn it off.")
        return halves or list(weights)

    def count_large(self, gradient: Any) -> Any:
        """How many elements lie in the upper bin, which takes NaN too."""
        edge = np.array(self._settings.binEdgeLocation * _LARGEST_HALF, gradient.dtype)
        return jnp.sum(~(jnp.abs(gradient) < edge), dtype=np.float32)

    def next_values(
        self, values: Mapping[str, Any], scale: Any, share: Any, is_finite: Any
    ) -> dict[str, Any]:
        """From the `share` of elements in the upper bin. An overflow halves the factor at once."""
        new, is_due = {}, True
        if _names.SCALE_COUNTER in values:
            counter = (values[_names.SCALE_COUNTER] + 1) % self._settings.updatePeriod
            new[_names.SCALE_COUNTER], is_due = counter, counter == 0
        is_large = ~is_finite | (is_due & (share > self._settings.thresholdUpperCountProportion))
        halves = is_large & (scale / 2 >= _SMALLEST_HALF)
        doubles = is_due & ~is_large & (scale * 2 <= _LARGEST_HALF)
        change = jnp.where(halves, 0.5, jnp.where(doubles, 2.0, 1.0)).astype(np.float32)
        return new | {_names.SCALE_FACTOR: values[_names.SCALE_FACTOR] * change}
