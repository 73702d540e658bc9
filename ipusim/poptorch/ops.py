"""PopTorch's own ops. Outside a compilation, each does what it would on the CPU."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np
import torch
from jax import lax

from ipusim._graphcore.errors import BadValue
from ipusim._operators.graphcore import effects, sequences
from ipusim._torch import dtypes
from ipusim.ir.errors import IpusimWarning
from ipusim.poptorch import _capture
from ipusim.poptorch._arguments import rebuilt, tensors_in
from ipusim.poptorch._blocks import BeginBlock, Block, BlockFunction, removeBlocks
from ipusim.poptorch._control import CPU, cond, for_loop
from ipusim.poptorch._errors import Error, Refused
from ipusim.poptorch.enums import MatMulSerializationMode, MultiConvPlanType, OverlapMode

__all__ = [
    "CPU",
    "Attribute",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "MultiConv",
    "NameScope",
    "cond",
    "ctc_beam_search_decoder",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "for_loop",
    "fps",
    "identity_loss",
    "ipu_print_tensor",
    "nearest",
    "nop",
    "recomputationCheckpoint",
    "removeBlocks",
    "serializedMatMul",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
]

_OVERLAPS = {
    OverlapMode.OverlapAccumulationLoop: "inner_loop",
    OverlapMode.OverlapDeviceIterationLoop: "all_loops",
}


def _require_tensors(op: str, **given: Any) -> None:
    for name, x in given.items():
        if not isinstance(x, torch.Tensor):
            raise Error(f"poptorch.{op} takes a torch.Tensor as {name}, not a {type(x).__name__}.")


def _jax(function: Callable[..., Any], *tensors: torch.Tensor) -> Any:
    """A JAX function of tensors, whether or not a model is being compiled."""
    if scene := _capture.current():
        return scene.run.apply(function, *tensors)
    results = function(*(jax.numpy.asarray(dtypes.to_array(x, "An operand")) for x in tensors))
    return jax.tree.map(lambda y: dtypes.to_tensor(np.array(y)), results)


def identity_loss(x: torch.Tensor, reduction: str) -> torch.Tensor:
    """Mark the loss, after reducing it by "sum", "mean" or "none"."""
    _require_tensors("identity_loss", x=x)
    if reduction not in ("sum", "mean", "none"):
        raise Refused(f'Unsupported reduction {reduction!r}. Use "sum", "mean" or "none".')
    loss = x if reduction == "none" else getattr(x, reduction)()
    if scene := _capture.current():
        scene.calls.add_loss(loss)
    return loss


def recomputationCheckpoint(*tensors: Any) -> Any:
    """The tensors, which are kept for the backward pass and never computed again."""
    is_packed = len(tensors) == 1 and isinstance(tensors[0], list | tuple)
    given = tensors[0] if is_packed or len(tensors) == 1 else tensors
    if not all(isinstance(x, torch.Tensor) for x in (given if is_packed else tensors)):
        raise BadValue("recomputationCheckpoint takes only tensors, or one list or tuple of them.")
    if not (scene := _capture.current()):
        return given
    return rebuilt(given, (scene.mark(x, recompute="keep") for x in tensors_in(given)))


def set_available_memory(tensor: torch.Tensor, available_memory_proportion: float) -> torch.Tensor:
    """For the product or lookup that made `tensor`."""
    _require_tensors("set_available_memory", tensor=tensor)
    scene = _capture.current()
    return (
        scene.mark(tensor, available_memory_proportion=float(available_memory_proportion))
        if scene
        else tensor
    )


@contextlib.contextmanager
def _settings(**changes: Any) -> Iterator[None]:
    settings = scene.run.settings if (scene := _capture.current()) else {}
    settings.update(changes)
    try:
        yield
    finally:
        for name in changes:
            settings.pop(name, None)


def serializedMatMul(
    lhs: torch.Tensor,
    rhs: torch.Tensor,
    mode: MatMulSerializationMode,
    factor: int = 0,
    keep_precision: bool = False,
) -> torch.Tensor:
    """Partial results are always summed in float32, as with `keep_precision`."""
    _require_tensors("serializedMatMul", lhs=lhs, rhs=rhs)
    if not isinstance(mode, MatMulSerializationMode):
        raise Refused(f"The mode is a MatMulSerializationMode, not {mode!r}.")
    is_serial = mode is not MatMulSerializationMode.Disabled and factor > 1
    with _settings(**{"serialize_matmul": (mode.value, factor)} if is_serial else {}):
        return torch.matmul(lhs, rhs)


def nop(tensor: torch.Tensor) -> torch.Tensor:
    _require_tensors("nop", tensor=tensor)
    return tensor.clone()


def ipu_print_tensor(
    tensor: torch.Tensor,
    title: str = "",
    print_gradient: bool = True,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 80,
    digits: int = 4,
    float_format: str = "auto",
    separator: str = ", ",
    open_bracket: str = "(",
    close_bracket: str = ")",
) -> torch.Tensor:
    """The tensor, which is written to standard error on each run."""
    _require_tensors("ipu_print_tensor", tensor=tensor)
    formats = effects.FLOAT_FORMATS
    if float_format not in formats:
        raise Error(f"float_format is one of {formats}, not {float_format!r}.")
    marks = ((mark or " ")[0] for mark in (separator, open_bracket, close_bracket))
    style = (
        summarise_threshold,
        edge_items,
        max_line_width,
        digits,
        formats.index(float_format),
        *marks,
    )
    gradient_title = f"{title}_gradient" if print_gradient else None
    printing = functools.partial(
        effects.watched, title=title, gradient_title=gradient_title, style=style
    )
    return _jax(printing, tensor).to(tensor.dtype) if _capture.current() else tensor


def dynamic_slice(
    tensor: torch.Tensor, dim: int, start: torch.Tensor, size: int, step: int
) -> torch.Tensor:
    _require_tensors("dynamic_slice", tensor=tensor, start=start)
    first = start.reshape(())
    return tensor[*[slice(None)] * (dim % tensor.dim()), first : first + size : step]


def dynamic_update(
    input: torch.Tensor, src: torch.Tensor, dim: int, start: torch.Tensor, size: int
) -> torch.Tensor:
    """`input`, with `src` written from `start` along `dim`."""
    _require_tensors("dynamic_update", input=input, src=src, start=start)
    if (src.dim(), src.dtype) != (input.dim(), input.dtype) or src.shape[dim] != size:
        raise Error(
            f"dynamic_update needs a src of the input's rank and type, with {size} along axis "
            f"{dim}. It is {src.dtype}{list(src.shape)}, for {input.dtype}{list(input.shape)}."
        )
    if not _capture.current():
        return input.slice_scatter(src, dim, int(start), int(start) + size)
    write = functools.partial(lax.dynamic_update_slice_in_dim, axis=dim % input.dim())
    return _jax(write, input, src, start.reshape(())).to(input.dtype)


def _overlap(end: str, tensors: Any, mode: OverlapMode) -> Any:
    if not isinstance(mode, OverlapMode):
        raise Error(f"The mode is an OverlapMode, not {mode!r}.")
    if (scene := _capture.current()) and mode in _OVERLAPS:
        scene.overlaps |= {
            (end, scene.run.traced(x).cell): _OVERLAPS[mode] for x in tensors_in(tensors)
        }
    return tensors


def set_overlap_for_input(input_tensors: Any, mode: OverlapMode) -> Any:
    return _overlap("input", input_tensors, mode)


def set_overlap_for_output(output_tensors: Any, mode: OverlapMode) -> Any:
    return _overlap("output", output_tensors, mode)


class NameScope:
    """Its name goes before the module's, in the origins of the ops inside."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        if scene := _capture.current():
            scene.run.scopes.append(self.name)

    def __exit__(self, *exception: object) -> None:
        if scene := _capture.current():
            scene.run.scopes.pop()


