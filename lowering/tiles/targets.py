"""The machines that can be modelled, as plain data. docs/targets.md gives each figure's source."""

import dataclasses
import math
import numbers
import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ipusim.ir.errors import Error, suggest

MAX_TILES = 65_536
KIB = 1024
VERSION = 1  # of a target file
_MAX_FILE_BYTES = 64 * KIB


@dataclass(frozen=True, kw_only=True)
class Target:
    """One kind of IPU and the links around it. The defaults describe the GC200.

    `ipus` is None for a chip, which gives as many IPUs as a program asks for, and the fixed size of
    a system otherwise. Change a preset with `dataclasses.replace(target("bow"), tiles=64)`.
    """

    name: str = "custom"
    tiles: int = 1472
    ipus: int | None = None
    workers: int = 6
    bytes_per_tile: int = 624 * KIB
    interleaved_share: float = 2 / 3  # of a tile's memory, at its top. No code may lie there
    clock_hz: float = 1.325e9

    # Output channels that the matrix unit (AMP) makes in one pass, by input and partial type.
    amp_units_half: int = 16
    amp_units_half_float_partials: int = 8
    amp_units_float: int = 16
    fp8: bool = False

    exchange_bytes_per_cycle: int = 4
    sync_cycles: int = 110
    ipu_sync_cycles: int = 600

    # Rates are in one direction. A link rate is what one IPU can send to a neighbour.
    link_bytes_per_second: float = 64e9
    ipus_per_rack: int = 64
    rack_link_bytes_per_second: float = 6.25e9
    host_bytes_per_second: float = 5.5e9
    streaming_bytes: int = 64 * KIB**3
    streaming_bytes_per_second: float = 5e9

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip() or not self.name.isprintable():
            raise Error(f"A target's name must be a line of text, not {self.name!r}.")
        if not isinstance(self.fp8, bool):
            raise Error(f"Target {self.name!r}: fp8 must be true or false, not {self.fp8!r}.")
        for field, (least, most) in _LIMITS.items():
            if field != "ipus" or self.ipus is not None:
                object.__setattr__(self, field, self._checked(field, least, most))

    def _checked(self, field: str, least: float, most: float) -> float:
        value = getattr(self, field)
        whole = isinstance(least, int)
        kind = numbers.Integral if whole else numbers.Real
        is_number = isinstance(value, kind) and not isinstance(value, bool)
        if not is_number or not least <= value <= most:
            wanted = (
                f"a whole number from {least:,} to {most:,}"
                if whole
                else f"a number from {least:g} to {most:g}"
            )
            raise Error(f"Target {self.name!r}: {field} must be {wanted}, not {value!r}.")
        return int(value) if whole else float(value)

    @property
    def memory_bytes(self) -> int:
        """Tile memory of one IPU."""
        return self.tiles * self.bytes_per_tile

    @property
    def plain_bytes(self) -> int:
        """The part of a tile that lies below interleaved memory."""
        return round(self.bytes_per_tile * (1 - self.interleaved_share))

    def amp_units(self, itemsize: int, partial_itemsize: int) -> int:
        if itemsize >= 4:
            return self.amp_units_float
        return self.amp_units_half if partial_itemsize <= 2 else self.amp_units_half_float_partials

    def macs_per_cycle(self, itemsize: int = 2, partial_itemsize: int = 2) -> int:
        """The most multiply-accumulates that one tile does in a cycle."""
        per_unit = {1: 8 if self.fp8 else 4, 2: 4}.get(itemsize, 1)
        return per_unit * self.amp_units(itemsize, partial_itemsize)

    def peak_flops(self, itemsize: int = 2, partial_itemsize: int = 2) -> float:
        """Floating-point operations a second on one IPU; by default half with half partials."""
        return 2 * self.macs_per_cycle(itemsize, partial_itemsize) * self.tiles * self.clock_hz

    def cycles(self, seconds: float) -> int:
        return math.ceil(seconds * self.clock_hz)


