"""Graphcore's PopTorch API, on ipusim and current PyTorch.

`_capture` runs a model's `forward` once, as a JAX function (`ipusim._torch`). `_compilation` adds
the training step and the options, and `_executor` feeds the result.
"""

# ruff: noqa: I001 (PyTorch has to be looked for before the rest is imported)

from importlib.util import find_spec as _find_spec

if _find_spec("torch") is None:
    raise ModuleNotFoundError("PopTorch needs PyTorch: pip install 'ipusim[torch]'.", name="torch")

from ipusim.poptorch import _impl as _impl, _logging as _logging
from ipusim.poptorch import enums, ops, optim, options, poptorch_core, profiling, testing
from ipusim.poptorch._arguments import (
    ICustomArgParser as ICustomArgParser,
    registerCustomArgParser as registerCustomArgParser,
)
from ipusim.poptorch._capture import (
    isRunningOnIpu as isRunningOnIpu,
    registerPostCompileHook as registerPostCompileHook,
    registerPreCompileHook as registerPreCompileHook,
)
from ipusim.poptorch._dataloader import (
    AsynchronousDataAccessor as AsynchronousDataAccessor,
    DataLoader as DataLoader,
)
from ipusim.poptorch._devices import (
    ipuHardwareIsAvailable as ipuHardwareIsAvailable,
    ipuHardwareVersion as ipuHardwareVersion,
)
from ipusim.poptorch._errors import (
    Error as Error,
    RecoverableError as RecoverableError,
    UnrecoverableError as UnrecoverableError,
    createPoptorchError as createPoptorchError,
)
from ipusim.poptorch._executor import PoplarExecutor as PoplarExecutor
from ipusim.poptorch._logging import logger as logger, setLogLevel as setLogLevel
from ipusim.poptorch._printing import module_repr as module_repr
from ipusim.poptorch._wrapping import (
    inferenceModel as inferenceModel,
    load as load,
    trainingModel as trainingModel,
)
from ipusim.poptorch.enums import *  # noqa: F403
from ipusim.poptorch.ops import *  # noqa: F403
from ipusim.poptorch.options import *  # noqa: F403

__version__ = "3.4.0"  # of the interface
__all__ = ["enums", "ops", "optim", "options", "poptorch_core", "profiling", "testing"]
__all__ += [name for name in dir() if name[0] != "_" and name not in __all__]
