"""Writing files so that a reader sees the old content or the new, never a part."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from ipusim.ir.errors import Error

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which replaces it once the block has succeeded."""
    destination = Path(os.path.realpath(Path(path).expanduser()))
    scratch = destination.parent / f".{uuid.uuid4().hex}.part"
    try:
        if destination.exists() and not destination.is_file():
            raise Error(f"Cannot write {os.fspath(path)}: it is not a file. Name a file.")
        yield scratch
        with open(scratch, "rb+") as written:
            os.fsync(written.fileno())
        os.replace(scratch, destination)
    except OSError as error:
        raise Error(
            f"Cannot write {os.fspath(path)}: {error.strerror or error}. Nothing was changed; "
            "check that the folder exists, is writable and has room."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def write_text(path: PathLike, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")
