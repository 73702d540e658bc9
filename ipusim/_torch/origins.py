"""Where in the user's model an op is, from Python's stack."""

import contextlib
import inspect
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint

from ipusim._tracing.scopes import is_library

_TORCH = os.path.dirname(torch.__file__) + os.sep
_MODULE_CALL = torch.nn.Module._call_impl.__code__
_CHECKPOINT = torch.utils.checkpoint.__file__


class Whereabouts(NamedTuple):
    file: str = ""
    line: int = 0
    module: str = ""
    is_checkpointed: bool = False

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f" (in {self.module})" if self.module else "")


def locate(paths: Mapping[int, str]) -> Whereabouts:
    """`paths` has the name of each module, by its id."""
    file, line, module, is_checkpointed = "", 0, None, False
    frame = sys._getframe(1)
    while frame.f_back:
        name = frame.f_code.co_filename
        if frame.f_code is _MODULE_CALL and module is None:
            module = paths.get(id(frame.f_locals["self"]))
        elif name == _CHECKPOINT:
            is_checkpointed = True
        elif not file and not name.startswith(_TORCH) and not is_library(name):
            file, line = name, frame.f_lineno
        frame = frame.f_back
    return Whereabouts(file, line, module or "", is_checkpointed)


@contextlib.contextmanager
def noticing_functions() -> Iterator[None]:
    """`Function.apply` leaves no frame on the stack. But it turns off the first of these flags
    alone, where a user's inference mode turns off both."""
    forward_mode = torch.autograd.forward_ad._set_fwd_grad_enabled(True)
    with forward_mode, torch.autograd.set_multithreading_enabled(True):
        yield


def custom_function() -> str | None:
    """The name of the `autograd.Function` that is running, if one is."""
    if torch._C._is_fwd_grad_enabled() or not torch._C._is_multithreading_enabled():
        return None
    names: dict[Any, str] = {}
    kinds: list[Any] = torch.autograd.Function.__subclasses__()
    for kind in kinds:
        names.setdefault(getattr(inspect.unwrap(kind.forward), "__code__", None), kind.__name__)
        kinds += kind.__subclasses__()
    running = (frame.f_code for frame, _ in traceback.walk_stack(None))
    return next((names[code] for code in running if code in names), "What is applied")


def modules_of(model: object) -> dict[str, torch.nn.Module]:
    """By their paths. A bound method has its owner's, and a plain function has none."""
    owner = getattr(model, "__self__", model)
    return dict(owner.named_modules()) if isinstance(owner, torch.nn.Module) else {}
