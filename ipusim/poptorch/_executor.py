"""The life cycle of a wrapped model."""

import contextlib
import datetime
import logging
import time
import weakref
from typing import Any

import torch

from ipusim._core import options as core
from ipusim._core import progress
from ipusim._core.prepared import Prepared
from ipusim._files import PathLike
from ipusim._report import Report
from ipusim.ir.errors import suggest
from ipusim.lowering.tiles import targets
from ipusim.lowering.tiles.targets import Target
from ipusim.poptorch import _capture, _counters, _executables
from ipusim.poptorch._arguments import Call, tensors_in
from ipusim.poptorch._compilation import Compilation, Own
from ipusim.poptorch._compiled_in import CompiledIn
from ipusim.poptorch._device import Device
from ipusim.poptorch._devices import default_target
from ipusim.poptorch._errors import Error, Refused, as_poptorch_errors
from ipusim.poptorch._logging import logger
from ipusim.poptorch._optimizers import kind_of, unread_names
from ipusim.poptorch._printing import module_repr
from ipusim.poptorch.enums import ConnectionType
from ipusim.poptorch.options import Options

_HOLDERS: Any = weakref.WeakValueDictionary()  # the executor that is attached to each `useIpuId`


class PoplarExecutor:
    """A model that is compiled at its first call. Other attributes are those of the model."""

    def __init__(
        self, model: Any, options: Any, optimizer: Any, target: str | Target | None, own: Own
    ) -> None:
        if isinstance(options, core.Options) and own is None:
            options, own = None, options
        if not isinstance(options, Options | None):
            raise Error(f"Invalid type for options: it takes a poptorch.Options, not {options!r}.")
        if isinstance(model, torch.jit.ScriptModule):
            raise Error("TorchScript cannot be compiled. Pass the module that it was made from.")
        options = options or Options()
        if optimizer is None and options.Training.gradient_accumulation > 1:
            raise Error(
                "You must set poptorch.Options().Training.gradientAccumulation to 1 to infer."
            )
        options._freeze()
        self._model, self._options, self._optimizer, self._own = (
            model,
            options.clone(),
            optimizer,
            own,
        )
        self._options._freeze()
        version = options._as_dict().get("ipu_version", 2)
        self._target = default_target(version) if target is None else targets.target(target)
        self._device: Device | None = None
        self._first_call: Call | None = None
        self._compiled_in: CompiledIn | None = None
        self._is_attached = False
        self._seconds_to_compile = 0.0
        self._has_run = False
        self._logged_names: set[str] = set()
        self._loaded: _executables.Executable | None = None

    @property
    def model(self) -> Any:
        return self._model

    @property
    def options(self) -> Options:
        return self._options

    def __getattr__(self, name: str) -> Any:
        if "_model" not in vars(self):
            raise AttributeError(name)
        return getattr(self._model, name)

    def __repr__(self) -> str:
        return (
            module_repr(self._model)
            if isinstance(self._model, torch.nn.Module)
            else repr(self._model)
        )

    # Running

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """It takes the arguments of a whole call, and runs nothing."""
        if self._device:
            logger.warning("The model is compiled already. Call destroy() to compile it again.")
        else:
            self._compile(Call(self._model, args, kwargs))

    def _compile(self, call: Call) -> Device:
        attaches = self._options.connection_type == ConnectionType.Always
        if attaches:
            self._require_free_ipu()
        if self._optimizer is not None:
            self._log_unread_names()
        start = time.perf_counter()
        with as_poptorch_errors(), self._progress(), progress.shown("tracing"):
            compilation = self._compilation(call)
            if self._loaded and self._loaded.hash != compilation.prepared.hash:
                raise Error("The executable was saved from another model, options or version.")
            self._device = Device(compilation, self._options, self._optimizer)
            self._first_call = call.without_data()
        self._compiled_in = CompiledIn(self._model, self._optimizer is not None)
        if self._loaded and self._loaded.rng_state:
            self.rng_state = self._loaded.rng_state
        self._seconds_to_compile = time.perf_counter() - start
        if attaches:
            self.attachToDevice()
        return self._device

    def _progress(self) -> contextlib.AbstractContextManager[None]:
        return progress.hidden(not self._options._show_compilation_progress_bar)

    def _compilation(self, call: Call) -> Compilation:
        return Compilation(
            self._model, call, self._options, self._optimizer, self._target, self._own
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._options.connection_type == ConnectionType.Never:
            raise Refused("Trying to run a model on an offline device, which can only compile.")
        call = Call(self._model, args, kwargs)
        device = self._device or self._compile(call)
        assert self._first_call and self._compiled_in
        call.require_like(self._first_call)
        self._compiled_in.warn_of_changes()
        if not self._is_attached:
            self.attachToDevice()
        self._has_run = True
        with as_poptorch_errors(), self._progress():
            return device.run(list(tensors_in(call.structure, self._first_call.structure)))

    def _compiled(self) -> Device:
        if self._device is None:
            raise Error("Model has not been compiled or has been destroyed.")
        return self._device

    def isCompiled(self) -> bool:
        return self._device is not None

    def isAttachedToDevice(self) -> bool:
        return self._is_attached

    def attachToDevice(self) -> None:
        device = self._compiled()
        if self._is_attached:
            raise Error("Device is already attached.")
        if self._options.connection_type == ConnectionType.Never:
            raise Refused("An offline device cannot be attached to. Choose another connectionType.")
        ipu = self._require_free_ipu()
        device.upload()
        self._is_attached = True
        if ipu is not None:
            _HOLDERS[ipu] = self

    def _require_free_ipu(self) -> int | None:
        ipu = self._options._as_dict().get("ipu_id")
        if ipu in _HOLDERS and _HOLDERS[ipu].isAttachedToDevice():
            raise Error(f"Another model holds IPU {ipu}. Call its detachFromDevice() first.")
        return ipu

    def detachFromDevice(self) -> None:
        self._compiled()
        if not self._is_attached:
            raise Error("Device is not attached.")
        self._is_attached = False

    def destroy(self) -> None:
        """Drop the compiled program. The next call compiles another."""
        if self._device and self._device.optimizer_state:
            self._device.optimizer_state.release()
        self._device, self._is_attached = None, False

    # Weights and the optimizer

    def copyWeightsToHost(self) -> None:
        device = self._compiled()
        if self._is_attached:
            device.download()

    def copyWeightsToHostIfNeeded(self) -> bool:
        """It never is: every call of a training model brings the new weights back."""
        return False

    def copyWeightsToDevice(self) -> None:
        device = self._compiled()
        if self._is_attached:
            device.upload()

    def copyNamedBuffersToDevice(self) -> None:
        device, names = self._compiled(), self._options._Popart.options.get("updatableNamedBuffers")
        if not names:
            raise Error("No buffer is updatable. Name some with Options.updatableNamedBuffers.")
        device.upload(names)

    def load_state_dict(self, state_dict: Any, strict: bool = True) -> Any:
        outcome = self._model.load_state_dict(state_dict, strict)
        if self._is_attached:
            self.copyWeightsToDevice()
        return outcome

    def setOptimizer(self, optimizer: Any) -> None:
        """Its numbers take effect, with nothing compiled again."""
        if self._optimizer is None:
            raise Error("An inference model has no optimizer. Use poptorch.trainingModel.")
        kind_of(optimizer)
        if self._device and self._device.optimizer_state:
            self._device.optimizer_state.adopt(optimizer)
        self._optimizer = optimizer
        self._log_unread_names()

    def _log_unread_names(self) -> None:
        """Each once, since programs set their optimizer at every step."""
        if names := sorted(unread_names(self._optimizer) - self._logged_names):
            self._logged_names.update(names)
            logger.log(
                logging.DEBUG if self._options._relax_optimizer_checks else logging.WARNING,
                "The device does not read %s of this %s. If that is meant, call "
                "Options.relaxOptimizerAttributesChecks().",
                ", ".join(map(repr, names)),
                type(self._optimizer).__name__,
            )

    @property
    def rng_state(self) -> list[int]:
        """The seed, and how many calls have drawn from it."""
        device = self._compiled()
        return [device.seed, device.calls]

    @rng_state.setter
    def rng_state(self, state: list[int]) -> None:
        device = self._compiled()
        device.seed, device.calls = int(state[0]), int(state[1]) if len(state) > 1 else 0

    # Looking inside

    def report(self, *args: Any, **kwargs: Any) -> Report:
        """ipusim's prediction for a call like this one, or like the first. Shapes are enough."""
        with as_poptorch_errors():
            return self.inspect(*args, **kwargs).report

    def inspect(self, *args: Any, **kwargs: Any) -> Prepared:
        """The prepared program, and the passes that made it."""
        if not args and not kwargs:
            return self._compiled().compilation.prepared
        with as_poptorch_errors():
            return self._compilation(Call(self._model, args, kwargs)).prepared

    def getTensorNames(self) -> list[str]:
        if self._device is None:
            raise Refused("The tensors get their names when the model is compiled. Call it first.")
        compilation = self._device.compilation
        values = compilation.training.parameters() if compilation.training else ()
        return [*{**compilation.tensors, **_capture.activations_of(self._model)}, *values]

    def getAnchoredTensor(self, short_name: str) -> torch.Tensor:
        anchored = self._device.anchored if self._device else {}
        if short_name not in anchored:
            raise Refused(
                f"No call has returned an anchor {short_name!r}. {suggest(short_name, anchored)}"
            )
        return anchored[short_name]

    def cycleCount(self) -> int:
        """The modelled cycles of one call."""
        if not self._options._Popart.options.get("instrumentWithHardwareCycleCounter"):
            raise Error("Cycle count logging is disabled. Call Options.logCycleCount(True).")
        if self._device is None:
            raise Error("Please run the model at least once, and then ask for its cycles.")
        return int(self.report().cycles)

    def compilationTime(self) -> datetime.timedelta:
        """The wall time of tracing and of the passes. XLA compiles at the first call."""
        if self._device is None:
            raise Error("There is no compilation time yet. Compile the model first.")
        return datetime.timedelta(seconds=self._seconds_to_compile)

    def getPerfCounters(self) -> _counters.Counters:
        """For each tensor, when each micro-batch passes in the modelled call, in seconds from 0."""
        if not self._has_run or self._device is None:
            return _counters.empty()
        return _counters.of_call(self._device.compilation, self.report())

    def getLatency(self) -> tuple[float, float, float]:
        return _counters.latency(self.getPerfCounters(), "input", "output_complete")

    def getHostIpuLatency(self) -> tuple[float, float, float]:
        return _counters.latency(self.getPerfCounters(), "input", "input_complete")

    def getComputeLatency(self) -> tuple[float, float, float]:
        return _counters.latency(self.getPerfCounters(), "input_complete", "output")

    def getIpuHostLatency(self) -> tuple[float, float, float]:
        return _counters.latency(self.getPerfCounters(), "output", "output_complete")

    # Files

    def save(
        self, filename: PathLike, export_model: bool = True, save_rng_state: bool = True
    ) -> None:
        """Write the hash of the program, for `loadExecutable` to check. No model is stored."""
        program = self._compiled().compilation.prepared
        rng_state = self.rng_state if save_rng_state else None
        _executables.write(filename, _executables.Executable(program.hash, rng_state))

    def compileAndExport(
        self, filename: PathLike, *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        self.compile(*args, **kwargs)
        self.save(filename, export_model)

    def loadExecutable(self, filename: PathLike) -> None:
        """The first call compiles again, and checks that it gets the program that was saved."""
        self._loaded = _executables.read(filename)
