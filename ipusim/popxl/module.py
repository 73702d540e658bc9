"""The base class of callable graph builders."""

from typing import Any

from ipusim._graphcore.errors import Unsupported

__all__ = ["Module"]


class Module:
    """Subclass it and define `build`. It can keep the inputs that `graph_input` gives it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        raise Unsupported(f"{type(self).__name__} must define a `build` method.")
