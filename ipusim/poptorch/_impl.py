"""The private names that programs import from here."""

from ipusim.poptorch._capture import isRunningOnIpu as isRunningOnIpu
from ipusim.poptorch._errors import createPoptorchError as createPoptorchError

isDispatchTracing = isRunningOnIpu
