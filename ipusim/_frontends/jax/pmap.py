"""`ipusim.pmap`: `jax.pmap`, on any number of emulated replicas."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType

from ipusim._core.functions import trace_function
from ipusim._core.limits import check_replicas
from ipusim._core.options import Options, resolve
from ipusim._core.prepared import Prepared
from ipusim._frontends.jax.calls import TracedCall, reused_buffers
from ipusim._frontends.jax.jit import CompiledFunction
from ipusim._frontends.jax.mutation import Boxing
from ipusim._tracing.arguments import Arguments, as_tuple, for_each_leaf
from ipusim._tracing.collectives import ReplicaAxis
from ipusim.ir.errors import Error, IpusimWarning
from ipusim.ir.ops.registry import without
from ipusim.ir.ports import Port
from ipusim.lowering.tiles import targets
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla.execute import execute


class _MappedCall(TracedCall):
    """The program is that of one replica, and results keep their replica axis."""

    def __init__(
        self,
        arguments: Arguments,
        axes: dict[str, int | None],
        axis: ReplicaAxis,
        out_axes: Any,
        donated: Sequence[str],
        target: Target,
        options: Options,
    ) -> None:
        shapes, ports = dict(arguments.shapes), {}
        for name, x in arguments.shapes.items():
            if (mapped := axes[name]) is not None:
                shapes[name] = x.update(shape=without(x.shape, (mapped,)))
                ports[name] = Port(per_replica=True)
        function = trace_function(arguments.call, shapes, arguments.title, donated, ports, axis)
        program = function.program
        program.main.updates, program.batch_is_guessed = reused_buffers(program.main, donated), True
        self._axes, self._out_axes = axes, _per_leaf(out_axes, function.results, "out_axes")
        options = dataclasses.replace(options, replicas=axis.size)
        super().__init__(arguments, function, Prepared(program, target, options))

    def _argument(self, name: str, x: Any) -> Any:
        return x if (axis := self._axes.get(name)) is None else jnp.moveaxis(x, axis, 0)

    def _result(self, position: int, y: Any) -> Any:
        stacked = super()._result(
            position, y if self.prepared.options.replicas > 1 else jnp.asarray(y)[None]
        )
        axis = self._out_axes[position]
        return stacked[0] if axis is None else jnp.moveaxis(stacked, 0, axis)

    def _as_imported(self, *values: Any) -> list[Any]:
        source = self.prepared.as_imported
        outputs = execute(source, dict(zip(self._names, values, strict=True))).outputs
        return [outputs[name] for name in source.output_names]


def _per_leaf(axes: Any, tree: Any, what: str) -> list[int | None]:
    """An axis for each leaf, from a prefix of the tree."""

    entries = for_each_leaf(axes, tree, what)
    if not all(axis is None or isinstance(axis, int) for axis in entries):
        raise Error(f"{what} holds integers and None, not {axes!r}.")
    return entries


def _mapped_axes(arguments: Arguments, in_axes: Any) -> dict[str, int | None]:
    by_argument = isinstance(in_axes, list | tuple)
    if by_argument and len(in_axes) != arguments.count:
        raise Error(f"in_axes has {len(in_axes)} entries for {arguments.count} arguments.")
    axes: dict[str, int | None] = {}
    for key, tree in arguments.trees().items():
        given = 0 if isinstance(key, str) else in_axes[key] if by_argument else in_axes
        for name, axis in zip(arguments.names[key], _per_leaf(given, tree, "in_axes"), strict=True):
            shape = arguments.shapes[name].shape
            if axis is not None and not -len(shape) <= axis < len(shape):
                raise Error(
                    f"{name}, of shape {shape}, has no axis {axis} to map. Use in_axes=None for it."
                )
            axes[name] = None if axis is None else axis % len(shape)
    return axes


def _replica_count(
    arguments: Arguments, axes: dict[str, int | None], axis_size: int | None, options: Options
) -> int:
    sizes = {name: arguments.shapes[name].shape[a] for name, a in axes.items() if a is not None}
    sizes.update({"axis_size": axis_size} if axis_size is not None else {})
    sizes.update({"options.replicas": options.replicas} if options.replicas > 1 else {})
    if len(set(sizes.values())) != 1 or 0 in sizes.values():
        listing = ", ".join(f"{name} gives {size}" for name, size in sizes.items())
        raise Error(
            f"pmap needs one number of replicas, above 0, but {listing or 'nothing is mapped'}."
        )
    return next(iter(sizes.values()))


def pmap(
    fun: Callable[..., Any],
    axis_name: Hashable = None,
    *,
    target: str | Target = "gc200",
    options: Options | None = None,
    in_axes: Any = 0,
    out_axes: Any = 0,
    static_broadcasted_argnums: int | Iterable[int] = (),
    devices: Sequence[Any] | None = None,
    backend: str | None = None,
    axis_size: int | None = None,
    donate_argnums: int | Iterable[int] = (),
) -> CompiledFunction:
    """A drop-in for `jax.pmap`, with one replica for each entry of the mapped axis.

    There may be more replicas than JAX has devices.
    """
    machine, chosen = targets.target(target), resolve(options)
    if not callable(fun):
        raise Error(f"ipusim.pmap takes a function, not {fun!r}.")
    if chosen.accumulation * chosen.device_iterations > 1:
        raise Error(
            "pmap does not split a replica's batch, so it takes no accumulation or "
            "device_iterations. Use ipusim.Trainer, or lax.scan in the function."
        )
    if devices is not None or backend not in (None, "ipu"):
        message = "`devices` and `backend` have no effect: replicas spread over all JAX's devices."
        warnings.warn(message, IpusimWarning, stacklevel=2)
    donated = as_tuple(donate_argnums)
    name = f"ipusim_unnamed_{id(fun)}" if axis_name is None else axis_name

    def analyse(arguments: Arguments) -> _MappedCall:
        axes = _mapped_axes(arguments, in_axes)
        count = _replica_count(arguments, axes, axis_size, chosen)
        check_replicas(count)
        axis = ReplicaAxis(name, count)
        return _MappedCall(
            arguments, axes, axis, out_axes, arguments.names_at(donated), machine, chosen
        )

    def nested(arguments: Arguments, leaves: Sequence[Any]) -> Any:
        axes = _mapped_axes(arguments, in_axes)
        axis = ReplicaAxis(name, _replica_count(arguments, axes, axis_size, chosen))
        return _as_shard_map(arguments, leaves, axis, list(axes.values()), out_axes)

    static = {"static_argnums": as_tuple(static_broadcasted_argnums)}
    boxing = Boxing(static["static_argnums"], bool(donated), "under pmap")
    compiled = CompiledFunction(
        fun, machine, chosen, analyse, static, {"donate_argnums": donated}, nested, boxing
    )
    again = functools.partial(
        pmap,
        target=machine,
        options=chosen,
        in_axes=in_axes,
        out_axes=out_axes,
        static_broadcasted_argnums=static["static_argnums"],
        axis_size=axis_size,
        donate_argnums=donated,
    )
    compiled._recipe = again, (fun, axis_name)
    return compiled


def _as_shard_map(
    arguments: Arguments,
    leaves: Sequence[Any],
    axis: ReplicaAxis,
    in_axes: list[int | None],
    out_axes: Any,
) -> Any:
    """Inside another of ipusim's functions, a pmap adds an axis to that one's mesh."""
    mesh = jax.sharding.AbstractMesh((axis.size,), (axis.name,), (AxisType.Auto,))  # type: ignore[arg-type]
    specs = [jax.P() if at is None else jax.P(*[None] * at, axis.name) for at in in_axes]

    def one(*parts: Any) -> Any:
        own = (x if at is None else x.squeeze(at) for x, at in zip(parts, in_axes, strict=True))
        return jax.tree.map(lambda y: jnp.asarray(y)[None], arguments.call(*own))

    run = jax.shard_map(
        one, mesh=mesh, in_specs=tuple(specs), out_specs=jax.P(axis.name), check_vma=False
    )
    stacks, tree = jax.tree.flatten(results := run(*leaves))
    pairs = zip(stacks, _per_leaf(out_axes, results, "out_axes"), strict=True)
    return jax.tree.unflatten(
        tree, [y[0] if at is None else jnp.moveaxis(y, 0, at) for y, at in pairs]
    )
