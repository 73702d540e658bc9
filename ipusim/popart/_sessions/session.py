"""`InferenceSession` and `TrainingSession`."""

import copy
import functools
import json
import math
import secrets
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ipusim._core.options import Options
from ipusim._core.runner import RUN_COUNT, Runner
from ipusim._files import PathLike
from ipusim._graphcore.devices import DeviceInfo, DeviceType
from ipusim._graphcore.errors import (
    BadType,
    as_popart_errors,
    popart_exception,
    poplar_application_runtime_error,
)
from ipusim._graphcore.session_options import SessionOptions
from ipusim._operators import protos
from ipusim._operators.errors import node_name
from ipusim._operators.graphcore.effects import ABORTED
from ipusim._operators.values import convert
from ipusim._report import Report
from ipusim._tracing.values import abstract
from ipusim.ir.errors import IpusimWarning, suggest
from ipusim.ir.graph import Shape, Spec
from ipusim.popart import _names
from ipusim.popart._data_flow import DataFlow
from ipusim.popart._files.models import StoredModel, write_bytes
from ipusim.popart._host_io import IStepIO, PyWeightsIO
from ipusim.popart._optimizers import Optimizer
from ipusim.popart._patterns import Patterns
from ipusim.popart._sessions import configuration, drawings, ir_json
from ipusim.popart._sessions.instances import Instance
from ipusim.popart._sessions.ir_json import IrSerializationFormat
from ipusim.popart._sessions.model import Model
from ipusim.popart._sessions.preparation import prepare
from ipusim.popart._sessions.weights import HostWeights
from ipusim.popart._tensor_info import InputShapeInfo, TensorInfo

_FORWARD_ONLY = "implicitPipeliningFwdOnly"


