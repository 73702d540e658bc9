"""Custom derivatives for the shards of a call.

JAX traces a `custom_jvp` or `custom_vjp` for one shape. So the rule is imported at that shape,
sharded like any other graph, and handed back to JAX as the rule of the smaller function.
"""

from collections.abc import Callable
from typing import Any

import jax

from ipusim._tracing.gradients import vjp_rule
from ipusim.ir.axes import SUM
from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Graph, is_differentiable
from ipusim.ir.ops.control import Call
from ipusim.ir.program import Program
from ipusim.ir.transforms.memory.sharding.following import Follower
from ipusim.ir.transforms.memory.sharding.forms import Cut, Split, flows
from ipusim.ir.transforms.training.drop_derivatives import DropDerivatives
from ipusim.lowering.xla.evaluate import Evaluator


def sharded_derivative(follower: Follower, op: Call, cut: Cut) -> Callable[..., Any] | None:
    """A `DerivativeRule`. There is none for a rule that mixes samples, such as clipping by norm."""
    wanted = tuple(is_differentiable(x.dtype) for x in op.inputs)
    has = tuple(is_differentiable(y.dtype) for y in op.outputs)
    cotangents = [form for form, keep in zip(cut.outputs, has, strict=True) if keep]
    if SUM in cut.inputs or not all(isinstance(form, Split) for form in cotangents):
        return None
    try:
        graph = vjp_rule(op, wanted, has)
    except GraphError:  # autodiff reports it, if it needs the rule
        return None
    DropDerivatives().run(Program(graph))
    trail = follower.follow_inside(graph, [*cut.inputs, *cut.outputs, *cotangents])
    # Autodiff adds up the shards' gradients for an operand that they all read whole.
    forms = [form or SUM for form, keep in zip(cut.inputs, wanted, strict=True) if keep]
    if trail is None or not all(map(flows, map(trail.forms.get, graph.outputs), forms)):
        return None
    return _with_rule(cut.attrs["body"], follower.sharded_graph(graph, trail, forms), wanted, has)


def _with_rule(
    body: Graph, backward: Graph, wanted: tuple[bool, ...], has: tuple[bool, ...]
) -> Callable[..., Any]:
    """Both graphs take the shard's number last."""

    def run(*operands: Any) -> list[Any]:
        return Evaluator().run(body, operands)

    def forward(*operands: Any) -> Any:
        results = run(*operands)
        return results, (operands, results)

    def pull_back(saved: Any, cotangents: Any) -> tuple[Any, ...]:
        (*operands, index), results = saved
        given = [x for x, keep in zip(cotangents, has, strict=True) if keep]
        gradients = iter(Evaluator().run(backward, [*operands, *results, *given, index]))
        return (*(next(gradients) if keep else None for keep in wanted), None)

    function = jax.custom_vjp(run)
    function.defvjp(forward, pull_back)
    return function
