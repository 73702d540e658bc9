"""Where in the user's model an op is, from Python's stack."""

import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.utils.checkpoint

from ipusim._tracing.scopes import is_library

_TORCH = os.path.dirname(torch.__file__) + os.sep
_MODULE_CALL = torch.nn.Module._call_impl.__code__
_FUNCTION = torch.autograd.function.__file__
_CHECKPOINT = torch.utils.checkpoint.__file__


class Whereabouts(NamedTuple):
    file: str = ""
    line: int = 0
    module: str = ""
    is_checkpointed: bool = False
    function: type | None = None  # the `autograd.Function` whose `forward` it is in

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f" (in {self.module})" if self.module else "")


def locate(paths: Mapping[int, str]) -> Whereabouts:
    """`paths` has the name of each module, by its id."""
    file, line, module, is_checkpointed, function = "", 0, None, False, None
    frame = sys._getframe(1)
    while frame.f_back:
        name = frame.f_code.co_filename
        if frame.f_code is _MODULE_CALL and module is None:
            module = paths.get(id(frame.f_locals["self"]))
        elif name == _FUNCTION and frame.f_code.co_name == "apply":
            function = frame.f_locals["cls"]
        elif name == _CHECKPOINT:
            is_checkpointed = True
        elif not file and not name.startswith(_TORCH) and not is_library(name):
            file, line = name, frame.f_lineno
        frame = frame.f_back
    return Whereabouts(file, line, module or "", is_checkpointed, function)
