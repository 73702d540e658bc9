"""A compiled model on its emulated device: its variables, and one call's transfers."""

import secrets
import warnings
from collections.abc import Collection, Iterable
from typing import Any

import jax
import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from ipusim._core.runner import Runner
from ipusim._torch import dtypes
from ipusim.ir.errors import IpusimWarning
from ipusim.poptorch._arguments import rebuilt
from ipusim.poptorch._capture import SEED, input_name
from ipusim.poptorch._compilation import Compilation
from ipusim.poptorch._errors import Error
from ipusim.poptorch._optimizer_state import OptimizerState
from ipusim.poptorch.enums import CommGroupType
from ipusim.poptorch.options import Options

# How often a device has changed each tensor on the host, by which other devices notice.
_VERSIONS: Any = WeakIdKeyDictionary()


class Device:
    def __init__(self, compilation: Compilation, options: Options, optimizer: Any) -> None:
        self.compilation, self._options = compilation, options
        self._runner, self._variables = Runner(compilation.prepared), compilation.capture.variables
        self.optimizer_state: OptimizerState | None = None
        if training := compilation.training:
            self.optimizer_state = OptimizerState(
                optimizer, training, self._runner, self._variables
            )
        self._versions: dict[str, int] = {}
        self.anchored: dict[str, torch.Tensor] = {}
        self._edits: dict[str, int] = {}  # PyTorch's own count, when host and device last agreed
        self.seed = secrets.randbits(32) if compilation.seed is None else compilation.seed
        self.calls = 0
        self._runner.announce()

    def upload(self, names: Iterable[str] | None = None) -> None:
        """Send parameters and buffers, by default all. At first, the optimizer's state too."""
        for name in self._variables if names is None else names:
            x = self._variables[name]
            if x.is_meta:
                raise Error(f"{name} is on the meta device, so the model can only be reported on.")
            spec = self._runner.variables[name]
            array = dtypes.to_array(x, name).astype(spec.dtype, copy=False)
            self._runner.write(name, np.broadcast_to(array, spec.shape))
            self._versions[name], self._edits[name] = _VERSIONS.get(x, 0), _edits(x)
        if self.optimizer_state:
            self.optimizer_state.start()

    def download(self, names: Collection[str] | None = None) -> None:
        """Fetch parameters and buffers in place. Where replicas differ, the first's."""
        for name in self._variables if names is None else names:
            x, array = self._variables[name], self._runner.read(name, copy=False)
            own = array[0] if array.ndim > x.dim() else array
            if x.dtype == dtypes.in_torch(own.dtype) and x.is_cpu:
                np.copyto(dtypes.to_array(x, name), own)
            else:
                x.detach().copy_(dtypes.to_tensor(np.array(own)))
            self._versions[name] = _VERSIONS[x] = _VERSIONS.get(x, 0) + 1
            self._edits[name] = _edits(x)

    def run(self, tensors: list[torch.Tensor]) -> Any:
        compilation, runner = self.compilation, self._runner
        self.upload(
            [n for n, x in self._variables.items() if _VERSIONS.get(x, 0) != self._versions[n]]
        )
        self._notice_edits()
        if self.optimizer_state:
            self.optimizer_state.take_loaded()
        streams = {input_name(n): self._dealt(input_name(n), x) for n, x in enumerate(tensors)}
        if SEED in runner.streams:
            random = np.random.default_rng([self.seed % 2**64, self.calls])
            streams[SEED] = random.integers(2**32, size=runner.streams[SEED].shape, dtype=np.uint32)
        outputs = {name: np.array(x) for name, x in runner.run(streams).items()}
        self.calls += 1
        if runner.has_effects:
            jax.effects_barrier()
        if self.optimizer_state:
            self.optimizer_state.has_stepped = True
            self.download(runner.written & self._variables.keys())
        found = {
            name: dtypes.to_tensor(compilation.joined(name, outputs[name]))
            for name in compilation.anchors
        }
        for position, x in enumerate(tensors):
            new = found.get(f"written/{input_name(position)}")
            if new is not None and new.numel() == x.numel():
                x.detach().copy_(new.reshape(x.shape))
        self.anchored = {
            name.partition("/")[2]: x for name, x in found.items() if name.startswith("anchor/")
        }
        results = [
            compilation.repeated(_narrowed(x))
            if isinstance(x, torch.Tensor)
            else found[f"output/{position}"]
            for position, x in enumerate(compilation.capture.results)
        ]
        return rebuilt(compilation.capture.result, iter(results))

    def _notice_edits(self) -> None:
        edits = {name: _edits(x) for name, x in self._variables.items()}
        if name := next((name for name in edits if edits[name] != self._edits[name]), None):
            warnings.warn(
                f"{name} was changed on the host, and the device goes on with its own. Call "
                "copyWeightsToDevice() after such a change.",
                IpusimWarning,
                stacklevel=4,
            )
        self._edits = edits

    def _dealt(self, name: str, x: torch.Tensor) -> np.ndarray:
        """By slot and replica. The replicas of an input group get the same micro-batch."""
        array, size = dtypes.to_array(x, f"The argument {name}"), self._options.input_group_size
        if size > 1:
            groups = self.compilation.split.replicas // size
            parts = array.reshape(self.compilation.parts // groups, groups, -1)
            is_consecutive = self._options.input_cgt == CommGroupType.Consecutive
            array = np.repeat(parts, size, 1) if is_consecutive else np.tile(parts, (1, size, 1))
        return array.reshape(self._runner.streams[name].shape)


def _edits(x: torch.Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _narrowed(x: torch.Tensor) -> torch.Tensor:
    return dtypes.to_tensor(np.array(dtypes.to_array(x, "A result")))