def _has_no_effect(what: str) -> None:
    if _capture.current():
        warnings.warn(f"{what} has no effect here.", IpusimWarning, stacklevel=3)


class Attribute:
    def __init__(self, **attributes: dict[str, str]) -> None:
        self.attributes = attributes

    def __enter__(self) -> None:
        _has_no_effect("poptorch.Attribute")

    def __exit__(self, *exception: object) -> None:
        """There is nothing to restore."""


class MultiConv:
    """Its convolutions are planned one by one, so its settings are only checked."""

    def __enter__(self) -> Self:
        _has_no_effect("poptorch.MultiConv")
        return self

    def __exit__(self, *exception: object) -> None:
        """There is nothing to restore."""

    def partialsTypes(self, value: Any) -> Self:
        types = value if isinstance(value, list | tuple) else [value]
        if not set(types) <= {torch.float32, torch.float16}:
            raise BadValue(f"Invalid partials types {value!r}. Use torch.float or torch.half.")
        return self

    def planType(self, value: MultiConvPlanType | None) -> Self:
        if not isinstance(value, MultiConvPlanType | None):
            raise Refused(f"Invalid plan type {value!r}. Use a MultiConvPlanType.")
        return self

    def _any_value(self, value: Any) -> Self:
        return self

    availableMemoryProportions = enableConvDithering = _any_value
    perConvReservedTiles = cycleBackOff = _any_value


