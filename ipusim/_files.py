"""Writing files so that a reader sees the old content or the new, never a part."""

import contextlib
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ipusim.ir.errors import Error

if sys.platform != "win32":
    import fcntl

PathLike = str | os.PathLike[str]

# A folder, since safetensors makes a scratch file of its own beside the one that it is given.
_SCRATCH = ".ipusim-{}.part"
_LOCK = "lock"  # held by the writer, and let go by the system if the writer is killed


@contextlib.contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path, which replaces `path` once the block has succeeded.

    A link is followed. A file keeps its mode, and a new one obeys the umask.
    """
    destination = Path(os.path.realpath(os.path.expanduser(path)))
    try:
        if destination.exists() and not destination.is_file():
            raise Error(f"Cannot write {os.fspath(path)}: it is not a file. Name a file.")
        _remove_abandoned(destination.parent)
        with _scratch_folder(destination.parent) as folder:
            scratch = folder / "content"
            yield scratch
            with open(scratch, "rb+") as written:
                os.fsync(written.fileno())
            # The lock is a new file, and so has what the umask allows.
            _copy_access(destination if destination.exists() else folder / _LOCK, scratch)
            os.replace(scratch, destination)
    except OSError as error:
        raise Error(
            f"Cannot write {os.fspath(path)}: {error.strerror or error}. Nothing was changed; "
            "check that the folder exists, is writable and has room."
        ) from error


def write_text(path: PathLike, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


@contextlib.contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    """A private folder, locked while it is in use."""
    while True:  # until it is locked, another save may take it for abandoned
        folder = parent / _SCRATCH.format(uuid.uuid4().hex)
        folder.mkdir(0o700)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                folder.chmod(folder.stat().st_mode | 0o700)  # a umask of 0o177 bars even the owner
            try:
                lock = cleanup.enter_context(open(folder / _LOCK, "ab"))
                if _take(lock) and not os.path.samestat(
                    os.fstat(lock.fileno()), os.stat(lock.name)
                ):
                    continue
            except (BlockingIOError, FileNotFoundError):
                continue
            yield folder
            return


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(_SCRATCH.format("[0-9a-f]" * 32)):
        if not folder.is_symlink():
            with contextlib.suppress(OSError), open(folder / _LOCK, "ab") as lock:
                if _take(lock):
                    shutil.rmtree(folder)


def _take(lock: IO[bytes]) -> bool:
    """Lock a file, or raise `BlockingIOError` if it is held. False where there are no locks."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def _copy_access(model: Path, file: Path) -> None:
    """The group, owner and mode, as far as the user and the file system may set them."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.chown(file, -1, model.stat().st_gid)
            os.chown(file, model.stat().st_uid, -1)
    with contextlib.suppress(OSError):
        shutil.copymode(model, file)
