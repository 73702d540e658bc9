"""A program after its passes: the one thing that is both run and costed."""

import dataclasses
import functools
import uuid
from collections.abc import Callable
from pathlib import Path

import jax

from ipusim._core import cache, limits, progress
from ipusim._core.collector import paused_collector
from ipusim._core.options import CHECKPOINTS, Options
from ipusim._core.passes import (
    costing_passes_for,
    donation_passes_for,
    host_passes_for,
    mesh_passes_for,
    numerics_passes_for,
    passes_for,
)
from ipusim._files import PathLike, write_text
from ipusim._report import Report, build_report
from ipusim._report.fixes import find_fixes
from ipusim._tracing.meshes import uses_mesh
from ipusim.ir.editing import clone_program
from ipusim.ir.errors import Error, suggest
from ipusim.ir.formats.graphviz import to_dot
from ipusim.ir.formats.json_format import to_json
from ipusim.ir.ops.composites import Composite
from ipusim.ir.ops.markers import Accumulate
from ipusim.ir.ops.tile_programs import OnTiles
from ipusim.ir.passes import Checkpoint, Pass, PassManager
from ipusim.ir.ports import Role
from ipusim.ir.program import Program
from ipusim.ir.transforms.simplify.composites import OpenComposites
from ipusim.ir.transforms.training.sums import sum_type
from ipusim.ir.verifier import verify_groups
from ipusim.lowering.tiles.rules.tile_programs import check_tiles
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla.host_passes.halves import half_of

_FORMATS: dict[str, Callable[[Program], str]] = {"text": str, "json": to_json, "dot": to_dot}


class Prepared:
    """What `inspect` returns. Public: `program`, `passes`, `host_passes`, `timings`, `hash`,
    `report`, `at`, `text` and `save`.

    The passes run at once, on a copy, so that bad input is refused before anything compiles.
    """

    @paused_collector()
    @progress.shown("preparing the program")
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
        self._has_mesh = uses_mesh(source)
        self.passes = self._manager(passes_for(options, target, has_mesh=self._has_mesh))
        limits.check_program(source, target, options)
        parts = max(options.ipus_per_replica, len(options.stage_cuts) + 1)
        if options.pipeline and parts > limits.MAX_STAGES:  # a shallow model is cut into fewer
            limits.check_stages(self.at("forward"))
        self.program = self._start()
        self.timings = self.passes.run(self.program)
        limits.check_sizes(self.program, target)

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
            program = _copy_after(
                self._manager(numerics_passes_for(program, self.options, self.target)), program
            )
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
    @progress.shown("planning tiles")
    def report(self) -> Report:
        def report_with(options: Options) -> Report:
            return self.under(options).report

        def build(with_fixes: Callable[[Options], Report] | None = None) -> Report:
            passes = PassManager(costing_passes_for(self.program, self.options))
            costed = _copy_after(passes, self.program)
            return build_report(costed, self.target, self.options, with_fixes)

        if not self.options.cache_dir:
            return build(report_with)
        key = cache.stable_hash(self.program, self.target, self.options, origins=True)
        stored = cache.cached_report(self.options.cache_dir, key, build)
        fixes = functools.partial(find_fixes, self.options, report_with)
        return dataclasses.replace(stored, _find_fixes=fixes)

    def overflow_message(self) -> str:
        """The report's, and the way to narrower accumulators if those were widened."""
        message, options = self.report.overflow_message(), self.options
        sums = (op for op in self.source.ops() if isinstance(op, Accumulate) and not op.dtype)
        is_narrow = any(sum_type(op.output.dtype) != op.output.dtype for op in sums)
        if is_narrow and options.accumulation > 1 and options.accumulator_dtype == "float32":
            message += (
                '\nGradients are summed in float32. Options(accumulator_dtype="float16") halves '
                "their memory."
            )
        return message

    def under(self, options: Options) -> "Prepared":
        """The same call under other options."""
        if self.retrace:
            return self.retrace(options)
        return Prepared(
            self.source, self.target, dataclasses.replace(options, replicas=self.options.replicas)
        )

    @functools.cached_property
    @paused_collector()
    def for_host(self) -> Program:
        """The prepared program with its composite ops opened, and with the outputs that only the
        host's checks read. docs/architecture.md says when that takes a second run of the passes."""
        options = self.options
        composites = [op for op in self.program.ops() if isinstance(op, Composite)]
        needs_own_ops = options.passes or options.floating_point_checks
        is_widened = self.program.replicas > options.replicas
        if (
            is_widened
            or any(map(self._is_check, self.source.output_names))
            or any(op.gradient or needs_own_ops for op in composites)
        ):
            program = self._start(with_checks=True)
            self._manager(passes_for(options, self.target, True, self._has_mesh)).run(program)
            return program
        return _copy_after(self._manager([OpenComposites()] if composites else []), self.program)

    @functools.cached_property
    def as_imported(self) -> Program:
        """The source with its custom derivatives, on a mesh if it needs one to run."""
        if not self._has_mesh:
            return self.source
        return _copy_after(self._manager(mesh_passes_for(self.options, self.target)), self.source)

    @functools.cached_property
    def host_passes(self) -> PassManager:
        """What is done, for XLA's sake alone, to the copy of the program that runs."""
        return self._manager(host_passes_for(self.for_host, self.options, self.target))

    @functools.cached_property
    @paused_collector()
    def runnable(self) -> Program:
        for op in self.program.ops():
            if isinstance(op, OnTiles):
                check_tiles(op, self.target)
        return _copy_after(self.host_passes, self.for_host)

    @functools.cached_property
    @paused_collector()
    def runnable_in_place(self) -> Program:
        """`runnable`, with further variables at the end, which are only scratch memory."""
        return _copy_after(self._manager(donation_passes_for(self.runnable)), self.runnable)

    @functools.cached_property
    @paused_collector()
    def runnable_half(self) -> Program | None:
        """`runnable` for half of the batch, if two such runs at once would be quicker."""
        options, whole = self.options, self.for_host
        is_plain = options.execution == "fused" and jax.default_backend() == "cpu"
        if not is_plain or numerics_passes_for(whole, options, self.target):
            return None
        if half := half_of(whole):
            self._manager(host_passes_for(half, options, self.target)).run(half)
        return half if half and half.ports == self.runnable.ports else None

    def _manager(self, passes: list[Pass]) -> PassManager:
        dump = self._dump if self.options.dump_dir else None
        return PassManager(passes, self.options.verify_passes, dump)

    def _is_check(self, output: str) -> bool:
        return self.source.port(output).role == Role.CHECK

    def _start(self, with_checks: bool = False) -> Program:
        program = clone_program(self.source)
        program.replicas = self.options.replicas
        if not with_checks:
            program.remove_outputs(self._is_check)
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


def _copy_after(manager: PassManager, program: Program) -> Program:
    if manager.passes:
        program = clone_program(program)
        manager.run(program)
    return program
