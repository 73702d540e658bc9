"""Ops that say how a tensor lies over a mesh. The partition passes replace them."""

from collections.abc import Iterable

from ipusim.ir.axes import Axis
from ipusim.ir.graph import Op, Spec, Trait
from ipusim.ir.ops.exchange import Grouped
from ipusim.ir.ops.registry import define, elementwise_axes

Cutting = tuple[int, int]  # an axis of a tensor, and how many runs of it are each cut


@define("sharding", Trait.VIEW)
class Constraint(Op):
    """`jax.lax.with_sharding_constraint`. Its attributes are those of a `Sharding`."""

    mesh: tuple[tuple[str, int], ...]
    spec: tuple[tuple[str, ...] | None, ...]

    def infer(self, x: Spec) -> Spec:
        return x

    def split_axes(self) -> Iterable[Axis]:
        return elementwise_axes(self)


@define("reshard", Trait.COLLECTIVE, Trait.MARKER)
class Reshard(Grouped):
    """From one way in which a group shares a tensor to another. With no attribute it is whole."""

    gathered: Cutting | None = None  # how the operand is cut
    reduced: str = ""  # or how its parts combine
    scattered: Cutting | None = None  # how the result is cut
    is_term: bool = False  # or whether it is a term of a sum

    def infer(self, x: Spec) -> Spec:
        shape = list(x.shape)
        if self.gathered:
            shape[self.gathered[0]] *= len(self.groups[0])
        if self.scattered:
            shape[self.scattered[0]] //= len(self.groups[0])
        return Spec(tuple(shape), x.dtype)


@define("manual", Trait.COLLECTIVE, Trait.MARKER)
class Manual(Reshard):
    """An edge of a `shard_map`, inside which the user has partitioned along `axis` by hand."""

    axis: str
