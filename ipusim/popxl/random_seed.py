"""Seeds for the random ops, made on the host."""

import numpy as np

from ipusim._graphcore.errors import BadValue

__all__ = ["create_seeds", "two_uint32_to_uint64", "uint64_to_two_uint32"]

MAX_UINT64 = 2**64 - 1


def create_seeds(
    seed: int,
    offset: int = 0,
    batches_per_step: int = 1,
    gradient_accumulation_factor: int = 1,
    replicas: int = 1,
) -> np.ndarray:
    """Seeds of shape (batches, accumulation, replicas, 2), without the axes of length 1."""
    shape = (batches_per_step, gradient_accumulation_factor, replicas)
    draws = np.random.default_rng(seed + offset).integers(0, 2**64, shape, np.uint64)
    return np.stack(np.divmod(draws, np.uint64(2**32)), -1).astype(np.uint32).squeeze()


def uint64_to_two_uint32(num: int) -> tuple[int, int]:
    """The high word, then the low one."""
    return divmod(_within(num, 64), 2**32)


def two_uint32_to_uint64(a: int, b: int) -> int:
    return _within(a, 32) * 2**32 + _within(b, 32)


def _within(number: int, bits: int) -> int:
    if not 0 <= int(number) < 2**bits:
        raise BadValue(f"{number} does not fit in a uint{bits}.")
    return int(number)
