"""A stable hash of a prepared program, and a folder of planned reports that it keys."""

import dataclasses
import hashlib
import json
import os
import warnings
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import numpy as np

from ipusim._core.options import Options
from ipusim._files import PathLike, write_text
from ipusim._report import Report
from ipusim._version import __version__
from ipusim.ir.errors import Error, IpusimWarning
from ipusim.ir.formats.json_format import encode
from ipusim.ir.program import Program
from ipusim.lowering.tiles.targets import Target

# The first two change nothing in the result, and what users' passes did shows in the program.
_UNHASHED = ("cache_dir", "dump_dir", "passes")


def stable_hash(program: Program, target: Target, options: Options, origins: bool = False) -> str:
    """The same in every process. Source lines count only with `origins`."""
    data = encode(program, lambda array: _digest(np.ascontiguousarray(array).tobytes()))
    for graph in data["graphs"]:
        for tensor in graph["tensors"]:
            if tensor["kind"] == "variable":
                tensor.pop("data", None)
        for op in graph["ops"] if not origins else ():
            del op["origin"]
            op["attrs"].pop("origins", None)
    chosen = {k: v for k, v in options.changed().items() if k not in _UNHASHED}
    versions = [__version__, metadata.version("jax"), metadata.version("jaxlib")]
    whole = [data, chosen, dataclasses.asdict(target), versions]
    return _digest(json.dumps(whole, sort_keys=True, default=str).encode())


def cached_report(folder: PathLike, key: str, plan: Callable[[], Report]) -> Report:
    """The stored report, or a new one. An entry's name ends in the digest of its content, so a
    damaged one is a miss."""
    entries = Path(os.path.expanduser(folder))
    for entry in entries.glob(f"{key}-*.json") if os.path.isdir(entries) else ():
        try:
            if entry.stem == f"{key}-{_digest(entry.read_bytes())}":
                return Report.load(entry)
            entry.unlink()
        except (OSError, Error):
            continue
    report = plan()
    text = report.to_json()
    try:
        write_text(make_folder(entries) / f"{key}-{_digest(text.encode())}.json", text)
    except Error as error:
        warnings.warn(f"The report is not kept in cache_dir. {error}", IpusimWarning, stacklevel=2)
    return report


def make_folder(folder: PathLike) -> Path:
    path = Path(os.path.expanduser(folder))
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"Cannot make the folder {path}: {error.strerror}. Name another.") from None
    return path


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
