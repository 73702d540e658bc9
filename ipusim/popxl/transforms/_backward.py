"""Builds gradient graphs: node by node, since they are PopXL graphs that programs look into.

The gradient of each leaf comes from the IR's backward pass, through the leaf's own rule.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager

from ipusim._graphcore.errors import as_popart_errors, popart_exception
from ipusim.ir.graph import Section, changed
from ipusim.ir.transforms.training.activity import Mask
from ipusim.ir.transforms.training.autodiff import GRADIENT_PREFIX
from ipusim.popxl import ops
from ipusim.popxl._nodes import Call, Conditional, GradientRequest, Leaf, Node, Repeat, Transfer
from ipusim.popxl._tensor import Constant, Tensor, constant, graph_input, graph_output
from ipusim.popxl.context import isolated, op_settings
from ipusim.popxl.graph import Graph
from ipusim.popxl.transforms._grad_info import ExpectedConnectionType, GradGraphInfo

Gradients = Sequence[Tensor | None]

# Ops through which integers have gradients too. Elsewhere they are indices, labels or seeds.
_INTEGER_ARITHMETIC = (
    *("Add", "Sub", "Mul", "Div", "Neg", "Cast", "MatMul", "ReduceSum", "Identity", "IpuCopy"),
    *("Reshape", "Transpose", "Slice", "Concat", "Split"),
)


class Differentiator:
    """`known` holds gradient graphs of callees. `share` says that the user will be given those
    made here, so that they must suit any call and not only the one at hand."""

    def __init__(self, known: Mapping[Graph, GradGraphInfo], share: bool) -> None:
        self.known, self._share = dict(known), share
        self._tailored: dict[Hashable, GradGraphInfo] = {}

    def differentiate(
        self, graph: Graph, provided: Sequence[Tensor], required: Sequence[Tensor], need_all: bool
    ) -> GradGraphInfo:
        active = _dependents(graph, required)
        reverse = graph.ir.create_empty_graph(f"{graph.name}_bwd")
        values: dict[Tensor, Tensor] = {}
        gradients: dict[Tensor, Tensor] = {}

        def value_of(x: Tensor) -> Tensor:
            if x not in values and isinstance(x, Constant):
                values[x] = constant(x._data, x.dtype, x.name)
            elif x not in values:
                values[x] = _input_like(x)
            return values[x]

        def accumulate(x: Tensor, partial: Tensor) -> None:
            gradients[x] = _sum(gradients.get(x), partial)

        with isolated(reverse) as context, as_popart_errors():
            for y in provided:
                accumulate(y, _input_like(y, GRADIENT_PREFIX))
            for node in reversed(graph._nodes):
                given = [gradients.get(y) if y in active else None for y in node.outputs]
                wanted = _varying_operands(node, active)
                if any(wanted) and any(dy is not None for dy in given):
                    context.settings = changed(node.settings, section=Section.BACKWARD)
                    context.origin = node.origin
                    partials = self._node_gradients(node, given, wanted, value_of)
                    for x, partial, keep in zip(node.inputs, partials, wanted, strict=True):
                        if keep and partial is not None:
                            accumulate(x, partial)
            if need_all and (missing := [x.name for x in required if x not in gradients]):
                raise popart_exception(
                    f"The inputs {missing} of {graph.name} have no gradient: no provided output "
                    "depends on them differentiably. Leave them out of grads_required."
                )
            found = [x for x in required if x in gradients]
            for x in found:
                graph_output(gradients[x])
            needed = [x for x in values if not isinstance(x, Constant)]
            visible = {*graph._inputs, *graph._outputs}
            for x in needed:
                if x not in visible:
                    graph._add_output(x)
        return GradGraphInfo._create(reverse, graph, provided, needed, found)

    def _node_gradients(
        self, node: Node, given: Gradients, wanted: Mask, value_of: Callable[[Tensor], Tensor]
    ) -> Gradients:
        if isinstance(node, Leaf) and node.gradient:
            return node.gradient(GradientRequest(node, given, wanted, value_of))
        if isinstance(node, Call) and not isinstance(node, Repeat):
            info = self._callee_info(node.callee, given, wanted)
            return _call_backward(info, node.inputs, node.outputs, given, value_of)
        if isinstance(node, Conditional):
            return self._conditional_gradients(node, given, wanted, value_of)
        raise popart_exception(f"{node} has no gradient. Keep it out of the differentiated graph.")

    def _callee_info(
        self, callee: Graph, given: Gradients, wanted: Sequence[bool]
    ) -> GradGraphInfo:
        if callee._has_own_gradient and callee not in self.known:
            raise popart_exception(
                f"{callee.name} has a hand-written gradient. Pass it in called_graphs_grad_info."
            )
        if self._share and callee not in self.known:
            self.known[callee] = self.differentiate(callee, callee.outputs, callee.inputs, False)
        if callee in self.known:
            return self.known[callee]
        outputs = zip(callee._outputs, given, strict=False)
        provided = tuple(dict.fromkeys(y for y, dy in outputs if dy is not None))
        required = tuple(x for x, keep in zip(callee._inputs, wanted, strict=True) if keep)
        if (key := (provided, required)) not in self._tailored:
            self._tailored[key] = self.differentiate(callee, provided, required, False)
        return self._tailored[key]

    def _conditional_gradients(
        self,
        node: Conditional,
        given: Gradients,
        wanted: Mask,
        value_of: Callable[[Tensor], Tensor],
    ) -> Gradients:
        """A conditional of the same condition. Its branches run the forward ones again."""
        seeds = [dy for dy in given if dy is not None]
        targets = [position for position, keep in enumerate(wanted) if keep]
        branches, operands = [], []
        for forward, positions in zip(node.callees, node.operands_of, strict=True):
            _refuse_transfers(forward)
            info = self._callee_info(forward, given, [wanted[n] for n in positions])
            with forward.ir.create_empty_graph(f"{forward.name}_branch_bwd") as branch:
                own = [None if dy is None else _input_like(dy) for dy in given]
                inputs = [_input_like(x) for x in forward._inputs]
                outputs = ops.call(forward, inputs)
                partials = _call_backward(info, inputs, outputs, own, lambda x: x)
                by_position = dict(zip(positions, partials, strict=True))
                for n in targets:
                    graph_output(_or_zeros(by_position.get(n), node.inputs[n]))
            branches.append(branch)
            operands.append([*seeds, *(value_of(node.inputs[n]) for n in positions)])
        results = iter(ops.conditional(value_of(node.inputs[0]), *branches, *operands))  # type: ignore[arg-type]
        return [next(results) if keep else None for keep in wanted]


def _call_backward(
    info: GradGraphInfo,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    given: Gradients,
    value_of: Callable[[Tensor], Tensor],
) -> Gradients:
    """Call the gradient graph for a forward call that has these operands and results."""
    callee = info.forward_graph
    outer = dict(zip((*callee._outputs, *callee._inputs), (*outputs, *inputs), strict=True))
    seeds: dict[Tensor, Tensor] = {}
    for y, dy in zip(callee._outputs, given, strict=False):
        if dy is not None:
            seeds[y] = _sum(seeds.get(y), dy)
    operands = [
        value_of(outer[each.fwd_tensor])
        if each.connection_type is ExpectedConnectionType.Fwd
        else _or_zeros(seeds.pop(each.fwd_tensor, None), each.fwd_tensor)
        for each in info.expected_inputs
    ]
    found = dict(zip(info.outputs, ops.call(info.graph, operands), strict=False))
    return [found.get(x) for x in callee._inputs]


def _input_like(x: Tensor, prefix: str = "") -> Tensor:
    new = graph_input(x.shape, x.dtype, prefix + x.name, meta_shape=x.meta_shape)
    new._place = x._place
    return new


def _sum(total: Tensor | None, partial: Tensor) -> Tensor:
    """A running sum, which stays where its first term is."""
    if total is None:
        return partial
    if total._place and partial._place:
        if partial.ipu != total.ipu:
            partial = ops.ipu_copy(partial, total.ipu)
        if partial.tile_set != total.tile_set:
            partial = ops.io_tile_copy(partial)
    with _beside(total):
        return ops.add(total, partial)


def _beside(x: Tensor) -> AbstractContextManager[None]:
    return op_settings(**x._place._asdict() if x._place else {})


def _or_zeros(gradient: Tensor | None, x: Tensor) -> Tensor:
    if gradient is not None:
        return gradient
    with _beside(x):
        return ops.init(x.shape, x.dtype, meta_shape=x.meta_shape)


def _varying_operands(node: Node, active: set[Tensor]) -> Mask:
    if node.type.startswith("Detach"):
        return (False,)
    integers = bool(node.callees) or node.type.removesuffix("Inplace") in _INTEGER_ARITHMETIC
    mask = [x in active and (x.dtype.is_floating_point or integers) for x in node.inputs]
    return (False, *mask[1:]) if isinstance(node, Conditional) else tuple(mask)


def _dependents(graph: Graph, sources: Sequence[Tensor]) -> set[Tensor]:
    """The tensors that may vary differentiably with `sources`."""
    active = set(sources)
    for node in graph._nodes:
        if node.overwrites:
            raise popart_exception(
                f"{graph.name} cannot be differentiated, since {node} writes in place. "
                "Use the op without the trailing underscore, and `x = x + y` for `x += y`."
            )
        varying = zip(node.inputs, _varying_operands(node, active), strict=True)
        if types := {x.dtype for x, varies in varying if varies}:
            active.update(y for y in node.outputs if y.dtype.is_floating_point or y.dtype in types)
    return active


def _refuse_transfers(branch: Graph) -> None:
    pending = [branch]
    while pending:
        for node in pending.pop()._nodes:
            pending += node.callees
            if isinstance(node, Transfer):
                raise popart_exception(
                    f"{node} is in a branch of a differentiated conditional, which runs twice. "
                    "Move the transfer out of the branch."
                )
