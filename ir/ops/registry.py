"""How op kinds are defined and checked."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ipusim.ir.axes import Axis
from ipusim.ir.errors import GraphError, suggest
from ipusim.ir.graph import KINDS, Op, Spec, Trait

Class = TypeVar("Class", bound=type[Op])


def define(kinds: str | Sequence[str], *traits: Trait) -> Callable[[Class], Class]:
    """Make a subclass of `Op` the class of one kind, or of several."""

    def register(cls: Class) -> Class:
        for kind in [kinds] if isinstance(kinds, str) else kinds:
            KINDS[kind] = cls, frozenset(traits)
        return cls

    return register


def definition(kind: str) -> type[Op]:
    if kind not in KINDS:
        raise GraphError(f"Unknown op {kind!r}. {suggest(kind, KINDS)}")
    return KINDS[kind][0]


def infer(op: Op) -> Sequence[Spec]:
    """The specs of an op's results, or a `GraphError` that says why it is malformed."""
    definition(op.kind)
    try:
        if op.attrs.keys() != op.attributes and not op.is_wrapper:
            _check_attributes(op)
        results = op.infer(*[tensor.spec for tensor in op.inputs])
    except (GraphError, TypeError, ValueError, IndexError) as error:
        operands = ", ".join(str(tensor.spec) for tensor in op.inputs)
        raise GraphError(f"{op.kind}({operands}): {error}") from None
    return [results] if isinstance(results, Spec) else results


def _check_attributes(op: Op) -> None:
    if unknown := sorted(op.attrs.keys() - op.attributes):
        raise GraphError(f"has no attribute {unknown[0]!r}. {suggest(unknown[0], op.attributes)}")
    missing = sorted(op.attributes - op.attrs.keys() - op.defaults.keys())
    require(not missing, f"needs a value for {', '.join(missing)}")


def require(condition: object, message: str) -> None:
    if not condition:
        raise GraphError(message)


def require_axes(axes: Sequence[int], rank: int) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise GraphError(f"axes {tuple(axes)} must be distinct and lie in [0, {rank})")


def without(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def elementwise_axes(op: Op) -> Iterator[Axis]:
    for axis, length in enumerate(op.outputs[0].shape):
        present = (x.shape and x.shape[axis] == length for x in op.inputs)
        yield Axis(tuple(axis if found else None for found in present), axis)


def untouched_axes(op: Op, touched: Callable[[int], object], arrays: int = 1) -> Iterator[Axis]:
    """The axes that an op passes on from its first `arrays` operands just as they are."""
    for axis in range(op.inputs[0].rank):
        if not touched(axis):
            yield Axis((axis,) * arrays + (None,) * (len(op.inputs) - arrays), axis)


class Combining(Op):
    """An op that folds many values into one. Choosing among them is no arithmetic."""

    @property
    def combination(self) -> str:
        return self.attrs.get("op", "add")

    @property
    def traits(self) -> frozenset[Trait]:
        chooses = self.combination in ("max", "min", "set")
        return self._traits if chooses else _with_arithmetic(self._traits)


@functools.cache
def _with_arithmetic(traits: frozenset[Trait]) -> frozenset[Trait]:
    return traits | {Trait.ARITHMETIC}
