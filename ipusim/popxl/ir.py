"""`Ir`: the graphs of one program, and the tracing of functions into them."""

import inspect
import itertools
import json
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, get_args

from ipusim._core.limits import check_replicas
from ipusim._files import PathLike, write_text
from ipusim._graphcore.errors import BadState, BadType, BadValue
from ipusim._graphcore.session_options import SessionOptions
from ipusim.ir.errors import IpusimWarning
from ipusim.popxl._bindings import GraphView
from ipusim.popxl._tensor import Tensor, TensorByRef, TensorSpec, graph_input, graph_output
from ipusim.popxl.graph import Graph
from ipusim.popxl.module import Module
from ipusim.popxl.remote_buffer import RemoteBuffer
from ipusim.popxl.replica_grouping import ReplicaGrouping
from ipusim.popxl.streams import DeviceToHostStream, HostToDeviceStream

__all__ = ["Ir"]


class Ir:
    """A program. Build it inside `with ir.main_graph:`, and run it with a `Session`."""

    _ids = itertools.count()

    def __init__(self, replication: int | str = 1) -> None:
        self._id = next(self._ids)
        self._pb_ir = _IrInternals(self)
        self._graphs = [Graph._create(self, "")]
        self._name_clashes, self._exchanges = itertools.count(), itertools.count()
        self._h2d_streams: dict[HostToDeviceStream, None] = {}  # those that ops use
        self._d2h_streams: dict[DeviceToHostStream, None] = {}
        self._remote_buffers: list[RemoteBuffer] = []
        self._host_transfers = 1
        if replication == "popdist":
            message = 'There is no poprun here, so replication="popdist" gives one replica.'
            warnings.warn(message, IpusimWarning, stacklevel=2)
            replication = 1
        self.replication_factor = _count("replication", replication)

    @property
    def id(self) -> int:
        return self._id

    @property
    def main_graph(self) -> Graph:
        return self._graphs[0]

    @property
    def num_host_transfers(self) -> int:
        """The slots of each stream in one run. It makes no loop."""
        return self._host_transfers

    @num_host_transfers.setter
    def num_host_transfers(self, value: int) -> None:
        self._host_transfers = _count("num_host_transfers", value)

    @property
    def replication_factor(self) -> int:
        return self._pb_ir.options._local_replicas()

    @replication_factor.setter
    def replication_factor(self, value: int) -> None:
        if self._pb_ir.prepared:
            raise BadState("The replication factor cannot change once the Ir has a Session.")
        count = _count("replication_factor", value)
        check_replicas(count)
        self._pb_ir.options.replicatedGraphCount = count
        self._pb_ir.options.enableReplicatedGraphs = bool(value > 1)

    @property
    def instance_replication_factor(self) -> int:
        return self.replication_factor

    def create_empty_graph(self, name: str | None = None) -> Graph:
        stem = (name or "graph").replace(".<locals>", "")
        self._graphs.append(Graph._create(self, f"{stem}_subgraph({len(self._graphs) - 1})"))
        return self._graphs[-1]

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Graph:
        """Trace a function or a `Module` into a new graph.

        Tensors and `TensorSpec`s among the arguments, or in lists of them, become its inputs in
        the order of the signature. Anything else is passed on as it is.
        """
        if isinstance(fn, Module):
            name, signature = type(fn).__qualname__, inspect.signature(fn.build)
        elif callable(fn) and hasattr(fn, "__qualname__"):
            name, signature = fn.__qualname__, inspect.signature(fn)
        else:
            raise BadType(f"create_graph takes a function or a popxl.Module, not {fn!r}.")
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise BadValue(f"The arguments do not fit {name}{signature}: {error}.") from None
        bound.apply_defaults()
        with self.create_empty_graph(name) as graph:
            for key, value in bound.arguments.items():
                bound.arguments[key] = _as_inputs(signature.parameters[key], value)
            for result in _results(name, fn(*bound.args, **bound.kwargs)):
                graph_output(result)
        return graph

    def get_all_h2d_streams(self) -> set[HostToDeviceStream]:
        return set(self._h2d_streams)

    def get_all_d2h_streams(self) -> set[DeviceToHostStream]:
        return set(self._d2h_streams)

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        """Groups of `group_size` replicas that lie `stride` apart. By default, one of all."""
        return ReplicaGrouping._evenly_spaced(self._id, self.replication_factor, stride, group_size)

    def replica_grouping_from_assignments(self, assignment: Sequence[int]) -> ReplicaGrouping:
        """`assignment` gives the group of each replica."""
        labels = tuple(map(int, assignment))
        if len(labels) != self.replication_factor:
            raise BadValue(f"{list(labels)} must name a group for each of the Ir's replicas.")
        return ReplicaGrouping._from_assignment(self._id, labels)

    def dot_checkpoint(self, check: str, save_dir: PathLike | None = None) -> None:
        """Draw the graphs as they stand into the Graphviz file `<check>.dot`."""
        folder = Path(save_dir or ".")
        folder.mkdir(parents=True, exist_ok=True)
        lines = [line for graph in self._graphs for line in _drawing(graph)]
        write_text(folder / f"{check}.dot", "\n".join(["digraph {", *lines, "}\n"]))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Ir):
            raise BadType(f"An Ir compares with an Ir, not with {type(other).__name__}.")
        return self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Ir[id={self._id}]"


