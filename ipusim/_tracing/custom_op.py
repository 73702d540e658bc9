"""Users' own ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ipusim._tracing.values import abstract
from ipusim.ir.builder import Builder
from ipusim.ir.errors import Error
from ipusim.ir.graph import Spec, Tensor
from ipusim.lowering.xla.marking import as_op


@dataclass(frozen=True)
class CustomOp:
    """Call it on arrays in JAX code, or `add_to` a builder. It stays one op in the IR."""

    function: Callable[..., Any]
    name: str
    shape: Callable[..., Any] | None
    gradient: Callable[..., Any] | None
    cycles: int | Callable[..., int] | None

    def __call__(self, *operands: Any) -> Any:
        arrays = [jnp.asarray(x) for x in operands]
        tree, attrs = self._describe([Spec(x.shape, x.dtype) for x in arrays])
        del attrs["results"]

        @jax.custom_jvp
        def without_rule(*xs: jax.Array) -> Any:
            return as_op("opaque", self._flat, xs, **attrs)

        without_rule.defjvp(lambda xs, slopes: jax.jvp(self._flat, xs, slopes))
        marked = self._with_rule(without_rule.fun, tree) if self.gradient else without_rule
        return tree.unflatten(marked(*arrays))

    def add_to(self, builder: Builder, *operands: Tensor) -> Any:
        """Add the op to a graph, and return its result, or a tuple of several."""
        tree, attrs = self._describe([x.spec for x in operands])
        function = self._with_rule(self._flat, tree) if self.gradient else self._flat
        return tree.unflatten(builder.emit("opaque", *operands, function=function, **attrs).outputs)

    def _flat(self, *operands: Any) -> list[jax.Array]:
        return jax.tree.leaves(self.function(*operands))

    def _describe(self, operands: Sequence[Spec]) -> tuple[Any, dict[str, Any]]:
        shapes = [abstract(spec) for spec in operands]
        leaves, tree = jax.tree.flatten(jax.eval_shape(self.function, *shapes))
        results = tuple(Spec(y.shape, y.dtype) for y in leaves)
        if self.shape:
            declared = self.shape(*shapes)
            listed = [declared] if hasattr(declared, "shape") else declared
            stated = tuple(Spec(tuple(y.shape), jnp.dtype(y.dtype)) for y in listed)
            if stated != results:
                raise Error(
                    f"The shape rule of {self.name} promises {', '.join(map(str, stated))}, but "
                    f"its function gives {', '.join(map(str, results))}. Make them agree."
                )
        cycles = self.cycles(*shapes) if callable(self.cycles) else self.cycles
        if cycles is not None and not cycles >= 0:
            raise Error(f"The cycles of {self.name} must be 0 or more, not {cycles}.")
        estimate = None if cycles is None else int(cycles)
        return tree, {"name": self.name, "results": results, "cycles": estimate, "custom": True}

    def _with_rule(self, flat: Callable[..., Any], tree: Any) -> Callable[..., Any]:
        def forward(*xs: jax.Array) -> Any:
            ys = flat(*xs)
            return ys, (xs, ys)

        def backward(saved: Any, dys: Any) -> tuple[Any, ...]:
            assert self.gradient is not None
            xs, ys = saved
            given = self.gradient(xs, tree.unflatten(ys), tree.unflatten(dys))
            gradients = tuple(given) if isinstance(given, list | tuple) else (given,)
            shapes = [g if g is None else jnp.shape(g) for g in gradients]
            if len(shapes) != len(xs) or any(
                s not in (None, x.shape) for s, x in zip(shapes, xs, strict=True)
            ):
                raise Error(
                    f"The gradient of {self.name} must give an array or None for each operand, of "
                    f"shapes {[x.shape for x in xs]}, but gives {shapes}."
                )
            return gradients

        function = jax.custom_vjp(flat)
        function.defvjp(forward, backward)
        return function


def custom_op(
    function: Callable[..., Any],
    *,
    name: str | None = None,
    shape: Callable[..., Any] | None = None,
    gradient: Callable[..., Any] | None = None,
    cycles: int | Callable[..., int] | None = None,
) -> CustomOp:
    """An op of your own, from a JAX function of arrays that returns an array or a tuple of them.

    `shape(*operands)` states the results, and may refuse operands by raising. `cycles` is an
    estimate for reports, or a function that gives one. Both get a `jax.ShapeDtypeStruct` for each
    operand. `gradient(operands, result, result_gradient)` returns a gradient or None for each
    operand; without it, JAX differentiates the function.
    """
    if not callable(function):
        raise Error(f"ipusim.custom_op takes a JAX function, not {function!r}.")
    title = name or getattr(function, "__name__", "custom")
    return CustomOp(function, title, shape, gradient, cycles)
