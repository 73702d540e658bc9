"""The functions that wrap a model in an executor."""

import weakref
from typing import Any

import torch

from ipusim._files import PathLike
from ipusim._graphcore.errors import BadState
from ipusim.lowering.tiles.targets import Target
from ipusim.poptorch import optim
from ipusim.poptorch._compilation import Own
from ipusim.poptorch._errors import Error
from ipusim.poptorch._executor import PoplarExecutor
from ipusim.poptorch._optimizers import kind_of

_TRAINERS: Any = weakref.WeakValueDictionary()  # the executor that trains each module, by its id


def inferenceModel(
    model: Any, options: Any = None, *, target: str | Target | None = None, overrides: Own = None
) -> PoplarExecutor:
    """`options` may also be an `ipusim.Options`. `overrides` is one to lay over PopTorch's."""
    module = model.model if isinstance(model, PoplarExecutor) else model
    return PoplarExecutor(module, options, None, target, overrides)


def trainingModel(
    model: Any,
    options: Any = None,
    optimizer: Any = None,
    *,
    target: str | Target | None = None,
    overrides: Own = None,
) -> PoplarExecutor:
    """As `inferenceModel`, for a model whose `forward` computes one loss."""
    module = model.model if isinstance(model, PoplarExecutor) else model
    if not isinstance(module, torch.nn.Module):
        raise Error(f"trainingModel takes a torch.nn.Module, not {module!r}.")
    if id(module) in _TRAINERS and _TRAINERS[id(module)].isCompiled():
        raise BadState(
            "Model has already been wrapped in 'poptorch.trainingModel'. Destroy that one."
        )
    if optimizer is None:
        optimizer = optim.SGD([{"params": list(module.parameters())}], lr=0.01)
    kind_of(optimizer, warns=True)
    executor = _TRAINERS[id(module)] = PoplarExecutor(module, options, optimizer, target, overrides)
    return executor


def load(filename: PathLike, edit_opts_fn: Any = None) -> PoplarExecutor:
    raise Error(
        "poptorch.load would unpickle a model, which ipusim never does. Build the model, wrap it, "
        "and call loadExecutable on the result."
    )
