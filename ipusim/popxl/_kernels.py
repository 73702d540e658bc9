"""Ops that are written as `jax.numpy` functions, and their gradients.

A function is imported once for each signature. Its gradient is the IR's backward pass over that
import, and reads whichever of the op's operands and results it needs.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import jax
import numpy as np

import ipusim.ir as ir
from ipusim._graphcore.errors import popart_exception
from ipusim._tracing.gradients import vjp_rule
from ipusim._tracing.importer import trace_flat
from ipusim.ir.editing import clone
from ipusim.ir.errors import Error
from ipusim.ir.graph import Spec
from ipusim.ir.transforms.simplify.composites import recognise
from ipusim.ir.transforms.simplify.composites.regions import anonymous
from ipusim.ir.transforms.simplify.prune import prune
from ipusim.ir.transforms.training.activity import Mask, dependents
from ipusim.ir.transforms.training.autodiff import backward
from ipusim.popxl import dtypes
from ipusim.popxl._checks import check_operands
from ipusim.popxl._nodes import GradientRequest, GradientRule, Leaf
from ipusim.popxl._tensor import Tensor, TensorSpec

_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class _Kernel:
    """A function with its host arguments. Its last operands are passed under `keywords`."""

    type: str
    identity: Hashable
    keywords: tuple[str, ...]
    function: Callable[..., Any] = field(compare=False)

    def __call__(self, *operands: jax.Array) -> Any:
        count = len(operands) - len(self.keywords)
        scalars = {k: x.reshape(()) for k, x in zip(self.keywords, operands[count:], strict=True)}
        return self.function(*operands[:count], **scalars)


def compute(type: str, function: Callable[..., Any], /, *tensors: Tensor, **more: Any) -> Tensor:
    """`compute_all`, for the first result."""
    return compute_all(type, function, *tensors, **more)[0]


def overwrite(type: str, function: Callable[..., Any], /, *tensors: Tensor, **more: Any) -> Tensor:
    """`compute`, into the storage of the first operand."""
    return compute(type, function, *tensors, writes={0: 0}, **more)


def compute_all(
    type: str,
    function: Callable[..., Any],
    /,
    *tensors: Tensor,
    result_dtypes: Sequence[dtypes.dtype] | None = None,
    result_name: str | None = None,
    writes: Mapping[int, int] | None = None,
    hidden_results: int = 0,
    is_view: bool = False,
    gradient: GradientRule | None = None,
    library_op: str | None = None,
    **arguments: Any,
) -> list[Tensor]:
    """Add the op `function(*tensors, **arguments)` to the current graph.

    An argument is a host value or a scalar Tensor. A 64-bit operand is 32 bits wide inside the
    function, and results of its type are wide again unless `result_dtypes` says otherwise. The
    last `hidden_results` are only written, and get no tensor. `library_op` is the title of the
    composite op that it is, for a body that would not be recognised as that.
    """
    scalars = {key: x for key, x in arguments.items() if isinstance(x, Tensor)}
    operands = [*tensors, *scalars.values()]
    check_operands(type, operands)
    static = {key: _frozen(x) for key, x in arguments.items() if key not in scalars}
    # A lambda is a new object each time that its line runs, but its code is not.
    code = function.__code__ if getattr(function, "__closure__", ()) is None else function
    kernel = _Kernel(type, (code, repr(static)), (*scalars,), functools.partial(function, **static))
    try:
        body = _imported(kernel, tuple(x._device_spec for x in operands))
    except (Error, TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        described = ", ".join(f"{x.name}: {x.dtype.name}{list(x.shape)}" for x in operands)
        raise popart_exception(f"{type}({described}): {error}") from None
    chosen = result_dtypes or [_widened(y.dtype, operands) for y in body.outputs]
    specs = [
        TensorSpec(y.shape, dtype, _meta_shape(type, y.shape, operands))
        for y, dtype in zip(body.outputs, chosen, strict=True)
    ]
    for result, operand in (writes or {}).items():
        if body.outputs[result].spec != operands[operand]._device_spec:
            raise popart_exception(
                f"{type} cannot write a result of type {body.outputs[result].spec} into "
                f"{operands[operand]}."
            )
    del specs[len(specs) - hidden_results :]
    rule = gradient or functools.partial(_differentiate, kernel, title=library_op)
    leaf = Leaf(type, operands, lambda: _as_library_op(body, library_op), rule, writes, is_view)
    return add_node(leaf, specs, result_name)


def add_node(node: Leaf, specs: Sequence[TensorSpec], name: str | None = None) -> list[Tensor]:
    for spec in specs:
        node.add_result(spec, name or node.result_name)
    node.add_to_graph()
    return list(node.outputs)


@functools.lru_cache(maxsize=4096)
def _imported(kernel: _Kernel, specs: tuple[Spec, ...]) -> ir.Graph:
    return trace_flat(lambda *operands: kernel(*operands), specs, kernel.type)


@functools.lru_cache(maxsize=4096)
def _as_library_op(body: ir.Graph, title: str | None, forward: ir.Graph | None = None) -> ir.Graph:
    """A function's body, or that of the gradient of `forward`, as a composite op if it is one."""
    if title:
        name, is_gradient = title.removesuffix("_grad"), title.endswith("_grad") or bool(forward)
    else:
        regions = recognise(recognised := clone(forward or body))
        if not (forward and regions):
            return recognised if regions else body
        name, is_gradient = regions[0].name, True
    e = ir.Emitter(ir.Graph(body.name))
    operands = [e.parameter(x.spec) for x in body.inputs]
    attrs = {"name": name, "body": anonymous(clone(body)), "gradient": is_gradient}
    e.graph.outputs = e.emit("composite", operands, **attrs).outputs
    return e.graph


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple | range) else value


