"""What `forward` assigns to a model's attributes while it is compiled, and how that is undone."""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ipusim._torch.origins import modules_of
from ipusim._torch.tensors import Traced
from ipusim.ir.errors import IpusimWarning
from ipusim.poptorch._errors import Error


def _warn(message: str) -> None:
    warnings.warn(message, IpusimWarning, stacklevel=3)


def _holds_traced(x: Any) -> bool:
    return any(isinstance(leaf, Traced) for leaf in pytree.tree_leaves(x))


def _has_backward_hooks(owner: torch.nn.Module | torch.Tensor) -> bool:
    tables = "_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks"
    return any(getattr(owner, name, None) for name in tables)


def _is_another_number(old: Any, new: Any) -> bool:
    return type(old) in (int, float) and type(new) in (int, float) and old != new


class Snapshot:
    """A model's attributes before it runs. Closing it takes the tensors without values out."""

    def __init__(self, model: Any, variables: Mapping[str, torch.Tensor]) -> None:
        self._modules = modules_of(model)
        self._names = {id(x): name for name, x in variables.items()}
        self._attributes = {path: dict(vars(module)) for path, module in self._modules.items()}
        # The tables of parameters and of buffers are among these, as are the user's caches.
        self._containers: dict[int, tuple[Any, Any]] = {
            id(x): (x, copy.copy(x))
            for attributes in self._attributes.values()
            for x in attributes.values()
            if isinstance(x, dict | list)
        }
        hooked = (self._modules | dict(variables)).items()
        if names := [name for name, each in hooked if _has_backward_hooks(each)]:
            _warn(f"The backward hooks of {names} have no effect.")

    def assigned(self, was_read: Callable[[Any], bool]) -> dict[str, torch.Tensor]:
        """The new value of each buffer that `forward` has assigned."""
        found, lost = {}, []
        for path, module in self._modules.items():
            prefix = f"{path}." if path else ""
            for kind, table in (("Parameter", module._parameters), ("Buffer", module._buffers)):
                for key, old in self._containers[id(table)][1].items():
                    if (new := table.get(key)) is old:
                        continue
                    if old is None:
                        lost.append(prefix + key)
                    else:
                        name = self._names[id(old)]
                        found[name] = _checked(kind, name, old, new)
            lost += [
                prefix + key
                for key, old in self._attributes[path].items()
                if isinstance(vars(module).get(key), Traced) and was_read(old)
            ]
        if lost:
            _warn(
                f"What forward assigns to {', '.join(lost)} lasts for one micro-batch only. To "
                "keep it, register a buffer that starts as a tensor."
            )
        return found

    def warn_of_changed_numbers(self) -> None:
        """Such as a count of steps."""
        changed = [
            f"{path}.{key}" if path else key
            for path, module in self._modules.items()
            for key, old in self._attributes[path].items()
            if _is_another_number(old, vars(module).get(key))
        ]
        if changed:
            _warn(
                f"forward changes {', '.join(changed)}, but its Python code runs only while the "
                "model is compiled. For a number to change at each call, keep it in a buffer."
            )

    def close(self) -> None:
        for container, before in self._containers.values():
            if container and _holds_traced(container):
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(before)
        for path, module in self._modules.items():
            now, before = vars(module), self._attributes[path]
            for table in (module._parameters, module._buffers):
                table.update(self._containers[id(table)][1])
            for key in [k for k, x in now.items() if x is not before.get(k) and _holds_traced(x)]:
                del now[key]
                if key in before:
                    now[key] = before[key]


def _checked(kind: str, name: str, old: torch.Tensor, new: torch.Tensor | None) -> torch.Tensor:
    if new is None:
        raise Error(f"{kind} {name} is removed in forward, but lives on the device.")
    if kind == "Parameter" or (new.shape, new.dtype) != (old.shape, old.dtype):
        raise Error(f"{kind} {name} is reassigned in forward. Write to it with copy_.")
    return new
