"""JAX's meshes: a program's shardings and `shard_map`s, as one mesh of replicas."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import JaxprEqn

from ipusim._tracing.collectives import COLLECTIVES, MappedAxes, named_axes
from ipusim._tracing.importer import Equation, Importer
from ipusim._tracing.shardings import mesh_of, spec_of_partition
from ipusim._tracing.values import spec_of
from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Tensor
from ipusim.ir.mesh import REPLICAS, TENSOR_PARALLEL, Mesh, groups_along, size_of
from ipusim.ir.ops.opaque import CALLBACKS, Opaque
from ipusim.ir.ops.shardings import Constraint
from ipusim.ir.passes import Pass, PassManager
from ipusim.ir.program import Program
from ipusim.ir.transforms.distribute.partition import widen
from ipusim.lowering.xla import compat

Names = Mapping[Hashable, str]  # the axis of the program's mesh behind each of JAX's names


@dataclass(frozen=True)
class MakeMesh(Pass):
    """Finds the axes that the program uses, and opens each `shard_map` between its edges.

    A program with callbacks must run them once, so `for_host` leaves that one on one device.
    """

    tensor_parallel: int
    simplify: PassManager = field(repr=False)  # what the rest of the program has been through
    for_host: bool = False

    follows = ("Autodiff",)
    precedes = ("Partition",)

    def run(self, program: Program) -> None:
        maps = {op: eqn for op in program.ops() if (eqn := _shard_map(op))}
        opened = [eqn for eqn in maps.values() if _can_open(eqn, program.replicas)]
        if self.for_host and (len(opened) < len(maps) or any(map(_runs_once, program.ops()))):
            widen(program, ())
            return
        axes = _Axes(program)
        for mesh in _declared(program):
            axes.add(mesh)
        names = {id(eqn): axes.add_maps(eqn, {}) for eqn in opened}
        widen(program, (*axes.mesh, (TENSOR_PARALLEL, self.tensor_parallel)))

        def open_map(e: Emitter, op: Op) -> Sequence[Tensor] | None:
            found = names.get(id(maps.get(op)))
            opener = found and _Opener(e, MappedAxes(program.mesh, found), self.simplify)
            return opener.open(maps[op], op.inputs) if opener else None

        for graph in program.graphs() if opened else ():
            rewrite(graph, open_map)


def uses_mesh(program: Program) -> bool:
    return any(_declared(program)) or any(map(_shard_map, program.ops()))


def _declared(program: Program) -> Iterator[Mesh]:
    yield from (port.sharding[0] for port in program.ports.values() if port.sharding)
    yield from (op.mesh for op in program.ops() if isinstance(op, Constraint))


def _shard_map(op: Op) -> JaxprEqn | None:
    is_map = isinstance(op, Opaque) and op.primitive == "shard_map"
    return op.function.eqn if is_map and isinstance(op.function, Equation) else None  # type: ignore[attr-defined]


def _runs_once(op: Op) -> bool:
    return isinstance(op, Opaque) and (op.effects or op.primitive in CALLBACKS)


def _equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """It, and all that lie inside it."""
    yield eqn
    for inner in compat.inner_equations(eqn):
        yield from _equations(inner)


def _can_open(eqn: JaxprEqn, replicas: int) -> bool:
    inside = list(_equations(eqn))
    own = {
        a for each in inside if each.primitive.name == "shard_map" for a in compat.mapped_axes(each)
    }
    named = [(each.primitive.name, axes) for each in inside if (axes := named_axes(each.params))]
    outer = {axis for _, axes in named for axis in axes} - own
    has_callback = any(each.primitive.name in CALLBACKS for each in inside)
    is_known = all(name in COLLECTIVES for name, _ in named) and len(outer) <= (replicas > 1)
    return is_known and not (has_callback or compat.has_effects(eqn) or _hides_collective(eqn))


def _hides_collective(eqn: JaxprEqn) -> bool:
    """As a linear solver does, whose bodies stay JAX's, and would find no axis of that name."""
    solvers = (each for each in _equations(eqn) if each.primitive.name == "custom_linear_solve")
    return any(named_axes(inner.params) for each in solvers for inner in _equations(each))


