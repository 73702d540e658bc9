"""Catches each ATen op, before autograd would take it apart, and gives it to its JAX rule."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ipusim._torch import aten, dtypes, origins, slices
from ipusim._torch.aten.registry import Rule, Writing, rule_for
from ipusim._torch.tensors import Array, Cell, Traced
from ipusim._tracing.scopes import annotate
from ipusim.ir.errors import Error

_SMALL = 2**14  # constants of up to this many elements are also computed, for Python to read
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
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
            with torch.inference_mode(), torch.enable_grad(), _without_view_tracking(), self:
                yield
        finally:
            _OPEN.interpreter, torch.compiler._is_compiling_flag = before
        if self._unsupported:
            lines = (
                f"{op} at {', '.join(list(at)[:_MOST_LINES])}"
                for op, at in self._unsupported.items()
            )
            raise Error(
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
            with undisturbed():
                data = torch.zeros(x.shape, dtype=x.dtype) if x.is_meta else x.detach().clone()
                made = self.bind(x, jnp.asarray(dtypes.to_array(data, "A constant")))
            if x.numel() <= _SMALL:
                made.constant, made.cell.is_known = data.contiguous(), True
        return self._outside[id(x)][1]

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
        if at.function and self.trains:
            is_checkpoint = at.function.__name__ == "CheckpointFunction"
            way = "Pass use_reentrant=False" if is_checkpoint else "Write it with PyTorch's ops"
            raise Error(
                f"{at.function.__name__}, at {at}, is an autograd.Function, whose own backward "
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

    def _cell(self, value: Array, *view: Any) -> Cell:
        cell = Cell(value, *view)
        cell.depth = self.depth
        return cell

    # Ops

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        named = _by_name(op, *pytree.tree_map_only(torch.Tensor, self.traced, (args, kwargs or {})))
        written = [
            each.name
            for each in op._schema.arguments
            if each.alias_info and each.alias_info.is_write
        ]
        results = self._run(op, named, written)
        if not written or not op._schema.returns or op._schema.returns[0].alias_info is None:
            return results
        given = _by_name(op, args, kwargs or {})  # an op returns the very tensors that it wrote
        return given[written[0]] if len(written) == 1 else tuple(map(given.get, written))

    def _run(self, op: Any, named: dict[str, Any], written: list[str]) -> Any:
        name = op.overloadpacket.__name__
        if _asks_for_values(op):
            return self._python_value(op, named)
        if torch.Tag.inplace_view in op.tags and not name.startswith("resize"):
            with self:
                return named["self"].become(_call(_functional(op), op, named))
        named = aten.with_static_indices(name, named, self.traced)
        is_out = any(each.is_out for each in op._schema.arguments)
        rule = None if is_out else rule_for(op, named)
        if rule:
            return self._by_rule(rule, op, named, written)
        with self:
            if written and (is_out or not op.has_kernel_for_dispatch_key(_COMPOSITE)):
                return self._by_functional(op, named, written, is_out)
            if (results := self._decomposed(op, named)) is not NotImplemented:
                return results
        return self._without_rule(op, named)

    def _python_value(self, op: Any, named: dict[str, Any]) -> Any:
        if (known := _constants(named)) is not None:
            return _call(op, op, known)
        raise Error(
            f"Python reads the values of a tensor at {self.where()}, but a compiled model cannot "
            "branch or take sizes from its data. Use torch.where, or poptorch.cond."
        )

    def _by_functional(
        self, op: Any, named: dict[str, Any], written: list[str], is_out: bool
    ) -> Any:
        """An op that writes, as the op that returns what it would write."""
        if (functional := _functional(op)) is None:
            return self._without_rule(op, named)
        operands = {k: x for k, x in named.items() if not (is_out and k in written)}
        results = pytree.tree_leaves(_call(functional, op, operands))
        for target, new in zip(
            pytree.tree_leaves([named[k] for k in written]), results, strict=False
        ):
            if target.shape != new.shape and is_out:
                raise Error(f"`out` has another shape than the result at {self.where()}.")
            target.copy_(new)
        return None

    def _decomposed(self, op: Any, named: dict[str, Any]) -> Any:
        is_composite = op.has_kernel_for_dispatch_key(_COMPOSITE)
        function = op.decompose if is_composite else decomposition_table.get(op)
        if function is None or self._decomposing.count(op) > 2:  # some lead back to themselves
            return NotImplemented
        self._decomposing.append(op)
        try:
            return _call(function, op, named)
        finally:
            self._decomposing.pop()

    def _without_rule(self, op: Any, named: dict[str, Any]) -> Any:
        """It is computed now if it can be. Otherwise zeros stand in, until all are known."""
        if (known := _constants(named)) is not None and _is_repeatable(op):
            return pytree.tree_map_only(torch.Tensor, self.traced, _call(op, op, known))
        if torch.Tag.dynamic_output_shape in op.tags:
            raise self._shape_from_data(op)
        self._unsupported.setdefault(op.name(), {})[str(self.where())] = None
        try:
            metas = _on_meta(op, named)
        except (RuntimeError, NotImplementedError):
            metas = next((x.meta for x in pytree.tree_leaves(named) if isinstance(x, Traced)), None)
        return pytree.tree_map_only(torch.Tensor, self._zeros_like, metas)

    def _zeros_like(self, meta: torch.Tensor) -> Traced:
        return self.wrap(jnp.zeros(meta.shape, dtypes.on_device(meta.dtype)), meta.dtype)

    def _shape_from_data(self, op: Any) -> Error:
        return Error(
            f"The shape of the result of {op.name()} at {self.where()} depends on data, and an IPU "
            "needs every shape when it compiles. Mask with torch.where instead of selecting."
        )

    def _by_rule(self, rule: Rule, op: Any, named: dict[str, Any], written: list[str]) -> Any:
        metas = self._types(op, named) if rule.is_typed else None
        out = pytree.tree_map_only(torch.Tensor, _spec, metas)
        first = next(iter(named.values()), None)
        with self.located():
            values = pytree.tree_map_only(Traced, self.read, named)
            if torch.Tag.pointwise in op.tags or rule.promotes:
                values = aten.promoted(named, values, out)
            results = rule(values, out=out, draw=self.next_key, op=op, torch_arguments=named)
            if isinstance(results, Writing):
                for name, new in results.writes.items():
                    self._write(named[name], new)
                results = results.result
            if metas is None:
                return pytree.tree_map_only(jax.Array, self.wrap, results)
            parts = list(map(_fitted, pytree.tree_leaves(results), pytree.tree_leaves(out)))
            is_small = all(part.size <= _SMALL for part in parts) and _is_repeatable(op, True)
            known = _constants(named) if is_small else None
            constants = (
                pytree.tree_leaves(_call(op, op, _on(op, known, "cpu")))
                if known is not None
                else []
            )
            if written:
                return self._write(named[written[0]], parts[0], is_known=bool(constants))

        made = []
        for position, (part, meta) in enumerate(zip(parts, pytree.tree_leaves(metas), strict=True)):
            if isinstance(first, Traced) and meta.untyped_storage() is first.meta.untyped_storage():
                view = functools.partial(_viewed, rule, values, out, named, position)
                put = aten.inverse_of(op, view, values, torch.is_grad_enabled())
                cell = self._cell(part, first.cell, view, put)
            else:
                cell = self._cell(part)
                cell.is_known = bool(constants)
            made.append(Traced(cell, meta, constants[position] if constants else None))
        if len(made) == 1:
            made[0].terms = slices.terms_of(op, named, made[0])
        return pytree.tree_unflatten(made, pytree.tree_structure(metas))

    def _types(self, op: Any, named: dict[str, Any]) -> Any:
        """The results on the meta device. As in PopTorch, halves mix with floats, and int32 does
        for an index."""
        try:
            return _on_meta(op, named)
        except (RuntimeError, IndexError, AssertionError, NotImplementedError) as error:
            if "nonzero" in str(error):
                raise self._shape_from_data(op) from None
            try:
                return _on_meta(op, named, widens=True)
            except (RuntimeError, IndexError, AssertionError, NotImplementedError):
                raise error from None

    def _write(self, target: Traced, new: Array, is_known: bool = False) -> None:
        cell = target.cell
        if cell.root.depth < self.depth:
            raise Error(
                f"A tensor from outside a loop or a branch is overwritten inside it, at "
                f"{self.where()}. Pass it in, and return its new value."
            )
        old = cell.read()
        new = new.astype(old.dtype)
        cell.write(new if torch.is_grad_enabled() else aten.with_gradient_of(old, new))
        cell.root.is_known, target.terms = is_known, None


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def _without_view_tracking() -> contextlib.AbstractContextManager[Any]:
    """Autograd would still tie a view of a parameter to that parameter's version."""
    return torch._C._ExcludeDispatchKeyGuard(
        torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
    )


