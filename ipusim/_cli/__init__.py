"""The `ipusim` command. It exits with 1 for a missed budget or no plan, and 2 on an error."""

import os
import sys
import warnings
from collections.abc import Sequence

from ipusim._cli.parser import parse
from ipusim.ir.errors import Error, IpusimWarning

__all__ = ["main"]

_FAILED, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141
_JAX_NOTE = "JAX_TRACEBACK_FILTERING"  # about a traceback that is not shown


def main(argv: Sequence[str] | None = None) -> int:
    arguments = None
    try:
        arguments = parse(sys.argv[1:] if argv is None else list(argv))
        with warnings.catch_warnings():
            _shorten_warnings()
            status = arguments.command(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("ipusim: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # Python would otherwise fail again when it flushes on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except Exception as error:
        is_ours = isinstance(error, Error)
        if arguments and (arguments.traceback or (arguments.name == "exec" and not is_ours)):
            raise
        notes = (note for note in getattr(error, "__notes__", ()) if _JAX_NOTE not in note)
        message = "\n".join([str(error), *notes])
        if not is_ours:
            first = message.strip().partition("\n")[0]
            message = f"{type(error).__name__}: {first} (--traceback shows where)"
        print(f"ipusim: error: {message}", file=sys.stderr)
        return _FAILED


def _shorten_warnings() -> None:
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *details: object) -> None:
        if issubclass(category, IpusimWarning):
            print(f"ipusim: warning: {message}", file=sys.stderr)
        else:
            usual(message, category, *details)  # type: ignore[arg-type]

    warnings.showwarning = show  # type: ignore[assignment]
