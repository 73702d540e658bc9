"""Execution strategies: the stage, the phase and the IPU of each block."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from ipusim.ir.errors import suggest
from ipusim.poptorch._errors import Error, Refused
from ipusim.poptorch._settings import require_type
from ipusim.poptorch.enums import AutoStage, Liveness

__all__ = [
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "SerialPhasedExecution",
    "ShardedExecution",
    "Stage",
]


class Placement(NamedTuple):
    stage: int
    phase: int | None
    ipu: int


class Stage:
    """Blocks that run together on one IPU."""

    def __init__(self, *block_ids: str) -> None:
        for block_id in block_ids:
            require_type(block_id, str, "A block's id")
        self._blocks = block_ids
        self._ipu: int | None = None

    @property
    def blocks(self) -> tuple[str, ...]:
        return self._blocks

    def ipu(self, ipu: int) -> Self:
        """Put the stage on this IPU, whichever its blocks ask for."""
        require_type(ipu, int, "Stage.ipu")
        self._ipu = ipu
        return self


class Phase:
    """Stages that run at the same time. Ids of blocks make a single stage."""

    def __init__(self, *arg: Any) -> None:
        if all(isinstance(each, Stage) for each in arg):
            self.stages: list[Stage] = list(arg)
        elif all(isinstance(each, str) for each in arg):
            self.stages = [Stage(*arg)]
        else:
            raise Refused(f"A Phase takes only Stages or only ids of blocks, not {arg!r}.")

    def stage(self, idx: int) -> Stage:
        return self.stages[idx]

    def ipus(self, *ipus: int) -> None:
        if len(ipus) != len(self.stages):
            raise Refused(
                f"Give one IPU for each of the phase's {len(self.stages)} stages, not {len(ipus)}."
            )
        for stage, ipu in zip(self.stages, ipus, strict=True):
            stage.ipu(ipu)


class Strategy:
    """Stages in order. A subclass says where their blocks go."""

    _mode: str

    def __init__(self, stages: Iterable[Stage]) -> None:
        self._stages = list(stages)
        self._numbers: dict[str, int] = {}
        for number, stage in enumerate(self._stages):
            for block_id in stage.blocks:
                if block_id in self._numbers:
                    raise Refused(f"Block {block_id!r} is listed twice. Give it to one stage.")
                self._numbers[block_id] = number

    def stage(self, block_id: str) -> Stage:
        """The stage that lists this block."""
        if block_id not in self._numbers:
            raise Refused(
                f"The execution strategy lists no block {block_id!r}. "
                f"{suggest(block_id, self._numbers)}"
            )
        return self._stages[self._numbers[block_id]]

    def backendOptions(self) -> dict[str, Any]:
        """The strategy's keys in `Options.toDict()`."""
        raise NotImplementedError

    def _start(self) -> None:
        """Forget the blocks of an earlier compilation."""

    def _place(self, user_id: str, ipu_id: int | None) -> Placement:
        """Where a block goes, given the IPU that it asks for."""
        raise NotImplementedError

    def _without_effect(self) -> list[str]:
        """The setters of liveness and of backward phases that changed a default."""
        return []

    def _listed_ipu(self, user_id: str, ipu_id: int | None) -> int | None:
        of_stage = self.stage(user_id)._ipu
        return ipu_id if of_stage is None else of_stage


class PipelinedExecution(Strategy):
    """Stages work at once, on successive micro-batches.

    Takes nothing, one `AutoStage`, or the stages in order: each a `Stage`, an id or a list of ids.
    """

    _mode = "pipelined"

    def __init__(self, *args: AutoStage | Stage | str | Sequence[str]) -> None:
        self._auto_stage = AutoStage.SameAsIpu
        if len(args) == 1 and isinstance(args[0], AutoStage):
            self._auto_stage, args = args[0], ()
        super().__init__(map(_as_stage, args))
        self._met: dict[str, int] = {}

    def backendOptions(self) -> dict[str, Any]:
        return {"execution_mode": 0}

    def _start(self) -> None:
        self._met = {}

    def _place(self, user_id: str, ipu_id: int | None) -> Placement:
        if self._numbers:
            ipu_id = self._listed_ipu(user_id, ipu_id)
            number = self._numbers[user_id]
        else:
            if user_id not in self._met:
                self._met[user_id] = self._new_number(user_id, ipu_id)
            number = self._met[user_id]
        return Placement(number, None, number if ipu_id is None else ipu_id)

    def _new_number(self, user_id: str, ipu_id: int | None) -> int:
        if self._auto_stage is AutoStage.AutoIncrement:
            return len(self._met) + 1
        if ipu_id is None:
            raise Refused(
                f"Block {user_id!r} has no ipu_id, from which AutoStage.SameAsIpu takes its stage. "
                "Give it one, or use AutoStage.AutoIncrement."
            )
        return ipu_id


