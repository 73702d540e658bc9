"""The scatter-reduce op, and the matrix form in which it is planned and run."""

import math
from typing import NamedTuple

from ipusim.ir.graph import Shape, Spec
from ipusim.ir.ops.registry import Family, define, require, require_axes

REDUCTIONS = ("sum", "max", "min", "mul", "none", "mean")


@define("scatter_reduce", Family.COMPUTE)
def _scatter_reduce(
    src: Spec, index: Spec, *initial: Spec, axis: int, size: int, reduction: str
) -> Spec:
    """Folds each element of `src` into the slot along `axis` that its index names.

    `index` has the rank of `src`, and stretches over any other axis on which it has length 1.
    """
    require(reduction in REDUCTIONS, f"reduction must be one of {REDUCTIONS}")
    require_axes((axis,), len(src.shape))
    require(index.dtype.kind in "iu", "indices must be integers")
    stretches = all(n in (1, whole) for n, whole in zip(index.shape, src.shape, strict=True))
    require(stretches and index.shape[axis] == src.shape[axis], "needs one index an element")
    result = Spec((*src.shape[:axis], size, *src.shape[axis + 1 :]), src.dtype)
    require(initial in ((), (result,)), f"initial values must be {result}")
    return result


class ScatterForm(NamedTuple):
    """A scatter-reduce as independent scatters of `lookups` rows of `features` elements.

    Transposed by `order`, `src` reshapes to (groups, lookups, features), `index` to
    (groups, lookups), and the result to (groups, size, features).
    """

    order: Shape
    groups: int
    lookups: int
    features: int


def scatter_form(src_shape: Shape, index_shape: Shape, axis: int) -> ScatterForm:
    others = [other for other in range(len(src_shape)) if other != axis]
    own_index = [other for other in others if index_shape[other] != 1]
    shared_index = [other for other in others if index_shape[other] == 1]
    return ScatterForm(
        order=(*own_index, axis, *shared_index),
        groups=math.prod(src_shape[other] for other in own_index),
        lookups=src_shape[axis],
        features=math.prod(src_shape[other] for other in shared_index),
    )
