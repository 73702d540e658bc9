"""Finds dropout: a tensor that is zeroed by a mask of random bits, and perhaps scaled."""

from collections.abc import Iterator

from ipusim.ir.graph import Op, Tensor, Trait, is_float
from ipusim.ir.ops.elementwise import COMPARISONS
from ipusim.ir.ops.movement import DynamicSlice
from ipusim.ir.ops.opaque import RANDOM_BITS, Opaque
from ipusim.ir.transforms.simplify.composites.regions import Region, Survey, is_backward


def masks(survey: Survey) -> dict[Tensor, bool]:
    """What is made of random bits and scalars alone, and whether it has only two values."""
    found: dict[Tensor, bool] = {}
    for op in survey.graph.ops:
        if isinstance(op, Opaque) and op.primitive in RANDOM_BITS:
            found[op.outputs[0]] = False
        elif found and _passes_bits_on(op):
            arrays = [x for x in op.inputs if x in found or survey.base(x).size > 1]
            if arrays and all(x in found for x in arrays):
                decides = op.kind in COMPARISONS or op.kind == "floor"
                found[op.output] = decides or all(found[x] for x in arrays)
    return found


def dropouts(survey: Survey) -> Iterator[Region]:
    """Those of a backward pass too, which applies the same mask to a gradient."""
    drawn = masks(survey)
    for op in survey.graph.ops if drawn else ():
        if op.kind not in ("select", "mul") or op.output in drawn:
            continue
        mask = [x for x in op.inputs if drawn.get(x)]
        data = [x for x in op.inputs if x not in drawn and not _is_scalar(survey, x)]
        if len(mask) != 1 or len(data) != 1 or data[0].size != op.output.size:
            continue
        if is_float(op.output.dtype):
            source, own = _with_scaling(survey, data[0], op)
            members = {*own, *survey.ancestry(mask, lambda each: each.outputs[0] in drawn)}
            ops = survey.ancestry(own[-1].outputs, members.__contains__)
            yield Region("dropout", source, ops, is_backward(op))


def _passes_bits_on(op: Op) -> bool:
    if isinstance(op, Opaque):
        return op.primitive == "bitcast_convert_type"
    return op.has(Trait.ELEMENTWISE) or op.has(Trait.VIEW) or isinstance(op, DynamicSlice)


def _is_scalar(survey: Survey, x: Tensor) -> bool:
    return survey.is_fixed(x) or survey.base(x).size == 1


def _with_scaling(survey: Survey, x: Tensor, masking: Op) -> tuple[Tensor, list[Op]]:
    """The operand and the ops of a dropout, which divides by the rate before or after its mask."""

    def scaled(op: Op | None, link: Tensor) -> Tensor | None:
        is_private = len(survey.readers(link)) == 1 and link not in survey.results
        if not (op and is_private and op.kind in ("mul", "div")):
            return None
        arrays = [each for each in op.inputs if not _is_scalar(survey, each)]
        is_beside = (op.settings.stage, is_backward(op)) == place
        is_linear = len(arrays) == 1 and (op.kind == "mul" or arrays[0] is op.inputs[0])
        return arrays[0] if is_beside and is_linear else None

    place = masking.settings.stage, is_backward(masking)
    after = next(iter(survey.readers(masking.output)), None)
    if source := scaled(survey.producers.get(x), x):
        return source, [survey.producers[x], masking]
    return x, [masking, after] if after and scaled(after, masking.output) else [masking]
