"""What `tile_map` takes besides JAX's primitives: kernels in JAX, and C++ ones that it refuses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from ipusim.ir.errors import Error
from ipusim.lowering.tiles import constants
from ipusim.tessellate_ipu import _chip
from ipusim.tiles import CustomVertex

_VECTOR_BYTES = 8


class Kernel:
    """One of TessellateIPU's own primitives. `impl` is its work on one tile's entries."""

    def __init__(self, name: str, impl: Callable[..., Any]) -> None:
        self.name = self.__name__ = name
        self.impl = impl

    def bind(self, *args: Any, **params: Any) -> Any:
        return self.impl(*args, **params)

    __call__ = bind

    def __repr__(self) -> str:
        return self.name


class Vertex(CustomVertex):
    """A primitive that is one hand-written loop on an IPU, and so is not costed op by op."""

    @property
    def impl(self) -> Callable[..., Any]:
        return self.function

    def bind(self, *args: Any, **params: Any) -> Any:
        return self.function(*args, **params)


def vertex(name: str, impl: Callable[..., Any], *, passes: int = 0, scalars: int = 0) -> Vertex:
    """Cost `impl` by its instructions, of which a multiply-add is one.

    There are `passes` for each vector of the largest operand, which the workers share. The
    `scalars` depend on each other, so they fall to one worker, which waits for its turn each time.
    """

    def cycles(*entries: Any, **params: Any) -> float:
        vectors = max(x.size * x.dtype.itemsize for x in entries) / _VECTOR_BYTES
        return (
            constants.REDUCTION_START_CYCLES + passes * vectors + scalars * _chip.current().workers
        )

    return Vertex(Kernel(name, impl), cycles)


def in_place(function: Callable[..., Any]) -> Kernel:
    """Programs hold values, and a pass decides which of them share a buffer."""
    return Kernel(f"{function.__name__}_inplace", function)


@dataclass
class CppVertex:
    """It is refused on use and not on declaration, so that the rest of its module still works."""

    name: str
    impl: Callable[..., Any] | None = None

    def def_impl(self, impl: Callable[..., Any]) -> Callable[..., Any]:
        """Keep the JAX version, which can then be handed to `custom_vertex`."""
        self.impl = impl
        return impl

    def bind(self, *args: Any, **params: Any) -> NoReturn:
        refuse(f"{self.name} is a C++ vertex")

    __call__ = bind


def poplar_only(name: str) -> Callable[..., NoReturn]:
    """A name that can be imported, but whose only purpose is to describe a vertex to Poplar."""

    def refused(*args: Any, **kwargs: Any) -> NoReturn:
        refuse(f"{name} serves C++ vertices")

    return refused


def refuse(reason: str) -> NoReturn:
    raise Error(
        f"{reason}, and ipusim compiles no C++. Write the kernel as a JAX function, give it its "
        "cycles with ipusim.tiles.custom_vertex, and pass that to tile_map."
    )
