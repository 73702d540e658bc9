"""Tensors, ops and graphs: the data that every front end builds and every pass rewrites.

A graph is in SSA form with static shapes, and `Graph.ops` is always a valid order of execution.
Nothing derived is stored: producers and consumers are worked out when a pass asks for them.
"""

from __future__ import annotations

import enum
import functools
import inspect
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeVar

import numpy as np

from ipusim.ir.axes import Axis

Shape = tuple[int, ...]


class Spec(NamedTuple):
    """The static type of a tensor."""

    shape: Shape
    dtype: np.dtype

    def __str__(self) -> str:
        return f"{name_of_type(self.dtype)}[{','.join(map(str, self.shape))}]"


class Kind(enum.StrEnum):
    STREAM = "stream"  # an input of the main graph that the host sends for every call
    CONSTANT = "constant"  # holds its data; belongs to no graph, and any graph may read it
    VARIABLE = "variable"  # an input of the main graph that stays on the device between calls
    ACTIVATION = "activation"  # the result of an op, or an input of a subgraph


_CONSTANT = Kind.CONSTANT  # an enum's members are slow to look up


class Residence(enum.StrEnum):
    """Where an input of the main graph, or a buffer, lies between runs."""

    HOST = enum.auto()
    DEVICE = enum.auto()
    STREAMING = enum.auto()


class Purpose(enum.StrEnum):
    """Why a pass made a tensor."""

    GRADIENT = enum.auto()
    ACCUMULATOR = enum.auto()  # a running sum, such as over micro-batches or a loop's trips
    RECOMPUTED = enum.auto()  # a second copy of a forward result
    STASH = enum.auto()  # where a pipeline keeps a tensor of several micro-batches


@dataclass(eq=False, slots=True)
class Tensor:
    """A value. Its name is optional, and unique in its graph when it has one."""

    shape: Shape
    dtype: np.dtype
    name: str = ""
    kind: Kind = Kind.ACTIVATION
    data: np.ndarray | None = None  # a constant's value, or a variable's first value
    purpose: Purpose | None = None

    @property
    def spec(self) -> Spec:
        return tuple.__new__(Spec, (self.shape, self.dtype))  # twice as quick as a call of Spec

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_constant(self) -> bool:
        return self.kind is _CONSTANT

    @property
    def residence(self) -> Residence:
        return Residence.HOST if self.kind is Kind.STREAM else Residence.DEVICE

    def twin(self) -> Tensor:
        """A new activation that stands for this tensor in another graph."""
        return Tensor(self.shape, self.dtype, self.name, purpose=self.purpose)

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name + ' ' if self.name else ''}{self.spec}>"


def constant(value: Any, dtype: Any = None, name: str = "") -> Tensor:
    data = np.asarray(value, dtype)
    return Tensor(data.shape, data.dtype, name, Kind.CONSTANT, data)


@functools.cache
def name_of_type(dtype: np.dtype) -> str:
    return dtype.name  # which NumPy works out anew each time


@functools.cache
def is_float(dtype: np.dtype) -> bool:
    """True for NumPy's floats and for ml_dtypes', which NumPy does not class as floats."""
    return dtype.name.startswith(("float", "bfloat"))


def is_differentiable(dtype: np.dtype) -> bool:
    return is_float(dtype) or dtype.kind == "c"


class Section(enum.StrEnum):
    """The part of a training step that an op belongs to."""

    FORWARD = "forward"  # up to the loss
    BACKWARD = "backward"  # after the loss, once a micro-batch
    UPDATE = "update"  # once a step, after the last micro-batch


@dataclass(frozen=True, slots=True)
class Settings:
    """Where and how an op runs. Ops that replace it, and its gradient ops, inherit these."""

    ipu: int | None = None
    stage: int | None = None  # of a pipeline
    phase: int | None = None  # of phased execution
    tile_set: Literal["compute", "io"] = "compute"
    section: Section = Section.FORWARD
    # What the backward pass does about the op's results. "marked" is the user's mark on the
    # graph and "checkpoint" comes from `jax.checkpoint`: both recompute. "keep" never does.
    recompute: Literal["marked", "checkpoint", "keep"] | None = None
    recomputed: bool = False  # this op is such a second computation
    priority: float = 0.0  # of ops that are ready, the scheduler takes the highest first
    in_place_priority: float = 0.0  # below zero, the op never overwrites an operand
    available_memory_proportion: float | None = None
    partials: Literal["float32", "float16"] | None = None
    serialize_matmul: tuple[str, int] | None = None  # the axis to split, and into how many
    excluded_patterns: tuple[str, ...] = ()
    trips: int | None = None  # how often a loop with a condition is expected to run
    stays_on_chip: bool = False  # its results do, even if activations are offloaded


