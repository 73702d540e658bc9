"""`ipusim.load`, and the model that it returns."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ipusim._core.functions import Batch
from ipusim._core.options import Options, resolve
from ipusim._core.prepared import Prepared
from ipusim._frontends.onnx.boundary import (
    Port,
    accept,
    batch_axes_of,
    bind_shapes,
    placeholder,
    read_port,
    summarise,
    with_likely_sizes,
)
from ipusim._frontends.onnx.programs import Programs
from ipusim._frontends.onnx.reading import Source, read_model
from ipusim._frontends.onnx.training import Trainable
from ipusim._frontends.onnx.validation import validate
from ipusim._operators.errors import first_line
from ipusim._operators.values import Value
from ipusim.ir.errors import Error, IpusimWarning
from ipusim.lowering.tiles import targets
from ipusim.lowering.tiles.targets import Target

if TYPE_CHECKING:
    from ipusim._report import Report


def load(
    path_or_proto: Source,
    *,
    shapes: Mapping[str, Any] | None = None,
    batch_axes: Mapping[str, int | None] | None = None,
    target: str | Target = "gc200",
    options: Options | None = None,
) -> "Model":
    """Loads an ONNX model from a path, bytes or an `onnx.ModelProto`.

    `shapes` binds symbolic dimensions, by input (`{"x": (8, 128)}`) or by name (`{"batch": 8}`).
    Those that it leaves open are bound by the inputs of each run.
    `batch_axes` gives the axis of the samples in each input that has any, as in `{"x": 1}`.
    """
    machine, chosen = targets.target(target), resolve(options)
    with _as_our_errors("read"):
        return Model(path_or_proto, {} if shapes is None else shapes, machine, chosen, batch_axes)


class Model:
    """An ONNX model on the emulator. `ipusim.load` makes one.

    Attributes:
        inputs, outputs: What the model declares; each has a `name`, a `dtype` and a `shape`.
    """

    def __init__(
        self,
        source: Source,
        shapes: Mapping[str, Any],
        target: Target,
        options: Options,
        batch_axes: Mapping[str, int | None] | None = None,
    ) -> None:
        self.target, self.options = target, options
        model, weights = self._stored = read_model(source)
        validate(model, weights)
        declared = [read_port(info, "Input") for info in model.graph.input]
        required = [port for port in declared if port.name not in weights]
        self._required = bind_shapes(required, shapes)
        self.inputs = with_likely_sizes(required, self._required)
        self.outputs = [read_port(info, "Output") for info in model.graph.output]
        # Before IR version 4 every initializer had to be listed as an input.
        self._defaults: list[Port] = [
            p for p in declared if p.name in weights and model.ir_version >= 4
        ]
        self._has_doubles = any(port.dtype == np.float64 for port in (*declared, *self.outputs))
        overridable = {port.name for port in self._defaults}
        self._batch_axes = batch_axes_of(required, batch_axes)
        batch = Batch(self._batch_axes, "batch_axes" if batch_axes is None else "")
        self._programs = Programs(model, weights, overridable, self.outputs, batch, target, options)
        self._last_inputs: dict[str, Value] | None = None

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, ports)) for ports in (self.inputs, self.outputs))
        return f"<ipusim.Model ({inputs}) -> ({outputs})>"

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self.inputs]

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self.outputs]

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, as NumPy arrays of the types that the model declares."""
        with self._running():
            values = accept(self._required, self._defaults, inputs)
            if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(values)):
                raise Error("A run needs arrays. Shapes are enough only for a report.")
            outputs = self._programs.run(values)
        self._last_inputs = summarise(values)
        return outputs

    def report(self, inputs: Mapping[str, Any] | None = None) -> "Report":
        """Whether a run would fit and how long it would take.

        `inputs` may be arrays or `jax.ShapeDtypeStruct`s. They default to those of the last run,
        or before any run to the shapes that the model and `shapes` give.
        """
        return self.inspect(inputs).report

    def ir(self, inputs: Mapping[str, Any] | None = None) -> str:
        """The prepared graph of a run, as text."""
        return self.inspect(inputs).text()

    def inspect(self, inputs: Mapping[str, Any] | None = None) -> Prepared:
        """The passes of a run, their times, and the IR at each checkpoint."""
        with self._running():
            if inputs is not None:
                return self._programs.prepared(accept(self._required, self._defaults, inputs))
            values = self._last_inputs or {port.name: placeholder(port) for port in self.inputs}
            return self._programs.prepared(values)

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """The floating-point initializers that training would change, as they are stored."""
        return {name: array.copy() for name, array in self._trainable.weights.items()}

    def apply(
        self, weights: Mapping[str, Any], inputs: Mapping[str, Any], key: jax.Array | None = None
    ) -> dict[str, Any]:
        """The outputs as a JAX function of `weights`, to trace and differentiate.

        Weights that are left out keep their stored values. With a PRNG `key`, Dropout trains.
        """
        return self._trainable.apply(weights, inputs, key)[0]

    @property
    def statistics(self) -> dict[str, np.ndarray]:
        """The running means and variances of the batch norms that are in training mode."""
        return {name: array.copy() for name, array in self._trainable.statistics.items()}

    def apply_with_statistics(
        self,
        weights: Mapping[str, Any],
        statistics: Mapping[str, Any],
        inputs: Mapping[str, Any],
        key: jax.Array | None = None,
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """`apply`, which also returns the next `statistics`."""
        return self._trainable.apply({**weights, **statistics}, inputs, key)

    @functools.cached_property
    def _trainable(self) -> Trainable:
        return Trainable(*self._stored)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        precision = jax.enable_x64(True) if self._has_doubles else contextlib.nullcontext()
        with precision, _as_our_errors("run"):
            yield


@contextlib.contextmanager
def _as_our_errors(action: str) -> Iterator[None]:
    """A damaged model can fail anywhere in protobuf, NumPy or XLA. The cause stays attached."""
    try:
        yield
    except (Error, IpusimWarning):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise Error(f"The model cannot be {action}. {cause}") from error
