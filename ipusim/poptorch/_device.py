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
from ipusim.poptorch import _eager_state, optim
from ipusim.poptorch._arguments import rebuilt
from ipusim.poptorch._capture import SEED, input_name
from ipusim.poptorch._compilation import Compilation
from ipusim.poptorch._errors import Error
from ipusim.poptorch.enums import CommGroupType
from ipusim.poptorch.options import Options

# How often a device has changed each tensor on the host, by which other devices notice.
_VERSIONS: Any = WeakIdKeyDictionary()


class Device:
    def __init__(self, compilation: Compilation, options: Options, optimizer: Any) -> None:
        self.compilation, self._options, self.optimizer = compilation, options, optimizer
        self._runner, self._training = Runner(compilation.prepared), compilation.training
        self._variables = compilation.capture.variables
        self._versions: dict[str, int] = {}
        self._has_state = False
        self.anchored: dict[str, torch.Tensor] = {}
        self._edits: dict[str, int] = {}  # PyTorch's own count, when host and device last agreed
        self._hooks: list[Any] = []  # on an optimizer of `torch.optim`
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
        if self._training and not self._has_state:
            weights = {name: self._runner.read(name) for name in self._training.weights}
            self._write(self._training.first_values(weights))
            self._has_state = True
            self.adopt(self.optimizer)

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

    def adopt(self, optimizer: Any) -> None:
        """Take an optimizer's numbers, and any state that has been loaded into it."""
        assert self._training
        changed = self._training.adopt(optimizer)
        if optimizer is not self.optimizer:
            self.release_optimizer()
        self.optimizer = optimizer
        if not self._has_state:
            return
        self._write(changed)
        if isinstance(optimizer, optim.Optimizer):
            if not optimizer._read_state:
                self._take_eager_state(optimizer)
            optimizer._read_state = self._optimizer_state
            self._take_loaded_state()
        elif not self._hooks:
            self._take_eager_state(optimizer)
            self._hooks = [
                optimizer.register_state_dict_pre_hook(self._give_eager_state),
                optimizer.register_load_state_dict_post_hook(self._take_eager_state),
            ]

    def _take_eager_state(self, optimizer: Any) -> None:
        assert self._training
        self._write(_eager_state.from_optimizer(optimizer, self._training, self._variables))

    def _give_eager_state(self, optimizer: Any) -> None:
        assert self._training
        if self.calls:
            _eager_state.to_optimizer(optimizer, self._training, self._variables, self._runner.read)

    def release_optimizer(self) -> None:
        """Leave the state with the optimizer, for its `state_dict` and for a later compilation."""
        optimizer = self.optimizer
        if isinstance(optimizer, optim.Optimizer) and optimizer._read_state:
            optimizer._hold(optimizer._current_state())
            optimizer._read_state = None
        if self._hooks:
            self._give_eager_state(optimizer)
        while self._hooks:
            self._hooks.pop().remove()

    def _take_loaded_state(self) -> None:
        optimizer = self.optimizer
        if self._training and getattr(optimizer, "_has_new_state", False):
            names, (state, values) = self._training.stored_names, optimizer._held_state
            if missing := sorted(names.keys() - state.keys()):
                raise Error(
                    f"The optimizer's loaded state lacks {missing[0]}: it is another model's."
                )
            self._write({names[key]: dtypes.to_array(state[key], key) for key in names})
            self._write(self._training.adopt(optimizer))
            if "lossScaling_FLOAT" in values and self._options._Popart.options.get(
                "automaticLossScalingSettings.enabled"
            ):
                self._write({"lossScaling_scale": float(values["lossScaling_FLOAT"])})
            optimizer._has_new_state = False

    def _optimizer_state(self) -> optim.DeviceState:
        assert self._training
        names, read = self._training.stored_names, self._runner.read
        values = self._training.parameters() | {
            "lossScaling_FLOAT": float(read("lossScaling_scale"))
        }
        state = {key: dtypes.to_tensor(read(name)) for key, name in names.items()}
        return state, {key: torch.tensor(float(x)) for key, x in values.items()}

    def _write(self, values: dict[str, Any]) -> None:
        for name, x in values.items():
            shape, dtype = self._runner.variables[name]
            self._runner.write(name, np.asarray(x, dtype).reshape(shape))

    def run(self, tensors: list[torch.Tensor]) -> Any:
        compilation, runner = self.compilation, self._runner
        self.upload(
            [n for n, x in self._variables.items() if _VERSIONS.get(x, 0) != self._versions[n]]
        )
        self._notice_edits()
        self._take_loaded_state()
        streams = {input_name(n): self._dealt(input_name(n), x) for n, x in enumerate(tensors)}
        if SEED in runner.streams:
            random = np.random.default_rng([self.seed % 2**64, self.calls])
            streams[SEED] = random.integers(2**32, size=runner.streams[SEED].shape, dtype=np.uint32)
        outputs = {name: np.array(x) for name, x in runner.run(streams).items()}
        self.calls += 1
        if runner.has_effects:
            jax.effects_barrier()
        if self._training:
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