@dataclass(frozen=True, slots=True)
class Origin:
    """What the user wrote that an op came from."""

    file: str = ""
    line: int = 0
    module: str = ""  # the path of scopes, such as "Transformer/Block_0/Dense_1"
    node: str = ""  # an ONNX node

    @property
    def path(self) -> str:
        """The module, which an exporter puts in a node's name, as in "/stem/conv/Conv"."""
        scopes, _, last = self.node.rpartition("/")
        is_numbered = last.isdigit()  # PopART's "MatMul:0/1"
        return self.module or ("" if is_numbered else scopes.strip("/"))

    def __str__(self) -> str:
        place = f"node {self.node}" if self.node else self.file and f"{self.file}:{self.line}"
        if place and self.module and not self.node.lstrip("/").startswith(f"{self.module}/"):
            return f"{place} ({self.module})"
        return place or self.module


Record = TypeVar("Record", Settings, Origin)


@functools.lru_cache(maxsize=4096)
def changed(record: Record, **changes: Any) -> Record:
    """`dataclasses.replace`, for a change that many ops share."""
    return replace(record, **changes)


class Trait(enum.StrEnum):
    """What generic code may assume of an op. Each kind declares its own where it is defined."""

    # How it treats data. A kind has at most one of these.
    ELEMENTWISE = enum.auto()  # operands are scalars, or of one rank with axes of 1 stretched
    VIEW = enum.auto()  # only re-indexes its one operand, and so needs no memory of its own
    MOVEMENT = enum.auto()  # copies elements
    COMPUTE = enum.auto()  # a library call, which the IPU plans whole
    EXCHANGE = enum.auto()  # moves data off a set of tiles
    COLLECTIVE = enum.auto()  # every replica takes part
    MARKER = enum.auto()  # a request that a pass replaces; it cannot run

    HOLDS_GRAPHS = enum.auto()
    EFFECT = enum.auto()  # touches something besides its operands and results
    RANDOM = enum.auto()  # draws random bits, from a key or a seed among its operands
    ARITHMETIC = enum.auto()  # makes new values, which may round, and does not just pick old ones
    PRODUCT = enum.auto()  # runs on the matrix unit, and keeps partial sums
    LOOKUP = enum.auto()  # its second operand holds indices into a table
    UNCHANGED = enum.auto()  # each result equals the operand in its position


@dataclass(eq=False, repr=False, slots=True)
class _OpFields:
    kind: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    attrs: dict[str, Any] = field(default_factory=dict)
    settings: Settings = Settings()
    origin: Origin = Origin()
    after: tuple[Op, ...] = ()  # ordering constraints: ops of the same graph that run first
    in_place: tuple[tuple[int, int], ...] = ()  # (output, input) positions that share a buffer


