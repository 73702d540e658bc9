"""Ops with subgraphs, and the names of their parts."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Graph, Op, Origin, Spec, Tensor, Trait
from ipusim.ir.ops.registry import define, require

T = TypeVar("T")


class Parts(NamedTuple, Generic[T]):
    """Something for each input of a subgraph, in order."""

    carried: list[T]  # what comes back changed, as the first results
    scanned: list[T]  # what a trip of a loop sees one row of
    captured: list[T]  # what is only read, whole


class ResultParts(NamedTuple, Generic[T]):
    """Something for each output of a subgraph, in order."""

    carried: list[T]
    rest: list[T]  # which a loop stacks


def _specs(tensors: Sequence[Tensor]) -> list[Spec]:
    return [tensor.spec for tensor in tensors]


def results_of(graph: Graph, arguments: Sequence[Spec]) -> list[Spec]:
    if _specs(graph.inputs) != list(arguments):
        raise GraphError(f"graph {graph.name} takes ({', '.join(map(str, _specs(graph.inputs)))})")
    return _specs(graph.outputs)


class Control(Op):
    """An op whose subgraphs all take the same `arguments`, and whose `bodies` give its results."""

    carried = sliced = 0  # how many of the arguments are carried, and how many scanned

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.attrs["body"],)

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return self.bodies

    def map_subgraphs(self, change: Callable[[Graph], Graph]) -> None:
        self.attrs["body"] = change(self.attrs["body"])

    def selection(self, by_operand: Sequence[T]) -> tuple[list[T], list[T]]:
        """Something for each operand, as that which chooses a subgraph, if any, and the rest."""
        return [], list(by_operand)

    @property
    def arguments(self) -> list[Tensor]:
        return self.selection(self.inputs)[1]

    def parts(self, by_argument: Sequence[T]) -> Parts[T]:
        values, end = list(by_argument), self.carried + self.sliced
        return Parts(values[: self.carried], values[self.carried : end], values[end:])

    def result_parts(self, by_result: Sequence[T]) -> ResultParts[T]:
        return ResultParts(list(by_result[: self.carried]), list(by_result[self.carried :]))

    def carries(self, body: Graph) -> list[tuple[Tensor, Tensor]]:
        """Each carried input of a body, with its next value."""
        olds, news = self.parts(body.inputs).carried, self.result_parts(body.outputs).carried
        return list(zip(olds, news, strict=True))

    @property
    def resources(self) -> frozenset[Hashable]:
        inside = [op.resources for graph in self.subgraphs for op in graph.ops]
        return frozenset().union(*inside)


@define("call", Trait.HOLDS_GRAPHS)
class Call(Control):
    body: Graph
    # A JAX function equal to the body, whose gradient rule replaces the body's.
    derivative: Callable[..., Any] | None = None
    origins: tuple[Origin, ...] = ()  # of an outlined call: what each op of the body stands for
    carried: int = 0  # the body may overwrite these arguments

    def infer(self, *arguments: Spec) -> list[Spec]:
        results = results_of(self.body, arguments)
        returns = self.result_parts(results).carried == self.parts(arguments).carried
        require(returns, "must return what it carries")
        return results


@define("delayed_call", Trait.HOLDS_GRAPHS)
class DelayedCall(Call):
    """A stage of a deep pipeline. It runs `count` times, like any op of a loop's body, but starts
    `delay` ticks late. In other ticks it returns what it carries, and zeros."""

    delay: int


@define("loop", Trait.HOLDS_GRAPHS)
class Loop(Control):
    """Runs `body` `count` times, or while `condition`, which takes the same inputs, holds."""

    body: Graph
    carried: int
    count: int | None = None
    sliced: int = 0
    reverse: bool = False
    condition: Graph | None = None
    unroll: int = 1
    role: str = ""  # names a loop that a pass made
    steady: bool = False  # it is the steady state of a pipeline, between the fill and the flush

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.body, self.condition) if self.condition else (self.body,)

    def map_subgraphs(self, change: Callable[[Graph], Graph]) -> None:
        self.body, self.condition = change(self.body), self.condition and change(self.condition)

    @property
    def trips(self) -> int:
        assert self.count is not None
        return self.count

    @property
    def ramp(self) -> int:
        """The ticks that it takes beyond its count, for its most delayed call to finish."""
        ops = self.body.ops if self.steady else ()
        return max((op.delay for op in ops if isinstance(op, DelayedCall)), default=0)

    @property
    def expected_trips(self) -> int:
        """Its count or, for a loop with a condition, what the user has said to expect, or 1."""
        return (self.settings.trips or 1) if self.count is None else self.count

    @property
    def operands(self) -> Parts[Tensor]:
        return self.parts(self.inputs)

    @property
    def parameters(self) -> Parts[Tensor]:
        return self.parts(self.body.inputs)

    @property
    def bindings(self) -> dict[Tensor, Tensor]:
        """The operand behind each input of the body."""
        return dict(zip(self.body.inputs, self.inputs, strict=True))

    @property
    def stacks(self) -> dict[Tensor, Tensor]:
        """The results that the loop stacks, each with the output of the body that is its row."""
        pairs = list(zip(self.outputs, self.body.outputs, strict=True))
        return dict(self.result_parts(pairs).rest)

    def add_stack(self, row: Tensor) -> Tensor:
        """Also return a tensor of every trip. No other op may share the body."""
        self.body.outputs.append(row)
        self.outputs = [*self.outputs, Tensor((self.trips, *row.shape), row.dtype)]
        return self.outputs[-1]

    def rebind(self, parameters: Parts[Tensor], bindings: Mapping[Tensor, Tensor]) -> None:
        """Give the body other inputs. No other op may share it."""
        self.body.inputs = [x for part in parameters for x in part]
        self.inputs = [bindings[x] for x in self.body.inputs]
        self.carried, self.sliced = len(parameters.carried), len(parameters.scanned)

    def infer(self, *operands: Spec) -> list[Spec]:
        count = self.count
        require((count is None) != (self.condition is None), "needs either a count or a condition")
        require(count is None or count >= 0, "the count must not be negative")
        state, stacks, captured = self.parts(operands)
        require(all(x.shape[:1] == (count,) for x in stacks), f"sliced operands need {count} rows")
        arguments = [*state, *(Spec(x.shape[1:], x.dtype) for x in stacks), *captured]
        following, rows = self.result_parts(results_of(self.body, arguments))
        require(following == state, "the body must return what it carries, unchanged in type")
        if self.condition is not None:
            is_test = results_of(self.condition, arguments) == [((), np.dtype(bool))]
            require(is_test, "the condition gives one bool")
            require(not rows, "a loop with a condition stacks nothing")
        return [*state, *(Spec((count or 0, *x.shape), x.dtype) for x in rows)]

    def overwritable(self) -> list[tuple[int, int]]:
        """A stack may take the place of one that is scanned, since a trip reads its row first."""
        free = dict(list(enumerate(self.inputs))[self.carried : self.carried + self.sliced])
        pairs = [(i, i) for i in range(self.carried)]
        for result, y in list(enumerate(self.outputs))[self.carried :]:
            if (
                operand := next((n for n, x in free.items() if x.spec == y.spec), None)
            ) is not None:
                pairs.append((result, operand))
                del free[operand]
        return pairs


@define("if", Trait.HOLDS_GRAPHS)
class Branch(Control):
    """Runs `branches[which]`, so the branch for False comes first. The index is clamped."""

    branches: tuple[Graph, ...]

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return self.branches

    def map_subgraphs(self, change: Callable[[Graph], Graph]) -> None:
        self.branches = tuple(map(change, self.branches))

    def selection(self, by_operand: Sequence[T]) -> tuple[list[T], list[T]]:
        return list(by_operand[:1]), list(by_operand[1:])

    def infer(self, which: Spec, *arguments: Spec) -> list[Spec]:
        require(which.shape == () and which.dtype.kind in "biu", "needs a bool or integer scalar")
        results = [results_of(branch, arguments) for branch in self.branches]
        require(
            results.count(results[0]) == len(results), "the branches must return the same types"
        )
        return results[0]
