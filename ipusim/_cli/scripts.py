"""`ipusim exec`: someone's script, on the emulator."""

import os
import sys
import traceback
import types
from collections.abc import Sequence
from pathlib import Path

import jax

import ipusim
from ipusim._cli.sources import as_script
from ipusim._core import runs
from ipusim._report import Report
from ipusim._report.units import format_bytes, format_seconds
from ipusim._tracing.scopes import is_library
from ipusim.ir.errors import Error


def run(script: str, arguments: Sequence[str], target: str | None, folder: str | None) -> None:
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
        emulation.is_read = True
        try:
            _run_as_main(os.path.abspath(path))
        finally:
            # Without either flag, standard output is the script's alone.
            if emulation.reports:
                print(
                    _table(emulation.reports), file=sys.stdout if target or folder else sys.stderr
                )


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
    finally:
        sys.modules["__main__"] = launcher


def _table(reports: Sequence[Report]) -> str:
    rows = [("Program", "IPUs", "Verdict", "Fullest tile", "Modelled time of a call")]
    rows += [
        (
            report.name,
            str(report.replicas * len(report.ipus)),
            report.verdict,
            format_bytes(report.peak_tile_bytes),
            format_seconds(report.seconds),
        )
        for report in reports
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n" + "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