# Integer limits mark the fields that hold whole numbers.
_LIMITS: dict[str, tuple[float, float]] = {
    "tiles": (1, MAX_TILES),
    "ipus": (1, 65_536),
    "workers": (1, 64),
    "bytes_per_tile": (1, KIB**4),
    "interleaved_share": (0.0, 1.0),
    "clock_hz": (1e6, 1e12),
    "amp_units_half": (4, 1024),
    "amp_units_half_float_partials": (4, 1024),
    "amp_units_float": (4, 1024),
    "exchange_bytes_per_cycle": (1, 1024),
    "sync_cycles": (0, 10**6),
    "ipu_sync_cycles": (0, 10**9),
    "link_bytes_per_second": (1e3, 1e15),
    "ipus_per_rack": (1, 65_536),
    "rack_link_bytes_per_second": (1e3, 1e15),
    "host_bytes_per_second": (1e3, 1e15),
    "streaming_bytes": (0, KIB**5),
    "streaming_bytes_per_second": (1e3, 1e15),
}

_GC200 = Target(name="gc200")
_BOW = Target(name="bow", clock_hz=1.85e9)
CHIPS: dict[str, Target] = {
    "gc2": Target(
        name="gc2",
        tiles=1216,
        bytes_per_tile=256 * KIB,
        interleaved_share=0.5,
        clock_hz=1.6e9,
        amp_units_half=8,
        amp_units_float=8,
        link_bytes_per_second=29.2e9,
        host_bytes_per_second=6e9,
        streaming_bytes=0,
    ),
    "gc200": _GC200,
    "bow": _BOW,
    "c600": Target(
        name="c600",
        clock_hz=1.5e9,
        fp8=True,
        link_bytes_per_second=32e9,
        host_bytes_per_second=12e9,
        streaming_bytes=0,
    ),
}
SYSTEMS: dict[str, Target] = {
    f"{prefix}pod{ipus}": dataclasses.replace(chip, name=f"{prefix}pod{ipus}", ipus=ipus)
    for prefix, chip in (("", _GC200), ("bow-", _BOW))
    for ipus in (4, 8, 16, 32, 64, 128, 256)
}
PRESETS: dict[str, Target] = CHIPS | SYSTEMS
_ALIASES = {"mk1": "gc2", "mk2": "gc200"}


def target(which: "str | os.PathLike[str] | Target" = "gc200") -> Target:
    """The target of this name ("gc2", "gc200", "bow", "c600", "pod16", "bow-pod64") or TOML file.

    Case, spaces, hyphens and underscores in a name do not matter. A `Target` is returned as it is.
    """
    if isinstance(which, Target):
        return which
    if isinstance(which, os.PathLike) or (
        isinstance(which, str) and which.lower().endswith(".toml")
    ):
        return _load_target(which)
    if not isinstance(which, str):
        raise Error(f"A target is a name, a Target or the path of a .toml file, not {which!r}.")
    return preset(which)


def preset(name: str) -> Target:
    wanted = _ALIASES.get(_plain(name), _plain(name))
    for known, found in PRESETS.items():
        if _plain(known) == wanted:
            return found
    raise Error(
        f"Unknown target {name!r}. {suggest(name, [*CHIPS, 'pod4', 'pod16', 'pod64', 'pod256'])} "
        "Pods of Bow IPUs are named like 'bow-pod16', and your own hardware by its .toml file."
    )


def _plain(name: str) -> str:
    return "".join(letter for letter in name.lower() if letter not in " -_")


def _load_target(path: str | os.PathLike[str]) -> Target:
    """Read a target: any fields of `Target`, over those of the preset that `base` names."""
    path = Path(path)
    table = _read_table(path)
    version = table.pop("version", VERSION)
    if type(version) is not int or version != VERSION:
        raise Error(f"{path}: version is {version!r}, but this ipusim reads version {VERSION}.")
    base = table.pop("base", "gc200")
    if not isinstance(base, str):
        raise Error(f'{path}: base must name a target, as in base = "gc200", not {base!r}.')
    fields = [field.name for field in dataclasses.fields(Target)]
    for key, value in table.items():
        if isinstance(value, dict):
            raise Error(f"{path}: a target file has no sections. Remove the line [{key}].")
        if key not in fields:
            raise Error(f"{path}: unknown key {key!r}. {suggest(key, [*fields, 'base'])}")
    try:
        return dataclasses.replace(preset(base), **{"name": path.stem, **table})
    except Error as error:
        raise Error(f"{path}: {error}") from None


def _read_table(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Error(f"Cannot read the target file {path}: {reason}.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise Error(f"{path} is too large to be a target file.")
    try:
        table = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid TOML: {error}.") from None
    if not table:
        raise Error(f"{path} is empty. Give it at least one key, such as tiles = 1472.")
    return table
