"""Running one function on each tile's entry."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive

from ipusim._tracing.importer import trace
from ipusim._tracing.values import to_ir
from ipusim.ir.errors import Error
from ipusim.ir.graph import is_differentiable
from ipusim.ir.ops.tile_programs import TileWork
from ipusim.lowering.xla.evaluate import Evaluator
from ipusim.lowering.xla.marking import as_op
from ipusim.lowering.xla.tiled.tile_programs import on_every_tile
from ipusim.tiles._array import TileShardedArray, as_array, check_sharded, retyped
from ipusim.tiles._placement import tile_gather, tile_put_replicated

Estimate = float | Callable[..., float]


@dataclass(frozen=True)
class CustomVertex:
    """A JAX function that stands for a hand-written kernel, with the tile cycles it would take."""

    function: Callable[..., Any]
    cycles: Estimate

    def __call__(self, *args: Any, **params: Any) -> Any:
        return self.function(*args, **params)


def custom_vertex(function: Callable[..., Any] | None = None, *, cycles: Estimate) -> Any:
    """Give `tile_map` the cost of a function, in place of the cost of the ops it is written in.

    `cycles` is a number, or a function of the same arguments, each a `jax.ShapeDtypeStruct` of one
    tile's entry. Without `function` this is a decorator.
    """
    if function is None:
        return functools.partial(custom_vertex, cycles=cycles)
    if not callable(function):
        raise Error(f"A custom vertex is a JAX function, not {function!r}.")
    return CustomVertex(function, cycles if callable(cycles) else _checked_cycles(cycles))


def tile_map(
    primitive_or_function: Primitive | Callable[..., Any], /, *args: TileShardedArray, **params: Any
) -> Any:
    """Apply a JAX primitive, function or custom vertex on each tile, to that tile's entries.

    All operands must lie on the same tiles, and the results lie there too. `params` are passed on.
    """
    check_sharded("tile_map", args)
    tiles = args[0].tiles
    for position, x in enumerate(args):
        if x.tiles != tiles:
            raise Error(
                f"tile_map's operands are on different tiles: operand 0 is on {_brief(tiles)} and "
                f"operand {position} on {_brief(x.tiles)}. Move one with tile_gather."
            )
    what, cycles = primitive_or_function, None
    if isinstance(what, CustomVertex):
        cycles, what = what.cycles, what.function
        if callable(cycles):
            cycles = _checked_cycles(cycles(*(x.tile_aval for x in args), **params))
    if isinstance(what, Primitive):
        name, function = what.name, _explained(what, _as_function(what, len(args), params))
    elif callable(what):
        name, function = getattr(what, "__name__", "vertex"), functools.partial(what, **params)
    else:
        raise Error(f"tile_map takes a JAX primitive, a function or a custom vertex, not {what!r}.")
    arrays = _map(name, function, [as_array(x) for x in args], tiles, cycles)
    results = jax.tree.map(lambda array: TileShardedArray(array, tiles), arrays)
    return tuple(results) if isinstance(what, Primitive) and isinstance(results, list) else results


def index_on_tiles(x: TileShardedArray, tiles: slice, key: tuple[Any, ...]) -> TileShardedArray:
    """`x[tiles, *key]`, by ops that keep the parts on their tiles in a report."""

    def index_entry(entry: jax.Array) -> jax.Array:
        return entry[key]

    everything = range(len(x))
    if everything[tiles] != everything:
        x = tile_gather(x, everything[tiles], x.tiles[tiles])
    return tile_map(index_entry, x) if key else x


def _map(
    name: str,
    function: Callable[..., Any],
    arrays: Sequence[jax.Array],
    tiles: tuple[int, ...],
    cycles: Any,
) -> Any:
    entries = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in arrays]
    graph, shapes, captured = trace(function, *entries, name=name)
    nested = [op for inner in graph.graphs() for op in inner.ops if op.kind.startswith("tile_")]
    if nested:
        raise Error(f"{nested[0]}: a function under tile_map sees one tile, and cannot use others.")
    # Values that the function closes over are sent to every tile.
    operands = [*arrays, *(tile_put_replicated(x, tiles).array for x in captured)]
    results = _Mapped(name, TileWork(graph, cycles), tiles).differentiable()(*map(to_ir, operands))
    tree = jax.tree.unflatten(jax.tree.structure(shapes), results)
    return jax.tree.map(lambda array, shape: retyped(array, shape.dtype), tree, shapes)


@dataclass(frozen=True)
class _Mapped:
    """One tile's work, as a function of the arrays of all the tiles."""

    name: str
    work: TileWork
    tiles: tuple[int, ...]

    def marked(self, *arrays: jax.Array) -> list[jax.Array]:
        function = functools.partial(on_every_tile, self.work.graph)
        return as_op("tile_map", function, arrays, name=self.name, tiles=self.tiles, work=self.work)

    def differentiable(self) -> Callable[..., list[jax.Array]]:
        """The gradient is another map over the same tiles, which computes the results again."""
        function = jax.custom_vjp(self.marked)
        function.defvjp(lambda *arrays: (self.marked(*arrays), arrays), self._backward)
        return function

    def _backward(self, arrays: Sequence[jax.Array], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        graph = self.work.graph
        inputs, outputs = (
            [index for index, x in enumerate(tensors) if is_differentiable(x.dtype)]
            for tensors in (graph.inputs, graph.outputs)
        )

        def pull_back(*operands: jax.Array) -> Any:
            entries = list(operands[: len(arrays)])

            def forward(*varied: jax.Array) -> list[jax.Array]:
                given = dict(zip(inputs, varied, strict=True))
                results = Evaluator().run(graph, [given.get(i, x) for i, x in enumerate(entries)])
                return [results[index] for index in outputs]

            _, pull = jax.vjp(forward, *(entries[index] for index in inputs))
            return pull(list(operands[len(arrays) :]))

        operands = [*arrays, *(cotangents[index] for index in outputs)]
        gradients = _map(f"{self.name}_gradient", pull_back, operands, self.tiles, None)
        by_input = dict(zip(inputs, gradients, strict=True))
        return tuple(by_input.get(index) for index in range(len(arrays)))


def _as_function(primitive: Primitive, operands: int, params: dict[str, Any]) -> Any:
    """JAX's releases add parameters to primitives. Its function of the same name supplies them."""
    function = getattr(lax, primitive.name, None)
    if inspect.isfunction(function) and not primitive.multiple_results:
        signature = inspect.signature(function)
        given = {
            key: value
            for key, value in params.items()
            if key in signature.parameters or (value is not None and value is not False)
        }
        try:
            signature.bind(*[None] * operands, **given)
            return functools.partial(function, **given)
        except TypeError:
            pass
    return functools.partial(primitive.bind, **params)


def _explained(primitive: Primitive, function: Callable[..., Any]) -> Callable[..., Any]:
    def bind(*entries: jax.Array) -> Any:
        try:
            return function(*entries)
        except TypeError as error:
            raise Error(f"tile_map cannot apply {primitive.name} like this: {error}") from None

    return bind


def _checked_cycles(cycles: Any) -> int:
    if not isinstance(cycles, numbers.Real) or not 0 <= float(cycles) < 2**63:
        raise Error(f"A vertex's cycle estimate must be a number, 0 or more, not {cycles!r}.")
    return math.ceil(float(cycles))


def _brief(tiles: tuple[int, ...]) -> str:
    return str(tiles) if len(tiles) <= 8 else f"{str(tiles[:8])[:-1]}, ... {len(tiles)} in all)"
