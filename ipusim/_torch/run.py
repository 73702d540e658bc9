"""One run of a model's `forward`: its tensors, its random keys, and the place of its next op."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.utils import _pytree as pytree

from ipusim._torch import dtypes, origins
from ipusim._torch.origins import modules_of
from ipusim._torch.tensors import Array, Cell, Traced, undisturbed, with_gradient_of
from ipusim._tracing.scopes import annotate
from ipusim.ir.errors import Error, IpusimWarning

SMALL = 2**14  # constants of up to this many elements are also computed, for Python to read


class Run:
    """
    Attributes:
        settings: Fields of the IR's `Settings` for the next ops.
        scopes: Names that go before the module's in their origins.
        draws: How many keys have been made of the one that `key` gives.
        differentiated: The parameters and buffers that required a gradient when they were read.
        before_op: A check that is made before each op.
    """

    def __init__(self, model: Any, key: Callable[[], Array], trains: bool) -> None:
        modules = modules_of(model).items()
        self._paths = {id(module): name.replace(".", "/") for name, module in modules}
        self.key, self.trains, self.draws = key, trains, 0
        self.settings: dict[str, Any] = {}
        self.scopes: list[str] = []
        self.before_op: Callable[[], None] = lambda: None
        self.depth = 0  # of loops and branches
        self.differentiated: set[Cell] = set()
        self._variables: dict[Cell, torch.Tensor] = {}
        self._outside: dict[int, tuple[torch.Tensor, Traced]] = {}

    def wrap(self, value: Array, dtype: torch.dtype | None = None) -> Traced:
        with undisturbed():
            meta = torch.empty(
                value.shape, dtype=dtype or dtypes.in_torch(value.dtype), device="meta"
            )
            return Traced(self.cell(value), meta)

    def bind(self, real: torch.Tensor, value: Array) -> Traced:
        """Have a parameter or a buffer stand for `value`, wherever the model keeps it."""
        made = self._stand_in(real, value)
        self._variables[made.cell] = real
        return made

    def _stand_in(self, real: torch.Tensor, value: Array) -> Traced:
        self._outside[id(real)] = real, self.wrap(value, real.dtype)
        return self._outside[id(real)][1]

    def traced(self, x: torch.Tensor) -> Traced:
        """A tensor that is neither traced nor bound is a constant."""
        if isinstance(x, Traced):
            return x
        if id(x) not in self._outside:
            # A loop's body may be the first to read it, and its tracers do not outlive it.
            with undisturbed(), jax.ensure_compile_time_eval():
                data = torch.zeros(x.shape, dtype=x.dtype) if x.is_meta else x.detach().clone()
                made = self._stand_in(x, jnp.asarray(dtypes.to_array(data, "A constant")))
            made.cell.is_kept, made.cell.depth = True, 0
            if x.numel() <= SMALL:
                made.constant, made.cell.is_known = data.contiguous(), True
        return self._outside[id(x)][1]

    def fresh(self, x: torch.Tensor) -> Traced:
        """A constant that `forward` has just made, and so may overwrite."""
        made = self.traced(x)
        made.cell.is_kept, made.cell.depth = False, self.depth
        return made

    def has_met(self, x: Any) -> bool:
        """Whether an op has used this real tensor."""
        return id(x) in self._outside

    def read(self, x: torch.Tensor) -> Array:
        cell = self.traced(x).cell
        has_gradient = torch.is_grad_enabled()
        # `forward` may freeze a parameter for some of its uses.
        if self.trains and has_gradient and (real := self._variables.get(cell)) is not None:
            if real.requires_grad:
                self.differentiated.add(cell)
            elif isinstance(real, torch.nn.Parameter):
                has_gradient = False
        return cell.read() if has_gradient else jax.lax.stop_gradient(cell.read())

    def next_key(self) -> Array:
        self.draws += 1
        return jax.random.fold_in(self.key(), self.draws)

    def where(self) -> origins.Whereabouts:
        return origins.locate(self._paths)

    def located(self) -> contextlib.AbstractContextManager[None]:
        """Give the JAX ops made inside the current line, module and settings."""
        at = self.where()
        if self.trains and (function := origins.custom_function()):
            is_checkpoint = function == "CheckpointFunction"
            way = "Pass use_reentrant=False" if is_checkpoint else "Write it with PyTorch's ops"
            raise Error(
                f"{function}, at {at}, is an autograd.Function, whose own backward "
                f"cannot be compiled. {way}."
            )
        self.before_op()
        marks = {"recompute": "checkpoint"} if at.is_checkpointed else {}
        module = "/".join(filter(None, (*self.scopes, at.module)))
        return annotate(file=at.file, line=at.line, module=module, **marks, **self.settings)

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Call a JAX function on a tree of tensors, for a tree of new ones."""
        with self.located():
            results = function(*pytree.tree_map_only(torch.Tensor, self.read, operands))
        return pytree.tree_map_only(jax.Array, self.wrap, results)

    def cell(self, value: Array) -> Cell:
        cell = Cell(value)
        cell.depth = self.depth
        return cell

    def set_data(self, x: torch.Tensor, new: torch.Tensor) -> None:
        """`x.data = new`. Earlier views of `x` keep the old values."""
        target = self.traced(x)
        if (new.shape, new.dtype) != (x.shape, x.dtype):
            raise Error(f"Assigning to .data changes a shape or a type at {self.where()}.")
        with undisturbed(), self.located():
            value = self.read(new)
            target.cell.leave_storage()
            with torch.no_grad():
                self.write(target, value)

    def write(self, target: Traced, new: Array, is_known: bool = False) -> None:
        cell = target.cell
        if cell.root.depth < self.depth:
            raise Error(
                f"A tensor from outside a loop or a branch is overwritten inside it, at "
                f"{self.where()}. Pass it in, and return its new value."
            )
        if cell.root.is_kept and not cell.root.writes:
            warnings.warn(
                f"The tensor that is overwritten at {self.where()} is a constant, so each run "
                "starts from its first values. To keep the new ones, use register_buffer.",
                IpusimWarning,
                stacklevel=2,
            )
        if not cell.root.writes:
            cell.root.first_write = str(self.where())
        old = cell.read()
        new = new.astype(old.dtype)
        is_unseen = self.trains and not torch.is_grad_enabled()
        cell.write(with_gradient_of(old, new) if is_unseen else new)
        cell.root.is_known, target.terms = is_known, None