class ShardedExecution(PipelinedExecution):
    """The same stages as `PipelinedExecution`, working one after another."""

    _mode = "sharded"

    def backendOptions(self) -> dict[str, Any]:
        return {"execution_mode": 1}


class _PhasedExecution(Strategy):
    _liveness_setter: str

    def __init__(self, *phases: Phase | Stage | str | Sequence[Stage] | Sequence[str]) -> None:
        if not phases:
            raise Refused(f"{type(self).__name__} cannot find phases itself. List at least one.")
        self._phases = [_as_phase(each) for each in phases]
        super().__init__(stage for phase in self._phases for stage in phase.stages)
        self._phase_of_stage = [i for i, phase in enumerate(self._phases) for _ in phase.stages]
        self._tensors_liveness = Liveness.AlwaysLive
        self._separate_backward_phase = False

    def phase(self, phase: int) -> Phase:
        if not isinstance(phase, int) or phase < 0:
            raise Refused(f"Phases are numbered from 0, so there is no phase {phase!r}.")
        return self._phases[phase]

    def useSeparateBackwardPhase(self, use: bool = True) -> Self:
        require_type(use, bool, "useSeparateBackwardPhase")
        self._separate_backward_phase = use
        return self

    def backendOptions(self) -> dict[str, Any]:
        return {
            "execution_mode": 2,
            "separate_backward_phase": self._separate_backward_phase,
            "tensors_liveness": self._tensors_liveness.value,
            "serial_phases_execution": self._mode == "serial_phases",
        }

    def _place(self, user_id: str, ipu_id: int | None) -> Placement:
        ipu = self._listed_ipu(user_id, ipu_id) or 0
        number = self._numbers[user_id]
        return Placement(number, self._phase_of_stage[number], ipu)

    def _without_effect(self) -> list[str]:
        changed = {
            self._liveness_setter: self._tensors_liveness is not Liveness.AlwaysLive,
            "useSeparateBackwardPhase": self._separate_backward_phase,
        }
        return [name for name, is_changed in changed.items() if is_changed]


class SerialPhasedExecution(_PhasedExecution):
    """Phases run one after another on the same IPUs."""

    _mode = "serial_phases"
    _liveness_setter = "setTensorsLiveness"

    def setTensorsLiveness(self, liveness: Liveness) -> Self:
        require_type(liveness, Liveness, "setTensorsLiveness")
        self._tensors_liveness = liveness
        return self


class ParallelPhasedExecution(_PhasedExecution):
    """Phases alternate between the even and the odd IPUs, so one set loads as the other works."""

    _mode = "parallel_phases"
    _liveness_setter = "sendTensorsOffChipAfterFwd"

    def sendTensorsOffChipAfterFwd(self, off_chip: bool = True) -> Self:
        require_type(off_chip, bool, "sendTensorsOffChipAfterFwd")
        self._tensors_liveness = Liveness.OffChipAfterFwd if off_chip else Liveness.AlwaysLive
        return self

    def _place(self, user_id: str, ipu_id: int | None) -> Placement:
        placement = super()._place(user_id, ipu_id)
        if (placement.phase or 0) % 2 != placement.ipu % 2:
            raise Error(
                f"Block {user_id!r} is in phase {placement.phase} and on IPU {placement.ipu}. "
                "ParallelPhasedExecution needs the two to be both even or both odd."
            )
        return placement


def _as_stage(given: Any) -> Stage:
    if isinstance(given, Stage):
        return given
    return Stage(*given) if isinstance(given, list | tuple) else Stage(given)


def _as_phase(given: Any) -> Phase:
    if isinstance(given, Phase):
        return given
    return Phase(*given) if isinstance(given, list | tuple) else Phase(given)
