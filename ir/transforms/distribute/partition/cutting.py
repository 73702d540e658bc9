"""The ways to cut a node over the devices of a group, and the bytes that then have to move."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

from ipusim.ir.axes import SUM, Reduce
from ipusim.ir.editing import clone
from ipusim.ir.graph import Graph, Tensor
from ipusim.ir.ops.composites import Composite
from ipusim.ir.ops.exchange import Groups
from ipusim.ir.ops.markers import Accumulate
from ipusim.ir.ops.shardings import Reshard
from ipusim.ir.transforms.distribute.partition import offsets
from ipusim.ir.transforms.distribute.partition.rewriting import Rewriter, needs_whole
from ipusim.ir.transforms.memory.sharding.cuts import cut_at
from ipusim.ir.transforms.memory.sharding.following import linear_cut
from ipusim.ir.transforms.memory.sharding.forms import Cut, Form, Split
from ipusim.ir.transforms.memory.sharding.network import Cuts, Network, Node, spread, unshare

_LATENCY_BYTES = 1  # so that of two ways that move the same, the one with fewer collectives wins


class Cutter:
    def __init__(self, axis: str, groups: Groups, room: float = 0) -> None:
        """`room` is what a byte of a collective's buffer counts for, beside one that is sent."""
        self._room = room
        self.axis, self.groups, self.count = axis, groups, len(groups[0])
        self._composites: dict[Hashable, Cut | None] = {}

    def divides(self, x: Tensor, split: Split) -> bool:
        length = x.shape[split.axis] if 0 <= split.axis < x.rank else 0
        return length > 0 and length % (split.groups * self.count) == 0

    def cut_at(self, node: Node, x: Tensor, split: Split) -> Cut | None:
        """The cut of a node in which one of its tensors is split as given."""
        op = node.op
        if not self.divides(x, split):
            return None
        if op is None:
            return _joint_cut(node, x, split)
        if op.resources:
            return None
        if isinstance(op, Composite):
            position = node.tensors.index(x)
            if (key := (op.body, position, split)) not in self._composites:
                self._composites[key] = self._composite_cut(op.body, position, split)
            return self._composites[key]
        if isinstance(op, Reshard):
            return _reshard_cut(op, x, split)
        return cut_at(op, x, split, self.count) or offsets.cut_at(op, x, split, self.count)

    def all_cuts(self, node: Node) -> list[Cut]:
        splits = ((x, Split(axis)) for x in node.tensors for axis in range(x.rank))
        cuts = filter(None, (self.cut_at(node, *each) for each in splits))
        return list({(cut.inputs, cut.outputs): cut for cut in cuts}.values())

    def _composite_cut(self, shared: Graph, position: int, split: Split) -> Cut | None:
        """Its body may combine the devices' statistics, but it gathers nothing."""
        body = clone(shared)
        unshare(body)
        network = Network(body)
        seed = [*body.inputs, *body.outputs][position]
        cuts = spread([(seed, split)], network.touching, self.cut_at)
        pass_on_terms(network, cuts)
        for end in network.exits:  # a sum over the rows is left for whoever reads it
            form = made_as(network, cuts, end.inputs[0])
            cuts[end] = Cut((form,), ())
        inputs = tuple(made_as(network, cuts, x) for x in body.inputs)
        outputs = tuple(cuts[end].inputs[0] for end in network.exits)
        Rewriter(network, cuts, self.groups).run()
        gathers = any(isinstance(op, Reshard) and op.gathered for op in body.ops)
        if gathers or (*inputs, *outputs)[position] != split:
            return None
        return Cut(inputs, outputs, {"body": body})

    def inner_bytes(self, node: Node, cut: Cut) -> float:
        """What the collectives inside a composite op move."""
        ops = cut.attrs["body"].ops if isinstance(node.op, Composite) and cut.attrs else ()
        sums = (op.output for op in ops if isinstance(op, Reshard) and op.reduced)
        return node.runs * sum(self.moved_bytes(x, SUM, [None]) for x in sums)

    def moved_bytes(self, x: Tensor, have: Form, wants: Iterable[Form]) -> float:
        """What each device sends and what it has to hold, for readers that want these forms."""
        wanted = set(wants) - {have}
        if have is None or not wanted:
            return 0
        ring, held = x.nbytes * (self.count - 1) / self.count, x.nbytes * self._room
        if needs_whole(have, wanted):
            return _LATENCY_BYTES + held + ring * (2 if isinstance(have, Reduce) else 1)
        share = 1 if isinstance(have, Reduce) else self.count
        return len(wanted) * (_LATENCY_BYTES + (held + ring) / share)


def made_as(network: Network, cuts: Mapping[Node, Cut], x: Tensor) -> Form:
    maker = network.makers.get(x)
    return cuts[maker].outputs[maker.outputs.index(x)] if maker and maker in cuts else None


def pass_on_terms(network: Network, cuts: Cuts) -> None:
    """Let the nodes that are not cut work on the terms of sums, where that saves reducing them."""
    for node in network.nodes:
        if node not in cuts:
            forms = [made_as(network, cuts, x) for x in node.inputs]
            if cut := on_terms(network, node, forms):
                cuts[node] = cut


def on_terms(network: Network, node: Node, forms: Sequence[Form]) -> Cut | None:
    terms = [x for x, form in zip(node.inputs, forms, strict=True) if form == SUM]
    if not node.op or not terms or any(len(network.readers[x]) > 1 for x in terms):
        return None
    if isinstance(node.op, Accumulate):
        return Cut((SUM,), (SUM,))
    cut = linear_cut(node.op, forms)
    grows = sum(y.nbytes for y in node.outputs) > sum(x.nbytes for x in terms)
    return cut if cut and cut.inputs == tuple(forms) and not grows else None


def _joint_cut(node: Node, x: Tensor, split: Split) -> Cut | None:
    axis = split.axis - (x is node.stack)
    is_selector = node.within is not None and not node.outputs and not node.closes
    if axis < 0 or is_selector:
        return None

    def form(y: Tensor) -> Split:
        return Split(axis + (y is node.stack), split.groups)

    return Cut(tuple(map(form, node.inputs)), tuple(map(form, node.outputs)))


def _reshard_cut(op: Reshard, x: Tensor, split: Split) -> Cut | None:
    """Along an axis that another group has cut, a whole tensor has a run for each of its parts."""
    count, is_operand = len(op.groups[0]), x in op.inputs
    near, far = (op.gathered, op.scattered) if is_operand else (op.scattered, op.gathered)
    groups = split.groups
    if near and near[0] == split.axis:
        if groups % near[1]:
            return None
        groups *= count
    if far and far[0] == split.axis:
        if groups % (far[1] * count):
            return None
        groups //= count
    other = Split(split.axis, groups)
    return Cut((split,), (other,)) if is_operand else Cut((other,), (split,))


def whole(node: Node) -> Cut:
    return Cut((None,) * len(node.inputs), (None,) * len(node.outputs))