def _by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    names = (each.name for each in op._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def _call(function: Any, op: Any, named: Mapping[str, Any]) -> Any:
    """`function` takes the arguments of `op`."""
    keywords = {each.name for each in op._schema.arguments if each.kwarg_only}
    positional = (x for name, x in named.items() if name not in keywords)
    return function(*positional, **{name: x for name, x in named.items() if name in keywords})


def _functional(op: Any) -> Any:
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    return getattr(torch.ops.aten, name, None)


def _asks_for_values(op: Any) -> bool:
    return op.overloadpacket.__name__ in (
        "_local_scalar_dense",
        "item",
        "is_nonzero",
        "equal",
        "allclose",
    )


def _is_repeatable(op: Any, may_write: bool = False) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.name()
    return not is_random and (may_write or not op._schema.is_mutable)


def _constants(named: dict[str, Any]) -> dict[str, Any] | None:
    if any(isinstance(x, Traced) and x.known is None for x in pytree.tree_leaves(named)):
        return None
    return pytree.tree_map_only(Traced, lambda x: x.known, named)


def _on(op: Any, named: dict[str, Any], device: str) -> dict[str, Any]:
    takes_device = any(each.name == "device" for each in op._schema.arguments)
    return {**named, "device": torch.device(device)} if takes_device else named


def _on_meta(op: Any, named: dict[str, Any], widens: bool = False) -> Any:
    def meta(x: Traced) -> torch.Tensor:
        wider = {torch.float16: torch.float32, torch.int32: torch.int64}.get(x.dtype)
        return x.meta.to(wider) if widens and wider else x.meta

    return _call(op, op, _on(op, pytree.tree_map_only(Traced, meta, named), "meta"))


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
