"""`Tensor`, its operators, constants, and the inputs and outputs of graphs."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

import numpy as np

from ipusim._graphcore.errors import BadState, BadType, BadValue
from ipusim._graphcore.internals import TensorType
from ipusim.ir.graph import Spec
from ipusim.popxl import dtypes, ops  # `ops` is still loading, so look its names up when used
from ipusim.popxl.context import get_current_graph
from ipusim.popxl.errors import UndefinedValue
from ipusim.popxl.tensorlocation import TensorLocation
from ipusim.popxl.utils import to_numpy

if TYPE_CHECKING:
    from ipusim.popxl.context import Graph, Ir

Shape = tuple[int, ...]
_Operator = Callable[["Tensor", Any], "Tensor"]


class Place(NamedTuple):
    ipu: int
    tile_set: str


class TensorSpec(Mapping[str, Any]):
    """The type of a tensor. It is a mapping, so that `graph_input(**t.spec)` works."""

    def __init__(
        self, shape: Iterable[int], dtype: dtypes.dtype, meta_shape: Iterable[int] | None = ()
    ) -> None:
        self.shape, self.dtype = _shape(shape), dtypes.dtype.as_dtype(dtype)
        self.meta_shape = () if meta_shape is None else _shape(meta_shape)

    def to_dict(self) -> dict[str, Any]:
        return {"shape": self.shape, "dtype": self.dtype, "meta_shape": self.meta_shape}

    def to_tuple(self) -> tuple[Shape, dtypes.dtype, Shape]:
        return self.shape, self.dtype, self.meta_shape

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.to_dict())

    def __len__(self) -> int:
        return 3

    def __hash__(self) -> int:
        return hash(self.to_tuple())

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype}, meta_shape={self.meta_shape})"


def _shape(sizes: Iterable[int]) -> Shape:
    shape = tuple(sizes) if isinstance(sizes, Iterable) else (sizes,)
    if not all(hasattr(size, "__index__") and size >= 0 for size in shape):
        raise BadValue(f"A shape holds integers of 0 or more, not {sizes!r}.")
    return tuple(map(int, shape))


def _operators(name: str) -> tuple[_Operator, _Operator]:
    """The op of this name as a binary operator, and as its reflection."""

    def forward(self: Tensor, other: Any) -> Tensor:
        return getattr(ops, name)(self, self._like(other))

    def reflected(self: Tensor, other: Any) -> Tensor:
        return getattr(ops, name)(self._like(other), self)

    return forward, reflected


class Tensor:
    """A value in a graph. `==` is identity, so tensors can be keys of dictionaries."""

    _graph: Graph
    _id: str
    _name: str
    _spec: TensorSpec
    _type = TensorType.ActGrad
    _place: Place | None = None  # from the op that makes it, or else the first that reads it
    _producer: Any = None  # the node that makes it
    _in_sync = True

    __array_ufunc__ = None  # so that `ndarray + tensor` reaches the reflected operator

    def __init__(self) -> None:
        raise BadState("A Tensor cannot be constructed. Use popxl.variable, constant or an op.")

    @classmethod
    def _create(cls, graph: Graph, spec: TensorSpec, name: str | None) -> Self:
        self = object.__new__(cls)
        self._spec = spec
        graph._add_tensor(self, name or "t")
        return self

    @property
    def id(self) -> str:
        return self._id

    @property
    def name(self) -> str:
        return self._name

    @property
    def scope(self) -> str:
        return self._graph.id

    @property
    def ir(self) -> Ir:
        return self._graph.ir

    @property
    def spec(self) -> TensorSpec:
        return self._spec

    @property
    def dtype(self) -> dtypes.dtype:
        return self._spec.dtype

    @property
    def shape(self) -> Shape:
        return self._spec.shape

    @property
    def meta_shape(self) -> Shape:
        """The full shape, if this is one replica's shard of a tensor."""
        return self._spec.meta_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nelms(self) -> int:
        return math.prod(self.shape)

    @property
    def ipu(self) -> int:
        return self._known_place().ipu

    @property
    def tile_set(self) -> str:
        return self._known_place().tile_set

    @property
    def location_info(self) -> TensorLocation:
        return TensorLocation()

    @property
    def in_sync_with_ipu(self) -> bool:
        """False for a variable whose host copy is older than the last run."""
        return self._in_sync

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def T_(self) -> Tensor:
        return self.transpose_()

    def transpose(self, permutation: Iterable[int] | None = None) -> Tensor:
        return ops.transpose(self, permutation)

    def transpose_(self, permutation: Iterable[int] | None = None) -> Tensor:
        return ops.transpose_(self, permutation)

    def reshape(self, shape: Iterable[int]) -> Tensor:
        return ops.reshape(self, shape)

    def reshape_(self, shape: Iterable[int]) -> Tensor:
        return ops.reshape_(self, shape)

    def flatten(self) -> Tensor:
        return ops.flatten(self)

    def flatten_(self) -> Tensor:
        return ops.flatten_(self)

    def detach(self) -> Tensor:
        return ops.detach(self)

    def detach_(self) -> Tensor:
        return ops.detach_(self)

    def copy_to_ipu(self, destination: int, source: int | None = None) -> Tensor:
        return ops.ipu_copy(self, destination, source)

    def diag(self) -> Tensor:
        """The diagonal of a matrix."""
        if self.rank != 2:
            raise BadValue(f"diag takes a tensor of rank 2, not one of shape {self.shape}.")
        step = self.shape[1] + 1
        return self.flatten()[: min(self.shape) * step : step]

    def strides(self, shape: Iterable[int] | None = None) -> Shape:
        """The step of each axis, in elements."""
        sizes = self.shape if shape is None else tuple(shape)
        return tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __mod__, __rmod__ = _operators("fmod")
    __matmul__, __rmatmul__ = _operators("matmul")
    __and__, __rand__ = _operators("logical_and")
    __or__, __ror__ = _operators("logical_or")

    def __iadd__(self, other: Any) -> Self:
        ops.add_(self, self._like(other))
        return self

    def __pow__(self, other: Any) -> Tensor:
        return ops.pow(self, other)

    def __rpow__(self, other: Any) -> Tensor:
        return ops.pow(as_tensor(other, None if self.dtype.is_int else self.dtype), self)

    def __neg__(self) -> Tensor:
        return ops.negate(self)

    def __invert__(self) -> Tensor:
        return ops.logical_not(self)

    def __getitem__(self, key: Any) -> Tensor:
        parts = key if isinstance(key, tuple) else (key,)
        if all(_is_index(part) or isinstance(part, slice) for part in parts):
            return self._sliced(parts)
        if isinstance(key, Tensor | list) or (hasattr(key, "ndim") and not np.isscalar(key)):
            key = as_tensor(key)
            if key.dtype.is_int:
                return ops.gather(self, key)
            if key.dtype is dtypes.bool:
                return ops.where(key, self, self._like(0))
        raise BadType(
            "A Tensor is indexed by integers and slices, or by one tensor of integers or "
            f"bools, not by {key!r}."
        )

    def __len__(self) -> int:
        if not self.shape:
            raise BadValue(f"{self} is a scalar, and so has no length or truth value.")
        return self.shape[0]

    def __iter__(self) -> NoReturn:
        raise BadType("A Tensor is not iterable. Index it, or use ops.split.")

    def __contains__(self, value: object) -> NoReturn:
        raise BadType("`in` cannot look into a Tensor, which has no value yet. Use ops.equal.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self._id} {self.dtype} {self.shape}]"

    @property
    def _device_spec(self) -> Spec:
        return Spec(self.shape, self.dtype._device)

    @property
    def _pb_tensor(self) -> Any:
        return self._graph._pb_graph.tensor_view(self)

    @classmethod
    def _from_pb_tensor(cls, view: Any) -> Tensor:
        return view.tensor

    def _known_place(self) -> Place:
        if self._place is None:
            raise UndefinedValue(f"{self} has no IPU or tile set until an op makes or reads it.")
        return self._place

    def _like(self, value: Any) -> Tensor:
        return as_tensor(value, self.dtype)

    def _sliced(self, parts: tuple[Any, ...]) -> Tensor:
        if len(parts) > self.rank:
            raise BadValue(f"{self} has too few axes for {len(parts)} indices.")
        dropped = [axis for axis, part in enumerate(parts) if _is_index(part)]
        for axis in dropped:
            if not -self.shape[axis] <= parts[axis] < self.shape[axis]:
                raise BadValue(f"The index {parts[axis]} is outside axis {axis} of {self}.")
        slices = [slice(p, p + 1 or None) if _is_index(p) else p for p in parts]
        bounds = ([getattr(s, key) for s in slices] for key in ("start", "stop", "step"))
        result = ops.slice(self, *bounds)
        return ops.squeeze(result, dropped) if dropped else result


class TensorByRef(Tensor):
    """As an annotation, makes `create_graph` pass a parameter by reference."""


class WithData(Tensor):
    _data: np.ndarray

    def copy_to_ipu(self, dst: int, src: int) -> Tensor:  # type: ignore[override]
        """No op makes this tensor, so its IPU has to be named."""
        return super().copy_to_ipu(dst, src)


class Constant(WithData):
    _type = TensorType.Const


def _is_index(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def constant(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Constant:
    """A tensor of the current graph whose value never changes."""
    graph = get_current_graph()
    array = to_numpy(data, dtype, downcast, True, log2_scale, nan_on_overflow)
    spec = TensorSpec(array.shape, dtypes.dtype.as_dtype(array))
    if dtype is None and spec.dtype._is_float8:
        raise BadType(f"A float8 constant needs its dtype stated. Pass dtype={spec.dtype}.")
    tensor = Constant._create(graph, spec, name)
    tensor._data = array
    return tensor


def as_tensor(value: Any, dtype: dtypes.dtype | None = None) -> Tensor:
    """A tensor as it is, and host data as a constant."""
    if isinstance(value, Tensor):
        return value
    data = to_numpy(value, dtype)
    if not data.size:
        raise BadValue(f"An operand cannot be empty, as {value!r} is.")
    return constant(data, dtypes.dtype.as_dtype(np.asarray(data)))


def graph_input(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    by_ref: bool = False,
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """Add an input to the current graph. One that is `by_ref` is copied back after each call."""
    graph = get_current_graph()
    tensor = Tensor._create(graph, TensorSpec(shape, dtype, meta_shape), name)
    graph._inputs.append(tensor)
    if by_ref:
        graph._by_ref_inputs.add(tensor)
    return tensor


def graph_output(t: Tensor) -> None:
    """Add an output to the current graph."""
    graph = get_current_graph()
    ops.utils.check_in_graph(graph, t=t)
    graph._add_output(t)