def _widened(device: np.dtype, operands: Sequence[Tensor]) -> dtypes.dtype:
    alike = (x.dtype for x in operands if x.dtype._device == device)
    return next(alike, None) or dtypes.dtype.as_dtype(device)


def _meta_shape(type: str, shape: tuple[int, ...], operands: Sequence[Tensor]) -> tuple[int, ...]:
    found = {x.meta_shape for x in operands if x.meta_shape and x.shape == shape}
    if len(found) > 1:
        raise popart_exception(f"{type} mixes shards of the meta shapes {sorted(found)}.")
    return found.pop() if found else ()


def _differentiate(
    kernel: _Kernel | ir.Graph, request: GradientRequest, title: str | None = None
) -> list[Tensor | None]:
    node = request.node
    given = [dy for dy in request.given if dy is not None]
    has = tuple(dy is not None for dy in request.given)
    specs = tuple(x._device_spec for x in node.inputs)
    body, needed, found = _gradient_body(kernel, specs, request.wanted, has)
    if not any(found):
        return [None] * len(found)
    forward = [*node.inputs, *node.outputs]
    operands = [*given, *(request.value_of(forward[position]) for position in needed)]
    original = None if isinstance(kernel, ir.Graph) else _imported(kernel, specs)
    rule = functools.partial(_differentiate, body)
    leaf = Leaf(
        body.name,
        operands,
        lambda: _as_library_op(body, title, original) if original else body,
        rule,
    )
    results = iter(add_node(leaf, [x.spec for x in compress(node.inputs, found)]))
    return [next(results) if keep else None for keep in found]


@functools.lru_cache(maxsize=4096)
def _gradient_body(
    kernel: _Kernel | ir.Graph, specs: tuple[Spec, ...], wanted: Mask, has: Mask
) -> tuple[ir.Graph, list[int], Mask]:
    """A graph from the results' gradients and some forward values to the operands' gradients;
    the positions of those values among operands and results; and which operands get one."""
    original = kernel if isinstance(kernel, ir.Graph) else _imported(kernel, specs)
    forward = (
        original if isinstance(kernel, ir.Graph) else _imported(kernel, _floats(specs, wanted))
    )
    e = ir.Emitter(ir.Graph(f"{forward.name}Grad"))
    seeds = [e.parameter(y.spec) for y in compress(original.outputs, has)]
    values = [e.parameter(x.spec) for x in (*original.inputs, *original.outputs)]
    operands = [e.cast(x, like.dtype) for x, like in zip(values, forward.inputs, strict=False)]
    computed = e.inline(forward, operands)
    # Each result is a tensor of its own, even where the function hands an operand back.
    results = [e.op("identity", y) for y in computed]
    ops = list(e.graph.ops)
    flowing = {y: e.cast(dy, y.dtype) for y, dy in zip(compress(results, has), seeds, strict=True)}
    gradients = backward(e, ops, flowing, list(compress(operands, wanted)), vjp_rule)
    for x in compress(operands, wanted):  # such as `floor`'s, whose gradient is zero
        if x not in gradients and not dependents(ops, [x]).isdisjoint(flowing):
            gradients[x] = e.full(x.spec)
    found = tuple(keep and x in gradients for x, keep in zip(operands, wanted, strict=True))
    pairs = compress(zip(operands, specs, strict=True), found)
    e.graph.outputs = [e.cast(gradients[x], spec.dtype) for x, spec in pairs]

    # The op's own results are read. Whatever else lies inside it is computed again.
    known = {
        y: value
        for y, value in zip(computed, values[len(specs) :], strict=True)
        if y.dtype == value.dtype and y not in operands and not y.is_constant
    }
    for op in e.graph.ops[len(ops) :]:
        op.inputs = [known.get(x, x) for x in op.inputs]
    prune(e.graph)
    read = {*e.graph.consumers(), *e.graph.outputs}
    needed = [position for position, x in enumerate(values) if x in read]
    e.graph.inputs = [*seeds, *(values[position] for position in needed)]
    return e.graph, needed, found


def _floats(specs: tuple[Spec, ...], wanted: Mask) -> tuple[Spec, ...]:
    """Integers that want a gradient are differentiated as floats."""
    integers = {x.dtype for x in compress(specs, wanted) if x.dtype.kind in "iu"}
    return tuple(x._replace(dtype=_FLOAT32) if x.dtype in integers else x for x in specs)
