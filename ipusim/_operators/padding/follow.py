"""Takes padded operands through a node."""

from collections.abc import Callable, Sequence

from ipusim._operators import protos
from ipusim._operators.node import Node
from ipusim._operators.padding import computing, indexing, shapes, sizes  # noqa: F401
from ipusim._operators.padding.step import RULES, Step
from ipusim._operators.padding.values import Bounded, Sizes, plain
from ipusim._operators.registry import canonical_domain
from ipusim._operators.values import Value, on_host


def follow(
    node: Node, inputs: Sequence[Value], operate: Callable[[Sequence[Value]], list[Value]]
) -> list[Value] | None:
    """The node's outputs, or None if it reads no padding. `operate` runs it on plain operands."""
    seen = list(inputs)
    if node.op_type == "If" and not on_host(inputs[0]):
        seen += [node.frame.scope.get(name) for name in protos.captured(node.proto)]
    bounded = [x for x in seen if isinstance(x, Bounded)]
    if not bounded:
        return None
    types = node.evaluator.declared_types

    def run(operands: Sequence[Value]) -> list[Value]:
        for own, given in zip(operands, inputs, strict=False):
            if isinstance(given, Bounded):
                types.declare(own, types.of(given))
        return operate(operands)

    step = Step(node, bounded[0].origin, run)
    has_rule = node.op_type in RULES and not canonical_domain(node.proto.domain)
    if all(isinstance(x, Sizes) for x in bounded):
        if results := sizes.computed(step, inputs):
            return results
        if not (has_rule and sizes.fix_a_shape(step, inputs)):
            return step.operate([plain(x) for x in inputs])
    if not has_rule:
        step.refuse()
    results = RULES[node.op_type](step, *inputs, **protos.attributes_of(node.proto))
    return results if isinstance(results, list) else [results]
