"""The SDK's extension module, whose names are also those of `popart`."""

from ipusim.popart import *  # noqa: F403
