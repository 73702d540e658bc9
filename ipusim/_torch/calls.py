"""What has to be caught at PyTorch's Python functions, before they become ATen ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ipusim._torch import slices
from ipusim._torch.control import Body, branch
from ipusim._torch.run import Run
from ipusim._torch.tensors import Array, Traced
from ipusim.ir.errors import Error

_LOSSES = {
    *(getattr(F, name) for name in dir(F) if name.endswith("_loss") and name[0] != "_"),
    *(F.cross_entropy, F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.kl_div),
}
_TO_THE_HOST = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)
_FROM_LISTS = (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
_FILLED = (torch.full, torch.full_like, torch.Tensor.new_full)
_AUTOGRAD = (
    *(torch.Tensor.backward, torch.Tensor.register_hook),
    *(torch.autograd.backward, torch.autograd.grad),
)


class Calls(TorchFunctionMode):
    """`losses` has the result of each of PyTorch's loss functions."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run
        self.losses: list[tuple[Array, str]] = []

    def add_loss(self, loss: torch.Tensor) -> None:
        if self._run.depth == 0 and torch.is_grad_enabled():  # or else it is a metric
            self.losses.append((self._run.read(loss), str(self._run.where())))

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = {k: _on_cpu(x) if k == "device" else x for k, x in (kwargs or {}).items()}
        if function == torch.Tensor.to:
            args = list(map(_on_cpu, args))
        elif function == torch.Tensor.ipu:  # type: ignore[attr-defined]
            return args[0]
        elif function == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        elif function == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            return self._run.set_data(*args)
        elif isinstance(function, torch._ops.HigherOrderOperator):
            return self._higher_order(function.name(), args)
        elif function in _AUTOGRAD:
            return self._without_autograd(function, *args)
        elif function in _FROM_LISTS and args and _has_traced(args[-1]):
            like = args[0].dtype if function == torch.Tensor.new_tensor else None
            made = _stacked(list(args[-1])).detach()
            return made.to(kwargs.get("dtype") or like or made.dtype)
        elif function in _FILLED and slices.is_unknown(
            value := kwargs.get("fill_value", args[-1:] and args[-1])
        ):
            return _filled(function, value, args, kwargs)
        elif function in _TO_THE_HOST:
            return self._on_the_host(function, *args, **kwargs)
        elif function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            if isinstance(args[1], tuple):
                args = [args[0], tuple(map(_stacked, args[1])), *args[2:]]
            elif _has_only_scalars(args[1]):
                args = [args[0], _stacked(args[1]), *args[2:]]
            key = pytree.tree_map_only(torch.Tensor, self._run.traced, args[1])
            parts = key if isinstance(key, tuple) else (key,)
            if any(map(slices.is_dynamic, parts)):
                return self._indexed(args[0], parts, *args[2:])
        result = (_gaussian_loss if function is F.gaussian_nll_loss else function)(*args, **kwargs)
        if function in _LOSSES:
            self.add_loss(result)
        return result

    def _higher_order(self, name: str, args: Sequence[Any]) -> Any:
        if name != "cond":
            raise Error(
                f"PyTorch's {name}, at {self._run.where()}, cannot be compiled. Use a loop of "
                "Python's, poptorch.for_loop or torch.cond."
            )
        condition, first, second, operands = args
        inputs, structure = pytree.tree_flatten(list(operands))

        def body(function: Callable[..., Any]) -> Body:
            def flat(*xs: torch.Tensor) -> Any:
                with self:  # a mode is off while it handles a call
                    return function(*pytree.tree_unflatten(xs, structure))

            return Body(self._run, flat, inputs)

        return branch(self._run, condition, body(first), body(second))

    def _without_autograd(self, function: Callable[..., Any], *_: Any) -> NoReturn:
        raise Error(
            f"{function.__name__}() at {self._run.where()} needs PyTorch's autograd, which does "
            "not run in a compiled model. Return the loss, and let trainingModel differentiate it."
        )

    def _on_the_host(
        self, function: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if (known := self._run.traced(x).known) is None:
            x.item() if x.numel() == 1 else x.sum().item()  # which says where, and what to do
        with torch._C._DisableTorchDispatch():
            return function(known, *args, **kwargs)

    def _indexed(self, x: torch.Tensor, parts: tuple[Any, ...], *new: Any) -> Any:
        if not new:
            part, static = slices.cut(x, parts, self._window)
            return part[static]
        places = torch.arange(x.numel()).view(x.shape)
        value = torch.as_tensor(new[0], dtype=x.dtype)
        x.copy_(x.flatten().index_put((self._indexed(places, parts),), value).view(x.shape))
        return None

    def _window(self, x: torch.Tensor, axis: int, start: Any, length: int | None) -> torch.Tensor:
        if length is None or not 0 <= length <= x.shape[axis]:
            raise Error(
                f"The size of the sliced tensor at {self._run.where()} must be a constant that "
                "fits, whatever the data. Write the slice as x[start : start + length]."
            )
        return self._run.apply(
            lambda x, start: jax.lax.dynamic_slice_in_dim(x, start.reshape(()), length, axis),
            *(x, torch.as_tensor(start)),
        ).to(x.dtype)


def _on_cpu(x: Any) -> Any:
    """Every tensor is on the emulated device, which passes for the CPU."""
    is_ipu = isinstance(x, str) and x.startswith("ipu")
    return torch.device("cpu") if is_ipu or isinstance(x, torch.device) else x


def _has_traced(x: Any) -> bool:
    return isinstance(x, list | tuple) and any(isinstance(y, Traced) for y in pytree.tree_leaves(x))


def _has_only_scalars(x: Any) -> bool:
    return _has_traced(x) and all(isinstance(y, int) or getattr(y, "ndim", 1) == 0 for y in x)


def _stacked(x: Any) -> Any:
    """PyTorch would read the numbers of a list of tensors from their memory."""
    if not _has_traced(x):
        return x
    parts = (y.reshape(()) if isinstance(y, torch.Tensor) else _stacked(y) for y in x)
    return torch.stack([torch.as_tensor(y) for y in parts])


def _filled(function: Any, value: torch.Tensor, args: Sequence[Any], kwargs: Any) -> torch.Tensor:
    if function is torch.full:
        kwargs = {**kwargs, "dtype": kwargs.get("dtype") or value.dtype}
    others = args if "fill_value" in kwargs else args[:-1]
    return function(*others, **kwargs | {"fill_value": 0}).copy_(value.detach())


def _gaussian_loss(
    x: torch.Tensor, target: torch.Tensor, var: Any, full: bool, eps: float, reduction: str
) -> torch.Tensor:
    """PyTorch's own reads the variances, to check their signs."""
    var = torch.as_tensor(var, dtype=x.dtype)
    var = var[..., None] if var.shape == x.shape[:-1] else var
    var = var.detach().clamp(min=eps) + (var - var.detach())
    losses = (var.log() + (x - target) ** 2 / var + full * math.log(2 * math.pi)) / 2
    return {"none": losses, "mean": losses.mean(), "sum": losses.sum()}[reduction]
