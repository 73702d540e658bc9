"""`Session`: an `Ir`, prepared to run on an emulated device."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from ipusim._core.options import Options, overridden
from ipusim._core.prepared import Prepared
from ipusim._core.runner import Runner, checked_array, counting_runs
from ipusim._core.runs import stated_target
from ipusim._graphcore.devices import IPU_VERSIONS, DeviceInfo, DeviceType
from ipusim._graphcore.errors import (
    BadState,
    BadType,
    BadValue,
    Unsupported,
    as_popart_errors,
    popart_exception,
)
from ipusim._graphcore.session_options import explicit_options
from ipusim.ir.errors import Error, IpusimWarning
from ipusim.ir.verifier import verify
from ipusim.lowering.tiles import targets
from ipusim.lowering.tiles.targets import Target
from ipusim.popxl import dtypes
from ipusim.popxl._lowering import ipu_count, lower
from ipusim.popxl._tensor import Constant, Tensor
from ipusim.popxl._variables import Variable
from ipusim.popxl._weights import Weights
from ipusim.popxl.ir import Ir
from ipusim.popxl.streams import DeviceToHostStream, HostToDeviceStream
from ipusim.popxl.utils import _to_device, _to_host, downcast_np_dtypes, to_numpy

if TYPE_CHECKING:
    from ipusim._report import Report

__all__ = ["Session", "d2hStreamBufferMaps", "h2dStreamBufferMaps"]

h2dStreamBufferMaps = Mapping[HostToDeviceStream, Any]
d2hStreamBufferMaps = Mapping[DeviceToHostStream, np.ndarray]

_DEVICE_TYPES = {"cpu": DeviceType.Cpu, "ipu_model": DeviceType.IpuModel, "ipu_hw": DeviceType.Ipu}


class Session:
    """Runs an `Ir` inside `with session:`, which sends the weights and fetches them at its end.

    A host array has leading axes for `num_host_transfers` and the replicas, each left out when
    it is 1.

    Args:
        device_desc: "cpu", "ipu_model", "ipu_hw", a `popart.DeviceInfo`, or an ipusim target
            or its name. All are emulated.
        options: An `ipusim.Options`, or some of its fields by name, such as `numerics`. What it
            sets overrides the `SessionOptions`.
    """

    def __init__(
        self,
        ir: Ir,
        device_desc: str | DeviceInfo | Target = "cpu",
        weights_to_host_on_exit: bool = True,
        *,
        options: Options | Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(ir, Ir):
            raise BadType(f"A Session takes a popxl.Ir, not {ir!r}.")

        self._ir, self.weights_to_host_on_exit = ir, weights_to_host_on_exit
        replicas, ipus = ir.replication_factor, ipu_count(ir)
        self._device = _device(device_desc, ir, ipus * replicas)
        self._leading = tuple(n for n in (ir.num_host_transfers, replicas) if n > 1)
        self._inputs, self._outputs = dict(ir._h2d_streams), dict(ir._d2h_streams)
        with as_popart_errors():
            fixed = {"replicas": replicas, "ipus_per_replica": ipus}
            chosen = overridden(explicit_options(ir._pb_ir.options) | fixed, options, fixed)
            _check_io_tiles(ir, chosen)
            program = counting_runs(lower(ir), chosen)

            verify(program)
            self._runner = Runner(Prepared(program, self._device.target, chosen))
        self._weights = Weights(self._runner, ir.main_graph.variables, replicas)
        self._has_weights = False
        self._was_attached_stack: list[bool] = []
        ir._pb_ir.prepared = True

    @property
    def ir(self) -> Ir:
        return self._ir

    @property
    def device(self) -> DeviceInfo:
        return self._device

    @device.setter
    def device(self, device: DeviceInfo) -> None:
        """Another device of the chip that the program was prepared for."""
        needed = ipu_count(self._ir) * self._ir.replication_factor
        if self.is_attached:
            raise BadState("The device cannot change while the session is attached to one.")
        if device.target.tiles != self._device.target.tiles:
            warnings.warn(
                f"The program stays as it was prepared, for {self._device.target.name}.",
                IpusimWarning,
                stacklevel=2,
            )
        self._device = _device(device, self._ir, needed)

    @property
    def is_attached(self) -> bool:
        return self._device.isAttached

    def report(self) -> Report:
        """The modelled memory and time of one run."""
        return self._runner.prepared.report

    def inspect(self) -> Prepared:
        """The prepared program, and the passes that made it."""
        return self._runner.prepared

    def expected_inputs(self) -> set[HostToDeviceStream]:
        return set(self._inputs)

    def create_host_outputs(self) -> dict[DeviceToHostStream, np.ndarray]:
        return {s: np.zeros(self._leading + s.shape, s.dtype._host) for s in self._outputs}

    def run(
        self, inputs: h2dStreamBufferMaps | None = None, downcast_inputs: bool = True
    ) -> dict[DeviceToHostStream, np.ndarray]:
        """Run the main graph once, and return a new array for each output stream."""
        self._require_attached("run")
        given = inputs or {}
        _require_streams("input", given, self._inputs)
        arrays = {s.tensor_id: self._input(s, x, downcast_inputs) for s, x in given.items()}
        if not self._has_weights:
            self.weights_from_host()
        with as_popart_errors():
            streams = self._runner.streams.items()
            outputs = self._runner.run({k: checked_array(k, arrays.get(k), x) for k, x in streams})
            results = {name: np.array(x) for name, x in outputs.items()}
        self._weights.mark(in_sync=False)
        if self._runner.has_effects:
            jax.effects_barrier()
        return {
            s: _to_host(results[s.tensor_id], s.dtype)
            if s.tensor_id in results
            else np.zeros(self._leading + s.shape, s.dtype._host)
            for s in self._outputs
        }

    def run_with_outputs(
        self,
        inputs: h2dStreamBufferMaps | None = None,
        outputs: d2hStreamBufferMaps | None = None,
        downcast_inputs: bool = True,
    ) -> None:
        """`run`, into the given arrays."""
        self._require_attached("run_with_outputs")
        outputs = outputs or {}
        _require_streams("output", outputs, self._outputs)
        for stream, array in outputs.items():
            if tuple(array.shape) != self._leading + stream.shape:
                raise self._wrong_shape(stream, array)
            if not np.can_cast(stream.dtype._host, np.asarray(array).dtype, "same_kind"):
                raise popart_exception(f"An array of {array.dtype} cannot hold {stream}.")
        for stream, result in self.run(inputs, downcast_inputs).items():
            np.asarray(outputs[stream])[...] = result

    def weights_from_host(self) -> None:
        self._require_attached("weights_from_host")
        self._weights.upload()
        self._has_weights = True

    def weights_to_host(self) -> None:
        self._require_attached("weights_to_host")
        try:
            if self._has_weights:
                self._weights.download()
        except BadState:
            self.weights_to_host_on_exit = False  # it would only fail again
            raise

    def get_tensor_data(self, tensor: Variable | Constant) -> np.ndarray:
        """The host copy of a variable or constant, brought up to date. Downloads overwrite it."""
        data = self.get_tensors_data([tensor])[tensor]
        return (
            tensor._data
            if isinstance(data.base, np.memmap) and data.shape == tensor._data.shape
            else data
        )

    def get_tensors_data(self, tensors: Iterable[Variable | Constant]) -> dict[Any, np.ndarray]:
        tensors = list(tensors)
        for tensor in tensors:
            self._require_own(tensor, Variable | Constant, "a Variable or a Constant")
        if self.is_attached and not all(tensor.in_sync_with_ipu for tensor in tensors):
            self.weights_to_host()
        return {
            x: self._weights.every_replica(x)
            if isinstance(x, Variable) and _returns_every_replica(x)
            else x._data.view()
            for x in tensors
        }

    def write_variable_data(self, tensor: Variable, data: Any) -> None:
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Variable, Any]) -> None:
        """Change host copies. If a device is attached, every variable's copy is then sent to it."""
        arrays = {tensor: self._new_value(tensor, data) for tensor, data in tensors.items()}
        for tensor, array in arrays.items():
            tensor._data[...] = array
            self._weights.forget(tensor)
        if self.is_attached:
            self.weights_from_host()

    def __enter__(self) -> Self:
        was_attached = self.is_attached
        if not was_attached:
            self._device.attach()
            try:
                self.weights_from_host()
            except BaseException:
                self._device.detach()
                raise
        self._was_attached_stack.append(was_attached)
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if self._was_attached_stack.pop():
            return
        try:
            if kind is None and self.weights_to_host_on_exit and self.is_attached:
                self.weights_to_host()
        finally:
            self._device.detach()

    def _full_input_shape(self, shape: Iterable[int]) -> tuple[int, ...]:
        return (*self._leading, *shape)

    @property
    def _pb_session(self) -> _SessionInternals:
        return _SessionInternals(self)

    def _require_attached(self, method: str) -> None:
        if not self.is_attached:
            raise BadValue(
                f"The session must be attached to its device before calling `{method}`. "
                "Call it inside `with session:`."
            )

    def _require_own(self, tensor: Any, kind: Any, wanted: str) -> None:
        if not isinstance(tensor, kind):
            raise BadType(f"{tensor!r} is not {wanted}. Other tensors move through streams.")
        if isinstance(tensor, Tensor) and tensor.ir is not self._ir:
            raise BadValue(f"{tensor} belongs to another Ir than this session's.")

    def _new_value(self, tensor: Variable, data: Any) -> np.ndarray:
        self._require_own(tensor, Variable, "a Variable")
        if _returns_every_replica(tensor):
            raise Unsupported(f'{tensor} has the retrieval mode "all_replicas", and is only read.')
        array = _as_given(data, tensor.dtype)
        if array.dtype != tensor.dtype._host:
            raise BadType(f"{tensor} cannot take data of the dtype {array.dtype}. Cast it first.")
        if array.shape != tensor.shape_on_host:
            raise BadValue(f"{tensor} takes the shape {tensor.shape_on_host}, not {array.shape}.")
        if not tensor._data.flags.writeable:
            raise BadValue(f"{tensor} is a read-only memory map. Open it for writing.")
        return array

    def _input(self, stream: HostToDeviceStream, data: Any, downcast: bool) -> np.ndarray:
        shape, dtype = self._leading + stream.shape, stream.dtype
        if type(data) is np.ndarray and data.shape == shape and data.dtype == dtype._device:
            return data
        array = _as_given(data, dtype)
        if not downcast and array.dtype in downcast_np_dtypes and array.dtype != dtype._host:
            raise popart_exception(f"{stream} was given {array.dtype}, with downcast_inputs off.")
        if array.shape != shape:
            array = self._fitted(stream, array)
        if dtype._is_float8 and array.dtype != dtype._host:
            raise popart_exception(f"{stream} was given {array.dtype}. Convert it to float8.")
        return _to_device(array, stream.tensor_id) if array.dtype == dtype._host else array

    def _fitted(self, stream: HostToDeviceStream, array: np.ndarray) -> np.ndarray:
        """An array may have more transfers than a run takes, and unit axes in another place."""
        shape, leading = self._leading + stream.shape, len(self._leading)
        if self._ir.num_host_transfers > 1 and array.ndim:
            array = array[: shape[0]]
        sizes = [[n for n in each[leading:] if n != 1] for each in (array.shape, shape)]
        if array.shape[:leading] != self._leading or sizes[0] != sizes[1]:
            raise self._wrong_shape(stream, array)
        return array.reshape(shape)

    def _wrong_shape(self, stream: Any, array: np.ndarray) -> BadValue:
        return BadValue(
            f"The array for {stream} has the shape {tuple(array.shape)}, but needs "
            f"{self._leading + stream.shape}: num_host_transfers and the replication factor, each "
            "left out when it is 1, and then the stream's shape."
        )


