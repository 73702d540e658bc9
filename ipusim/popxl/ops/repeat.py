"""Loops with a fixed count."""

from typing import Any

from ipusim._graphcore.errors import BadValue
from ipusim.popxl import dtypes
from ipusim.popxl._nodes import Repeat
from ipusim.popxl._tensor import Tensor, graph_input, graph_output
from ipusim.popxl.context import isolated
from ipusim.popxl.graph import Graph
from ipusim.popxl.ops.call import CallSiteInfo, InputsDict, bind, call

__all__ = ["repeat", "repeat_with_info"]


def repeat(
    graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: InputsDict = None
) -> tuple[Tensor, ...]:
    """Run `graph` several times, and return its last outputs.

    Output i is input i of the next pass. The other inputs carry over, with what was written to
    them in place.
    """
    return repeat_with_info(graph, repeat_count, *inputs, inputs_dict=inputs_dict).outputs


def repeat_with_info(
    graph: Graph,
    repeat_count: int,
    *inputs: Any,
    inputs_dict: InputsDict = None,
    check_inputs: bool = True,
) -> CallSiteInfo:
    """The info's `called_graph` is a wrapper, whose first inputs are a counter and a condition."""
    if repeat_count < 0:
        raise BadValue(f"The repeat count must be 0 or more, not {repeat_count}.")
    operands = bind(graph, inputs, inputs_dict, check_inputs)
    if len(graph._outputs) > len(graph._inputs):
        raise BadValue(
            f"{graph.name} has {len(graph._outputs)} outputs but {len(graph._inputs)} inputs. "
            "To be repeated, it needs an input for each output to feed."
        )
    node = Repeat("Loop", graph, operands)
    node.count, node.callees = int(repeat_count), (_wrapper(graph, node),)
    for output in graph._outputs:
        node.return_also(output)
    node.add_to_graph([x._place for x in graph._inputs])
    return CallSiteInfo(node)


def _wrapper(graph: Graph, loop: Repeat) -> Graph:
    wrapper = graph.ir.create_empty_graph(f"{graph.name}__loop_wrapper")
    with isolated(wrapper) as context:
        context.settings = loop.settings
        graph_input((), dtypes.int32, "Iterator___")
        condition = graph_input((), dtypes.bool, "LoopCond___")
        inputs = [graph_input(x.shape, x.dtype, x.name, False, x.meta_shape) for x in graph._inputs]
        for output in (condition, *call(graph, inputs)):
            graph_output(output)
    return wrapper
