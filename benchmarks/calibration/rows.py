"""Reading the tables of measurements."""

import csv
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp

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


@dataclass(frozen=True)
class Configuration:
    """A line of whole_programs.csv, whose network and settings are `key=value` pairs.

    Lines that differ only in their figure are equal.
    """

    pairs: tuple[tuple[str, str], ...]
    cells: dict[str, str] = field(compare=False)

    @classmethod
    def of(cls, row: Row) -> "Configuration":
        text = f"target={row['target']};model={row['model']};{row['model_shape']};{row['config']}"
        pairs = (part.partition("=") for part in text.split(";"))
        return cls(tuple((key, value) for key, equals, value in pairs if equals), row.cells)

    def __getitem__(self, column: str) -> str:
        return self.cells[column]

    def get(self, key: str) -> str:
        return dict(self.pairs).get(key, "")

    def count(self, key: str, default: int = 1) -> int:
        return int(self.get(key) or default)

    def share(self, key: str) -> float:
        return float(self.get(key) or 0)

    def flag(self, key: str) -> bool:
        return self.get(key) == "1"

    def each(self, key: str, kind: Callable[[str], Any]) -> list[Any]:
        return [kind(part) for part in self.get(key).split("/") if part]

    def changed(self, **values: object) -> "Configuration":
        return replace(self, pairs=(*self.pairs, *((k, str(v)) for k, v in values.items())))

    @property
    def trains(self) -> bool:
        return self.get("task") == "train"

    @property
    def dtype(self) -> Any:
        return jnp.float16 if self.get("dtype") == "half" else jnp.float32


def read_rows(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return [Row(cells) for cells in csv.DictReader(file)]
