"""The axes along which each kind of op can be cut without changing what it computes."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ipusim.ir.graph import Op, Shape
from ipusim.ir.ops import Family, family
from ipusim.ir.transforms.memory.sharding.forms import SUM, Cut, Form, Reduce, Split, shard_spec


class Axis(NamedTuple):
    """One index of an op, as in an einsum: where it lies in each operand and in the results.

    None marks an operand that lacks it. A `Reduce` marks a tensor made of partial results.
    """

    inputs: tuple[int | Reduce | None, ...]
    output: int | Reduce


def axes_of(op: Op) -> Iterator[Axis]:
    if family(op.kind) is Family.ELEMENTWISE:
        return _elementwise(op)
    return _RULES[op.kind](op) if op.kind in _RULES else iter(())


def cut_from_input(op: Op, position: int, split: Split, count: int) -> Cut | None:
    """The cut in which one operand is split as given, if the op allows it."""
    if op.kind == "reshape":
        result = _reshaped(op.inputs[0].shape, op.output.shape, split, count)
        return make_cut(op, (split,), (result,), count) if result else None
    axis = next((axis for axis in axes_of(op) if axis.inputs[position] == split.axis), None)
    return axis and cut_along(op, axis, split.groups, count)


def cut_from_output(op: Op, split: Split, count: int) -> Cut | None:
    """The cut in which the results are split as given, if the op allows it."""
    if op.kind == "reshape":
        operand = _reshaped(op.output.shape, op.inputs[0].shape, split, count)
        return make_cut(op, (operand,), (split,), count) if operand else None
    axis = next((axis for axis in axes_of(op) if axis.output == split.axis), None)
    return axis and cut_along(op, axis, split.groups, count)


def make_cut(op: Op, inputs: tuple[Form, ...], outputs: tuple[Form, ...], count: int) -> Cut:
    """A cut, with the attributes that spell out a shape made to fit a shard."""
    pairs = zip(op.outputs, outputs, strict=True)
    results = tuple(shard_spec(tensor.spec, form, count) for tensor, form in pairs)
    attrs: dict[str, Any] = {}
    if op.kind == "opaque":
        attrs["results"] = results
    elif op.kind in ("reshape", "broadcast", "iota"):
        attrs["shape"] = results[0].shape
    elif op.kind in _WINDOW_ATTRIBUTES and isinstance(inputs[0], Split):
        name = _WINDOW_ATTRIBUTES[op.kind]
        lengths = shard_spec(op.inputs[0].spec, inputs[0], count).shape
        attrs[name] = tuple(map(min, op.attrs[name], lengths))
    return Cut(inputs, outputs, attrs)


_WINDOW_ATTRIBUTES = {"slice": "stops", "dynamic_slice": "sizes", "gather": "slice_sizes"}


def cut_along(op: Op, axis: Axis, groups: int, count: int) -> Cut:
    def form(place: int | Reduce | None) -> Form:
        return Split(place, groups) if isinstance(place, int) else place

    outputs = (form(axis.output),) * len(op.outputs)
    return make_cut(op, tuple(map(form, axis.inputs)), outputs, count)


def _reshaped(old: Shape, new: Shape, split: Split, count: int) -> Split | None:
    """The split of shape `new` that holds the same elements as `split` of shape `old`."""
    runs = math.prod(old[: split.axis]) * split.groups
    outer = 1
    for axis, length in enumerate(new):
        if not (outer and runs) or runs % outer:
            return None
        if length % (runs // outer * count) == 0:
            return Split(axis, runs // outer)
        outer *= length
    return None


def _others(rank: int, *taken: Shape) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in axes for axes in taken)]


def _elementwise(op: Op) -> Iterator[Axis]:
    for axis, length in enumerate(op.outputs[0].shape):
        present = (x.shape and x.shape[axis] == length for x in op.inputs)
        yield Axis(tuple(axis if found else None for found in present), axis)


def _untouched(op: Op, touched: Callable[[int], object], arrays: int = 1) -> Iterator[Axis]:
    """The axes that an op passes on from its first `arrays` operands just as they are."""
    for axis in range(op.inputs[0].rank):
        if not touched(axis):
            yield Axis((axis,) * arrays + (None,) * (len(op.inputs) - arrays), axis)


def _resized(op: Op) -> Iterator[Axis]:
    return _untouched(op, lambda axis: op.inputs[0].shape[axis] != op.output.shape[axis])


def _dynamic_update(op: Op) -> Iterator[Axis]:
    return _untouched(op, lambda axis: op.inputs[1].shape[axis] != op.output.shape[axis], 2)


def _pool(op: Op) -> Iterator[Axis]:
    attrs = op.attrs
    spread = attrs.get("input_dilation", attrs["strides"])

    def touched(axis: int) -> bool:
        steps = (attrs["window"][axis], attrs["strides"][axis], spread[axis])
        return steps != (1, 1, 1) or any(attrs["padding"][axis])

    return _untouched(op, touched, len(op.inputs))


def _reshape(op: Op) -> Iterator[Axis]:
    old, new = op.inputs[0].shape, op.output.shape
    starts = {math.prod(new[:axis]): axis for axis, length in enumerate(new) if length > 1}
    for axis, length in enumerate(old):
        if length > 1 and math.prod(old[:axis]) in starts:
            yield Axis((axis,), starts[math.prod(old[:axis])])


def _transpose(op: Op) -> Iterator[Axis]:
    return (Axis((old,), new) for new, old in enumerate(op.attrs["permutation"]))


def _broadcast(op: Op) -> Iterator[Axis]:
    shape = op.output.shape
    kept = {new: old for old, new in enumerate(op.attrs["axes"]) if op.inputs[0].shape[old] != 1}
    return (Axis((kept.get(axis),), axis) for axis in range(len(shape)))


def _iota(op: Op) -> Iterator[Axis]:
    return (Axis((), axis) for axis in _others(op.output.rank, (op.attrs["axis"],)))


def _reduce(op: Op) -> Iterator[Axis]:
    axes = op.attrs["axes"] if op.kind == "reduce" else (op.attrs["axis"],)
    for new, old in enumerate(_others(op.inputs[0].rank, axes)):
        yield Axis((old,), new)
    if op.kind == "reduce" and op.attrs["op"] != "log_add":
        partial = Reduce(op.attrs["op"].removeprefix("square_"))
        yield from (Axis((axis,), partial) for axis in axes)


def _matmul(op: Op) -> Iterator[Axis]:
    contract, batch = op.attrs["contract"], op.attrs["batch"]
    lhs, rhs = (_others(x.rank, contract[i], batch[i]) for i, x in enumerate(op.inputs))
    kept = [*zip(*batch, strict=True), *((a, None) for a in lhs), *((None, a) for a in rhs)]
    yield from (Axis(places, axis) for axis, places in enumerate(kept))
    yield from (Axis(places, SUM) for places in zip(*contract, strict=True))


def _conv(op: Op) -> Iterator[Axis]:
    lhs, rhs, out = (op.attrs[name] for name in ("lhs_spec", "rhs_spec", "out_spec"))
    if op.attrs["batch_groups"] == 1:
        yield Axis((lhs[0], None), out[0])
    if op.attrs["feature_groups"] == 1:
        yield Axis((lhs[1], rhs[1]), SUM)  # the samples, when this is a kernel's gradient
        if op.attrs["batch_groups"] == 1:
            yield Axis((None, rhs[0]), out[1])


def _gather(op: Op) -> Iterator[Axis]:
    table, attrs = op.inputs[0], op.attrs
    batching = attrs["operand_batching_dims"]
    paired = dict(zip(attrs["start_indices_batching_dims"], batching, strict=True))
    for lookup, axis in enumerate(_others(op.output.rank, attrs["offset_dims"])):
        yield Axis((paired.get(lookup), lookup), axis)
    window = _others(table.rank, attrs["collapsed_slice_dims"], batching)
    for old, new in zip(window, attrs["offset_dims"], strict=True):
        if attrs["slice_sizes"][old] == table.shape[old] and old not in attrs["start_index_map"]:
            yield Axis((old, None), new)


def _scatter(op: Op) -> Iterator[Axis]:
    (table, _, updates), attrs = op.inputs, op.attrs
    batching = attrs["operand_batching_dims"]
    paired = dict(zip(attrs["scatter_indices_batching_dims"], batching, strict=True))
    for lookup, axis in enumerate(_others(updates.rank, attrs["update_window_dims"])):
        if lookup in paired:
            yield Axis((paired[lookup], lookup, axis), paired[lookup])
        elif attrs["op"] in ("add", "sub"):
            yield Axis((SUM, lookup, axis), SUM)
    window = _others(table.rank, attrs["inserted_window_dims"], batching)
    for old, axis in zip(window, attrs["update_window_dims"], strict=True):
        indexed = old in attrs["scatter_dims_to_operand_dims"]
        if updates.shape[axis] == table.shape[old] and not indexed:
            yield Axis((old, None, axis), old)


def _scatter_reduce(op: Op) -> Iterator[Axis]:
    src, index, *initial = op.inputs
    along = op.attrs["axis"]
    for axis in _others(src.rank, (along,)):
        indexed = axis if index.shape[axis] == src.shape[axis] else None
        yield Axis((axis, indexed, *[axis] * len(initial)), axis)
    if op.attrs["reduction"] == "sum":
        yield Axis((along, along, *[SUM] * len(initial)), SUM)


# JAX primitives that take operands of any shape, and treat all axes alike but for one at most.
_OPAQUE_ELEMENTWISE = (
    *("bitcast_convert_type", "clz", "population_count", "nextafter", "reduce_precision"),
    *("bessel_i0e", "bessel_i1e", "digamma", "igamma", "igammac", "lgamma", "polygamma", "zeta"),
    *("abs", "complex", "conj", "imag", "real"),
)
_OPAQUE_ALONG_AN_AXIS = ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "sort", "top_k")


def _opaque(op: Op) -> Iterator[Axis]:
    name, params = op.attrs["name"], dict(op.attrs["params"])
    if name in _OPAQUE_ELEMENTWISE and all(x.rank in (0, op.output.rank) for x in op.inputs):
        yield from _elementwise(op)
    elif name in _OPAQUE_ALONG_AN_AXIS:
        along = params.get("axis", params.get("dimension", -1)) % op.inputs[0].rank
        yield from _untouched(op, lambda axis: axis == along, len(op.inputs))
    elif name == "fft" and "fft_lengths" in params:
        first = op.inputs[0].rank - len(params["fft_lengths"])
        yield from _untouched(op, lambda axis: axis >= first)


_RULES: dict[str, Callable[[Op], Iterator[Axis]]] = {
    "identity": _elementwise,
    "stop_gradient": _elementwise,
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast": _broadcast,
    "slice": _resized,
    "reverse": lambda op: _untouched(op, lambda axis: axis in op.attrs["axes"]),
    "concat": lambda op: _untouched(op, lambda axis: axis == op.attrs["axis"], len(op.inputs)),
    "pad": lambda op: _untouched(op, lambda axis: any(op.attrs["padding"][axis])),
    "dynamic_slice": _resized,
    "dynamic_update": _dynamic_update,
    "iota": _iota,
    "reduce": _reduce,
    "arg_reduce": _reduce,
    "matmul": _matmul,
    "conv": _conv,
    "pool": _pool,
    "pool_grad": _pool,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_reduce": _scatter_reduce,
    "opaque": _opaque,
}
