"""What each command does. Those that need JAX import it themselves, so the others start at once."""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ipusim._cli import arrays, budgets, flags
from ipusim._core.options import Options
from ipusim._files import write_text
from ipusim._report import Report, text
from ipusim._report.compare import compare
from ipusim._report.pages import comparison
from ipusim._report.units import format_bytes, format_table, printable
from ipusim.ir.errors import Error
from ipusim.ir.formats import json_format
from ipusim.lowering.tiles.targets import CHIPS, SYSTEMS, Target, target

FORMATS = {
    "json": "everything, for 'ipusim diff' and your own scripts",
    "html": "the profile, as one self-contained page",
    "csv": "cycles by op and source line",
    "trace": "a trace that Perfetto opens",
}
_MISSED = 1


def demo(arguments: argparse.Namespace) -> int:
    """Train a small transformer on the emulator, and show its report."""
    machine, options = _setting(arguments)
    from ipusim._cli.demo import train

    made = train(arguments.steps, machine, options)
    print(f"\n{made}")
    _save(made, arguments)
    return 0


def run(arguments: argparse.Namespace) -> int:
    """Run an ONNX model on arrays from .npy and .npz files."""
    machine, options = _setting(arguments)
    if arguments.output and not arguments.output.lower().endswith(".npz"):
        raise Error(f"Outputs are saved by name in a .npz file, so not in {arguments.output}.")
    from ipusim._cli.sources import load_model

    model = load_model(arguments.source, flags.parse_shapes(arguments.shape), machine, options)
    inputs = arrays.read_inputs(arguments.inputs + arguments.input, model.input_names)
    outputs = dict(arrays.flatten(model.run(inputs)))
    if arguments.output:
        arrays.write_outputs(arguments.output, outputs)
    for name, array in outputs.items():
        print(printable(f"{name}: {array.dtype}{list(array.shape)}"))
    print(f"Saved {arguments.output}" if arguments.output else "Add -o FILE.npz to save these.")
    return 0


def report(arguments: argparse.Namespace) -> int:
    """Say whether a program fits and how fast it would be."""
    machine, options = _setting(arguments)
    if arguments.source.lower().endswith(".json") and not _is_saved_ir(arguments.source):
        if arguments.target or arguments.shape or flags.given_options(arguments):
            raise Error("A saved report keeps its target, shapes and options. Give the model.")
        made = Report.load(arguments.source)
    else:
        from ipusim._cli.sources import prepare

        made = prepare(
            arguments.source, flags.parse_shapes(arguments.shape), machine, options
        ).report
    print(made)
    if not made.fits:
        hint = "Add --fixes to see which options would help."
        print(f"\n{text.fixes(made) if arguments.fixes else hint}")
    _save(made, arguments)
    return _judge(budgets.missed(made, arguments))


def plan(arguments: argparse.Namespace) -> int:
    """Search for the options that fit and run fastest. Options that you give are kept."""
    machine, options = _setting(arguments)
    if arguments.source.lower().endswith(".json"):
        raise Error("A plan splits the batch in many ways, and saved IR has one. Give the model.")
    from ipusim import _plan
    from ipusim._cli import sources

    shapes = flags.parse_shapes(arguments.shape)
    settings = {"target": machine, "ipus": arguments.ipus, "trials": arguments.trials}
    settings["progress"] = not arguments.quiet
    settings["options"] = {name: getattr(options, name) for name in flags.given_options(arguments)}
    settings |= {"goal": arguments.goal} if arguments.goal else {}
    loaded = sources.is_python(arguments.source) and sources.load_python(arguments.source, shapes)
    if arguments.goal and loaded and not isinstance(loaded, sources.Inference):
        raise Error("--goal is for inference. A training step is planned to be the shortest.")

    def prepare(chosen: Options, target: Target = machine) -> Any:
        return sources.prepare(arguments.source, shapes, target, chosen)

    try:
        if isinstance(loaded, sources.Inference):
            plans = _plan.plan_inference(loaded.fun, *loaded.args, **loaded.keywords, **settings)
        elif loaded:
            plans = _plan.plan(*loaded, **settings)
        else:
            plans = _plan.plan_prepared(prepare, **settings)
    except _plan.NoPlanError as error:
        print(f"ipusim: {error}", file=sys.stderr)
        return _MISSED
    print(plans.table(flags.as_flags))
    print(f"\n{plans[0].report}")
    _save(plans[0].report, arguments, lambda: plans.to_html(flags.as_flags))
    return 0


