"""JAX's shardings, as the IR's."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from ipusim.ir.mesh import Mesh, Sharding
from ipusim.lowering.xla.collectives import DEVICE_AXIS

_state = threading.local()


def mesh_of(mesh: Any) -> Mesh:
    """Without its axes of size 1, and those that a `shard_map` around has taken."""
    axes = ((name, size) for name, size in mesh.shape.items() if name not in mesh.manual_axes)
    return tuple((str(name), size) for name, size in axes if size > 1)


def spec_of_partition(spec: Any, rank: int) -> tuple[tuple[str, ...] | None, ...]:
    def names(entry: Any) -> tuple[str, ...] | None:
        if entry is PartitionSpec.UNCONSTRAINED:
            return None
        return tuple(map(str, entry if isinstance(entry, tuple) else [entry] * (entry is not None)))

    entries = tuple(spec.partitions if hasattr(spec, "partitions") else spec)
    return tuple(map(names, (*entries, *[None] * (rank - len(entries)))))


def sharding_of(given: Any, rank: int) -> Sharding | None:
    """None for what cuts nothing, and for the placement that ipusim itself gave an array."""
    mesh: Any
    if isinstance(given, PartitionSpec):
        mesh, spec = jax.sharding.get_abstract_mesh(), given
    elif isinstance(given, NamedSharding):
        mesh, spec = given.mesh, given.spec
    else:
        return None
    if not (own := mesh_of(mesh)) or DEVICE_AXIS in mesh.shape:
        return None
    return Sharding(own, spec_of_partition(spec, rank))


def explicit_sharding(aval: Any) -> Sharding | None:
    """What a type says in explicit mode. Axes of the mesh that are automatic are left open."""
    given = getattr(aval, "sharding", None)
    if not isinstance(given, NamedSharding) or not given.mesh.explicit_axes:
        return None
    found = sharding_of(given, len(aval.shape))
    if found and given.mesh.auto_axes:
        return Sharding(found.mesh, tuple(own or None for own in found.spec))
    return found


def in_automatic_mode(
    run: Callable[..., tuple[Any, Any]], leaves: Sequence[Any], results: Any
) -> tuple[Any, Any]:
    """`run(*leaves)`, which knows nothing of explicit shardings, among arrays that may have them.

    Its first result gets the shardings of the types `results`, and the second is whole.
    """
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in leaves)]
    mesh = next((each for each in meshes if each.explicit_axes), None)
    if mesh is None:
        return run(*leaves)

    def placed(y: Any, like: Any) -> Any:
        spec = getattr(getattr(like, "sharding", None), "spec", PartitionSpec())
        return jax.sharding.reshard(y, NamedSharding(mesh, spec))

    with jax.sharding.use_abstract_mesh(mesh):
        first, rest = jax.sharding.auto_axes(run, out_sharding=PartitionSpec())(*leaves)
        return jax.tree.map(placed, first, results), rest


@contextlib.contextmanager
def importing() -> Iterator[None]:
    before, _state.is_importing = is_importing(), True
    try:
        yield
    finally:
        _state.is_importing = before


def is_importing() -> bool:
    """Whether what JAX is tracing now will become a graph of ours."""
    return getattr(_state, "is_importing", False)