def ctc_beam_search_decoder(
    probs: torch.Tensor,
    lengths: torch.Tensor,
    blank: int = 0,
    beam_width: int = 100,
    top_paths: int = 1,
) -> list[torch.Tensor]:
    """The log probabilities, lengths and symbols of the best paths, which the host finds."""
    _require_tensors("ctc_beam_search_decoder", probs=probs, lengths=lengths)

    def search(*operands: Any) -> list[Any]:
        scores, *counts = sequences.beam_search(
            *operands, blank=blank, beam_width=beam_width, top_paths=top_paths
        )
        return [scores, *(each.astype(np.int32) for each in counts)]

    return _jax(search, probs, lengths)


def nearest(
    x: torch.Tensor, y: torch.Tensor, batch_x: Any = None, batch_y: Any = None
) -> torch.Tensor:
    """For each point of `x`, the index of the nearest of `y` that is in the same example."""
    _require_tensors("nearest", x=x, y=y)
    distances = (x.reshape(len(x), 1, -1) - y.reshape(len(y), -1)).square().sum(-1)
    if batch_x is not None and batch_y is not None:
        is_apart = torch.as_tensor(batch_x)[:, None] != torch.as_tensor(batch_y)
        distances = distances.masked_fill(is_apart, torch.inf)
    return distances.argmin(1)


def fps(
    src: torch.Tensor, ptr: list[int], ratio: float = 0.5, random_start: bool = False
) -> torch.Tensor:
    """Farthest point sampling, in each run of points that `ptr` bounds."""
    _require_tensors("fps", src=src)
    if not isinstance(ptr, list):
        raise Error(f"poptorch.fps takes a list as ptr, not a {type(ptr).__name__}.")
    chosen = []
    for start, stop in zip(ptr, ptr[1:], strict=False):  # noqa: RUF007
        points = src[start:stop].reshape(stop - start, -1)
        latest = torch.randint(len(points) if random_start else 1, (1,))
        distances = torch.full((len(points),), torch.inf)
        for _ in range(int(np.ceil(len(points) * ratio))):
            chosen.append(latest + start)
            distances = torch.minimum(distances, (points - points[latest]).square().sum(1))
            latest = distances.argmax(0, keepdim=True)
    return torch.cat(chosen)


def custom_op(inputs: Any, name: str, domain: str, *args: Any, **kwargs: Any) -> Any:
    at = f", at {scene.run.where()}," if (scene := _capture.current()) else ""
    raise Error(f"{domain}::{name}{at} is a C++ op, which needs the Poplar SDK. Use PyTorch's ops.")
