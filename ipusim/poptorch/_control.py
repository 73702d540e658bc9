"""Loops, branches, and calls back to the host."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from jax import lax

from ipusim._graphcore.errors import BadValue
from ipusim._torch import dtypes
from ipusim._torch.control import Body, Tensors, branch
from ipusim._torch.tensors import Array
from ipusim.poptorch import _capture
from ipusim.poptorch._arguments import rebuilt, tensors_in
from ipusim.poptorch._errors import Error


def _listed(result: Any) -> Tensors:
    return list(result) if isinstance(result, tuple | list) else [result]


def _require_tensors(name: str, inputs: Any) -> None:
    if not isinstance(inputs, list) or not all(isinstance(x, torch.Tensor) for x in inputs):
        raise BadValue(f"The inputs of poptorch.{name} are a list of tensors, not {inputs!r}.")


def _inference_only(name: str, scene: _capture.Scene) -> None:
    if scene.run.trains:
        raise Error(
            f"poptorch.{name}() is only supported in inference, and not at {scene.run.where()}."
        )


def _body(scene: _capture.Scene, function: Callable[..., Any], inputs: Tensors) -> Body:
    return Body(scene.run, lambda *xs: _listed(function(*xs)), inputs)


def for_loop(count: int, body: Callable[..., Any], inputs: Tensors) -> Tensors:
    """Give `body` its own results `count` times. It is compiled once."""
    _require_tensors("for_loop", inputs)
    if not (scene := _capture.current()):
        for _ in range(count):
            inputs = _listed(body(*inputs))
        return inputs
    _inference_only("for_loop", scene)
    compiled = _body(scene, body, inputs)

    def trip(values: list[Array], number: Any) -> tuple[list[Array], None]:
        results = compiled(values, number)
        pairs = zip(compiled.dtypes, inputs, strict=False)
        is_cut = any(dtype.is_floating_point > x.is_floating_point() for dtype, x in pairs)
        if is_cut or [y.shape for y in results] != [x.shape for x in values]:
            raise Error(
                f"The loop at {scene.run.where()} must return its inputs' shapes and types."
            )
        return [y.astype(x.dtype) for y, x in zip(results, values, strict=True)], None

    results = scene.run.apply(
        lambda xs: lax.scan(trip, xs, np.arange(count, dtype=np.int32))[0], inputs
    )
    return [y.to(x.dtype) for y, x in zip(results, inputs, strict=True)]


def cond(
    condition: Any,
    then_body: Callable[..., Any],
    then_inps: Tensors,
    else_body: Callable[..., Any],
    else_inps: Tensors,
) -> Tensors:
    """Run one of two functions, each on its own inputs."""
    _require_tensors("cond", then_inps)
    _require_tensors("cond", else_inps)
    if not (scene := _capture.current()):
        return _listed(then_body(*then_inps) if condition else else_body(*else_inps))
    _inference_only("cond", scene)
    first, second = _body(scene, then_body, then_inps), _body(scene, else_body, else_inps)
    return branch(scene.run, condition, first, second)


class CPU:
    """Runs a layer on the host, in the middle of the program. No gradient passes through it."""

    def __init__(self, layer_to_call: Callable[..., Any], ID: str) -> None:
        self._layer, self._id = layer_to_call, ID
        if isinstance(layer_to_call, torch.nn.Module):
            layer_to_call.requires_grad_(False)

    def __call__(self, *inputs: torch.Tensor) -> Any:
        if not (scene := _capture.current()):
            return self._layer(*inputs)
        types = [x.dtype for x in inputs]

        def on_host(*arrays: Any) -> Any:
            tensors = (
                dtypes.to_tensor(np.array(x)).to(t) for x, t in zip(arrays, types, strict=True)
            )
            with torch.no_grad():
                return self._layer(*tensors)

        def results(*arrays: Any) -> list[np.ndarray]:
            return [dtypes.to_array(y, self._id) for y in tensors_in(on_host(*arrays))]

        with scene.suspended():  # one call on ones shows what it returns
            example = on_host(*(np.ones(x.shape, dtypes.on_device(x.dtype)) for x in inputs))
        specs = [
            jax.ShapeDtypeStruct(y.shape, dtypes.on_device(y.dtype)) for y in tensors_in(example)
        ]

        def call(*values: Array) -> list[Array]:
            return jax.pure_callback(
                results, specs, *lax.stop_gradient(values), vmap_method="sequential"
            )

        return rebuilt(example, iter(scene.run.apply(call, *inputs)))
