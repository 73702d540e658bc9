"""A program after its passes: the one thing that is both run and costed."""

import dataclasses
import functools
import uuid
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ipusim._core import cache, limits, numerics, pod, tiled
from ipusim._core.collector import paused_collector
from ipusim._core.passes import passes_for
from ipusim._files import PathLike, write_text
from ipusim._core.options import CHECKPOINTS, Options
from ipusim._report import Report, build_report
from ipusim._report.fixes import find_fixes
from ipusim.ir.editing import clone_program
from ipusim.ir.errors import Error, IpusimWarning, OutOfMemoryError, suggest
from ipusim.ir.formats.graphviz import to_dot
from ipusim.ir.formats.json_format import to_json
from ipusim.ir.passes import Checkpoint, PassManager
from ipusim.ir.program import Program
from ipusim.ir.verifier import verify_groups
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla.devices import serialised
from ipusim.lowering.xla.execute import Results

_FORMATS: dict[str, Callable[[Program], str]] = {"text": str, "json": to_json, "dot": to_dot}


class Prepared:
    """What `inspect` returns. Public: `program`, `passes`, `timings`, `hash`, `report`, `at`,
    `text` and `save`.

    The passes run at once, on a copy, so that bad input is refused before anything compiles.
    """

    @paused_collector()
    def __init__(
        self,
        source: Program,
        target: Target,
        options: Options,
        retrace: Callable[[Options], "Prepared"] | None = None,
    ) -> None:
        """`retrace` is for a source that depends on the options, through its micro-batch."""
        self.source, self.target, self.options = source, target, options
        self.retrace = retrace
        limits.check_nesting(source)
        dump = self._dump if options.dump_dir else None
        self.passes = PassManager(passes_for(options, target), options.verify_passes, dump)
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
        """The IR at a checkpoint, as "text", "json" or "dot"."""
        if format not in _FORMATS:
            raise Error(f"Unknown format {format!r}. {suggest(format, _FORMATS)}")
        program = self.at(checkpoint)
        if checkpoint == "final" and format == "text":
            program = numerics.emulate(program, self.options, self.target).program
        return _FORMATS[format](program)

    def save(self, path: PathLike, checkpoint: str = "final") -> None:
        """Write the IR: as JSON to a .json file, as Graphviz to a .dot file, or else as text."""
        suffix = Path(path).suffix.lower().lstrip(".")
        write_text(path, self.text(checkpoint, suffix if suffix in _FORMATS else "text"))

    @functools.cached_property
    def hash(self) -> str:
        """Of the prepared graph, the options, the target and the versions of ipusim and JAX."""
        return cache.stable_hash(self.program, self.target, self.options)

    @functools.cached_property
    @paused_collector()
    def report(self) -> Report:
        setting = self.program, self.target, self.options

        def report_with(options: Options) -> Report:
            return self.under(options).report

        if not self.options.cache_dir:
            return build_report(*setting, report_with)
        key = cache.stable_hash(*setting, origins=True)
        stored = cache.cached_report(self.options.cache_dir, key, lambda: build_report(*setting))
        fixes = functools.partial(find_fixes, self.options, report_with)
        return dataclasses.replace(stored, _find_fixes=fixes)

    def under(self, options: Options) -> "Prepared":
        """The same call under other options."""
        if self.retrace:
            return self.retrace(options)
        return Prepared(
            self.source, self.target, dataclasses.replace(options, replicas=self.options.replicas)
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
        limits.check_allocations(self.program)
        timed = pod.for_xla(tiled.with_clock(self.program, options, target), options)
        return numerics.run(
            timed, options, target, lambda p: tiled.run(p, values, options, target, self.program)
        )

    def _start(self) -> Program:
        program = clone_program(self.source)
        program.replicas = self.options.replicas
        verify_groups(program)
        return program

    def _dump(self, program: Program) -> str:
        assert self.options.dump_dir is not None
        stem = cache.make_folder(self.options.dump_dir) / f"failed-{uuid.uuid4().hex[:8]}"
        for format, write in _FORMATS.items():
            write_text(
                stem.with_suffix(".txt" if format == "text" else f".{format}"), write(program)
            )
        return f"The IR at that point is in {stem}.txt, .json and .dot."


def dispatcher(
    jitted: Callable[..., Any], options: Options, mapped: bool = False
) -> Callable[..., Any]:
    """How to call a jitted function that runs a prepared program."""
    uses_devices = mapped or options.replicas > 1 or options.execution == "tiled"
    return numerics.guarded(serialised(jitted) if uses_devices else jitted, options)
