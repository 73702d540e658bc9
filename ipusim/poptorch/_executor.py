"""`inferenceModel`, `trainingModel`, and the life cycle of what they return."""

import contextlib
import datetime
import json
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ipusim._core import options as core
from ipusim._core.prepared import Prepared
from ipusim._files import PathLike, write_text
from ipusim._graphcore.errors import BadState
from ipusim._report import Report
from ipusim.ir import errors
from ipusim.ir.errors import suggest
from ipusim.lowering.tiles import targets
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla.numerics.faults import ArithmeticFault
from ipusim.poptorch import _capture, optim
from ipusim.poptorch._arguments import Call, tensors_in
from ipusim.poptorch._compilation import Compilation, Own
from ipusim.poptorch._device import Device
from ipusim.poptorch._devices import default_target
from ipusim.poptorch._errors import Error, Refused
from ipusim.poptorch._logging import logger
from ipusim.poptorch._optimizers import kind_of
from ipusim.poptorch._printing import module_repr
from ipusim.poptorch.enums import ConnectionType
from ipusim.poptorch.options import Options

_TRAINERS: Any = weakref.WeakValueDictionary()  # the executor that trains each module, by its id
_HOLDERS: Any = weakref.WeakValueDictionary()  # the executor that is attached to each `useIpuId`
_COUNTERS = ("input", "input_complete", "output", "output_complete")


