"""Reading the tables of measurements."""

import csv
import hashlib
from dataclasses import dataclass
from pathlib import Path

import ipusim

_TARGETS = {"mk1": "gc2", "mk2": "gc200", "bow": "bow", "c600": "c600"}


@dataclass(frozen=True)
class Row:
    """One line of a table. `shapes` and `options` are lists of `key=value`, joined by `;`."""

    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells[column]

    @property
    def settings(self) -> dict[str, str]:
        text = f"{self['shapes'].removeprefix('per tile ')};{self['options']}"
        pairs = (part.partition("=") for part in text.split(";"))
        return {key: value for key, equals, value in pairs if equals}

    def sizes(self, key: str, default: int | None = None, rank: int = 1) -> tuple[int, ...]:
        """A setting such as `7x1`. A single number stands for all `rank` axes."""
        text = self.settings[key] if default is None else self.settings.get(key, str(default))
        sizes = tuple(int(size) for size in text.replace("+", "x").split("x"))
        return sizes * rank if len(sizes) == 1 else sizes

    def numbers(self, *keys: str) -> list[int]:
        return [int(self.settings[key]) for key in keys]

    @property
    def target(self) -> ipusim.Target:
        return ipusim.target(_TARGETS[self["target"].split()[0].lower()])

    @property
    def held_out(self) -> bool:
        """Half of the shapes are kept from the fit, on every target and with every option."""
        return hashlib.sha256(f"{self['workload']} {self['shapes']}".encode()).digest()[0] % 2 == 1


def read_rows(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return [Row(cells) for cells in csv.DictReader(file)]
