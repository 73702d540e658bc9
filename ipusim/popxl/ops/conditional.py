"""A choice between two graphs."""

from collections.abc import Iterable
from typing import Any

from ipusim._graphcore.errors import BadIndex, BadValue, Unsupported, popart_exception
from ipusim.popxl._checks import check_operands
from ipusim.popxl._nodes import Conditional
from ipusim.popxl._tensor import Tensor
from ipusim.popxl.graph import Graph
from ipusim.popxl.ops.call import CallSiteInfo, InputsDict, bind

__all__ = ["ConditionalCallSiteInfo", "conditional", "conditional_with_info"]

_BY_REFERENCE = "A conditional cannot take inputs by reference. Return their new values instead."


class ConditionalCallSiteInfo(CallSiteInfo):
    """`called_graph` is the pair of branches. The parent's inputs are the condition, then those
    of the then branch, then those of the else branch."""

    _node: Conditional  # type: ignore[assignment]

    @property
    def called_graph(self) -> Any:
        return self._node.callees

    def is_parent_index_in_then_branch(self, idx: int) -> bool:
        if not 0 < idx < len(self._node.inputs):
            raise BadIndex(f"Input {idx} of the conditional is not one of a branch.")
        return idx in self._node.operands_of[0]

    def graph_to_parent_input_index(self, idx: int, then_branch: bool = True) -> int:
        positions = self._node.operands_of[0 if then_branch else 1]
        if not 0 <= idx < len(positions):
            raise BadIndex(f"The branch has {len(positions)} inputs, and so no input {idx}.")
        return positions[idx]

    def parent_to_graph_input_index(self, idx: int) -> int:
        branch = 0 if self.is_parent_index_in_then_branch(idx) else 1
        return self._node.operands_of[branch].index(idx)

    def graph_to_parent_output_index(self, idx: int, then_branch: bool = True) -> int:
        self.parent_output(idx)
        return idx

    parent_to_graph_output_index = graph_to_parent_output_index

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = False
    ) -> None:
        raise Unsupported(_BY_REFERENCE)

    def _pairs(self) -> Iterable[tuple[Tensor, Tensor]]:
        node = self._node
        for branch, positions in zip(node.callees, node.operands_of, strict=True):
            yield from zip(branch._inputs, (node.inputs[n] for n in positions), strict=False)
            yield from zip(branch._outputs, node.outputs, strict=False)


def conditional(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: InputsDict = None,
    else_inputs_dict: InputsDict = None,
) -> tuple[Tensor, ...]:
    """Run one of two graphs, each on its own inputs, and return a tuple of its outputs."""
    inputs = (then_inputs, else_inputs, then_inputs_dict, else_inputs_dict)
    return conditional_with_info(cond, then_branch, else_branch, *inputs).outputs


def conditional_with_info(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: InputsDict = None,
    else_inputs_dict: InputsDict = None,
    check_inputs: bool = True,
) -> ConditionalCallSiteInfo:
    check_operands("If", [cond])
    first = bind(then_branch, _listed(then_inputs), then_inputs_dict, check_inputs)
    second = bind(else_branch, _listed(else_inputs), else_inputs_dict, check_inputs)
    if then_branch._by_ref_inputs or else_branch._by_ref_inputs:
        raise Unsupported(_BY_REFERENCE)
    if len(then_branch._outputs) != len(else_branch._outputs):
        raise BadValue(
            f"The branches must have the same number of outputs, but have "
            f"{len(then_branch._outputs)} and {len(else_branch._outputs)}."
        )
    if cond.nelms != 1:
        raise popart_exception(f"The condition must be a scalar, but is {cond}.")
    node = Conditional((then_branch, else_branch), [cond, *first, *second])
    for output in then_branch._outputs:
        node.add_result(output.spec, output.name, output._place)
    node.add_to_graph([node.place, *(x._place for graph in node.callees for x in graph._inputs)])
    return ConditionalCallSiteInfo(node)


def _listed(inputs: Any) -> Iterable[Any]:
    return [] if inputs is None else [inputs] if isinstance(inputs, Tensor) else inputs
