"""The modules that the C++ files would have been compiled to."""

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from ipusim.ir.graph import Settings
from ipusim.popxl._addons.operators import BY_FILE, Operator
from ipusim.popxl._bindings import GraphView, OpView, view
from ipusim.popxl._tensor import Tensor


def members(module: str) -> dict[str, Any] | None:
    """What the module of this full name holds, if it is a known one."""
    package, _, file = module.rpartition(".")
    if file not in BY_FILE:
        return None
    name, operator, parameters = BY_FILE[file]
    # The applications' copy of this op has the library's names, and pairs features by halves.
    if file == "rotary_pos_embed_binding" and "popxl_addons" not in package.split("."):
        operator = functools.partial(operator, adjacent=False)
    create = functools.partial(_create, operator)
    return {name: SimpleNamespace(createOpInGraph=create, create_op_in_graph=create), **parameters}


def _create(
    operator: Operator,
    graph: GraphView,
    inputs: Mapping[int, str],
    outputs: Mapping[int, str],
    *arguments: Any,
    settings: Settings | None = None,
    **named: Any,
) -> OpView:
    """`settings` come last if they are not named. They are those of the current context."""
    operands = [graph.graph.get_tensor(inputs[index]) for index in range(len(inputs))]
    made = operator(operands, *(arguments if settings else arguments[:-1]), **named)
    results = [made] if isinstance(made, Tensor) else made
    for index, result in enumerate(results):
        graph.graph._rename(result, outputs[index])
    assert results[0]._producer
    return view(results[0]._producer)
