"""Catches each ATen op, before autograd would take it apart, and finds a way to compute it."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ipusim._torch import aten, decompositions, dtypes, origins, schemas
from ipusim._torch.aten.registry import rule_for
from ipusim._torch.rule_calls import call_rule, shape_from_data
from ipusim._torch.run import Run
from ipusim._torch.schemas import Named
from ipusim._torch.tensors import Traced, undisturbed
from ipusim.ir.errors import Error, IpusimWarning

_MOST_LINES = 3  # that are shown of one unsupported op


class Interpreter(TorchDispatchMode):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run
        self._unsupported: dict[str, dict[str, None]] = {}
        self._decomposing: list[Any] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Inference mode keeps ops whole, and the grad mode then shows only the user's `no_grad`.
        Libraries look at the compiler's flag before they branch on a mask's values."""
        before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
        try:
            with _without_dynamo(), _without_autograd(), origins.noticing_functions(), self:
                yield
        except Exception as error:
            if not self._unsupported:  # or else the zeros that stood in may be the cause
                raise
            raise self._all_unsupported() from error
        finally:
            torch.compiler._is_compiling_flag = before
        if self._unsupported:
            raise self._all_unsupported()

    def _all_unsupported(self) -> Error:
        lines = (
            f"{op} at {', '.join(list(at)[:_MOST_LINES])}" for op, at in self._unsupported.items()
        )
        return Error(
            "These ops have no rule here, and PyTorch does not take them apart:\n  "
            + "\n  ".join(lines)
            + "\nWrite them with other ops."
        )

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        given = schemas.by_name(op, args, kwargs or {})
        if op is torch.ops.aten.lift_fresh.default:  # `torch.tensor(...)`
            self._run.fresh(args[0])
        written = schemas.written_by(op)
        with torch._C.DisableTorchFunction():  # still on under `torch.FloatTensor(n)`
            results = self._route(
                op, pytree.tree_map_only(torch.Tensor, self._run.traced, given), written
            )
        if not written or not schemas.returns_aliases(op):
            return results
        # An op returns the very tensors that it wrote.
        return given[written[0]] if len(written) == 1 else tuple(map(given.get, written))

    def _route(self, op: Any, named: Named, written: list[str]) -> Any:
        if schemas.asks_for_values(op):
            return self._python_value(op, named)
        with self:
            if torch.Tag.inplace_view in op.tags:
                return self._lay_out(op, named)
            if schemas.has_out(op):
                return self._by_functional(op, named, written)
            named = aten.prepared(schemas.name_of(op), named)
        if named.get("generator") is not None:
            warnings.warn(
                f"The generator at {self._run.where()} has no effect: the device draws from the "
                "seed in the model's options.",
                IpusimWarning,
                stacklevel=2,
            )
        if rule := rule_for(op, named):
            return call_rule(self._run, rule, op, named, written)
        with self:
            if schemas.is_in_place(op) and not schemas.is_composite(op):
                return self._by_functional(op, named, written)
            if (results := self._decomposed(op, named)) is not NotImplemented:
                return results
        return self._without_rule(op, named)

    def _python_value(self, op: Any, named: Named) -> Any:
        if schemas.are_known(named):
            return schemas.on_constants(op, named)
        raise Error(
            f"Python reads the values of a tensor at {self._run.where()}, but a compiled model "
            "cannot branch or take sizes from its data. Use torch.where, or poptorch.cond."
        )

    def _lay_out(self, op: Any, named: Named) -> None:
        """An op that changes which elements a tensor shows, such as `squeeze_`."""
        x, name = named["self"], schemas.name_of(op)
        if name in ("resize_", "resize_as_"):
            shape = named["size"] if name == "resize_" else named["the_template"].shape
            count = math.prod(shape)
            if not x.is_contiguous() or count > x.numel() > 0:
                raise Error(f"{name} at {self._run.where()} reaches outside its tensor. Use F.pad.")
            x.become(x.view(-1)[:count].view(shape) if x.numel() else x.new_zeros(shape))
        elif name == "set_":
            raise Error(
                f"The storage of a tensor cannot be set, at {self._run.where()}. Use copy_."
            )
        else:
            x.become(schemas.call(schemas.functional(op), op, named))

    def _by_functional(self, op: Any, named: Named, written: list[str]) -> Any:
        """An op that writes, as the op that returns what it would write."""
        if (functional := schemas.functional(op)) is None:
            with undisturbed():
                return self._without_rule(op, named)
        is_out = schemas.has_out(op)
        operands = {k: x for k, x in named.items() if not (is_out and k in written)}
        results = pytree.tree_leaves(schemas.call(functional, op, operands))
        targets = pytree.tree_leaves([named[k] for k in written])
        for target, new in zip(targets, results, strict=False):
            if is_out and target.shape != new.shape:
                target.resize_(new.shape)
            target.copy_(new)
        return None

    def _decomposed(self, op: Any, named: Named) -> Any:
        function = decompositions.find(op)
        if function is None or self._decomposing.count(op) > 2:  # some lead back to themselves
            return NotImplemented
        self._decomposing.append(op)
        try:
            results = schemas.call(function, op, named)
        except decompositions.NotConstant:
            raise shape_from_data(self._run, op) from None
        except RuntimeError as error:
            if op._schema.is_mutable or "type" not in str(error):
                raise
            results = schemas.call(function, op, schemas.widened(named))
        finally:
            self._decomposing.pop()
        if schemas.is_composite(op) or schemas.returns_aliases(op) or op.namespace != "aten":
            return results
        # These were written for graphs without writes, and may return a view for a copy.
        roots = [x.cell.root for x in pytree.tree_leaves(named) if isinstance(x, Traced)]
        return pytree.tree_map_only(
            Traced, lambda y: y.clone() if y.cell.root in roots else y, results
        )

    def _without_rule(self, op: Any, named: Named) -> Any:
        """It is computed now if it can be. Otherwise zeros stand in, until all are known."""
        if schemas.are_known(named) and not schemas.is_random(op) and not op._schema.is_mutable:
            return pytree.tree_map_only(
                torch.Tensor, self._run.fresh, schemas.on_constants(op, named)
            )
        if torch.Tag.dynamic_output_shape in op.tags:
            raise shape_from_data(self._run, op)
        self._unsupported.setdefault(op.name(), {})[str(self._run.where())] = None
        try:
            metas = schemas.on_meta(op, named)
        except RuntimeError:
            metas = next((x.meta for x in pytree.tree_leaves(named) if isinstance(x, Traced)), None)
        return pytree.tree_map_only(torch.Tensor, self._zeros_like, metas)

    def _zeros_like(self, meta: torch.Tensor) -> Traced:
        return self._run.wrap(jnp.zeros(meta.shape, dtypes.on_device(meta.dtype)), meta.dtype)


@contextlib.contextmanager
def _without_dynamo() -> Iterator[None]:
    """It would give up on what `torch.cond` or `torch.compile` hands it, and never try it again."""
    with torch.compiler.set_stance("force_eager"):
        yield


@contextlib.contextmanager
def _without_autograd() -> Iterator[None]:
    """Inference mode alone would still tie a view of a parameter to that parameter's version."""
    views = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
    with torch.inference_mode(), torch.enable_grad(), torch._C._ExcludeDispatchKeyGuard(views):
        yield