class _Axes:
    """The first mesh is the program's. Another may rename its axes, or lie inside a map."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.mesh: Mesh = ()

    def add(self, mesh: Mesh) -> None:
        self.mesh = self.mesh or mesh
        if not set(mesh) <= set(self.mesh):
            self._program.note(
                f"Shardings over the mesh {dict(mesh)} have no effect: a program has one mesh, "
                f"and this one's is {dict(self.mesh)}."
            )

    def add_maps(self, eqn: JaxprEqn, outer: Names) -> Names | None:
        """The names for a map and those inside it, or None if they do not fit the mesh."""
        names = dict(outer)
        if eqn.primitive.name == "shard_map":
            own = mesh_of(eqn.params["mesh"])
            if outer:
                self.mesh += tuple(axis for axis in own if axis[0] not in dict(self.mesh))
            self.mesh = self.mesh or own
            renamed = dict(zip(dict(own), dict(self.mesh), strict=False))
            if set(own) <= set(self.mesh):
                renamed = {}
            elif [size for _, size in own] != [size for _, size in self.mesh]:
                return None
            names |= {axis: renamed.get(str(axis), str(axis)) for axis in compat.mapped_axes(eqn)}
        found = dict(names)
        found |= {axis: REPLICAS for axis in named_axes(eqn.params) if axis not in names}
        for inner in compat.inner_equations(eqn):
            if (below := self.add_maps(inner, names)) is None:
                return None
            found |= below
        return found


class _Opener(Importer):
    def __init__(
        self, emitter: Emitter, axis: MappedAxes | None, simplify: PassManager | None = None
    ) -> None:
        super().__init__(emitter, axis)
        self._simplify = simplify

    def _opaque(self, eqn: JaxprEqn, operands: list[Tensor]) -> Sequence[Tensor]:
        is_map = eqn.primitive.name == "shard_map"
        return self.open(eqn, operands) if is_map else super()._opaque(eqn, operands)

    def open(self, eqn: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
        e, params = self._emitter, eqn.params
        parts = [
            self._edge(eqn, x, spec, "scattered")
            for x, spec in zip(operands, params["in_specs"], strict=True)
        ]
        inner = Emitter(Graph("shard_map"))
        inner.settings, inner.origin = e.settings, e.origin
        inputs = [
            inner.parameter(spec_of(v.aval)) for v in compat.open_jaxpr(params["jaxpr"])[0].invars
        ]
        inner.graph.outputs = _Opener(inner, self._axis).inline(params["jaxpr"], inputs)
        if self._simplify:
            assert self._axis is not None
            self._simplify.run(Program(inner.graph, replicas=size_of(self._axis.mesh)))
        results = e.inline(inner.graph, parts)
        return [
            self._edge(eqn, y, spec, "gathered")
            for y, spec in zip(results, params["out_specs"], strict=True)
        ]

    def _edge(self, eqn: JaxprEqn, x: Tensor, spec: Any, side: str) -> Tensor:
        assert self._axis is not None
        mesh, names = self._axis
        mapped = {str(axis): names[axis] for axis in compat.mapped_axes(eqn)}
        cut = {
            name: axis
            for axis, own in enumerate(spec_of_partition(spec, x.rank))
            for name in own or ()
        }
        order = [*cut, *sorted(mapped.keys() - cut.keys())]
        for name in order if side == "scattered" else reversed(order):
            if mapped.get(name) in dict(mesh):
                groups, cutting = (
                    groups_along(mesh, [mapped[name]]),
                    (cut[name], 1) if name in cut else None,
                )
                x = self._emitter.op(
                    "manual", x, axis=mapped[name], groups=groups, **{side: cutting}
                )
        return x