@contextlib.contextmanager
def _as_poptorch_errors() -> Iterator[None]:
    """Refusals that programs catch by one of Python's own types stay as they are."""
    try:
        yield
    except errors.Error as error:
        if type(error) not in (errors.Error, errors.GraphError, ArithmeticFault):
            raise
        raise Error(str(error)).with_traceback(error.__traceback__) from None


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
        self._is_attached = False
        self._seconds_to_compile = 0.0
        self._started: list[float] = []  # when the last call did
        self._expected_hash: str | None = None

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
        start = time.perf_counter()
        with _as_poptorch_errors():
            compilation = self._compilation(call)
            if self._expected_hash not in (None, compilation.prepared.hash):
                raise Error("The executable was saved from another model, options or version.")
            self._device = Device(compilation, self._options, self._optimizer)
            self._first_call = call.without_data()
        self._seconds_to_compile = time.perf_counter() - start
        if attaches:
            self.attachToDevice()
        return self._device

    def _compilation(self, call: Call) -> Compilation:
        return Compilation(
            self._model, call, self._options, self._optimizer, self._target, self._own
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._options.connection_type == ConnectionType.Never:
            raise Refused("Trying to run a model on an offline device, which can only compile.")
        call = Call(self._model, args, kwargs)
        device = self._device or self._compile(call)
        assert self._first_call
        call.require_like(self._first_call)
        if not self._is_attached:
            self.attachToDevice()
        self._started = [time.time()]
        with _as_poptorch_errors():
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
        if _TRAINERS.get(id(self._model)) is self:
            del _TRAINERS[id(self._model)]
        if self._device:
            self._device.release_optimizer()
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
        if self._device:
            self._device.adopt(optimizer)
        self._optimizer = optimizer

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
        with _as_poptorch_errors():
            return self.inspect(*args, **kwargs).report

    def inspect(self, *args: Any, **kwargs: Any) -> Prepared:
        """The prepared program, and the passes that made it."""
        if not args and not kwargs:
            return self._compiled().compilation.prepared
        with _as_poptorch_errors():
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

    def getPerfCounters(self) -> dict[str, list[list[float]]]:
        """For each tensor, when each micro-batch passes in the modelled call, in seconds from 0."""
        if not self._started or self._device is None:
            return {name: [[]] for name in _COUNTERS}
        compilation, report = self._device.compilation, self.report()
        split, program = compilation.split, compilation.prepared.source
        if compilation.prepared.options.synthetic_data != "off":  # nothing is transferred
            ends = [n for n in program.ports if n.startswith("input")], compilation.anchors
            return {name: [[] for _ in ends["output" in name]] for name in _COUNTERS}
        count = split.steps * split.micro_batches
        period, transfer = report.seconds / count, report.host_seconds / count / 2
        inputs = [count * split.replicas for name in program.ports if name.startswith("input")]
        outputs = [
            split.replicas * (1 if anchor.returns in ("final", "sum") else count // anchor.period)
            for anchor in compilation.anchors.values()
        ]

        def times(sizes: list[int], delay: float) -> list[list[float]]:
            slots = ([n // split.replicas for n in range(-size, 0)] for size in sizes)
            return [[(count + slot) * period + delay for slot in each] for each in slots] or [[]]

        delays = 0, transfer, transfer + period, 2 * transfer + period
        return dict(
            zip(_COUNTERS, map(times, (inputs, inputs, outputs, outputs), delays), strict=True)
        )

    def _latency(self, start: str, end: str) -> tuple[float, float, float]:
        """All modelled micro-batches take equally long."""
        counters = self.getPerfCounters()
        first, last = counters[start][0], counters[end][0]
        seconds = last[-1] - first[-1] if first and last else 0.0
        return seconds, seconds, seconds

    def getLatency(self) -> tuple[float, float, float]:
        return self._latency("input", "output_complete")

    def getHostIpuLatency(self) -> tuple[float, float, float]:
        return self._latency("input", "input_complete")

    def getComputeLatency(self) -> tuple[float, float, float]:
        return self._latency("input_complete", "output")

    def getIpuHostLatency(self) -> tuple[float, float, float]:
        return self._latency("output", "output_complete")

    # Files

    def save(
        self, filename: PathLike, export_model: bool = True, save_rng_state: bool = True
    ) -> None:
        """Write the hash of the program, for `loadExecutable` to check. No model is stored."""
        stamp = {
            "format": _FORMAT,
            "version": 1,
            "hash": self._compiled().compilation.prepared.hash,
        }
        path = _executable(filename)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, json.dumps(stamp))

    def compileAndExport(
        self, filename: PathLike, *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        self.compile(*args, **kwargs)
        self.save(filename, export_model)

    def loadExecutable(self, filename: PathLike) -> None:
        """The first call compiles again, and checks that it gets the program that was saved."""
        try:
            stamp = json.loads(_executable(filename).read_bytes())
            self._expected_hash = {_FORMAT: stamp["hash"]}[stamp["format"]]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Error(f"Cannot read {filename} as `save` writes it: {error!r}.") from None


_FORMAT = "ipusim.poptorch executable"


def _executable(filename: PathLike) -> Path:
    path = Path(filename)
    return path / "model.poptorch" if path.is_dir() else path


def inferenceModel(
    model: Any, options: Any = None, *, target: str | Target | None = None, overrides: Own = None
) -> PoplarExecutor:
    """`options` may also be an `ipusim.Options`. `overrides` is one to lay over PopTorch's."""
    module = model.model if isinstance(model, PoplarExecutor) else model
    return PoplarExecutor(module, options, None, target, overrides)


def trainingModel(
    model: Any,
    options: Any = None,
    optimizer: Any = None,
    *,
    target: str | Target | None = None,
    overrides: Own = None,
) -> PoplarExecutor:
    """As `inferenceModel`, for a model whose `forward` computes one loss."""
    module = model.model if isinstance(model, PoplarExecutor) else model
    if not isinstance(module, torch.nn.Module):
        raise Error(f"trainingModel takes a torch.nn.Module, not {module!r}.")
    if id(module) in _TRAINERS and _TRAINERS[id(module)].isCompiled():
        raise BadState(
            "Model has already been wrapped in 'poptorch.trainingModel'. Destroy that one."
        )
    if optimizer is None:
        optimizer = optim.SGD([{"params": list(module.parameters())}], lr=0.01)
    kind_of(optimizer, warns=True)
    executor = _TRAINERS[id(module)] = PoplarExecutor(module, options, optimizer, target, overrides)
    return executor


def load(filename: PathLike, edit_opts_fn: Any = None) -> PoplarExecutor:
    raise Error(
        "poptorch.load would unpickle a model, which ipusim never does. Build the model, wrap it, "
        "and call loadExecutable on the result."
    )
