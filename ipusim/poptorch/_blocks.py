"""Blocks, which say where the ops that follow them run. Outside a compilation they do nothing."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ipusim.poptorch import _capture
from ipusim.poptorch._errors import Error


class Block:
    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        self._user_id, self._ipu_id = user_id, ipu_id

    @staticmethod
    def useAutoId() -> None:
        """Name the next blocks that have no id "0", "1" and so on."""
        if scene := _capture.current():
            scene.anonymous_blocks = 0

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        if not (scene := _capture.current()):
            return
        if user_id is None:
            user_id, scene.anonymous_blocks = (
                str(scene.anonymous_blocks),
                scene.anonymous_blocks + 1,
            )
        stage, phase, ipu = scene.strategy._place(user_id, ipu_id)
        scene.run.settings |= {"stage": stage, "phase": phase or 0, "ipu": ipu}
        scene.has_blocks, scene.run.before_op = True, lambda: None

    def __enter__(self) -> None:
        self.start(self._user_id, self._ipu_id)

    def __exit__(self, *exception: object) -> None:
        if scene := _capture.current():
            scene.run.before_op = functools.partial(_refuse_op, scene)


def _refuse_op(scene: _capture.Scene) -> None:
    raise Error(f"No active Block for the op at {scene.run.where()}. Put it inside one.")


class _Hook:
    def __init__(self, user_id: str | None, ipu_id: int | None) -> None:
        self._user_id, self._ipu_id = user_id, ipu_id

    def __call__(self, module: torch.nn.Module, arguments: Any) -> None:
        Block.start(self._user_id, self._ipu_id)

    def __repr__(self) -> str:
        return f"BeginBlock(user_id={self._user_id}, ipu_id={self._ipu_id})"


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def BeginBlock(layer_to_call: Any, user_id: str | None = None, ipu_id: int | None = None) -> Any:
    """The same module, which now begins a block that lasts until the next."""
    if not callable(layer_to_call):
        raise Error(f"BeginBlock takes a torch.nn.Module or a function, not {layer_to_call!r}.")
    module = (
        layer_to_call if isinstance(layer_to_call, torch.nn.Module) else _Function(layer_to_call)
    )
    if any(isinstance(hook, _Hook) for hook in module._forward_pre_hooks.values()):
        raise Error("The module has already been assigned to a block. Call removeBlocks first.")
    module.register_forward_pre_hook(_Hook(user_id, ipu_id))
    return module


def BlockFunction(user_id: str | None = None, ipu_id: int | None = None) -> Callable[..., Any]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def in_block(*args: Any, **kwargs: Any) -> Any:
            with Block(user_id, ipu_id):
                return function(*args, **kwargs)

        return in_block

    return decorate


def removeBlocks(module: torch.nn.Module) -> None:
    for hooks in (each._forward_pre_hooks for each in module.modules()):
        for key in [key for key, hook in hooks.items() if isinstance(hook, _Hook)]:
            del hooks[key]
