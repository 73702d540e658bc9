"""Running a program that was built at the level of the IR."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ipusim._core.options import Options, resolve
from ipusim._core.prepared import Prepared
from ipusim._core.runner import Runner, checked_array, counting_runs
from ipusim.ir.builder import Builder
from ipusim.ir.errors import Error, suggest
from ipusim.ir.graph import Spec
from ipusim.ir.program import Program
from ipusim.ir.verifier import verify
from ipusim.lowering.tiles import targets
from ipusim.lowering.tiles.targets import Target

if TYPE_CHECKING:
    from ipusim._report import Report


class Executable:
    """A prepared program with the present values of its variables and remote buffers.

    Host arrays have leading axes for slots (steps times micro-batches, or a buffer's own) and
    for replicas, in that order, each left out when it is 1.
    """

    def __init__(self, program: Program, target: Target, options: Options) -> None:
        verify(program)
        self._prepared = Prepared(counting_runs(program, options), target, options)
        self._runner = runner = Runner(self._prepared)
        taken = {x.name for x in self._prepared.program.main.inputs}
        taken.update(
            buffer.name for buffer in (*program.buffers(), *self._prepared.program.buffers())
        )
        is_real = options.synthetic_data == "off"
        self._streams = {k: spec for k, spec in runner.streams.items() if is_real or k in taken}
        first = {x.name: x.data for x in program.main.inputs if x.data is not None}
        for name, (shape, dtype) in runner.variables.items():
            runner.write(name, np.broadcast_to(first.get(name, np.zeros((), dtype)), shape))

    def run(self, inputs: Mapping[str, Any] | None = None) -> dict[str, np.ndarray]:
        """Run once on an array for each stream, and return the outputs by name."""
        given = dict(inputs or {})
        for name in given.keys() - self._streams.keys():
            raise Error(f"The program has no input {name!r}. {suggest(name, self._streams)}")
        arrays = {
            name: checked_array(name, given.get(name), s) for name, s in self._streams.items()
        }
        return {name: np.array(x) for name, x in self._runner.run(arrays).items()}

    def read(self, name: str) -> np.ndarray:
        """A copy of a variable or a remote buffer."""
        self._spec_of(name)
        return self._runner.read(name)

    def write(self, name: str, value: Any) -> None:
        self._runner.write(name, checked_array(name, value, self._spec_of(name)))

    def report(self) -> "Report":
        return self._prepared.report

    def ir(self) -> str:
        return self._prepared.text()

    def inspect(self) -> Prepared:
        return self._prepared

    def _spec_of(self, name: str) -> Spec:
        variables = self._runner.variables
        if name not in variables:
            raise Error(f"The program has no variable {name!r}. {suggest(name, variables)}")
        return variables[name]


def compile(
    program: Program | Builder, *, target: str | Target = "gc200", options: Options | None = None
) -> Executable:
    """Prepare a program made with `ipusim.ir.Builder` to run."""
    if not isinstance(program, Program | Builder):
        raise Error(
            f"ipusim.compile takes an ipusim.ir.Builder or Program, not {program!r}. "
            "For a JAX function use ipusim.jit, and for ONNX ipusim.load."
        )
    built = program.program() if isinstance(program, Builder) else program
    return Executable(built, targets.target(target), resolve(options))
