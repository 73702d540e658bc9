"""The pass manager. A pass is a frozen dataclass whose fields are its options."""

import abc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ipusim.ir.errors import Error, GraphError
from ipusim.ir.program import Program
from ipusim.ir.verifier import verify


class Pass(abc.ABC):
    """A rewrite of a program, in place.

    Of the passes in the same list, it must come after those that `follows` names, and before
    those that `precedes` names. Where one runs several times, one such run is enough.
    """

    follows: ClassVar[tuple[str, ...]] = ()
    precedes: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def run(self, program: Program) -> None: ...

    @property
    def name(self) -> str:
        return type(self).__name__


@dataclass(frozen=True)
class Checkpoint(Pass):
    """A named place in the list of passes. It changes nothing."""

    label: str

    def run(self, program: Program) -> None:
        pass


@dataclass(frozen=True)
class Custom(Pass):
    """A user's function as a pass."""

    function: Callable[[Program], object]

    def run(self, program: Program) -> None:
        self.function(program)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def __repr__(self) -> str:
        return f"Custom({self.name})"


@dataclass(frozen=True)
class PassManager:
    """Runs passes in order. Printing it lists them."""

    passes: Sequence[Pass]
    verify_each: bool = False
    # Called with the program that a pass failed on. What it returns is added to the error.
    on_failure: Callable[[Program], str] | None = None

    def __post_init__(self) -> None:
        check_order(self.passes)

    def run(self, program: Program) -> list[tuple[str, float]]:
        """Rewrite `program`, and return the wall seconds that each pass took."""
        timings: list[tuple[str, float]] = []
        for step in self.passes:
            start = time.perf_counter()
            try:
                step.run(program)
            except Error as error:
                if self.on_failure:
                    error.add_note(self.on_failure(program))
                raise
            except Exception as error:
                raise self._failure(program, f"Pass {step.name} failed", error, timings) from error
            timings.append((step.name, time.perf_counter() - start))
            if self.verify_each or isinstance(step, Custom):
                try:
                    verify(program)
                except GraphError as error:
                    what = f"Pass {step.name} left the program malformed"
                    raise self._failure(program, what, error, timings[:-1]) from None
        return timings

    def _failure(
        self, program: Program, what: str, cause: Exception, timings: list[tuple[str, float]]
    ) -> GraphError:
        earlier = ", ".join(name for name, _ in timings if name != "Checkpoint") or "none"
        dump = f"\n{self.on_failure(program)}" if self.on_failure else ""
        return GraphError(f"{what}: {cause}\nPasses before it: {earlier}.{dump}")

    def __str__(self) -> str:
        return "\n".join(map(repr, self.passes))


def check_order(passes: Sequence[Pass]) -> None:
    """A user's pass may have the name of one of ours, which then says nothing about it."""
    every = [step.name for step in passes]
    ours = [step.name if _is_ours(step) else "" for step in passes]
    for position, step in enumerate(passes):
        names = ours if _is_ours(step) else every
        sides = ("after", "follows", names[:position]), ("before", "precedes", names[position:])
        for side, attribute, found in sides:
            stated = getattr(step, attribute, ())
            for other in stated if isinstance(stated, tuple) else (stated,):
                if other in names and other not in found:
                    raise GraphError(
                        f"Pass {step.name} must run {side} {other}. Move it there in the list, or "
                        "give it at another checkpoint."
                    )


def _is_ours(step: Pass) -> bool:
    return type(step).__module__.startswith("ipusim.") and not isinstance(step, Custom)