class _IrInternals:
    def __init__(self, ir: Ir) -> None:
        self.ir, self.options = ir, SessionOptions()
        self.options.enableInplaceAmbiguityChecking = True
        self.prepared = False

    def getSessionOptions(self) -> SessionOptions:
        return self.options

    def isPrepared(self) -> bool:
        return self.prepared

    def getAllGraphs(self) -> list[GraphView]:
        return [graph._pb_graph for graph in self.ir._graphs]

    def _leave_to_the_session(self, _: Any) -> None:
        """A session simplifies every graph and shares its buffers, so these need not come early."""

    setPatterns = applyPreAliasPatterns = applyInplacePattern = _leave_to_the_session


def _count(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < 1:
        raise BadValue(f"{name} is an integer of 1 or more, not {value!r}.")
    return int(value)


def _as_inputs(parameter: inspect.Parameter, value: Any) -> Any:
    """An argument, with a graph input in place of each tensor."""
    annotation = parameter.annotation
    by_ref = any(each is TensorByRef for each in (annotation, *get_args(annotation)))

    def replaced(name: str, x: Any) -> Any:
        if not isinstance(x, Tensor | TensorSpec):
            return x
        return graph_input(x.shape, x.dtype, name, by_ref, x.meta_shape)

    if parameter.kind is parameter.VAR_KEYWORD:
        return {key: replaced(key, x) for key, x in value.items()}
    if not isinstance(value, list | tuple):
        return replaced(parameter.name, value)
    are_tensors = {isinstance(x, Tensor | TensorSpec) for x in value}
    if len(are_tensors) > 1:
        raise BadType(f"The argument {parameter.name!r} mixes Tensors with other values.")
    if True not in are_tensors:
        return value
    return [replaced(f"{parameter.name}_{position}", x) for position, x in enumerate(value)]


def _results(name: str, returned: Any) -> list[Tensor]:
    if returned is None:
        return []
    is_many = isinstance(returned, Iterable) and not isinstance(returned, Tensor)
    results = list(returned) if is_many else [returned]
    if not all(isinstance(result, Tensor) for result in results):
        raise BadValue(f"{name} must return None, a Tensor or several Tensors, not {returned!r}.")
    return results


def _drawing(graph: Graph) -> Iterable[str]:
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    yield f"subgraph {quoted('cluster ' + graph.name)} {{ label={quoted(graph.name)}"
    for t in graph.tensors:
        yield f"  {quoted('t ' + t.id)} [label={quoted(f'{t.name} {t.dtype.name}{list(t.shape)}')}]"
    for node in graph._nodes:
        yield f"  op{node.id} [shape=box, label={quoted(node.type)}]"
        yield from (f"  {quoted('t ' + t.id)} -> op{node.id}" for t in node.inputs)
        yield from (f"  op{node.id} -> {quoted('t ' + t.id)}" for t in node.outputs)
        yield from (f"  op{earlier.id} -> op{node.id} [style=dotted]" for earlier in node.after)
    yield "}"
