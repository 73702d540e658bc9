"""Takes a model and its options through capture, differentiation and the passes."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch

from ipusim._core import options as core
from ipusim._core.batches import BatchSplit, samples_in
from ipusim._core.limits import check_replicas
from ipusim._core.prepared import Prepared
from ipusim._core.runner import counting_runs
from ipusim._graphcore import strictness
from ipusim._graphcore.locations import Locations
from ipusim._graphcore.session_options import transform_options
from ipusim._tracing.importer import distinguish_names
from ipusim.ir.editing import Emitter
from ipusim.ir.errors import suggest
from ipusim.ir.graph import Tensor
from ipusim.ir.ports import Anchor
from ipusim.ir.transforms.simplify.prune import prune
from ipusim.ir.transforms.training.autodiff import GRADIENT_PREFIX
from ipusim.lowering.tiles.targets import Target
from ipusim.poptorch import _checks, _placement
from ipusim.poptorch._arguments import Call, tensors_in
from ipusim.poptorch._capture import Capture, input_name
from ipusim.poptorch._configuration import session_options
from ipusim.poptorch._errors import Error, Refused
from ipusim.poptorch._training import Training, final_loss
from ipusim.poptorch.enums import MeanReductionStrategy, OutputMode, ReductionType
from ipusim.poptorch.options import Options

_RETURNS = ("final", "every_n", "all", "sum")  # by OutputMode
Own = core.Options | Mapping[str, Any] | None


def _anchor(mode: int, period: int) -> Anchor:
    return Anchor(_RETURNS[mode], period if mode == OutputMode.EveryN else 1)


class Compilation:
    """What `own`, an `ipusim.Options`, sets overrides PopTorch's `options`.

    Attributes:
        anchors: How each output of the program is returned, as the user asked.
        parts: Into how many micro-batches a call's arguments are cut.
    """

    def __init__(
        self, model: Any, call: Call, options: Options, optimizer: Any, target: Target, own: Own
    ) -> None:
        self._options, self._trains = options, optimizer is not None
        self._own = core.own_fields(own)
        self._given = session_options(options)
        self.seed: int | None = self._own.get("seed", options._as_dict().get("random_seed"))
        self._counts = {
            "replicas": options.replication_factor,
            "accumulation": options.Training.gradient_accumulation,
            "device_iterations": options.device_iterations,
        }
        self.split = BatchSplit.of(core.Options(**self._counts | self._own))
        check_replicas(self.split.replicas)
        self.parts = self.split.parts // options.input_group_size
        shapes = [self._micro_shape(n, x) for n, x in enumerate(tensors_in(call.structure))]
        named = [name for name, *_ in options.anchored_tensors.values()]
        watched = [name.removeprefix(GRADIENT_PREFIX) for name in named]
        strategy = options._execution_strategy
        self.capture = capture = Capture(model, call, shapes, strategy, self._trains, watched)
        program = capture.program
        program.samples = samples_in(x.shape for x in tensors_in(call.structure))
        program.main.name = options._as_dict().get("model_name", program.main.name)
        for name in options._Popart.options.get("updatableNamedBuffers", ()):
            if name not in capture.variables:
                raise Error(f"The model has no buffer {name!r}. {suggest(name, capture.variables)}")
        self.anchors: dict[str, Anchor] = {}
        self._keep_writes(model)
        loss = final_loss(capture) if self._trains else None
        self._prune(loss)
        _placement.apply_marks(program, capture.marks)
        locations = Locations(self._given, {})
        chosen = self._choose(locations, optimizer)
        _placement.share_memory(program, options.available_memory_proportion)
        self.training, self.tensors = None, dict(capture.tensors)
        if loss:
            is_automatic = self._given.automaticLossScalingSettings.enabled
            self.training = Training(
                capture, loss, optimizer, chosen, self._mean(optimizer), is_automatic, named
            )
            self.tensors |= self.training.tensors
        self._check_meaning(loss, optimizer)
        self._add_outputs()
        locations.declare(
            program,
            chosen,
            self._own,
            lambda op: any(y.size == 1 or locations.moves_activation(y.size) for y in op.outputs),
        )
        distinguish_names(program.main)

        def retrace(other: core.Options) -> Prepared:
            return Compilation(model, call, options, optimizer, target, vars(other)).prepared

        self.prepared = Prepared(counting_runs(program, chosen), target, chosen, retrace)

    def _micro_shape(self, position: int, x: torch.Tensor) -> tuple[int, ...]:
        name, shape = input_name(position), tuple(x.shape)
        if not x.numel():
            raise Error(f"Zero-sized tensors are unsupported (Got shape {list(shape)}) for {name}.")
        if (length := shape[0] if shape else 1) % self.parts:
            raise Refused(
                f"Invalid batch dimension: {name}, of shape {list(shape)}, has {length} rows. A "
                f"call takes {self.parts} micro-batches: deviceIterations x gradientAccumulation x "
                "replicationFactor. Make it a multiple of that, as poptorch.DataLoader does."
            )
        return (length // self.parts, *shape[1:]) if shape else ()

    def _keep_writes(self, model: Any) -> None:
        """Buffers last between calls. Replicas go on from the first's, or keep their own."""
        capture, program = self.capture, self.capture.program
        norms = (m for m in getattr(model, "modules", tuple)() if hasattr(m, "running_mean"))
        statistics = {id(x) for module in norms for x in module.buffers()}
        for name in filter(capture.variables.__contains__, capture.written):
            program.main.updates[capture.tensors[name]] = capture.written[name]
            variable = capture.variables[name]
            if self.split.replicas == 1 or isinstance(variable, torch.nn.Parameter):
                continue
            if not self._options.broadcast_buffers:
                program.ports[name] = dataclasses.replace(program.port(name), per_replica=True)
            elif id(variable) not in statistics:
                raise Error(
                    f"PopTorch does not support broadcasting buffers, and each replica writes its "
                    f"own {name}. Let them differ with Options.broadcastBuffers(False)."
                )

    def _prune(self, loss: Tensor | None) -> None:
        """A block whose ops are all unused is no stage."""
        capture, graph = self.capture, self.capture.program.main
        needed = *capture.results, *capture.written.values(), *capture.tensors.values(), loss
        graph.outputs = [x for x in needed if isinstance(x, Tensor)]
        prune(graph)
        graph.outputs = []

    def _choose(self, locations: Locations, optimizer: Any) -> core.Options:
        options, capture, own = self._options, self.capture, self._own
        follows_blocks = capture.has_blocks and "ipus_per_replica" not in own
        fields = _placement.place(
            capture.program, options._execution_strategy._mode if follows_blocks else None
        )
        has_phases = fields["execution_phases"] > 1
        fields |= self._counts | transform_options(self._given, self._trains, has_phases)
        fields |= locations.fields(
            {name: x.numel() for name, x in capture.variables.items()}, self._trains, has_phases
        )
        self._check_ipus(fields["ipus_per_replica"] * self.split.replicas)
        if fields["pipeline"]:
            _checks.require_rising_stages(capture.program.main)
            self._check_depth(_placement.stage_count(capture.program))
            if self._trains and "autoRecomputation" not in options._Popart.options:
                fields["recompute"] = "pipeline"
        if capture.overlaps and not fields["io_tiles"]:
            raise Error(
                "No IO tiles allocated, so nothing can overlap. Call TensorLocations.numIOTiles."
            )
        if getattr(optimizer, "accum_type", None) == torch.float16:
            fields["accumulator_dtype"] = "float16"
        fields["overlap_streams"] = capture.overlaps
        fields["seed"] = (self.seed or 0) % 2**32
        return core.Options(**fields | own)

    def _check_meaning(self, loss: Tensor | None, optimizer: Any) -> None:
        trained = self.training.weights if self.training else ()
        _checks.require_whole_writes(self.capture, trained, self.split)
        _checks.warn_of_shared_memory(self.capture, trained)
        # Whoever cuts a step with PopTorch's own options has asked for its rule.
        parts = self.split.parts_of_step
        asked = self._counts["accumulation"] * self._counts["replicas"]
        if loss and self._mean(optimizer) and parts > asked:
            _checks.warn_of_averaged_sum(self.capture, loss, parts)

    def _check_depth(self, stages: int) -> None:
        name, depth, needed = "deviceIterations", self.split.steps, stages
        if self._trains:
            name, depth, needed = (
                "Training.gradientAccumulation",
                self.split.micro_batches,
                2 * stages - 1,
            )
        if depth < needed:
            raise Error(
                f"poptorch.Options().{name} is {depth}, below the number of pipeline stages "
                f"({needed}). Raise it, or use poptorch.ShardedExecution."
            )

    def _check_ipus(self, count: int) -> None:
        if count & (count - 1) and not self._options.auto_round_num_ipus:
            problem = (
                f"Hardware is reserved in powers of two, so {count} IPUs need autoRoundNumIPUs."
            )
            strictness.object_to(problem, Error)

    def _mean(self, optimizer: Any) -> Literal["running", "final"] | None:
        training = self._options.Training
        if training.accumulation_and_replication_reduction_type == ReductionType.Sum:
            return None
        strategy = training.meanAccumulationAndReplicationReductionStrategy
        is_narrow = getattr(optimizer, "accum_type", None) == torch.float16
        return "running" if is_narrow or strategy == MeanReductionStrategy.Running else "final"

    def _add_outputs(self) -> None:
        options, capture = self._options, self.capture
        mode = options.output_mode
        if mode == OutputMode.Default:
            mode = OutputMode.Final if self._trains else OutputMode.All
        usual = mode, options.output_return_period
        self._usual = _anchor(*usual)
        for position, x in enumerate(capture.results):
            if isinstance(x, Tensor):
                self._return(x, f"output/{position}", *usual)
        for name, x in capture.written.items():
            if name not in capture.variables:
                self._return(x, f"written/{name}", OutputMode.All, 1)
        for short, (name, is_usual, *own) in options.anchored_tensors.items():
            if name not in self.tensors:
                raise Error(f"There is no tensor {name!r} to anchor. {suggest(name, self.tensors)}")
            self._return(self.tensors[name], f"anchor/{short}", *(usual if is_usual else own))

    def _return(self, x: Tensor, name: str, mode: int, period: int) -> None:
        anchor = self.anchors[name] = _anchor(mode, period)
        if anchor.returns == "sum" and x.dtype == bool:  # a count, as in PyTorch
            e = Emitter(self.capture.program.main)
            with e.like(e.graph.producers().get(x)):
                x = e.cast(x, np.dtype(np.int32))
        # The period counts micro-batches here, and steps in the IR.
        by_host = anchor.period > 1 and (
            self.split.micro_batches > 1 or self.split.steps % anchor.period
        )
        self.capture.program.add_output(x, name, Anchor("all") if by_host else anchor)

    def repeated(self, x: torch.Tensor) -> torch.Tensor:
        """A constant result, as if each micro-batch had returned it."""
        anchor, slots = self._usual, self.split.steps * self.split.micro_batches
        count = 1 if anchor.returns in ("final", "sum") else slots // anchor.period
        if anchor.returns == "sum" and x.dtype == torch.bool:
            x = x.int()
        copies = [x * slots if anchor.returns == "sum" and slots > 1 else x]
        copies *= count * self.split.replicas
        return torch.cat(list(map(torch.atleast_1d, copies))) if len(copies) > 1 else copies[0]

    def joined(self, name: str, array: np.ndarray) -> np.ndarray:
        """An output's micro-batches, one after another along axis 0."""
        source = self.prepared.source
        shape = source.main.outputs[source.output_names.index(name)].shape
        slots = array.reshape(-1, self.split.replicas, *shape) if array.size else array[None, None]
        if source.anchors[name] != self.anchors[name]:
            slots = slots[self.anchors[name].period - 1 :: self.anchors[name].period]
        count = slots.shape[0] * slots.shape[1]
        return slots.reshape((count * shape[0], *shape[1:]) if shape else (count,) * (count > 1))
