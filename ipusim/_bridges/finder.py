"""The import hook."""

import importlib.abc
import importlib.machinery
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from ipusim._bridges import repairs
from ipusim._version import __version__
from ipusim.ir.errors import Error
from ipusim.popxl._addons import extensions


class CannotCompile(Error, ImportError):
    pass


class _Loader(importlib.abc.Loader):
    def __init__(self, fill: Callable[[ModuleType], None]) -> None:
        self.exec_module = fill  # type: ignore[assignment, method-assign]


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "poptorch":
            return ModuleSpec(name, _Loader(_become_poptorch), is_package=True)
        if name in repairs.STAND_INS and repairs.is_wanted(name) and not _usual(name, path):
            return _made_of(name, repairs.STAND_INS[name], is_package=True)
        if name in _AFTER_IMPORT:
            return _followed_by(_usual(name, path), _AFTER_IMPORT[name])
        if name == "mpi4py.MPI" and repairs.is_wanted(name):
            return _or_else(_usual(name, path), repairs.STAND_INS[name])
        if source := _cpp_source(name, path):
            return _extension(name, path, source)
        return None


_FINDER = _Finder()


def install(_: object = None) -> None:
    """It goes first, since cppimport's own hook would start a compiler."""
    sys.meta_path[:] = [_FINDER, *(each for each in sys.meta_path if each is not _FINDER)]


_AFTER_IMPORT = {"cppimport.import_hook": install, **repairs.AFTER_IMPORT}


def _become_poptorch(_: ModuleType) -> None:
    """It is entered only on use, since it imports PyTorch."""
    sys.modules.update(modules_of("ipusim.poptorch"))
    repairs.accept_old_samplers(sys.modules["torch"])


def modules_of(name: str) -> dict[str, ModuleType]:
    """One of ipusim's packages with all that is in it, by their names in the SDK."""
    package = importlib.import_module(name)
    below = [found.name for found in pkgutil.walk_packages(package.__path__, f"{name}.")]
    return {each.removeprefix("ipusim."): importlib.import_module(each) for each in (name, *below)}


def _usual(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    others = (each.find_spec(name, path) for each in sys.meta_path if each is not _FINDER)
    return next(filter(None, others), None)


def _made_of(name: str, members: dict[str, Any], is_package: bool = False) -> ModuleSpec:
    loader = _Loader(lambda module: vars(module).update(members))
    return ModuleSpec(name, loader, is_package=is_package)


def _followed_by(spec: ModuleSpec | None, repair: Callable[[Any], None]) -> ModuleSpec | None:
    if spec is None or spec.loader is None:
        return None
    usual = spec.loader

    def load(module: ModuleType) -> None:
        spec.loader = module.__loader__ = usual
        usual.exec_module(module)
        repair(module)

    spec.loader = _Loader(load)
    return spec


def _or_else(spec: ModuleSpec | None, members: dict[str, Any]) -> ModuleSpec | None:
    """mpi4py installs without the MPI library that it then fails to load."""
    if spec is None or repairs.has_mpi():
        return spec
    return _made_of(spec.name, members)


def _cpp_source(name: str, path: Sequence[str] | None) -> Path | None:
    stem = name.rpartition(".")[2]
    files = (Path(folder, f"{stem}.cpp") for folder in (sys.path[:1] if path is None else path))
    return next((file for file in files if file.is_file()), None)


def _extension(name: str, path: Sequence[str] | None, source: Path) -> ModuleSpec | None:
    if source.stem == "sdk_version_hash_lib":
        return _made_of(name, {"sdk_version_hash": lambda: f"ipusim-{__version__}"})
    if members := extensions.members(name):
        return _made_of(name, members)
    needs_sdk = any(word in source.read_bytes() for word in (b"<popart/", b"<poplar/"))
    if (
        needs_sdk
        and not importlib.machinery.PathFinder.find_spec(name, path)
        and name not in sys.builtin_module_names
    ):
        raise CannotCompile(
            f"{source} is a C++ op, which needs the Poplar SDK. Write it with PopXL's ops instead."
        )
    return None
