"""Makes a network's graphs those of one device, once the cuts of its nodes have been chosen."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from ipusim.ir.axes import SUM, Reduce
from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Graph, Op, Tensor
from ipusim.ir.ops.exchange import Groups
from ipusim.ir.ops.markers import Accumulate
from ipusim.ir.program import Program
from ipusim.ir.transforms.distribute.partition import offsets
from ipusim.ir.transforms.distribute.partition.reshards import rank_in
from ipusim.ir.transforms.memory.sharding.forms import Cut, Form, Split, shard_spec
from ipusim.ir.transforms.memory.sharding.network import Network, Node
from ipusim.ir.views import zero_tensors


def needs_whole(have: Form, wanted: Iterable[Form]) -> bool:
    """Whether some wanted form can be made only from the whole tensor."""
    taken = have.axis if isinstance(have, Split) else None
    return any(not isinstance(want, Split) or want.axis == taken for want in wanted)


class Rewriter:
    """Readers of one `turn` share what is gathered for them. By default all readers do."""

    def __init__(
        self,
        network: Network,
        cuts: Mapping[Node, Cut],
        groups: Groups,
        turn: Callable[[Op], Hashable] = lambda op: None,
    ) -> None:
        self._network, self._groups, self._turn = network, groups, turn
        self._cuts = {node.op: cut for node, cut in cuts.items() if node.op}
        self.forms: dict[Tensor, Form] = {}
        for node, cut in cuts.items():
            self.forms.update(zip(node.outputs, cut.outputs, strict=True))
        self.wants: dict[Hashable, Form] = {}
        self._wanted: dict[Tensor, set[Form]] = {}
        for node in network.nodes:
            forms = list(cuts[node].inputs if node in cuts else (None,) * len(node.inputs))
            forms = [self.forms.get(node.closes)] if node.closes else forms
            for site, x, form in zip(node.sites, node.inputs, forms, strict=True):
                self.wants[site] = form
                self._wanted.setdefault(x, set()).add(form)

    def run(self) -> None:
        for x, form in self.forms.items():
            x.shape = shard_spec(x.spec, form, len(self._groups[0])).shape
        main, nodes = self._network.main, self._network.nodes
        below = (graph for node in nodes if node.within for graph in node.within.subgraphs)
        for graph in dict.fromkeys([main, *below]):
            self._rewrite(graph)

    def run_on(self, program: Program, axis: str) -> None:
        """`run`, and tell the program's ports how their values are now cut."""
        main = program.main
        ends = [(x.name, x, self.forms.get(x)) for x in main.inputs]
        for n, (name, y) in enumerate(zip(program.output_names, main.outputs, strict=True)):
            ends.append((name, y, self.wants[main, n]))
        for name, x, form in ends:
            if isinstance(form, Split):
                port = program.port(name)
                splits = (*port.splits, (axis, form.axis, form.groups))
                program.ports[name] = dataclasses.replace(
                    port, splits=splits, whole=port.whole or x.shape
                )
        self.run()

    def _rewrite(self, graph: Graph) -> None:
        zeros, makers = zero_tensors(graph), graph.producers()
        originals, graph.ops = graph.ops, []
        e = Emitter(graph)
        made: dict[Hashable, Tensor] = {}

        def bring(x: Tensor, want: Form, reader: Op | None) -> Tensor:
            have = self.forms.get(x)
            if have == want or (have is None and want == SUM and x in zeros):
                return x
            # What is accumulated has to be ready in every micro-batch.
            if isinstance(have, Reduce) or isinstance(reader, Accumulate):
                reader = None
            key = x, want, reader and self._turn(reader)
            if key not in made:
                source = x
                if have and want and needs_whole(have, self._wanted[x] - {have}):
                    source, have = bring(x, None, reader), None
                with e.like(reader or makers.get(x)):
                    made[key] = e.op("reshard", source, groups=self._groups, **_change(have, want))
            return made[key]

        for op in originals:
            op.inputs = [bring(x, self.wants[op, n], op) for n, x in enumerate(op.inputs)]
            self._append(e, op)
        results = [bring(y, self.wants.get((graph, n)), None) for n, y in enumerate(graph.results)]
        count = len(graph.outputs)
        graph.outputs, graph.updates = (
            results[:count],
            dict(zip(graph.updates, results[count:], strict=True)),
        )

    def _append(self, e: Emitter, op: Op) -> None:
        cut = self._cuts.get(op)
        op.attrs = {**op.attrs, **cut.attrs} if cut else op.attrs
        if cut and offsets.needs_offset(op, cut):
            with e.like(op):
                part = offsets.emit(e, op, cut, rank_in(e, self._groups), len(self._groups[0]))
            op.kind, op.attrs, op.inputs = "reshape", {"shape": part.shape}, [part]
        e.graph.ops.append(op)


def _change(have: Form, want: Form) -> dict[str, Any]:
    return {
        "gathered": (have.axis, have.groups) if isinstance(have, Split) else None,
        "reduced": have.op if isinstance(have, Reduce) else "",
        "scattered": (want.axis, want.groups) if isinstance(want, Split) else None,
        "is_term": want == SUM,
    }
