"""A model as a JAX function of its weights and inputs, for one set of shapes."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from ipusim._onnx import limits, protos
from ipusim._onnx.boundary import Port
from ipusim._onnx.errors import DataDependentError, node_name
from ipusim._onnx.evaluator import Evaluator
from ipusim._onnx.values import Tensor, Value, describe_value, device_dtype, on_host
from ipusim._onnx.weights import Weight
from ipusim.ir.errors import Error


class NeedsValue(BaseException):
    """Tracing must start again with this input as a constant. No handler of errors sees it."""

    def __init__(self, name: str) -> None:
        self.name = name


@dataclass(frozen=True)
class _Slot:
    """An output tensor that the device computes."""

    index: int
    dtype: np.dtype


class ModelFunction:
    """Maps weights, inputs and a PRNG key to flat results, which `outputs` turns into ONNX's.

    Args:
        constants: Small weights, and the inputs whose values this function is made for.
        declared: The types of the other inputs before they were narrowed.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        weights: Mapping[str, Weight],
        constants: Mapping[str, Value],
        declared: Mapping[str, Value],
        ports: list[Port],
    ) -> None:
        self._model, self._weights, self._ports = model, weights, ports
        self._constants, self._declared = constants, declared
        self._layout: dict[str, Value] = {}
        self._problems: list[str] = []

    def __call__(
        self, weights: Mapping[str, Tensor], inputs: Mapping[str, Value], key: jax.Array | None
    ) -> tuple[list[Tensor], list[Tensor]]:
        model = self._model
        evaluator = Evaluator(
            protos.opsets_of(model), model.functions, key=key, around=_as_origin, strict=True
        )
        for name, tensor in weights.items():
            evaluator.provenance.record_source(tensor, functools.partial(self._read, name))
            evaluator.declared_types.declare(tensor, self._weights[name].dtype)
        for name, value in inputs.items():
            for tensor, given in zip(
                *map(jax.tree.leaves, (value, self._declared[name])), strict=True
            ):
                evaluator.provenance.record_source(tensor, _demand(name, tensor.size))
                evaluator.declared_types.declare(tensor, given.dtype)
        values = evaluator.evaluate(model.graph, {**self._constants, **weights, **inputs})

        results: list[Tensor] = []

        def place(port: Port, tensor: Tensor) -> Any:
            dtype = port.dtype or evaluator.declared_types.of(tensor)
            if device_dtype(dtype) != device_dtype(tensor.dtype):
                raise Error(
                    f"the model declares the output {port}, but computes {describe_value(tensor)}"
                )
            if on_host(tensor):
                return tensor.astype(dtype)
            results.append(tensor)
            return _Slot(len(results) - 1, dtype)

        self._layout = {
            port.name: jax.tree.map(functools.partial(place, port), values[port.name])
            for port in self._ports
        }
        checks = evaluator.checks or []
        self._problems = [problem for problem, _ in checks]
        return results, [jnp.stack([holds for _, holds in checks])] if checks else []

    def _read(self, name: str) -> np.ndarray:
        return self._weights[name].read()

    def outputs(self, results: list[Tensor], checks: list[Tensor]) -> dict[str, Value]:
        """Fresh NumPy arrays of the declared types, unless a check made at run time failed."""
        for holds in map(np.asarray, checks):
            if not holds.all():
                raise Error(self._problems[int(holds.argmin())])

        def fetch(slot: Any) -> Value:
            if isinstance(slot, _Slot):
                return np.array(results[slot.index], slot.dtype)
            return (
                [fetch(item) for item in slot]
                if isinstance(slot, list)
                else slot
                if slot is None
                else slot.copy()
            )

        return {name: fetch(slot) for name, slot in self._layout.items()}


def _demand(name: str, size: int) -> Callable[[], np.ndarray]:
    def demand() -> np.ndarray:
        if size > limits.PER_VALUE_ELEMENTS:
            raise DataDependentError(
                f"its output has a data-dependent shape, which follows from the values in "
                f"{name!r}. An IPU needs static shapes, and ipusim compiles per value only for "
                f"inputs within the limit of {limits.PER_VALUE_ELEMENTS} elements"
            )
        raise NeedsValue(name)

    return demand


def _as_origin(node: onnx.NodeProto) -> Any:
    return jax.named_scope(node_name(node))
