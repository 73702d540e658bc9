"""Modules that are stood in for when they are absent, and modules that are mended on import."""

import ctypes.util
import functools
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from ipusim._core import runs

_ONE_PROCESS = SimpleNamespace(Barrier=lambda: None, Get_rank=lambda: 0, Get_size=lambda: 1)

STAND_INS: dict[str, dict[str, Any]] = {
    "cppimport": {},
    "cppimport.import_hook": {},
    "mpi4py": {},
    "mpi4py.MPI": {"COMM_WORLD": _ONE_PROCESS},
    "telnetlib": {"FORWARD_X": bytes([49])},  # gone from Python 3.13; a tutorial imports this
}


def is_wanted(name: str) -> bool:
    """Other programs probe for MPI and telnet, and must not find these."""
    if name.startswith("mpi4py"):
        return "popxl_addons" in sys.modules
    return runs.of_process is not None or name != "telnetlib"


def has_mpi() -> bool:
    return any(map(ctypes.util.find_library, ("mpi", "mpich")))


def _hash_configs(tools: ModuleType) -> None:
    """Applications use instances as defaults of dataclasses, which must be hashable from 3.11."""

    def on_subclass(cls: type, **arguments: Any) -> None:
        super(tools.Config, cls).__init_subclass__(**arguments)  # type: ignore[misc]
        if "__hash__" not in vars(cls):
            cls.__hash__ = object.__hash__  # type: ignore[assignment, method-assign]

    tools.Config.__init_subclass__ = classmethod(on_subclass)


def _draw_no_weights(factories: ModuleType) -> None:
    """For a report alone, billions of initial values would be drawn only to be dropped."""
    draw, map_file = factories.VariableFactory.next_data, factories.VariableFactory.next_memmap

    @functools.wraps(draw)
    def next_data(factory: Any, empty: bool = False) -> np.ndarray:
        if not runs.is_report_only():
            return draw(factory, empty)
        factory.data_iter = None  # which holds a first value
        groups = factory.replica_grouping.num_groups
        shape = (*[groups] * (groups > 1), *(factory.meta_shape or factory.shape))
        return np.broadcast_to(np.zeros((), factory.dtype.as_numpy()), shape)

    def next_memmap(factory: Any, *args: Any, **kwargs: Any) -> np.ndarray:
        """A file of zeros would pass for the weights in the next run."""
        return next_data(factory) if runs.is_report_only() else map_file(factory, *args, **kwargs)

    factories.VariableFactory.next_data = next_data
    factories.VariableFactory.next_memmap = next_memmap


def accept_old_samplers(torch: ModuleType) -> None:
    """PopTorch's programs are for PyTorch 2.0, whose samplers pass their base a data source."""
    sampler = torch.utils.data.Sampler
    if sampler.__init__ is object.__init__:
        sampler.__init__ = lambda self, data_source=None: None


AFTER_IMPORT: dict[str, Callable[[Any], None]] = {
    "examples_utils.parsing.simple_parsing_tools": _hash_configs,
    "popxl_addons.variable_factory": _draw_no_weights,
}
