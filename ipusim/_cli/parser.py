"""The commands and their arguments."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

import ipusim
from ipusim._cli import budgets, commands, flags
from ipusim.ir.errors import Error, suggest

_SOURCE = "an ONNX file, IR as JSON, or FILE.py:FUNCTION giving (loss_fn, optimizer, params, batch)"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        sentence = message if message.endswith((".", "?")) else f"{message}."
        raise Error(f"{sentence} See '{self.prog} --help'.")

    @property
    def flags(self) -> list[str]:
        return [flag for action in self._actions for flag in action.option_strings]


def parse(words: list[str]) -> argparse.Namespace:
    parser, by_name = _parsers()
    if not words:
        words = ["--help"]
    if words[0] not in by_name:
        if words[0].startswith("-"):
            return parser.parse_args(words)
        raise Error(f"Unknown command {words[0]!r}. {suggest(words[0], by_name)}")
    command = by_name[words[0]]
    if words[0] == "exec":
        return command.parse_args(words[1:])
    for word in words[1 : words.index("--") if "--" in words else None]:
        _require_known(word.partition("=")[0], command)
    return command.parse_intermixed_args(words[1:])


def _require_known(word: str, command: _Parser) -> None:
    if word.startswith("--") and word not in command.flags:
        nearest = suggest(word, command.flags).partition("Choose from")[0]
        command.error(f"Unknown option {word}. {nearest}".strip())


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(prog="ipusim", description="Run and cost programs on an emulated IPU.")
    parser.add_argument("--version", action="version", version=f"ipusim {ipusim.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Callable[[argparse.Namespace], int], *usage: str) -> _Parser:
        added = subparsers.add_parser(
            name,
            help=command.__doc__,
            description=command.__doc__,
            usage=" ".join(["%(prog)s", *usage]),
        )
        added.add_argument("--traceback", action="store_true", help="show where an error arose")
        added.set_defaults(name=name, command=command)
        return added

    demo = add("demo", commands.demo, "[options]")
    demo.add_argument("--steps", type=flags.positive_integer, default=150, help="(default: 150)")
    _add_saving(demo)

    run = add("run", commands.run, "MODEL INPUT... -o OUTPUT.npz [options]")
    run.add_argument("source", metavar="MODEL", help="an ONNX file")
    inputs = "FILE.npz with inputs by name, NAME=FILE.npy, or FILE.npy named after its input"
    run.add_argument("inputs", nargs="*", metavar="INPUT", help=inputs)
    run.add_argument("-i", "--input", action="append", default=[], help="the same, as a flag")
    run.add_argument("-o", "--output", metavar="FILE.npz", help="where to save the outputs")

    report = add("report", commands.report, "SOURCE [options]")
    report.add_argument("source", metavar="SOURCE", help=f"{_SOURCE}, or a saved report")
    report.add_argument("--fixes", action="store_true", help="if it does not fit, try what would")
    _add_saving(report)
    budgets.add_flags(report)

    plan = add("plan", commands.plan, "SOURCE [--ipus N] [options]")
    plan.add_argument("source", metavar="SOURCE", help=_SOURCE)
    plan.add_argument("--ipus", type=flags.positive_integer, help="the most IPUs to use")
    plan.add_argument(
        "--trials", type=flags.positive_integer, help="about how many reports to make"
    )
    plan.add_argument("--goal", choices=("throughput", "latency"), help="for inference")
    plan.add_argument("--quiet", action="store_true", help="show no progress")
    _add_saving(plan, "the fastest plan's report (--html adds all the candidates)")

    diff = add("diff", commands.diff, "BEFORE.json AFTER.json [options]")
    diff.add_argument("before", metavar="BEFORE.json")
    diff.add_argument("after", metavar="AFTER.json")
    diff.add_argument("--html", metavar="FILE", help="save both side by side, as one page")
    budgets.add_growth_flags(diff)

    ir = add("ir", commands.ir, "SOURCE [options]")
    ir.add_argument("source", metavar="SOURCE", help=_SOURCE)
    ir.add_argument("--checkpoint", default="final", help="where in the passes (default: final)")
    ir.add_argument("--format", help="text, json or dot (default: by the output's name, or text)")
    ir.add_argument("--passes", action="store_true", help="list the passes and their times instead")
    ir.add_argument("-o", "--output", metavar="FILE", help="write it here instead of printing it")

    targets = add("targets", commands.targets, "[TARGET]")
    targets.add_argument("target", nargs="?", metavar="TARGET", help="print this one as TOML")

    script = add("exec", commands.execute, "[FLAG...] SCRIPT.py [ARGUMENT...]")
    script.add_argument("--target", help="a chip, a pod or a TOML file")
    script.add_argument("--reports", metavar="FOLDER", help="gets a report of each program")
    script.add_argument(
        "--report-only",
        action="store_true",
        help="keep no variable's data, report on the first session, and end the script",
    )
    script.add_argument("script", metavar="SCRIPT.py")
    script.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGUMENT")

    shape = "an ONNX input's shape, as in x=8,128, or a named dimension's size, as in batch=8"
    for command in (run, report, plan, ir):
        command.add_argument(
            "--shape", action="append", default=[], metavar="NAME=SHAPE", help=shape
        )
    for command in (demo, run, report, plan, ir):
        flags.add_options(command)
    return parser, dict(subparsers.choices)


def _add_saving(command: _Parser, what: str = "the report") -> None:
    group = command.add_argument_group(f"saving {what}")
    for format, purpose in commands.FORMATS.items():
        group.add_argument(f"--{format}", metavar="FILE", help=purpose)
