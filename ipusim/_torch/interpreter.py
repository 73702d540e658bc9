"""Catches each ATen op, before autograd would take it apart, and gives it to its JAX rule."""

import contextlib
import functools
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ipusim._torch import aten, decompositions, dtypes, origins, schemas, slices
from ipusim._torch.aten.registry import Rule, Writing, rule_for
from ipusim._torch.schemas import Named
from ipusim._torch.tensors import Array, Cell, Traced, with_gradient_of
from ipusim._tracing.scopes import annotate
from ipusim.ir.errors import Error, IpusimWarning

_SMALL = 2**14  # constants of up to this many elements are also computed, for Python to read
_MOST_LINES = 3  # that are shown of one unsupported op


class _PerThread(threading.local):
    interpreter: "Interpreter | None" = None


_OPEN = _PerThread()


def current() -> "Interpreter | None":
    return _OPEN.interpreter


class Interpreter(TorchDispatchMode):
    """
    Attributes:
        settings: Fields of the IR's `Settings` for the next ops.
        scopes: Names that go before the module's in their origins.
        draws: How many keys have been made of the one that `key` gives.
        before_op: A check that is made before each op.
    """

    def __init__(self, model: Any, key: Callable[[], Array], trains: bool) -> None:
        super().__init__()
        modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
        self._paths = {id(module): name.replace(".", "/") for name, module in modules}
        self.key, self.trains, self.draws = key, trains, 0
        self.settings: dict[str, Any] = {}
        self.scopes: list[str] = []
        self.before_op: Callable[[], None] = lambda: None
        self.depth = 0  # of loops and branches
        self._outside: dict[int, tuple[torch.Tensor, Traced]] = {}
        self._unsupported: dict[str, dict[str, None]] = {}
        self._decomposing: list[Any] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Inference mode keeps ops whole, and the grad mode then shows only the user's `no_grad`.
        Libraries look at the compiler's flag before they branch on a mask's values."""
        before = _OPEN.interpreter, torch.compiler._is_compiling_flag
        _OPEN.interpreter, torch.compiler._is_compiling_flag = self, True
        try:
            with _without_autograd(), origins.noticing_functions(), self:
                yield
        except Exception as error:
            if not self._unsupported:  # or else the zeros that stood in may be the cause
                raise
            raise self._all_unsupported() from error
        finally:
            _OPEN.interpreter, torch.compiler._is_compiling_flag = before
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

    # Tensors

    def wrap(self, value: Array, dtype: torch.dtype | None = None) -> Traced:
        with undisturbed():
            meta = torch.empty(
                value.shape, dtype=dtype or dtypes.in_torch(value.dtype), device="meta"
            )
            return Traced(self._cell(value), meta)

    def bind(self, real: torch.Tensor, value: Array) -> Traced:
        """Have a parameter or a buffer stand for `value`, wherever the model keeps it."""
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
                made = self.bind(x, jnp.asarray(dtypes.to_array(data, "A constant")))
            made.cell.is_kept, made.cell.depth = True, 0
            if x.numel() <= _SMALL:
                made.constant, made.cell.is_known = data.contiguous(), True
        return self._outside[id(x)][1]

    def has_met(self, x: Any) -> bool:
        """Whether an op has used this real tensor."""
        return id(x) in self._outside

    def read(self, x: torch.Tensor) -> Array:
        value = self.traced(x).cell.read()
        return value if torch.is_grad_enabled() else jax.lax.stop_gradient(value)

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

    def _cell(self, value: Array) -> Cell:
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
                self._write(target, value)

    # Ops

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        given = schemas.by_name(op, args, kwargs or {})
        if op is torch.ops.aten.lift_fresh.default:  # `torch.tensor(...)`
            self._fresh(args[0])
        written = schemas.written_by(op)
        with torch._C.DisableTorchFunction():  # still on under `torch.FloatTensor(n)`
            results = self._run(op, pytree.tree_map_only(torch.Tensor, self.traced, given), written)
        if not written or not schemas.returns_aliases(op):
            return results
        # An op returns the very tensors that it wrote.
        return given[written[0]] if len(written) == 1 else tuple(map(given.get, written))

    def _run(self, op: Any, named: Named, written: list[str]) -> Any:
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
                f"The generator at {self.where()} has no effect: the device draws from the seed "
                "in the model's options.",
                IpusimWarning,
                stacklevel=2,
            )
        if rule := rule_for(op, named):
            return self._by_rule(rule, op, named, written)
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
            f"Python reads the values of a tensor at {self.where()}, but a compiled model cannot "
            "branch or take sizes from its data. Use torch.where, or poptorch.cond."
        )

    def _lay_out(self, op: Any, named: Named) -> None:
        """An op that changes which elements a tensor shows, such as `squeeze_`."""
        x, name = named["self"], schemas.name_of(op)
        if name in ("resize_", "resize_as_"):
            shape = named["size"] if name == "resize_" else named["the_template"].shape
            count = math.prod(shape)
            if not x.is_contiguous() or count > x.numel() > 0:
                raise Error(f"{name} at {self.where()} reaches outside its tensor. Use F.pad.")
            x.become(x.view(-1)[:count].view(shape) if x.numel() else x.new_zeros(shape))
        elif name == "set_":
            raise Error(f"The storage of a tensor cannot be set, at {self.where()}. Use copy_.")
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
            raise self._shape_from_data(op) from None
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
            return pytree.tree_map_only(torch.Tensor, self._fresh, schemas.on_constants(op, named))
        if torch.Tag.dynamic_output_shape in op.tags:
            raise self._shape_from_data(op)
        self._unsupported.setdefault(op.name(), {})[str(self.where())] = None
        try:
            metas = schemas.on_meta(op, named)
        except RuntimeError:
            metas = next((x.meta for x in pytree.tree_leaves(named) if isinstance(x, Traced)), None)
        return pytree.tree_map_only(torch.Tensor, self._zeros_like, metas)

    def _fresh(self, x: torch.Tensor) -> Traced:
        made = self.traced(x)
        made.cell.is_kept, made.cell.depth = False, self.depth
        return made

    def _zeros_like(self, meta: torch.Tensor) -> Traced:
        return self.wrap(jnp.zeros(meta.shape, dtypes.on_device(meta.dtype)), meta.dtype)

    def _shape_from_data(self, op: Any) -> Error:
        return Error(
            f"The shape of the result of {op.name()} at {self.where()} depends on data, and an IPU "
            "needs every shape when it compiles. Mask with torch.where instead of selecting."
        )

    def _by_rule(self, rule: Rule, op: Any, named: Named, written: list[str]) -> Any:
        metas, is_plain = self._types(op, named) if rule.is_typed else (None, False)
        out = pytree.tree_map_only(torch.Tensor, _spec, metas)
        first = next(iter(named.values()), None)
        with self.located():
            values = pytree.tree_map_only(Traced, self.read, named)
            if torch.Tag.pointwise in op.tags or rule.promotes:
                values = aten.promoted(op, named, values, out)
            try:
                results = rule(values, out=out, draw=self.next_key, op=op, torch_arguments=named)
            except (Error, NotImplementedError, OverflowError, TypeError, ValueError) as error:
                raise Error(f"{op.name()} at {self.where()}: {error}") from error
            if isinstance(results, Writing):
                for name, new in results.writes.items():
                    self._write(named[name], new)
                results = results.result
            if metas is None:
                return pytree.tree_map_only(jax.Array, self._wrap_like(named), results)
            parts = list(map(_fitted, pytree.tree_leaves(results), pytree.tree_leaves(out)))
            is_small = all(part.size <= _SMALL for part in parts)
            is_known = is_plain and is_small and schemas.are_known(named)
            is_known = is_known and not schemas.is_random(op)
            if not is_known:
                self._check_gradient(parts)
            constants = pytree.tree_leaves(schemas.on_constants(op, named)) if is_known else []
            if schemas.is_in_place(op):
                return self._write(named[written[0]], parts[0], is_known)

        made = []
        for position, (part, meta) in enumerate(zip(parts, pytree.tree_leaves(metas), strict=True)):
            if isinstance(first, Traced) and meta.untyped_storage() is first.meta.untyped_storage():
                view = functools.partial(_viewed, rule, values, out, named, position)
                is_detached = schemas.name_of(op) == "detach" or not torch.is_grad_enabled()
                put = aten.inverse_of(op, view, values)
                cell = first.cell.viewed(part, view, put, is_detached and self.trains)
            else:
                cell = self._cell(part)
                cell.is_known = is_known
            made.append(Traced(cell, meta, constants[position] if is_known else None))
        if len(made) == 1:
            made[0].terms = slices.terms_of(op, named, made[0])
        return pytree.tree_unflatten(made, pytree.tree_structure(metas))

    def _check_gradient(self, results: Sequence[Array]) -> None:
        if self.trains and torch.is_grad_enabled() and any(map(jnp.iscomplexobj, results)):
            raise Error(
                f"No gradient passes through the complex numbers at {self.where()}. Keep the real "
                "and imaginary parts in tensors of their own."
            )

    def _wrap_like(self, named: Named) -> Callable[[Array], Traced]:
        """For results that PyTorch has not typed: the 64-bit types that the device narrows."""
        first = next(x for x in pytree.tree_leaves(named) if isinstance(x, Traced))
        wide = {dtypes.on_device(dtype): dtype for dtype in (first.dtype, torch.int64)}
        return lambda value: self.wrap(value, wide.get(value.dtype))

    def _types(self, op: Any, named: Named) -> tuple[Any, bool]:
        """The results on the meta device, and whether PyTorch takes the operands as they are. As
        in PopTorch, halves mix with floats, and int32 does for an index."""
        try:
            return schemas.on_meta(op, named), True
        except schemas.REFUSALS as error:
            if "nonzero" in str(error):
                raise self._shape_from_data(op) from None
            try:
                return schemas.on_meta(op, named, widens=True), False
            except schemas.REFUSALS:
                raise error from None

    def _write(self, target: Traced, new: Array, is_known: bool = False) -> None:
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
        old = cell.read()
        new = new.astype(old.dtype)
        is_unseen = self.trains and not torch.is_grad_enabled()
        cell.write(with_gradient_of(old, new) if is_unseen else new)
        cell.root.is_known, target.terms = is_known, None


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


@contextlib.contextmanager
def _without_autograd() -> Iterator[None]:
    """Inference mode alone would still tie a view of a parameter to that parameter's version."""
    views = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
    with torch.inference_mode(), torch.enable_grad(), torch._C._ExcludeDispatchKeyGuard(views):
        yield


def _spec(meta: torch.Tensor) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(meta.shape), dtypes.on_device(meta.dtype))


def _fitted(value: Any, spec: jax.ShapeDtypeStruct) -> Array:
    x = jnp.asarray(value).astype(spec.dtype)
    return x.reshape(spec.shape) if x.size == spec.size else jnp.broadcast_to(x, spec.shape)


def _viewed(
    rule: Rule, values: dict[str, Any], out: Any, named: dict[str, Any], position: int, x: Array
) -> Array:
    results = rule({**values, next(iter(values)): x}, out=out, draw=None, torch_arguments=named)
    return pytree.tree_leaves(results)[position].reshape(pytree.tree_leaves(out)[position].shape)
