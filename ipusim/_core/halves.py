"""Runs the halves of a batch at once."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from ipusim._core.feeder import Values
from ipusim.lowering.xla.compat import with_present_settings


def halved(given: Values, batch: Collection[str], which: int = 0) -> Values:
    """Of arrays, or of their types."""

    def half(x: Any) -> Any:
        rows = x.shape[0] // 2
        if isinstance(x, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype)
        return x[which * rows : (which + 1) * rows]

    return {name: half(x) if name in batch else x for name, x in given.items()}


def run_halves(run: Callable[[Values], Values], given: Values, batch: Collection[str]) -> Values:
    """JAX runs one thread's calls in turn, so the second half needs a thread of its own."""

    def run_half(which: int) -> Values:
        return jax.block_until_ready(run(halved(given, batch, which)))

    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(with_present_settings(lambda: run_half(1)))
        first, second = run_half(0), pending.result()
    return {name: np.concatenate([y, second[name]]) for name, y in first.items()}
