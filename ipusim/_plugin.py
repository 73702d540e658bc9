"""JAX calls this as it starts its backends, in every process. So it imports next to nothing."""

import jax


def initialize() -> None:
    if "ipu" in (jax.config.values["jax_platforms"] or "").split(","):
        from ipusim._frontends.jax.platform import backend

        backend.register()
