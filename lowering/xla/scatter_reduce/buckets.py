"""Max and min over constant slots, as gathers.

On some processors XLA's scatter-max takes several times as long as its scatter-add. Knowing the
slots, we can instead list each slot's rows and gather them. Slots with about as many rows share a
bucket, and a short list repeats its last row, which changes no maximum.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

_WIDTHS = np.array([1, 2, 3, 4, 6, 8, 10, 12, 16, 24])
_FEWEST_ELEMENTS = 1 << 20  # below this the longer compilation is not repaid
_FEWEST_FEATURES = 8


def pays_off(lookups: int, features: int) -> bool:
    large = features >= _FEWEST_FEATURES and lookups * features >= _FEWEST_ELEMENTS
    return large and jax.default_backend() == "cpu"


def extreme_rows(
    rows: jax.Array, slots: np.ndarray, initial: jax.Array | None, size: int, reduction: str
) -> jax.Array:
    """What `reduce_rows` gives for "max" or "min"."""
    combine = {"max": jnp.maximum, "min": jnp.minimum}[reduction]
    degrees = np.bincount(slots, minlength=size + 1)[:size]
    by_slot = np.argsort(slots, kind="stable").astype(np.int32)[: degrees.sum()]
    starts = np.cumsum(degrees) - degrees
    widths = _WIDTHS[np.minimum(np.searchsorted(_WIDTHS, degrees), len(_WIDTHS) - 1)]

    # Untouched slots read the row of zeros at position 0.
    parts = [jnp.zeros((1, rows.shape[1]), rows.dtype)]
    positions, placed = np.zeros(size, np.int32), 1
    for width in np.unique(widths[degrees > 0]):
        members = np.flatnonzero((widths == width) & (degrees > 0))
        lists = by_slot[
            starts[members] + np.minimum(np.arange(width)[:, None], degrees[members] - 1)
        ]
        parts.append(functools.reduce(combine, (_take(rows, column) for column in lists)))
        positions[members] = placed + np.arange(len(members))
        placed += len(members)
    table = _take(jnp.concatenate(parts), positions)

    surplus = by_slot[np.arange(len(by_slot)) - starts[slots[by_slot]] >= _WIDTHS[-1]]
    if len(surplus):
        table = getattr(table.at[slots[surplus]], reduction)(_take(rows, surplus))
    if initial is None:
        return table
    return jnp.where((degrees > 0)[:, None], combine(table, initial), initial)


def _take(rows: jax.Array, positions: np.ndarray) -> jax.Array:
    return rows.at[positions].get(mode="promise_in_bounds", wrap_negative_indices=False)
