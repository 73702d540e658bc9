"""Sharding plans: the public way to split ops of one's own choosing."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ipusim.ir.axes import Reduce
from ipusim.ir.dependencies import sorted_ops
from ipusim.ir.editing import redirect
from ipusim.ir.errors import GraphError, suggest
from ipusim.ir.graph import Graph, Op, Settings, Tensor, is_float
from ipusim.ir.transforms.memory.sharding.assembly import Changes, Scheme, replace_regions
from ipusim.ir.transforms.memory.sharding.cuts import make_cut
from ipusim.ir.transforms.memory.sharding.following import Follower
from ipusim.ir.transforms.memory.sharding.forms import (
    Cut,
    Form,
    Method,
    Offset,
    Split,
    check_count,
    check_method,
)
from ipusim.ir.transforms.memory.sharding.regions import regions


class _Done(NamedTuple):
    """A region that has been sharded, kept so that the next op can still join it."""

    cuts: dict[Op, Cut]
    emitted: list[Op]


@dataclass(frozen=True, eq=False)
class ShardingPlan:
    """How to split ops into `count` shards.

    `inputs` says which tensors are sliced (`Split`) or offset (`Offset`). An operand that shares
    a sliced axis is sliced with it, and the others are passed whole. Results are concatenated or
    reduced as the op's meaning requires. To decide that yourself, as you must for an op of your
    own, list every result of the op in `outputs`, as `Split` or `Reduce`.

    The settings are dictionaries of fields of `Settings`: one for each shard or one for all, one
    for the ops that slice, and one for those that concatenate and reduce.
    """

    count: int
    inputs: Mapping[Tensor, Split | Offset]
    method: Method = "loop"
    outputs: Mapping[Tensor, Split | Reduce] = field(default_factory=dict)
    shard_settings: Sequence[Changes] = ()
    pre_settings: Changes = field(default_factory=dict)
    post_settings: Changes = field(default_factory=dict)
    _done: tuple[_Done, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        check_count(self.count, "The number of shards")
        check_method(self.method)
        for tensor, form in self.inputs.items():
            self._check_form(tensor, form, (Split, Offset))
        for tensor, result in self.outputs.items():
            self._check_form(tensor, result, (Split, Reduce))
        self._check_settings()

    def _check_form(self, tensor: Tensor, form: Form, allowed: tuple[type, type]) -> None:
        if not isinstance(tensor, Tensor) or not isinstance(form, allowed):
            kinds = " or ".join(kind.__name__ for kind in allowed)
            raise GraphError(f"A plan maps a tensor to {kinds}, not {tensor!r} to {form!r}.")
        if isinstance(form, Split):
            check_count(form.groups, "The number of groups")
            if not 0 <= form.axis < tensor.rank:
                raise GraphError(f"{tensor} has no axis {form.axis} to split.")
            if tensor.shape[form.axis] % (self.count * form.groups):
                raise GraphError(
                    f"{self.count} shards do not divide axis {form.axis} of {tensor}. "
                    f"Choose a divisor of {tensor.shape[form.axis] // form.groups}."
                )
        is_scaled = isinstance(form, Reduce) and (form.op == "mean" or form.scale != 1)
        if is_scaled and not is_float(tensor.dtype):
            raise GraphError(f"{form} needs a float, but the result is {tensor}.")

    def _check_settings(self) -> None:
        given = len(self.shard_settings)
        if isinstance(self.shard_settings, Mapping) or given not in (0, 1, self.count):
            raise GraphError(f"shard_settings is a list of 1 or {self.count} dictionaries.")
        if self.method == "loop" and any(s != self.shard_settings[0] for s in self.shard_settings):
            raise GraphError(
                "The shards of a loop are one body, so they have the same settings. "
                'Use method="static" or "dynamic" to give each its own.'
            )
        names = [each.name for each in dataclasses.fields(Settings)]
        for changes in (*self.shard_settings, self.pre_settings, self.post_settings):
            for name in changes.keys() - names:
                raise GraphError(f"Unknown setting {name!r}. {suggest(name, names)}")


def shard(
    graph: Graph, ops: Op | Tensor | Sequence[Op | Tensor], plan: ShardingPlan
) -> ShardingPlan:
    """Replace ops of `graph` by their shards. A tensor stands for the op that makes it.

    Results remain the same tensors, so outputs, the loss and ordering constraints need no repair.
    The plan that is returned also lists the results that were concatenated. Shard their readers
    with it, and each shard runs on through them, in the same loop, with no concatenation between.
    """
    chosen = _find(graph, [ops] if isinstance(ops, Op | Tensor) else ops)
    present = set(graph.ops)
    earlier = [done for done in plan._done if present.issuperset(done.emitted)]
    forms: dict[Tensor, Form] = dict(plan.inputs.items())
    cuts = {op: cut for done in earlier for op, cut in done.cuts.items()}
    for op in chosen:
        cuts[op] = _cut(op, [forms.get(tensor) for tensor in op.inputs], plan)
        results = zip(op.outputs, cuts[op].outputs, strict=True)
        forms.update((tensor, form) for tensor, form in results if isinstance(form, Split))
    if plan.count == 1:
        return plan

    # Work on a copy of the list, so that a plan that is refused leaves the graph as it was.
    draft = dataclasses.replace(graph, ops=list(graph.ops))
    constraints = {op: op.after for op in graph.ops}
    scheme = Scheme(
        plan.count,
        plan.method,
        each=plan.shard_settings,
        before=plan.pre_settings,
        after=plan.post_settings,
    )
    try:
        _restore(draft, earlier)
        found = regions(draft, cuts)
        emitted = replace_regions(draft, [(region, scheme) for region in found], cuts)
    except GraphError:
        for op, after in constraints.items():
            op.after = after
        raise
    graph.ops[:] = draft.ops
    done = tuple(
        _Done({op: cuts[op] for op in region}, new)
        for region, new in zip(found, emitted, strict=True)
    )
    inputs = {t: form for t, form in forms.items() if isinstance(form, Split | Offset)}
    return dataclasses.replace(plan, inputs=inputs, outputs={}, _done=done)


def _find(graph: Graph, wanted: Sequence[Op | Tensor]) -> list[Op]:
    owners: dict[Op | Tensor, Op] = {op: op for op in graph.ops}
    owners.update(graph.producers().items())
    for each in wanted:
        if each not in owners:
            raise GraphError(f"{each!r} is no op of graph {graph.name}, nor the result of one.")
    chosen = {owners[each] for each in wanted}
    return [op for op in graph.ops if op in chosen]


def _cut(op: Op, forms: list[Form], plan: ShardingPlan) -> Cut:
    if not op.is_repeatable:
        raise GraphError(f"{op} cannot be sharded: it must run exactly once.")
    if not any(forms):
        raise GraphError(f"The plan neither slices nor offsets an operand of {op}.")
    splits = [form if isinstance(form, Split) else None for form in forms]
    cut = Follower(plan.count).cut(op, splits) if any(splits) else None
    if cut:
        inputs = tuple(want or form for want, form in zip(cut.inputs, forms, strict=True))
        pairs = zip(op.outputs, cut.outputs, strict=True)
        outputs = tuple(plan.outputs.get(tensor, form) for tensor, form in pairs)
        return dataclasses.replace(cut, inputs=inputs, outputs=outputs)
    if all(tensor in plan.outputs for tensor in op.outputs) and not op.subgraphs:
        return make_cut(op, tuple(forms), tuple(map(plan.outputs.get, op.outputs)), plan.count)
    asked = ", ".join(f"{form} of {x}" for x, form in zip(op.inputs, forms, strict=True) if form)
    raise GraphError(
        f"{op} cannot be sharded with {asked}: its shards would not be independent, as far as is "
        "known. Split another axis, or say in the plan's outputs how their results combine."
    )


def _restore(graph: Graph, earlier: Sequence[_Done]) -> None:
    """Put back the ops that earlier calls replaced."""
    originals = {new: tuple(done.cuts) for done in earlier for new in done.emitted}
    graph.ops = list(dict.fromkeys(old for op in graph.ops for old in originals.get(op, (op,))))
    for op in graph.ops:
        op.after = redirect(op.after, originals)
    graph.ops = sorted_ops(graph)
