"""Loops, branches, and calls back to the host."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax import lax

from ipusim._graphcore.errors import BadValue
from ipusim._torch import dtypes
from ipusim._torch.tensors import Array
from ipusim.poptorch import _capture
from ipusim.poptorch._arguments import rebuilt, tensors_in
from ipusim.poptorch._errors import Error

Tensors = list[torch.Tensor]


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


class _Body:
    """A PyTorch function as a JAX one. Once it has run, `dtypes` has the types of its results."""

    def __init__(self, scene: _capture.Scene, function: Callable[..., Any], like: Tensors) -> None:
        self._run, self._function, self._like = scene.run, function, like
        self.dtypes: list[torch.dtype] = []

    def __call__(self, values: Sequence[Array], trip: Any = 0) -> list[Array]:
        run = self._run
        with self._inside(trip):
            inputs = [run.wrap(value, x.dtype) for value, x in zip(values, self._like, strict=True)]
            results = _listed(self._function(*inputs))
            self.dtypes = [y.dtype for y in results]
            return list(map(run.read, results))

    @contextlib.contextmanager
    def _inside(self, trip: Any) -> Iterator[None]:
        run = self._run
        key, run.depth = run.key, run.depth + 1
        run.key = lambda: jax.random.fold_in(key(), trip)
        try:
            yield
        finally:
            run.key, run.depth = key, run.depth - 1


def for_loop(count: int, body: Callable[..., Any], inputs: Tensors) -> Tensors:
    """Give `body` its own results `count` times. It is compiled once."""
    _require_tensors("for_loop", inputs)
    if not (scene := _capture.current()):
        for _ in range(count):
            inputs = _listed(body(*inputs))
        return inputs
    _inference_only("for_loop", scene)
    compiled = _Body(scene, body, inputs)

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
    if torch.as_tensor(condition).numel() != 1:
        raise Error(f"The condition at {scene.run.where()} must be one value. Use torch.where.")
    first, second = _Body(scene, then_body, then_inps), _Body(scene, else_body, else_inps)

    def choose(flag: Array, xs: list[Array], ys: list[Array]) -> list[Array]:
        try:
            return lax.cond(flag.reshape(()) != 0, lambda: first(xs), lambda: second(ys))
        except TypeError as error:
            if "branches must have" not in str(error):
                raise
            raise Error(
                f"The branches at {scene.run.where()} must return the same shapes and types."
            ) from None

    results = scene.run.apply(choose, torch.as_tensor(condition), then_inps, else_inps)
    return [y.to(dtype) for y, dtype in zip(results, first.dtypes, strict=True)]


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