class Session:
    """The constructor builds and transforms the IR, so errors in the model surface there.

    What its `options`, an `ipusim.Options`, sets overrides the `SessionOptions`.
    """

    _drops_in_inference = False

    def __init__(
        self,
        source: Any,
        flow: DataFlow,
        device: DeviceInfo,
        shapes: InputShapeInfo | None,
        patterns: Patterns | None,
        options: SessionOptions | None,
        objective: tuple[str, Optimizer] | None = None,
        own: Options | Mapping[str, Any] | None = None,
    ) -> None:
        _require(flow, DataFlow, "dataFlow")
        _require(device, DeviceInfo, "deviceInfo")
        self.dataFlow, self._device = copy.copy(flow), device
        self._given = given = _require(
            options or SessionOptions(), SessionOptions, "userOptions"
        )._snapshot()
        self.replicationFactor = given._local_replicas()
        self.accumulationFactor = given.getAccumulationFactor()
        configuration.check_factors(given, device, bool(objective))
        self._instance = Instance(given)
        if not objective and not flow.nAnchors():
            raise popart_exception(
                "An inference session needs an anchor. Name one in its DataFlow."
            )
        self._constant_weights = bool(given.constantWeights) and not objective
        with as_popart_errors():
            self._model = Model(source, shapes or InputShapeInfo(), self._instance.total)
            patterns = _require(patterns or Patterns(), Patterns, "patterns")
            self._prepared, self._specs, self._draws, self._training = prepare(
                self._model, flow, device, patterns, given, objective, own, self._drops_in_inference
            )
            drawings.draw(self._prepared, given)
            self._runner = Runner(self._prepared)
            self._host = HostWeights(self._model, self._training, self._runner)
        self._layouts = {
            id: (int(np.prod(self._leading_axes(id))), self._specs[id].shape)
            for id in flow.anchors()
        }
        self._streams, self._unread = _streams_read(self._runner)
        chosen = self._prepared.options
        self._rounds = chosen.stochastic_rounding
        self._seed = secrets.randbits(63) if self._draws and own is None else chosen.seed
        if not self._instance.is_alone:
            high, low = self._instance.from_root(np.array(divmod(self._seed, 2**32), np.uint32))
            self._seed = int(high) * 2**32 + int(low)
        self._is_prepared = self._has_run = False
        self._has_weights = not objective or not self._model.weights

    # Running

    def prepareDevice(self, loadEngine: bool = True) -> None:
        """Compile. On a device that stands for hardware, a model that would not fit is refused."""
        if self._is_prepared:
            return
        chosen, device = self._prepared.options, self._device
        needed = self.replicationFactor * chosen.ipus_per_replica
        if needed > device.numIpus and device.type is not DeviceType.Cpu:
            raise popart_exception(
                f"The virtual graphs and the options need {needed} IPUs, but the device has "
                f"{device.numIpus}. Ask for a larger one."
            )
        with as_popart_errors():
            self._runner.announce()
            if self._device.type is not DeviceType.OfflineIpu:
                first = self._training.initial if self._training else {}
                for name in sorted(first.keys() - self._host.arrays.keys()):
                    self._runner.write(name, first[name])
                self._upload()
                shapes = {id: abstract(spec) for id, spec in self._streams.items()}
                self._runner.compile(shapes | self._rounding_seed())
                if loadEngine:
                    self._device.attach()
        self._is_prepared = True

    def loadEngineAndConnectStreams(self) -> None:
        self._require_device("loadEngineAndConnectStreams")
        self._device.attach()

    def initAnchorArrays(self) -> dict[str, np.ndarray]:
        return {
            id: np.zeros(
                (*(n for n in self._leading_axes(id) if n > 1), *shape), self._specs[id].dtype
            )
            for id, (_, shape) in self._layouts.items()
        }

    def run(
        self, *given: Any, stepio: Any = None, debugName: str = "", programHandle: str | None = None
    ) -> None:
        """Make `batchesPerStep` steps, and fill the anchors.

        It takes `(stepio, debugName)`, after the name of a program if that is not the main one.
        """
        if given and isinstance(given[0], str):
            programHandle, given = given[0], given[1:]
        stepio = _require(given[0] if given else stepio, IStepIO, "stepio")
        self._require_device("run")
        if not self._has_weights:
            raise popart_exception(
                "Must call weightsFromHost before run: the session trains weights."
            )
        self._device.attach()
        if programHandle is None:
            self._run(stepio)
        else:
            self._run_program(programHandle, stepio)

    def _run_program(self, name: str, stepio: IStepIO) -> None:
        raise popart_exception(
            f"The session has no program {name!r}. A training session has {_FORWARD_ONLY!r} if "
            "createImplicitPipeliningFwdOnlyProgram is set."
        )

    def _run(self, stepio: IStepIO) -> None:
        is_synthetic = self._prepared.options.synthetic_data != "off"
        stepio._check(self._specs, {} if is_synthetic else self._layouts)
        with as_popart_errors():
            streams = self._rounding_seed()
            random = np.random.default_rng(self._seed) if self._draws or self._rounds else None
            for id, spec in self._streams.items():
                if random and id == _names.RANDOM_SEED:
                    streams[id] = random.integers(2**32, size=spec.shape, dtype=np.uint32)
                elif is_synthetic or id in self._unread:
                    streams[id] = np.zeros(*spec)
                else:
                    shape = self._specs[id].shape
                    count = math.prod(spec.shape[: len(spec.shape) - len(shape)])
                    array = self._read(stepio, id, count, shape)
                    streams[id] = convert(array, spec.dtype, f"The input {id!r}").reshape(
                        spec.shape
                    )
            if random:
                self._seed = int(random.integers(2**63))
            try:
                results = {name: np.asarray(x) for name, x in self._runner.run(streams).items()}
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if ABORTED not in str(error):
                    raise
                raise poplar_application_runtime_error(f"Stopped: {ABORTED}.") from None
        self._has_run = True
        for id, (count, shape) in self._layouts.items():
            if not is_synthetic or stepio._takes(id):
                name, replicas = _names.OUTPUT + id, self.replicationFactor
                every = results[name].reshape(
                    self._runner.slots(name), self._instance.total, *shape
                )
                rows = self._instance.own(every)
                period = (
                    self.dataFlow.art(id)._anchor().period if self.accumulationFactor > 1 else 1
                )
                # What is made once a step stands for each of the step's micro-batches.
                repeats = count * period // (len(rows) * replicas)
                rows = np.repeat(rows, repeats, 0) if repeats > 1 else rows
                stepio._write(id, rows[period - 1 :: period].reshape(count, *shape))

    def _read(self, stepio: IStepIO, id: str, count: int, shape: Shape) -> np.ndarray:
        instance = self._instance
        if instance.is_alone or not self._prepared.source.port(id).per_replica:
            return stepio._read(id, (count, shape))
        rows = stepio._read(id, (count // instance.total * instance.local, shape))
        return instance.among_all(np.reshape(rows, (-1, *shape)))

    def _upload(self) -> None:
        """All replicas share one copy of a weight, so instances send that of the first."""
        self._host.upload(self._instance.from_root(self._host.arrays))

    def _rounding_seed(self) -> dict[str, Any]:
        return {RUN_COUNT: np.array(divmod(self._seed, 2**32), np.uint32)} if self._rounds else {}

    def _leading_axes(self, id: str) -> tuple[int, ...]:
        anchor = self.dataFlow.art(id)._anchor()
        if anchor.returns in ("final", "sum"):
            return (self.replicationFactor,)
        steps = self.dataFlow.batchesPerStep() // anchor.period
        return steps, self.accumulationFactor, self.replicationFactor

    def _require_device(self, method: str) -> None:
        if self._device.type is DeviceType.OfflineIpu:
            raise popart_exception(
                f"Offline IPU device is not configured for execution, which {method} needs."
            )
        if not self._is_prepared:
            raise popart_exception(f"Must call prepareDevice before {method}.")

    def setRandomSeed(self, seedValue: int) -> None:
        if not self._draws and not self._rounds:
            warnings.warn(
                "The model draws no random numbers, so the seed has no effect.",
                IpusimWarning,
                stacklevel=2,
            )
            return
        self._require_device("setRandomSeed")
        self._seed = int(seedValue) % 2**64

    def getRandomSeed(self) -> int:
        """The seed from which the next run draws."""
        self._require_device("getRandomSeed")
        return self._seed

    def getRNGState(self) -> list[int]:
        return list(divmod(self.getRandomSeed(), 2**32))

    def setRNGState(self, rngValue: list[int]) -> None:
        if len(rngValue) != 2:
            raise popart_exception("setRNGState takes the two numbers that getRNGState gave.")
        self.setRandomSeed(rngValue[0] * 2**32 + rngValue[1])

    # Weights

    def weightsFromHost(self) -> None:
        self._require_device("weightsFromHost")
        with as_popart_errors():
            self._upload()
        self._has_weights = True

    def weightsToHost(self) -> None:
        self._require_device("weightsToHost")
        self._host.arrays = self._host.downloaded()

    def readWeights(self, io: PyWeightsIO) -> None:
        """Fill arrays from the host's copy, which `weightsToHost` brings up to date."""
        self._host.read_into(_require(io, PyWeightsIO, "io")._arrays)

    def writeWeights(self, io: PyWeightsIO) -> None:
        """Change the host's copy, which `weightsFromHost` then sends."""
        self._require_variable_weights("writeWeights")
        self._host.write(_require(io, PyWeightsIO, "io")._arrays)

    def resetHostWeights(
        self,
        modelProtoOrFilename: Any,
        ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False,
    ) -> None:
        self._require_variable_weights("resetHostWeights")
        arrays = StoredModel(modelProtoOrFilename).arrays
        # A file may hold the optimizer's state for literals, which are not trained.
        unused = {p + id for p in _names.OPTIMIZER_STATE for id in self._model.literals}
        arrays = {id: x for id, x in arrays.items() if id not in unused}
        if ignoreWeightsInModelWithoutCorrespondingHostWeight:
            arrays = {id: x for id, x in arrays.items() if id in self._host.arrays}
        for id, held in self._host.as_stored().items():
            if id in arrays and (new := Spec(arrays[id].shape, arrays[id].dtype)) != (
                held.shape,
                held.dtype,
            ):
                raise popart_exception(
                    f"Cannot reset {id!r}, which is {Spec(held.shape, held.dtype)}, to {new}."
                )
        self._host.write(arrays)

    def modelToHost(self, filename: PathLike) -> None:
        """Save the model with the device's weights and optimizer state."""
        if (
            self._has_weights
            and self._is_prepared
            and self._device.type is not DeviceType.OfflineIpu
        ):
            self.weightsToHost()
        self._model.file.save(filename, self._saved_arrays())

    def updateExternallySavedTensorLocations(
        self, fromLocation: PathLike, toLocation: PathLike
    ) -> None:
        """Copy a file of external tensors, and have `modelToHost` write the copy from now on."""
        self._model.file.move(fromLocation, toLocation)

    def _saved_arrays(self) -> dict[str, np.ndarray]:
        left_out = [_names.ACCUMULATOR]  # it is empty between steps
        if self._given.disableOptimizerStateTensorStreams:
            left_out += [_names.STEP, *(_names.SLOTS[f"accl{n}"] for n in (1, 2, 3))]
            if self._given.disableGradAccumulationTensorStreams:  # SGD's one tensor is both
                left_out.append(_names.SLOTS["accl"])
        stored = self._host.as_stored()
        return {id: x for id, x in stored.items() if not id.startswith(tuple(left_out))}

    def _require_variable_weights(self, method: str) -> None:
        if self._constant_weights:
            raise popart_exception(f"Cannot call {method} when constantWeights is set")

    # Looking inside

    def hasInfo(self, id: str) -> bool:
        return id in self._specs or id in self._host.arrays

    def getInfo(self, id: str) -> TensorInfo:
        if not self.hasInfo(id):
            raise popart_exception(f"The session has no tensor {id!r}. {suggest(id, self._specs)}")
        is_state = id in self._host.arrays and id not in self._model.weights
        spec = self._host.as_stored()[id] if is_state else self._specs[id]
        return TensorInfo(spec.dtype, spec.shape)

    def getAllTensorIds(self) -> set[str]:
        return {*self._specs, *self._host.arrays}

    getTensorIds = getAllTensorIds

    def report(self) -> Report:
        """Whether one run would fit, and how fast it would be: ipusim's prediction."""
        with as_popart_errors():
            return self._prepared.report

    def ir(self) -> str:
        """The prepared graph, as text."""
        return self._prepared.text()

    def getSummaryReport(self, resetProfile: bool = True) -> str:
        return str(self.report())

    def getReport(self) -> Report:
        return self.report()

    def getCycleCount(self, id: str = "") -> int:
        """The modelled cycles of one run."""
        if not self._given.instrumentWithHardwareCycleCounter:
            raise popart_exception(
                "getCycleCount needs the option instrumentWithHardwareCycleCounter."
            )
        if not self._has_run:
            raise popart_exception("Must call run before getCycleCount.")
        return int(self.report().cycles)

    def getSerializedGraph(self) -> bytes:
        return self._prepared.text(format="json").encode()

    def _serializeIr(self, format: IrSerializationFormat = IrSerializationFormat.JSON) -> str:
        graph = self._model.proto.graph
        op_types = {node_name(node): node.op_type for node in protos.all_nodes(graph.node)}
        explicit = self._given.enableExplicitMainLoops
        return ir_json.serialize(
            self._prepared.program, graph.name or "maingraph", op_types, explicit
        )

    def compileAndExport(self, filename: PathLike) -> None:
        """Write the hash of the prepared program. XLA's executable itself is not stored."""
        path = _executable(filename)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, json.dumps(self._stamp()).encode())

    saveExecutable = compileAndExport

    def loadExecutable(self, filename: PathLike) -> None:
        """Check that a file was exported from a session like this one. It is compiled again."""
        try:
            with open(_executable(filename), "rb") as file:
                stored = json.load(file)
        except (OSError, ValueError) as error:
            raise popart_exception(
                f"Cannot read {filename} as compileAndExport wrote it: {error}"
            ) from None
        if stored != self._stamp():
            raise popart_exception(
                f"{filename} was exported from another model, options or version."
            )

    def _stamp(self) -> dict[str, Any]:
        return {"format": "ipusim.popart executable", "version": 1, "hash": self._prepared.hash}


class InferenceSession(Session):
    def __init__(
        self,
        fnModel: Any,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
        *,
        options: Options | Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name
        super().__init__(
            fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions, None, options
        )


class _ForwardOnly(Session):
    """The forward pass of a training session, with the anchors that lie in it."""

    _drops_in_inference = True

    def __init__(self, whole: Session, patterns: Patterns | None, own: Any) -> None:
        given = whole._given._snapshot()
        given.enableGradientAccumulation, given.accumulationFactor = False, 1
        given.createImplicitPipeliningFwdOnlyProgram = given.constantWeights = False
        given.automaticLossScalingSettings.enabled = False
        given.dotChecks = set()
        model, flow, shapes = whole._model, whole.dataFlow, InputShapeInfo()
        for id, spec in model.streams.items():
            shapes.add(id, TensorInfo(spec.dtype, spec.shape))
        made = (id for node in model.proto.graph.node for id in node.output)
        forward = {*model.streams, *model.weights, *made}
        flow = DataFlow(
            flow.batchesPerStep() * whole.accumulationFactor,
            {id: flow.art(id) for id in flow.anchors() if id in forward},
        )
        super().__init__(
            model.file.whole(), flow, whole._device, shapes, patterns, given, None, own
        )
        self._specs = whole._specs  # the user's arrays may be for the other anchors too
        self.prepareDevice()


class TrainingSession(Session):
    def __init__(
        self,
        fnModel: Any,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
        *,
        options: Options | Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name
        objective = _require(loss, str, "loss"), _require(optimizer, Optimizer, "optimizer")
        super().__init__(
            fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions, objective, options
        )
        self._make_forward_only = functools.partial(_ForwardOnly, patterns=patterns, own=options)
        self._forward_only: _ForwardOnly | None = None

    def _run_program(self, name: str, stepio: IStepIO) -> None:
        if name != _FORWARD_ONLY or not self._given.createImplicitPipeliningFwdOnlyProgram:
            return super()._run_program(name, stepio)
        forward = self._forward_only = self._forward_only or self._make_forward_only(self)
        for id in self._model.weights.keys() & forward._runner.variables.keys():
            forward._runner.write(id, self._runner.read(id))
        forward._seed = self._seed
        forward._run(stepio)
        self._seed = forward._seed
        return None

    def broadcastWeights(self, rootRank: int = 0) -> None:
        """Give the replicas of every instance the weights that the root has on its host."""
        self._host.write(self._instance.from_root(self._host.arrays, rootRank))
        if self._is_prepared and not self._instance.is_alone:
            self.weightsFromHost()

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        """Change the hyper-parameters that are not constant. The optimizer's state is kept."""
        assert self._training
        with as_popart_errors():
            values = self._training.hyper_parameters(_require(optimizer, Optimizer, "optimizer"))
        self._training.initial |= values
        for name, value in values.items():
            self._runner.write(name, value)


def _executable(filename: PathLike) -> Path:
    path = Path(filename).expanduser()
    return path / "executable.popef" if path.is_dir() else path


def _streams_read(runner: Runner) -> tuple[dict[str, Spec], set[str]]:
    """The streams that the prepared program takes, and those of them that it never looks at."""
    program = runner.prepared.for_host
    taken = {x.name for x in program.main.inputs} | {each.name for each in program.buffers()}
    reads = program.main.reads()
    unread = {x.name for x in program.main.inputs if not reads[x]}
    return {id: spec for id, spec in runner.streams.items() if id in taken}, unread


def _require(value: Any, kind: type, name: str) -> Any:
    if not isinstance(value, kind):
        raise BadType(f"{name} takes a {kind.__name__}, not {value!r}.")
    return value
