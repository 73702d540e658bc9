"""The types that an IPU lacks, and what is costed in their place."""

from collections.abc import Iterable

import numpy as np

from ipusim.ir.graph import Op, Trait, name_of_type

_NO_PRODUCTS = ("bool", "int", "uint", "complex")
_NOTES = {
    "bfloat16": (
        "An IPU has no bfloat16, so it is costed as the float32 that holds its range. float16 "
        "would take half the memory, and its products run two to four times as fast."
    ),
    "float64": (
        "An IPU has no float64, so it is costed as float32, which is what would run. "
        'Options(numerics="ipu") shows what that does to the values.'
    ),
    "complex128": "An IPU has no complex128, so it is costed as pairs of float32.",
}


def multiplies_as_half(dtype: np.dtype) -> bool:
    """Integers of 8 bits are exact in half, which the matrix unit does take."""
    return dtype.name.startswith(("bool", "int", "uint")) and dtype.itemsize == 1


def notes_on_types(ops: Iterable[Op]) -> list[str]:
    notes = {}
    for op in ops:
        for x in (*op.inputs, *op.outputs):
            if name_of_type(x.dtype) in _NOTES and not (x.is_constant and x.size == 1):
                notes[x.dtype.name] = _NOTES[x.dtype.name]
        if op.has(Trait.PRODUCT) and (dtype := op.inputs[0].dtype).name.startswith(_NO_PRODUCTS):
            how = "as float16 with float32 partials" if multiplies_as_half(dtype) else "without it"
            notes.setdefault(
                how, f"The matrix unit takes no {dtype}, so products like {op} are costed {how}."
            )
    return list(notes.values())
