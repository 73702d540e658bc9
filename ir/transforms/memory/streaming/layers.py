"""Makes a loop of what an update does to a scan's stacked weights, a layer to a trip."""

import itertools

from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Graph, Op, Section, Tensor, Trait
from ipusim.ir.ops.control import Loop
from ipusim.ir.ops.markers import Accumulate
from ipusim.ir.ops.movement import Reshape
from ipusim.ir.ports import Buffer
from ipusim.ir.transforms.memory.layers import layer_cuts, layer_scans
from ipusim.ir.transforms.memory.sharding.assembly import Scheme, replace_regions
from ipusim.ir.transforms.memory.sharding.following import unshare_fills
from ipusim.ir.transforms.memory.sharding.regions import regions
from ipusim.ir.transforms.memory.streaming.buffers import buffer_for, is_worth_moving, load, store


def update_by_layers(graph: Graph) -> None:
    def is_update(op: Op) -> bool:
        return (
            op.settings.section is Section.UPDATE and not op.has(Trait.MARKER) and not op.subgraphs
        )

    scans = [loop for loop in layer_scans(graph) if loop.settings.section is Section.FORWARD]
    if scans and any(map(is_update, graph.ops)):
        unshare_fills(graph)
    for count in dict.fromkeys(loop.trips for loop in scans):
        loops = [loop for loop in scans if loop.trips == count]
        cuts, _ = layer_cuts(graph, loops, lambda op: is_update(op) or op.kind == "cast")
        cuts = {op: cut for op, cut in cuts.items() if is_update(op)}
        scheme = Scheme(count, "loop", "layers")
        if cuts:
            replace_regions(graph, [(region, scheme) for region in regions(graph, cuts)], cuts)


def offload_gradient_stacks(graph: Graph, micro_batches: int) -> bool:
    """Those that wait between two loops, as they do while a global norm is taken."""
    readers, numbers = graph.consumers(), itertools.count()

    def only_passes_on(op: Op) -> bool:
        return isinstance(op, Reshape) or (isinstance(op, Accumulate) and micro_batches == 1)

    def goes_on_in_rows(x: Tensor) -> bool:
        return (
            x not in graph.results
            and x in readers
            and all(
                goes_on_in_rows(op.output)
                if only_passes_on(op)
                else isinstance(op, Loop) and op.role == "layers" and x in op.operands.scanned
                for op in readers[x]
            )
        )

    originals, graph.ops = graph.ops, []
    e, stored = Emitter(graph), dict[Tensor, Buffer]()
    for op in originals:
        if isinstance(op, Loop):
            with e.like(op):
                op.inputs = [
                    e.reshape(load(e, stored[x]), x.shape) if x in stored else x for x in op.inputs
                ]
        elif only_passes_on(op) and op.inputs[0] in stored:
            stored[op.output] = stored[op.inputs[0]]
            continue
        graph.ops.append(op)
        is_late = isinstance(op, Loop) and op.settings.section is not Section.FORWARD
        for y in filter(goes_on_in_rows, op.stacks) if isinstance(op, Loop) and is_late else ():
            if is_worth_moving(y):
                stored[y] = buffer_for(y, f"gradient/{next(numbers)}", scratch=True)
                with e.like(op):
                    store(e, stored[y], y)
    return bool(stored)