class _SessionInternals:
    """The `popart` session that a PopXL one holds, as far as Graphcore's applications use it."""

    def __init__(self, session: Session) -> None:
        self._session, self.weightsFromHost = session, session.weights_from_host

    def writeWeights(self, weights: Any) -> None:
        for id, data in weights._arrays.items():
            variable: Any = self._session.ir.main_graph.get_tensor(id)
            variable._data[...] = self._session._new_value(variable, data)
            self._session._weights.forget(variable)

    def setEngineIsLoaded(self, is_loaded: bool) -> None:
        """A device without its engine has lost the weights."""
        self._session._has_weights &= is_loaded


def _as_given(data: Any, dtype: dtypes.dtype) -> np.ndarray:
    """An array in its own type, and Python's numbers in `dtype`."""
    is_typed = hasattr(data, "dtype") and not isinstance(data, float)
    plain = np.asarray(data) if isinstance(data, np.memmap) else data
    return to_numpy(plain, None if is_typed else dtype, downcast=False, copy=False)


def _returns_every_replica(variable: Variable) -> bool:
    return variable.retrieval_mode == "all_replicas" and variable.replica_grouping.group_size > 1


def _require_streams(role: str, given: Mapping[Any, Any], expected: Mapping[Any, None]) -> None:
    if not isinstance(given, Mapping):
        raise BadType(f"The {role}s are a dictionary from streams to arrays, not a {type(given)}.")
    if given.keys() != expected.keys():
        raise BadValue(
            f"The {role}s do not match the program's streams. "
            f"Unexpected: {[s for s in given if s not in expected]}. "
            f"Missing: {[s for s in expected if s not in given]}."
        )


