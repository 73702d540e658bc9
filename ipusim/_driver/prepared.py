"""A program after its passes: the one thing that is both run and costed."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ipusim._driver import numerics, tiled
from ipusim._driver.pipeline import passes_for
from ipusim._options import CHECKPOINTS, Options
from ipusim._report import Report, build_report
from ipusim.ir.editing import clone_program
from ipusim.ir.errors import Error, IpusimWarning, OutOfMemoryError, suggest
from ipusim.ir.passes import Checkpoint, PassManager
from ipusim.ir.program import Program
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla.devices import serialised
from ipusim.lowering.xla.execute import Results


class Prepared:
    """Runs the passes at once, on a copy, so that bad input is refused before anything compiles."""

    def __init__(
        self,
        source: Program,
        target: Target,
        options: Options,
        retrace: Callable[[Options], "Prepared"] | None = None,
    ) -> None:
        """`retrace` is for a source that depends on the options, through its micro-batch."""
        self.source, self.target, self.options = source, target, options
        self._retrace = retrace
        self.passes = PassManager(passes_for(options, target), options.verify_passes)
        self.program = self._start()
        self.timings = self.passes.run(self.program)

    def at(self, checkpoint: str) -> Program:
        """The program as it stood at a checkpoint."""
        if checkpoint not in CHECKPOINTS:
            raise Error(f"Unknown checkpoint {checkpoint!r}. {suggest(checkpoint, CHECKPOINTS)}")
        if checkpoint == "final":
            return self.program
        program, passes = self._start(), self.passes.passes
        PassManager(passes[: passes.index(Checkpoint(checkpoint))]).run(program)
        return program

    def text(self, checkpoint: str = "final", format: str = "text") -> str:
        program = self.at(checkpoint)
        if checkpoint == "final":
            program = numerics.emulate(program, self.options, self.target).program
        return str(program)

    @functools.cached_property
    def report(self) -> Report:
        return build_report(self.program, self.target, self.options, lambda o: self.under(o).report)

    def under(self, options: Options) -> "Prepared":
        """The same call under other options."""
        return (
            self._retrace(options) if self._retrace else Prepared(self.source, self.target, options)
        )

    def announce(self) -> None:
        """Tell the user, before the first run, what the passes noted and if it would not fit."""
        for note in self.program.notes:
            warnings.warn(note, IpusimWarning, stacklevel=2)
        policy = self.options.when_out_of_memory
        if policy != "ignore" and not self.report.fits:
            if policy == "raise":
                raise OutOfMemoryError(self.report.overflow_message())
            warnings.warn(self.report.overflow_message(), IpusimWarning, stacklevel=2)

    def run(self, values: Mapping[str, Any]) -> Results:
        """The lowered program, for `jax.jit` to trace."""
        options, target = self.options, self.target
        timed = tiled.with_clock(self.program, options, target)
        return numerics.run(
            timed, options, target, lambda p: tiled.run(p, values, options, target, self.program)
        )

    def _start(self) -> Program:
        program = clone_program(self.source)
        program.replicas = self.options.replicas
        return program


def dispatcher(jitted: Callable[..., Any], options: Options) -> Callable[..., Any]:
    """How to call a jitted function that runs a prepared program: if it can be, directly."""
    uses_devices = options.replicas > 1 or options.execution == "tiled"
    return numerics.guarded(serialised(jitted) if uses_devices else jitted, options)
