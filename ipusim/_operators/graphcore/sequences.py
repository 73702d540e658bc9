"""Operators on sequences of differing lengths."""

from collections import defaultdict
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from onnx import GraphProto

from ipusim._operators.graphcore.domain import graphcore
from ipusim._operators.node import Node
from ipusim._operators.values import Tensor, along
from ipusim.ir.errors import Error


def _signed(*tensors: Tensor) -> list[Tensor]:
    return [jnp.ravel(each).astype(np.int32) for each in tensors]


@graphcore("SequenceSlice")
def sequence_slice(
    source: Tensor,
    destination: Tensor,
    counts: Tensor,
    source_offsets: Tensor,
    destination_offsets: Tensor,
    *,
    zeroUnused: int = 0,
) -> Tensor:
    """Copies runs of rows from `source` into `destination`."""
    counts, reads, writes = _signed(counts, source_offsets, destination_offsets)
    within = jnp.arange(len(destination))[:, None] - writes
    covers = (within >= 0) & (within < counts)
    rows = jnp.take(source, jnp.where(covers, within + reads, 0).max(1), 0, mode="clip")
    rest = jnp.zeros_like(destination) if zeroUnused else destination
    return jnp.where(along(covers.any(1), 0, rows.ndim), rows, rest)


@graphcore("PackedDataBlock")
def packed_data_block(
    node: Node,
    *operands: Tensor,
    maxSequenceLengths: Sequence[int],
    resultSize: int,
    callbackBatchSize: int,
    callback: GraphProto,
) -> Tensor:
    """Unpacks sequences, runs `callback` on batches of them, and packs its results.

    The operands are data, offsets and lengths of each input, then the result's offsets and lengths.
    """
    offsets, lengths = _signed(*operands[-2:])
    if len(operands) != 3 * len(maxSequenceLengths) + 2 or len(offsets) % callbackBatchSize:
        raise Error(
            "it needs three inputs for each of maxSequenceLengths and two more, and a "
            "callbackBatchSize that divides the number of sequences"
        )
    batches = []
    for position, longest in enumerate(maxSequenceLengths):
        data, *layout = operands[3 * position : 3 * position + 3]
        starts, counts = _signed(*layout)
        rows = _rows(starts, counts, longest, len(data))
        padded = jnp.take(data, rows, 0, mode="fill", fill_value=0)
        batches.append(padded.reshape(-1, callbackBatchSize, *padded.shape[1:]))
    results = lax.map(lambda batch: node.run(callback, batch, staged=True)[0], batches)
    results = results.reshape(len(offsets), *results.shape[2:])
    packed = jnp.zeros((resultSize, *results.shape[2:]), results.dtype)
    return packed.at[_rows(offsets, lengths, results.shape[1], resultSize)].add(
        results, mode="drop"
    )


def _rows(offsets: Tensor, lengths: Tensor, longest: int, outside: int) -> Tensor:
    steps = jnp.arange(longest)
    return jnp.where(steps < lengths[:, None], offsets[:, None] + steps, outside)


@graphcore("CtcBeamSearchDecoder")
def beam_search(
    log_probabilities: Tensor,
    lengths: Tensor,
    *,
    blank: int = 0,
    beam_width: int = 100,
    top_paths: int = 1,
) -> tuple[Tensor, ...]:
    """The log probabilities, lengths and symbols of the best labels, found on the host."""
    steps, batch, _ = log_probabilities.shape
    results = (
        jax.ShapeDtypeStruct((batch, top_paths), log_probabilities.dtype),
        jax.ShapeDtypeStruct((batch, top_paths), np.uint32),
        jax.ShapeDtypeStruct((batch, top_paths, steps), np.uint32),
    )

    def search(scores: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
        totals, sizes, symbols = (np.zeros(each.shape, each.dtype) for each in results)
        totals[:] = -np.inf
        for row, length in enumerate(np.asarray(lengths)):
            beam = _best_labels(np.asarray(scores, float)[:length, row], blank, beam_width)
            for rank, (label, total) in enumerate(beam[:top_paths]):
                totals[row, rank], sizes[row, rank] = total, len(label)
                symbols[row, rank, : len(label)] = label
        return totals, sizes, symbols

    return jax.pure_callback(
        search, results, lax.stop_gradient(log_probabilities), lengths, vmap_method="sequential"
    )


def _best_labels(scores: np.ndarray, blank: int, width: int) -> list[tuple[tuple[int, ...], float]]:
    # For each label: the log probability of its paths that end in a blank, and of the others.
    beam: dict[tuple[int, ...], list[float]] = {(): [0.0, -np.inf]}
    for now in scores:
        grown: dict[tuple[int, ...], list[float]] = defaultdict(lambda: [-np.inf, -np.inf])
        for label, (closed, open_) in beam.items():
            either = np.logaddexp(closed, open_)
            for symbol, score in enumerate(now):
                if symbol == blank:
                    moves = [(label, 0, either)]
                elif label[-1:] == (symbol,):
                    moves = [(label, 1, open_), ((*label, symbol), 1, closed)]
                else:
                    moves = [((*label, symbol), 1, either)]
                for target, ending, before in moves:
                    grown[target][ending] = np.logaddexp(grown[target][ending], before + score)
        beam = dict(sorted(grown.items(), key=lambda entry: -np.logaddexp.reduce(entry[1]))[:width])
    return [(label, np.logaddexp.reduce(ends)) for label, ends in beam.items()]
