"""Counting n-grams of integer tokens."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.values import Tensor, narrow
from ipusim.ir.errors import Error


@operator("TfIdfVectorizer")
def count_ngrams(
    node: Node,
    tokens: Tensor,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    if pool_strings:
        raise Error("it works on strings, and an IPU has no string type")
    pools = np.split(narrow(np.array(pool_int64s, np.int64)), ngram_counts[1:])
    *batch, length = tokens.shape
    counts = []
    for n, pool in enumerate(pools, 1):
        grams = pool.reshape(-1, n)
        found = jnp.zeros((*batch, len(grams)), np.float32)
        widest = 1 if n == 1 else min(max_skip_count + 1, (length - 1) // (n - 1))
        if not min_gram_length <= n <= max_gram_length:
            widest = 0
        for gap in range(1, widest + 1):
            runs = tokens[..., np.arange(length - gap * (n - 1))[:, None] + gap * np.arange(n)]
            found += (runs[..., None, :] == grams).all(-1).sum(-2, dtype=np.float32)
        counts.append(found)
    shape = node.allocate([*batch, max(ngram_indexes) + 1])
    y = (
        jnp.zeros(shape, np.float32)
        .at[..., np.array(ngram_indexes)]
        .add(jnp.concatenate(counts, -1))
    )
    scale = np.array(weights or 1, np.float32)
    return {"TF": y, "IDF": jnp.minimum(y, 1) * scale, "TFIDF": y * scale}[mode]