class Op(_OpFields):
    """One operation. It is always an instance of the class that `ir.ops` defines for its `kind`.

    The annotated names of such a class are the kind's attributes. Their values are hashable, and
    lie in `attrs`. The methods below are what a kind may say of itself; left as they are, they
    make generic code leave the op alone.
    """

    __slots__ = ("__dict__", "__weakref__", "_kind", "_traits")

    attributes: ClassVar[frozenset[str]] = frozenset()
    defaults: ClassVar[dict[str, Any]] = {}
    is_wrapper: ClassVar[bool] = False  # it also has the attributes of another op

    def __init_subclass__(cls) -> None:
        names = inspect.get_annotations(cls)
        cls.attributes = cls.attributes.union(names)
        cls.defaults = cls.defaults | {name: vars(cls)[name] for name in names if name in vars(cls)}
        for name in names:
            setattr(cls, name, _attribute(name, cls.defaults.get(name)))
        if cls.subgraphs is not Op.subgraphs:
            _HOLDERS.add(cls)

    def _become(self, kind: str) -> None:
        self._kind = kind
        self.__class__, self._traits = KINDS.get(kind, _UNKNOWN)

    if TYPE_CHECKING:

        @property
        def traits(self) -> frozenset[Trait]: ...

        @property
        def subgraphs(self) -> tuple[Graph, ...]: ...

    else:  # every pass reads these of every op, so they call no Python
        _subgraphs = ()
        kind = property(attrgetter("_kind"), _become)
        traits = property(attrgetter("_traits"))
        subgraphs = property(attrgetter("_subgraphs"))

    def has(self, trait: Trait) -> bool:
        return trait in self.traits

    @property
    def output(self) -> Tensor:
        (only,) = self.outputs
        return only

    @property
    def title(self) -> str:
        """What a user would call it."""
        return self.kind

    @property
    def resources(self) -> frozenset[Hashable]:
        """What its effects touch. Ops that share a resource keep their order."""
        return _OUTSIDE_WORLD if _EFFECT in self.traits else NO_RESOURCES

    @property
    def is_repeatable(self) -> bool:
        """Whether it may run again, or in parts, and change nothing but the time."""
        return self.traits.isdisjoint(_RUN_ONCE) and not self.resources

    def infer(self, *operands: Any, **_: Any) -> Spec | Sequence[Spec]:
        """The shape rule: from the operands' specs to the results'."""
        raise NotImplementedError

    def fold(self, *operands: Any, **_: Any) -> np.ndarray | None:
        """The result for constant operands, in NumPy, if that is sure to equal a run's."""
        return None

    def split_axes(self) -> Iterable[Axis]:
        """The axes along which it can be cut without changing what it computes."""
        return ()

    def resized(self, operands: Sequence[Spec], results: Sequence[Spec]) -> dict[str, Any]:
        """The attributes that spell out a shape, for a shard with these operands and results."""
        return {}

    def overwritable(self) -> list[tuple[int, int]]:
        """The (result, operand) positions that could share a buffer, for all that the op cares."""
        return []

    def __str__(self) -> str:
        return f"{self.title} at {self.origin}" if str(self.origin) else self.title

    def __repr__(self) -> str:
        return f"<op {self}>"


def _attribute(name: str, default: Any) -> property:
    def write(op: Op, value: Any) -> None:
        op.attrs[name] = value

    return property(lambda op: op.attrs.get(name, default), write)


KINDS: dict[str, tuple[type[Op], frozenset[Trait]]] = {}  # `ir.ops` fills it
_HOLDERS: set[type[Op]] = set()  # the classes that have subgraphs
_UNKNOWN = Op, frozenset([Trait.EFFECT])
_OUTSIDE_WORLD: frozenset[Hashable] = frozenset(["outside world"])
NO_RESOURCES: frozenset[Hashable] = frozenset()
_EFFECT = Trait.EFFECT
_RUN_ONCE = frozenset([Trait.EXCHANGE, Trait.COLLECTIVE, Trait.MARKER])


@dataclass(eq=False, slots=True)
class Graph:
    """Ops between inputs and outputs. It reads nothing of the graph that calls it."""

    name: str
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    # In a main graph: the value that a variable holds once the graph has run.
    updates: dict[Tensor, Tensor] = field(default_factory=dict)

    @property
    def results(self) -> list[Tensor]:
        """Everything that outlives the graph."""
        return [*self.outputs, *self.updates.values()]

    def tensors(self) -> Iterator[Tensor]:
        """The inputs and the results of ops."""
        yield from self.inputs
        for op in self.ops:
            yield from op.outputs

    def producers(self) -> dict[Tensor, Op]:
        return {tensor: op for op in self.ops for tensor in op.outputs}

    def consumers(self) -> dict[Tensor, list[Op]]:
        """The ops that read each tensor, in order and once each."""
        readers: dict[Tensor, list[Op]] = {}
        for op in self.ops:
            for tensor in op.inputs:
                if tensor not in readers:
                    readers[tensor] = [op]
                elif readers[tensor][-1] is not op:
                    readers[tensor].append(op)
        return readers

    def reads(self) -> Counter[Tensor]:
        """How often each tensor is an operand or a result."""
        return Counter(itertools.chain(self.results, *map(attrgetter("inputs"), self.ops)))

    def graphs(self) -> list[Graph]:
        """This graph and all below it, once each, callees before their callers."""
        found: dict[Graph, None] = {}
        entered = {self}
        stack = [(self, self._callees())]
        while stack:
            graph, callees = stack[-1]
            callee = next((g for g in callees if g not in entered), None)
            if callee is None:
                found[graph] = None
                stack.pop()
            else:
                entered.add(callee)
                stack.append((callee, callee._callees()))
        return list(found)

    def _callees(self) -> Iterator[Graph]:
        holders = itertools.compress(self.ops, map(_HOLDERS.__contains__, map(type, self.ops)))
        return iter(dict.fromkeys([graph for op in holders for graph in op.subgraphs]))

    def __repr__(self) -> str:
        return f"<graph {self.name} of {len(self.ops)} ops>"
