"""The release of PopART that this package follows."""

import hashlib

from ipusim._version import __version__


def versionNumber() -> tuple[int, int, int]:
    return 3, 4, 0


def versionString() -> str:
    return f"{'.'.join(map(str, versionNumber()))} (ipusim {__version__})"


def packageHash() -> str:
    """It differs between versions of ipusim, so that a program may key a cache by it."""
    return hashlib.sha256(versionString().encode()).hexdigest()[:10]
