"""A whole program: its main graph, and how that graph meets the host."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ipusim.ir.formats.text import format_graph
from ipusim.ir.graph import Graph, Kind, Op, Residence, Tensor
from ipusim.ir.mesh import Mesh, Sharding
from ipusim.ir.ops.exchange import Transfer
from ipusim.ir.port_tables import PortTable
from ipusim.ir.ports import Anchor, Buffer, Port

_UNDECLARED = Port()


@dataclass(eq=False)
class Program:
    """What passes rewrite, the lowering runs and the report costs. It describes one replica."""

    main: Graph
    output_names: list[str] = field(default_factory=list)  # one for each of `main.outputs`
    anchors: dict[str, Anchor] = field(default_factory=dict)  # by output name; else "final"
    replicas: int = 1
    # Values meet the program by name, so a pass may turn an input into a buffer and keep its port.
    ports: dict[str, Port] = field(default_factory=dict, kw_only=True)
    per_replica: PortTable = PortTable("per_replica")
    sharded: PortTable = PortTable("shard_of")
    batch_axes: PortTable = PortTable("batch_axis")
    batch_is_guessed: bool = False  # so a pass may choose a better axis
    roles: PortTable = PortTable("role", shown="category")
    samples: int | None = None  # in one call, over all replicas
    notes: list[str] = field(default_factory=list)  # what passes have to tell the user
    may_reassociate: bool = False  # its front end promises no order of rounding
    # If there are any, the last output is 0 or the position, from 1, of the one that occurred.
    faults: tuple[str, ...] = ()
    # The axes over which its replicas lie, once it is partitioned. Else they are one axis.
    mesh: Mesh = field(default=(), kw_only=True)

    def declare(self, tensor: Tensor, name: str, residence: Residence, port: Port) -> None:
        """Say what an input of the main graph is. Only passes move one to streaming memory."""
        tensor.name, self.ports[name] = name, port
        tensor.kind = Kind.STREAM if residence is Residence.HOST else Kind.VARIABLE

    def shard(self, name: str, sharding: Sharding | None) -> None:
        """Say how the user has laid an input or an output over a mesh, if they have."""
        if sharding:
            self.ports[name] = dataclasses.replace(self.port(name), sharding=tuple(sharding))  # type: ignore[arg-type]

    def add_output(self, tensor: Tensor, name: str, anchor: Anchor) -> None:
        self.main.outputs.append(tensor)
        self.output_names.append(name)
        self.anchors[name] = anchor

    def remove_outputs(self, is_unwanted: Callable[[str], bool]) -> None:
        pairs = zip(self.output_names, self.main.outputs, strict=True)
        kept = {name: y for name, y in pairs if not is_unwanted(name)}
        self.output_names, self.main.outputs = list(kept), list(kept.values())

    def port(self, value: Tensor | Buffer | str) -> Port:
        return self.ports.get(value if isinstance(value, str) else value.name, _UNDECLARED)

    def batch_inputs(self) -> dict[Tensor, int]:
        """The inputs that hold samples, each with its batch axis."""
        return {x: axis for x in self.main.inputs if (axis := self.port(x).batch_axis) is not None}

    def graphs(self) -> list[Graph]:
        return self.main.graphs()

    def ops(self) -> Iterator[Op]:
        """The ops of every graph."""
        return itertools.chain.from_iterable(graph.ops for graph in self.graphs())

    def transfers(self) -> list[Transfer]:
        return [op for op in self.ops() if isinstance(op, Transfer)]

    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(op.buffer for op in self.transfers()))

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def __str__(self) -> str:
        header = [f"replicas {self.replicas}"] if self.replicas > 1 else []
        header += [f"mesh axis {name} of {size}" for name, size in self.mesh]
        header += [f"{buffer.space} buffer {buffer}" for buffer in self.buffers()]
        return "\n".join([*header, format_graph(self.main)])
