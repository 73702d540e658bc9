"""A model as a JAX function of its weights and inputs, for one set of shapes."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from ipusim._frontends.onnx.boundary import Port
from ipusim._frontends.onnx.weights import Weight
from ipusim._operators import limits, protos
from ipusim._operators.errors import DataDependentError, node_name
from ipusim._operators.evaluator import Evaluator
from ipusim._operators.padding.values import Padded, lengths_of, plain
from ipusim._operators.values import Tensor, Value, describe_value, device_dtype, narrow, on_host
from ipusim._tracing import scopes
from ipusim.ir.errors import Error


class NeedsValue(BaseException):
    """Tracing must start again with this input as a constant. No handler of errors sees it."""

    def __init__(self, name: str) -> None:
        self.name = name


def evaluator_for(model: onnx.ModelProto, **settings: Any) -> Evaluator:
    """An evaluator whose ops and tensors keep their ONNX names in the IR."""
    opsets = protos.opsets_of(model)
    return Evaluator(opsets, model.functions, around=_as_origin, label=scopes.name, **settings)


def _as_origin(node: onnx.NodeProto) -> contextlib.AbstractContextManager[None]:
    return scopes.annotate(node=node_name(node))


@dataclass(frozen=True)
class _Slot:
    """An output tensor that the device computes."""

    key: str
    dtype: np.dtype
    lengths_key: str | None = None  # of the result that gives its true shape, if it is padded


class ModelFunction:
    """`model` gives flat results, which `outputs` turns into the model's.

    Args:
        constants: Small weights, and the inputs whose values this function is made for.
        input_types: The declared types of the tensors in each of the other inputs.
        by_rows: The batch is split, so every result needs a row for each sample.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        ports: Sequence[Port],
        weights: Mapping[str, Weight],
        constants: Mapping[str, Value],
        input_types: Mapping[str, Sequence[np.dtype]],
        by_rows: bool,
    ) -> None:
        self._model, self._ports, self._weights = model, ports, weights
        self._constants, self._input_types, self._by_rows = constants, input_types, by_rows
        self._layout: dict[str, Value] = {}
        self._problems: list[str] = []
        self.checks_key: str | None = None  # of the result that says whether all checks held

    def model(
        self, weights: Mapping[str, Tensor], inputs: Mapping[str, Value], seed: Tensor | None
    ) -> dict[str, Tensor]:
        key = None if seed is None else jax.random.fold_in(jax.random.key(seed[0]), seed[1])
        evaluator = evaluator_for(self._model, key=key, strict=True)
        for name, tensor in weights.items():
            evaluator.provenance.record_source(tensor, functools.partial(self._read, name))
            evaluator.declared_types.declare(tensor, self._weights[name].dtype)
        for name, value in inputs.items():
            for tensor, dtype in zip(jax.tree.leaves(value), self._input_types[name], strict=True):
                evaluator.provenance.record_source(tensor, _demand(name, tensor.size), varies=True)
                evaluator.declared_types.declare(tensor, dtype)
        values = evaluator.evaluate(self._model.graph, {**self._constants, **weights, **inputs})

        results: dict[str, Tensor] = {}

        def place(port: Port, tensor: Tensor) -> Any:
            dtype = port.dtype or evaluator.declared_types.of(tensor)
            if device_dtype(dtype) != device_dtype(tensor.dtype):
                found = describe_value(tensor)
                raise Error(f"The model declares the output {port}, but computes {found}.")
            if on_host(tensor) and not self._by_rows:
                return tensor.astype(dtype)
            key = _unused(port.name, results)
            results[key] = narrow(plain(tensor))
            if not isinstance(tensor, Padded):
                return _Slot(key, dtype)
            if self._by_rows:
                raise Error(
                    f"The output {port.name!r} has a data-dependent shape, from "
                    f"{tensor.origin.name}, so its micro-batches cannot be joined. Run it without "
                    "options that split the batch."
                )
            lengths_key = _unused(f"{port.name}/shape", results)
            results[lengths_key] = jnp.array(lengths_of(tensor))
            return _Slot(key, dtype, lengths_key)

        self._layout = {
            port.name: jax.tree.map(functools.partial(place, port), values[port.name])
            for port in self._ports
        }
        self._problems = [problem for problem, _ in evaluator.checks or ()]
        if evaluator.checks:
            self.checks_key = _unused("checks", results)
            with scopes.annotate(node="run-time checks"):
                holds = jnp.stack([holds for _, holds in evaluator.checks])
                results[self.checks_key] = holds[None]
        return results

    def outputs(self, results: Mapping[str, Tensor]) -> dict[str, Value]:
        """Fresh NumPy arrays of the declared types, unless a check made at run time failed."""
        if self.checks_key is not None:
            holds = np.asarray(results[self.checks_key]).reshape(-1, len(self._problems)).all(0)
            if not holds.all():
                raise Error(self._problems[int(holds.argmin())])

        def fetch(slot: Any) -> Value:
            if isinstance(slot, _Slot):
                array = np.asarray(results[slot.key])
                if slot.lengths_key is not None:
                    array = array[tuple(slice(length) for length in results[slot.lengths_key])]
                return array.astype(slot.dtype)
            if isinstance(slot, list):
                return [fetch(item) for item in slot]
            return None if slot is None else slot.copy()

        return {name: fetch(slot) for name, slot in self._layout.items()}

    def _read(self, name: str) -> np.ndarray:
        return self._weights[name].read()


def _unused(name: str, taken: Mapping[str, Any]) -> str:
    while name in taken:
        name = f"{name}/{len(taken)}"
    return name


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
