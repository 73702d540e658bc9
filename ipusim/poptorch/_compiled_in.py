"""What a compiled program has fixed of its model, so that a later change can be noticed."""

import warnings
from typing import Any

from ipusim._torch.origins import modules_of
from ipusim.ir.errors import IpusimWarning


class CompiledIn:
    def __init__(self, model: Any, trains: bool) -> None:
        self._modules = modules_of(model)
        self._trains = trains
        self._compiled = self._latest = self._facts()

    def _facts(self) -> dict[tuple[str, str], Any]:
        """By the change that would alter each, and the name of its module or parameter."""
        facts: dict[tuple[str, str], Any] = {}
        for path, module in self._modules.items():
            facts["eval() or train() was called on", path] = module.training
            for key, x in module._parameters.items():
                name = f"{path}.{key}" if path else key
                facts["A new Parameter was assigned to", name] = id(x)
                if self._trains and x is not None:
                    facts["requires_grad was changed for", name] = x.requires_grad
        return facts

    def warn_of_changes(self) -> None:
        """Once for each change that lasts until a call."""
        before, self._latest = self._latest, self._facts()
        if self._latest == before:
            return
        for key, value in self._latest.items():
            if value not in (before.get(key), self._compiled.get(key)):
                change, name = key
                warnings.warn(
                    f"{change} {name or 'the model'} after compiling, and the program goes on as "
                    "it was. Call destroy() to compile it again, or wrap the model a second time.",
                    IpusimWarning,
                    stacklevel=3,
                )
                return
