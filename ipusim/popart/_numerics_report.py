"""`NumericsReport`: how alike two trainings changed the weights of one model."""

import numpy as np

from ipusim._files import PathLike
from ipusim._graphcore.errors import popart_exception
from ipusim.ir.errors import suggest
from ipusim.ir.graph import is_float
from ipusim.popart._files.models import StoredModel


class NumericsReport:
    """From the saved models before and after training A, and those of training B.

    With a and b the changes to a weight, its relative error is `|a - b|^2 / (|a| |b| + 1e-8)`.
    """

    def __init__(self, A0: PathLike, A1: PathLike, B0: PathLike, B1: PathLike) -> None:
        models = [StoredModel(path).arrays for path in (A0, A1, B0, B1)]
        shapes = [{id: x.shape for id, x in arrays.items()} for arrays in models]
        for path, own in zip((A1, B0, B1), shapes[1:], strict=True):
            if different := own.items() ^ shapes[0].items():
                raise popart_exception(
                    f"{path} and {A0} differ in the initializer {min(different)[0]!r}. Compare "
                    "four files of one model."
                )
        self._norms: dict[str, list[float]] = {}
        for id in (id for id, x in models[0].items() if is_float(x.dtype)):
            a0, a1, b0, b1 = (arrays[id].astype(float).ravel() for arrays in models)
            a, b = a1 - a0, b1 - b0
            self._norms[id] = [float(np.linalg.norm(x)) for x in (a - b, a, b)]

    def getRelativeErrors(self) -> dict[str, float]:
        return {id: gap**2 / (a * b + 1e-8) for id, (gap, a, b) in self._norms.items()}

    def report(self, id: str) -> str:
        if id not in self._norms:
            raise popart_exception(f"The models have no weight {id!r}. {suggest(id, self._norms)}")
        _, a, b = self._norms[id]
        error = self.getRelativeErrors()[id]
        return f"relative error {error:g}, between changes of norm {a:g} and {b:g}"

    def fullReport(self) -> str:
        return "\n".join(f"{id}: {self.report(id)}" for id in self._norms)
