"""What the SDK refuses and ipusim can run: a warning, unless `compat.install` was strict."""

import warnings

from ipusim._graphcore.errors import popart_exception
from ipusim.ir.errors import IpusimWarning

is_strict = False


def object_to(problem: str, error: type[Exception] = popart_exception) -> None:
    if is_strict:
        raise error(problem)
    warnings.warn(f"{problem} It runs here, but PopART refuses it.", IpusimWarning, stacklevel=6)