def diff(arguments: argparse.Namespace) -> int:
    """Compare two reports that were saved as JSON."""
    _require_writable(arguments)
    before, after = Report.load(arguments.before), Report.load(arguments.after)
    print(compare(before, after))
    if arguments.html:
        write_text(arguments.html, comparison.render(before, after))
        print(f"Saved {arguments.html}")
    return _judge(budgets.grown(before, after, arguments))


def ir(arguments: argparse.Namespace) -> int:
    """Print the graph that is run and costed."""
    machine, options = _setting(arguments)
    from ipusim._cli.sources import prepare

    prepared = prepare(arguments.source, flags.parse_shapes(arguments.shape), machine, options)
    ending = Path(arguments.output or "").suffix.lower().lstrip(".")
    format = arguments.format or (ending if ending in ("json", "dot") else "text")
    if arguments.passes:
        rows = [
            (f"{seconds * 1e3:,.1f} ms", repr(step))
            for step, (_, seconds) in zip(prepared.passes.passes, prepared.timings, strict=False)
        ]
        listing = "\n".join(format_table([("wall time", "pass"), *rows], "><"))
    else:
        listing = prepared.text(arguments.checkpoint, format)
    if arguments.output:
        write_text(arguments.output, listing + "\n")
    else:
        print(listing)
    return 0


def targets(arguments: argparse.Namespace) -> int:
    """List the machines that can be modelled, or print one as the start of your own."""
    if arguments.target:
        for name, value in dataclasses.asdict(target(arguments.target)).items():
            if value is not None:
                print(f"{name} = {json.dumps(value, ensure_ascii=False)}")
        return 0
    rows = [("chip", "tiles", "memory a tile", "clock", "peak float16")]
    for name, chip in CHIPS.items():
        speeds = f"{chip.clock_hz / 1e9:g} GHz", f"{chip.peak_flops() / 1e12:.0f} TFLOP/s"
        rows.append((name, f"{chip.tiles:,}", format_bytes(chip.bytes_per_tile), *speeds))
    print("\n".join(format_table(rows, "<>>>>")))
    print("\nA chip gives as many IPUs as the options ask for. These systems have a fixed number:")
    for is_bow in (False, True):
        print("  " + ", ".join(name for name in SYSTEMS if name.startswith("bow") == is_bow))
    print("For your own hardware, edit the output of: ipusim targets gc200 > mine.toml")
    return 0


def execute(arguments: argparse.Namespace) -> int:
    """Run a JAX, PopXL or PopART script unchanged, and list its programs."""
    from ipusim._cli import scripts

    a = arguments
    scripts.run(a.script, a.arguments, a.target, a.reports, a.report_only)
    return 0


def _setting(arguments: argparse.Namespace) -> tuple[Target, Options]:
    """The target and the options. Whatever can be refused before the work starts is."""
    _require_writable(arguments)
    return target(arguments.target or "gc200"), Options(**flags.given_options(arguments))


def _require_writable(arguments: argparse.Namespace) -> None:
    read = (getattr(arguments, name, None) for name in ("source", "before", "after"))
    taken = {os.path.realpath(Path(path).expanduser()) for path in read if path}
    for path in filter(None, (getattr(arguments, name, None) for name in ("output", *FORMATS))):
        resolved = os.path.realpath(Path(path).expanduser())
        if resolved in taken:
            raise Error(f"Cannot write {path}: this command reads it, or writes it already.")
        if not os.path.isdir(os.path.dirname(resolved)):
            raise Error(f"Cannot write {path}: its folder does not exist.")
        taken.add(resolved)


def _is_saved_ir(path: str) -> bool:
    try:
        return json.loads(Path(path).expanduser().read_bytes())["format"] == json_format.FORMAT
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False  # loading it as a report says what is wrong


def _save(
    made: Report, arguments: argparse.Namespace, page: Callable[[], str] | None = None
) -> None:
    for format in FORMATS:
        if path := getattr(arguments, format):
            if format == "html" and page:
                write_text(path, page())
            else:
                made.save(path, format)  # type: ignore[arg-type]
            print(f"Saved {path}")


def _judge(missed: Iterable[str]) -> int:
    problems = list(missed)
    sys.stdout.flush()
    for problem in problems:
        print(f"ipusim: over budget: {problem}", file=sys.stderr)
    return _MISSED if problems else 0