def _check_io_tiles(ir: Ir, options: Options) -> None:
    if options.io_tiles:
        return
    for node in (node for node in ir.main_graph._nodes if node.place.tile_set == "io"):
        raise popart_exception(
            f"{node} is on the IO tiles, and there are none. "
            "Set ir._pb_ir.getSessionOptions().numIOTiles, to 32 for instance."
        )


def _device(description: Any, ir: Ir, needed: int) -> DeviceInfo:
    if isinstance(description, DeviceInfo):
        if description.numIpus < needed:
            raise popart_exception(f"The program needs {needed} IPUs, more than {description} has.")
        return description
    ipus = 1 << (needed - 1).bit_length()
    if description == "cpu" and ipus > 1:
        raise BadValue(
            f'The device "cpu" has one IPU, and the program needs {ipus}. Use "ipu_model".'
        )
    if isinstance(description, str) and description in _DEVICE_TYPES:
        uses_fp8 = any(x.dtype._is_float8 for graph in ir._graphs for x in graph.tensors)
        return DeviceInfo(
            _DEVICE_TYPES[description], _default_target(stated_target(), uses_fp8), ipus
        )
    try:
        if isinstance(description, str):
            description = IPU_VERSIONS.get(description, description.removeprefix("IPU-"))
        return DeviceInfo(DeviceType.IpuModel, targets.target(description), ipus)
    except Error as error:
        raise BadValue(
            f'device_desc is "cpu", "ipu_model", "ipu_hw", a popart.DeviceInfo or a target. {error}'
        ) from None


@functools.cache
def _default_target(stated: Target | None, fp8: bool) -> Target:
    """A program that names no chip gets one that has what it needs."""
    chip = targets.target()
    if stated or not fp8:
        return stated or chip
    return dataclasses.replace(chip, name=f"{chip.name} with FP8", fp8=True)
