"""Twelve layers of width 256, on 16 sequences of 256 tokens."""

import functools

import optax
import pytest

import ipusim
from benchmarks.models import Gpt

MODEL = Gpt(depth=12, width=256, heads=4, sequence=256, vocabulary=256)


@functools.cache
def report(**fields):
    trainer = ipusim.Trainer(MODEL.loss, optax.adam(1e-3), options=ipusim.Options(**fields))
    return trainer.report(MODEL.params(), MODEL.batch(16))


@pytest.mark.parametrize("fields", [{"recompute": "auto"}, {"batch_serialization": 4}], ids=str)
def test_the_peak_halves_at_a_cost_in_cycles(fields):
    plain, fitted = report(), report(**fields)
    assert fitted.peak_tile_bytes <= plain.peak_tile_bytes / 2
    assert plain.cycles < fitted.cycles < 1.6 * plain.cycles
    assert fitted.fits and not plain.fits
