"""What new ops and tensors take from the `with` blocks around them."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from ipusim._graphcore.errors import BadState, BadType, BadValue
from ipusim._graphcore.internals import ExecutionContext
from ipusim.ir.graph import Origin, Settings

if TYPE_CHECKING:
    # An Ir, its graphs and their tensors refer to each other. The modules that these two are
    # built on take the names from here, so that no other import points upwards.
    from ipusim.popxl.graph import Graph as Graph
    from ipusim.popxl.ir import Ir as Ir

__all__ = [
    "debug_context_frame_offset",
    "gcg",
    "get_current_context",
    "get_current_graph",
    "get_ir",
    "get_main_graph",
    "gir",
    "gmg",
    "in_sequence",
    "io_tiles",
    "ipu",
    "name_scope",
    "op_debug_context",
]

_Node = TypeVar("_Node")
SequenceMode = bool | Literal["pass"]


@dataclass
class _Sequence:
    """One `in_sequence` block. Both dictionaries hold ops by graph."""

    mode: SequenceMode
    follows: dict[Graph, list[Any]]  # what the block's next op comes after
    ends: dict[Graph, list[Any]] = field(default_factory=dict)  # what comes last in the block

    def extend(self, graph: Graph, nodes: list[Any]) -> None:
        if self.mode is True:
            self.follows[graph] = self.ends[graph] = nodes
        elif self.mode is False:
            self.ends.setdefault(graph, []).extend(nodes)


@dataclass
class Context:
    graphs: list[Graph] = field(default_factory=list)
    settings: Settings = field(default_factory=lambda: Settings(ipu=0))
    origin: Origin | None = None  # in place of the caller's line
    name_scopes: list[str] = field(default_factory=list)
    sequences: list[_Sequence] = field(default_factory=list)
    execution: ExecutionContext = ExecutionContext.Normal

    @property
    def graph(self) -> Graph:
        if not self.graphs:
            raise BadState("There is no current graph. Build inside `with ir.main_graph:`.")
        return self.graphs[-1]

    @property
    def ipu_id(self) -> int:
        return self.settings.ipu or 0

    @property
    def io_tile_set(self) -> bool:
        return self.settings.tile_set == "io"

    @property
    def in_sequence(self) -> SequenceMode | None:
        return self.sequences[-1].mode if self.sequences else None

    def order(self, graph: Graph, node: _Node) -> tuple[_Node, ...]:
        """Enter a new op in the current sequence, and return those that it comes after."""
        if not self.sequences:
            return ()
        after = tuple(self.sequences[-1].follows.get(graph, ()))
        self.sequences[-1].extend(graph, [node])
        return after

    # What popxl-addons calls around the ops that it makes itself.

    def _get_op_settings(self, name: str) -> Settings:
        return self.settings

    def _op_created(self, op: Any) -> None:
        """An op has been ordered, and shown to the hooks, by the time that it is returned."""

    def _add_in_sequence_topocons(self, op: Any) -> None:
        op.node.after += self.order(op.node.graph, op.node)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.context = Context()


_CURRENT = _PerThread()


def get_current_context() -> Context:
    return _CURRENT.context


def get_current_graph() -> Graph:
    return _CURRENT.context.graph


def get_main_graph() -> Graph:
    return get_current_graph().main_graph


def get_ir() -> Ir:
    return get_current_graph().ir


gcg, gmg, gir = get_current_graph, get_main_graph, get_ir


@contextlib.contextmanager
def ipu(ipu: int) -> Iterator[int]:
    """Place the ops made inside on an IPU of each replica."""
    if not hasattr(ipu, "__index__") or ipu < 0:
        raise BadValue(f"An IPU is an integer of 0 or more, not {ipu!r}.")
    with op_settings(ipu=int(ipu)):
        yield ipu


@contextlib.contextmanager
def io_tiles() -> Iterator[None]:
    """Place the ops made inside on the IO tiles."""
    with op_settings(tile_set="io"):
        yield


@contextlib.contextmanager
def name_scope(name: str) -> Iterator[list[str]]:
    """Prefix the names of the tensors made inside."""
    scopes = get_current_context().name_scopes
    scopes.append(name)
    try:
        yield list(scopes)
    finally:
        scopes.pop()


@contextlib.contextmanager
def in_sequence(mode: SequenceMode = True) -> Iterator[SequenceMode]:
    """Run the ops made inside in the order in which they are made.

    With False they have no order among themselves, but keep their place in a sequence around
    them. "pass" adds no constraints and forgets that sequence.
    """
    if mode not in (True, False, "pass"):
        raise BadType(f'in_sequence takes True, False or "pass", not {mode!r}.')
    sequences = get_current_context().sequences
    if mode == "pass":
        for outer in sequences:
            outer.follows.clear()
            outer.ends.clear()
    follows = dict(sequences[-1].follows) if sequences else {}
    sequences.append(_Sequence(mode if mode == "pass" else bool(mode), follows))
    try:
        yield mode
    finally:
        for graph, nodes in sequences.pop().ends.items():
            if sequences:
                sequences[-1].extend(graph, nodes)


@contextlib.contextmanager
def _execution_context(execution: ExecutionContext) -> Iterator[None]:
    """For a remote load as the weights arrive, and the store that matches it as they leave."""
    context = get_current_context()
    before, context.execution = context.execution, execution
    try:
        yield
    finally:
        context.execution = before


def op_debug_context(name: Any) -> Callable[..., Any]:
    """A decorator, with or without a name. Every op records its user's line anyway."""
    return name if callable(name) else lambda function: function


@contextlib.contextmanager
def debug_context_frame_offset(frames: int) -> Iterator[None]:
    """Frames of libraries are skipped anyway."""
    yield


@contextlib.contextmanager
def op_settings(**changes: Any) -> Iterator[None]:
    """Give the ops made inside some fields of the IR's `Settings`."""
    context = get_current_context()
    before = context.settings
    context.settings = dataclasses.replace(before, **changes)
    try:
        yield
    finally:
        context.settings = before


@contextlib.contextmanager
def isolated(graph: Graph) -> Iterator[Context]:
    """Build in `graph`, out of reach of the user's `with` blocks."""
    before, _CURRENT.context = _CURRENT.context, Context([graph])
    try:
        yield _CURRENT.context
    finally:
        _CURRENT.context = before
