"""`ipusim exec`: someone's script, on the emulator."""

import os
import sys
import traceback
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import ipusim
from ipusim._cli.sources import as_script
from ipusim._core import runs
from ipusim._report import Report
from ipusim._report.units import format_bytes, format_seconds, format_table
from ipusim._tracing.scopes import is_library
from ipusim.ir.errors import Error

_ADDONS = "graphcore/popxl-addons with `pip install --no-deps`, and then 'ipusim[addons]'"
# What to install for the modules that Graphcore's programs import, where it has another name.
_PACKAGES = {
    "PIL": "pillow",
    "examples_utils": "graphcore/examples-utils",
    "git": "'ipusim[addons]'",
    "more_itertools": "'ipusim[addons]'",
    "popxl_addons": _ADDONS,
    "simple_parsing": "simple-parsing==0.0.19.post1",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}


def run(
    script: str, arguments: Sequence[str], target: str | None, folder: str | None, stops: bool
) -> None:
    """With `stops`, the first program is reported on in full, and never run."""
    with as_script(script, arguments) as path:
        if target:
            ipusim.target(target)
            os.environ["IPUSIM_TARGET"] = (
                os.path.abspath(target) if os.path.isfile(target) else target
            )
        if folder:
            os.environ["IPUSIM_REPORTS"] = os.path.abspath(folder)
        jax.config.update("jax_platforms", "ipu")
        ipusim.compat.install()
        emulation = runs.start()
        emulation.is_read, emulation.is_report_only = True, stops
        is_asked = target or folder or stops  # or else standard output is the script's alone
        sys.addaudithook(_follow_variables)
        try:
            _run_as_main(os.path.abspath(path))
        except runs.Reported:
            print(emulation.reports[0])
        finally:
            if emulation.reports:
                print(_table(emulation.reports), file=sys.stdout if is_asked else sys.stderr)
            elif is_asked:
                print("ipusim: the script compiled no program for an IPU.", file=sys.stderr)


def _follow_variables(event: str, details: tuple[Any, ...]) -> None:
    """A script sets variables such as JAX_ENABLE_X64 before it imports JAX, which is past here."""
    if event == "os.putenv":
        variable, text = map(os.fsdecode, details)
        if variable.startswith("JAX_") and (name := variable.lower()) in jax.config.values:
            kind = type(jax.config.values[name])
            is_true = text.lower() in ("y", "yes", "t", "true", "on", "1")
            jax.config.update(name, is_true if kind is bool else int(text) if kind is int else text)


def _run_as_main(path: str) -> None:
    """As Python does. `runpy` would make `sys.argv[0]` absolute along with `__file__`."""
    main, launcher = types.ModuleType("__main__"), sys.modules["__main__"]
    main.__file__, sys.modules["__main__"] = path, main
    try:
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))
    except Error as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if not is_library(each.filename)][-1]
        error.add_note(f"At {own.filename}:{own.lineno}. --traceback shows the calls.")
        raise
    except ModuleNotFoundError as error:
        name = (error.name or getattr(error.__cause__, "name", None) or "").partition(".")[0]
        if name and name not in sys.modules:
            error.add_note(f"ipusim does not supply {name}. Install {_PACKAGES.get(name, 'it')}.")
        raise
    finally:
        sys.modules["__main__"] = launcher


def _table(reports: Sequence[Report]) -> str:
    rows = [("Program", "IPUs", "Verdict", "Fullest tile", "Modelled time of a call")]
    rows += [
        (
            report.name,
            str(report._ipus_used),
            report.verdict,
            format_bytes(report.peak_tile_bytes),
            format_seconds(report.seconds),
        )
        for report in reports
    ]
    return "\n" + "\n".join(format_table(rows, "<" * len(rows[0])))
