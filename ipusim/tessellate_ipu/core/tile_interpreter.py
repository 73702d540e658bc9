"""`tile_map` as TessellateIPU calls it, and the declarations of C++ vertices."""

import enum
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Primitive

import ipusim.tiles
from ipusim.ir.errors import Error, IpusimWarning
from ipusim.tessellate_ipu._primitives import CppVertex, Kernel, refuse
from ipusim.tiles import CustomVertex, TileShardedArray
from ipusim.tiles._array import check_sharded, checked_tiles


class IpuConvVertexType(enum.IntEnum):
    """The kernel that a program asks for, for a mapped `dot_general_p`."""

    Automatic = 0
    ConvPartial1x1 = 1
    ConvPartialHMAC = 2


def _scatter(function: Callable[..., Any]) -> Kernel:
    def scatter(
        *args: Any, update_jaxpr: Any = None, update_consts: Any = None, **params: Any
    ) -> Any:
        if update_jaxpr is not None or update_consts:
            raise Error("The primitive says how a scatter combines. Pass update_jaxpr=None.")
        return function(*args, **params)

    return Kernel(function.__name__, scatter)


# These take other operands or parameters there than they do in JAX.
_KERNELS = {
    lax.select_n_p: Kernel("select", lax.select),
    lax.iota_p: Kernel("iota", lax.broadcasted_iota),
    lax.scatter_p: _scatter(lax.scatter),
    lax.scatter_add_p: _scatter(lax.scatter_add),
    lax.scatter_mul_p: _scatter(lax.scatter_mul),
    lax.scatter_min_p: _scatter(lax.scatter_min),
    lax.scatter_max_p: _scatter(lax.scatter_max),
}
_translated_to_cpp: set[Primitive] = set()


def tile_map(
    primitive: Any,
    *args: TileShardedArray,
    tiles: Iterable[int] | None = None,
    sync: bool = False,
    **params: Any,
) -> Any:
    """Apply a primitive, function or custom vertex on each tile. None returns the operands.

    Without operands, `tiles` says where. `select_n_p` takes the mask, then the values where it is
    true, then those where it is false.
    """
    if sync:
        warn_of_sync()
    if primitive is None:
        return args
    if isinstance(primitive, Primitive):
        if primitive in _translated_to_cpp:
            refuse(f"{primitive.name} is registered as a C++ vertex")
        if primitive is lax.dot_general_p and params.pop("ipu_vertex_type", None):
            message = "ipu_vertex_type has no effect here: ipusim's planner costs the product."
            warnings.warn(message, IpusimWarning, stacklevel=2)
        primitive = _KERNELS.get(primitive, primitive)
    if tiles is None:
        return ipusim.tiles.tile_map(primitive, *args, **params)
    tiles = checked_tiles(tiles)
    if not args:
        return _generate(primitive, tiles, params)
    check_sharded("tile_map", args)
    if args[0].tiles != tiles:
        raise Error("tile_map's `tiles` are not those of its operands. Move them, or leave it out.")
    return ipusim.tiles.tile_map(primitive, *args, **params)


def warn_of_sync() -> None:
    message = "sync=True has no effect here: in ipusim's model all tiles start each op together."
    warnings.warn(message, IpusimWarning, stacklevel=3)


def _generate(source: Any, tiles: tuple[int, ...], params: dict[str, Any]) -> Any:
    """A map runs where its operands are, so one without any is given a byte on each tile."""
    function = source.bind if isinstance(source, Primitive) else source
    work: Any = Kernel(getattr(source, "name", "generate"), lambda _: function(**params))
    if isinstance(source, CustomVertex):
        cycles = source.cycles(**params) if callable(source.cycles) else source.cycles
        work = ipusim.tiles.custom_vertex(work, cycles=cycles)
    return ipusim.tiles.tile_map(work, ipusim.tiles.tile_constant_replicated(np.uint8(0), tiles))


def create_ipu_tile_primitive(pname: str, vname: str, *args: Any, **kwargs: Any) -> CppVertex:
    """A C++ vertex, which `tile_map` refuses."""
    return CppVertex(vname)


create_ipu_tile_primitive_v2 = create_ipu_tile_primitive


def declare_ipu_tile_primitive(vname: str, gp_filename: Any = None) -> Callable[..., CppVertex]:
    """A decorator that gives a C++ vertex, which `tile_map` refuses."""
    return lambda describe: CppVertex(vname)


def register_ipu_tile_primitive(primitive: Primitive, translation: Callable[..., Any]) -> None:
    """Mark a primitive as a C++ vertex, which `tile_map` then refuses."""
    _translated_to_cpp.add(primitive)
