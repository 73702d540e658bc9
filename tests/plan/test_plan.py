"""The search, against trying everything."""

import contextlib
import dataclasses
import itertools

import jax
import optax
import pytest

import ipusim
from benchmarks.models import Bert, Gpt, random_like
from tests.report.programs import SMALL_CHIP, mlp_loss, mlp_shapes

ADAM = optax.adam(1e-3, eps=1e-4)


def plan(shapes, loss=mlp_loss, target=SMALL_CHIP, **settings):
    return ipusim.plan(loss, ADAM, *shapes, target=target, **{"progress": False, **settings})


def fastest_of_all(loss, shapes, target, ipus, **values):
    times = []
    for combination in itertools.product(*values.values()):
        options = ipusim.Options(**dict(zip(values, combination, strict=True)))
        if options.replicas * options.ipus_per_replica <= ipus:
            with contextlib.suppress(ipusim.Error):
                report = ipusim.Trainer(loss, ADAM, target=target, options=options).report(*shapes)
                times += [report.seconds] * report.fits
    return min(times)


SHAPES = mlp_shapes(batch=2048, layers=3)


@pytest.fixture(scope="module")
def plans():
    return plan(SHAPES, ipus=2, trials=30)


def test_the_fastest_plan_is_close_to_the_best_of_an_exhaustive_search(plans):
    assert not ipusim.Trainer(mlp_loss, ADAM, target=SMALL_CHIP).report(*SHAPES).fits
    best = fastest_of_all(
        mlp_loss,
        SHAPES,
        SMALL_CHIP,
        2,
        replicas=(1, 2),
        ipus_per_replica=(1, 2),
        pipeline=(False, True),
        accumulation=(1, 2, 4, 8),
        recompute=("none", "auto"),
    )
    assert plans[0].report.seconds <= 1.1 * best


def test_the_fastest_plan_runs_as_reported_and_verifies(plans):
    trainer = ipusim.Trainer(mlp_loss, ADAM, target=SMALL_CHIP, options=plans[0].options)
    assert trainer.report(*SHAPES) == plans[0].report
    trainer.verify(*random_like(SHAPES))


def test_slower_plans_trade_speed_for_memory_or_ipus(plans):
    assert len(plans) > 1 and len(repr(plans).splitlines()) == len(plans) + 1
    for faster, slower in itertools.combinations(plans, 2):
        assert faster.report.seconds <= slower.report.seconds
        leaner = slower.report.peak_tile_bytes < faster.report.peak_tile_bytes
        assert leaner or slower.ipus < faster.ipus
    assert all(p.report.fits and p.ipus <= 2 and p.report.samples == 2048 for p in plans)


def test_given_options_are_kept_and_the_search_repeats_itself():
    kept = {"partials": "float16", "recompute": "none", "accumulation": 16}
    runs = [], []
    first, second = (plan(SHAPES, ipus=2, options=kept, trials=5, progress=r.append) for r in runs)
    assert first == second and runs[0] == runs[1] and len(runs[0]) > 2
    assert all(getattr(p.options, name) == value for p in first for name, value in kept.items())


def test_a_batch_that_cannot_be_split_is_left_whole():
    def loss(params, x):
        return mlp_loss(params, x.reshape(24, 64))

    plans = plan(mlp_shapes(batch=24, layers=1), loss, ipus=2, trials=4)
    assert all(p.options.replicas == p.options.accumulation == 1 for p in plans)


def test_stages_that_the_user_marks_are_kept():
    def loss(params, x):
        for stage, weights in enumerate(params):
            with ipusim.stage(stage):
                x = jax.numpy.tanh(x @ weights)
                value = x.mean()
        return value

    plans = plan(mlp_shapes(batch=2048, layers=2), loss, ipus=2, trials=12)
    assert plans[0].options.ipus_per_replica == 2 or plans[0].options.replicas == 2
    assert all(p.report.fits and not p.options.stage_cuts for p in plans)


def test_no_plan_has_more_ipus_than_the_model_has_stages():
    def loss(weights, x):
        for stage, w in enumerate(weights):
            with ipusim.stage(stage):
                x = jax.nn.relu(x @ w)
        return x.mean()

    square = jax.ShapeDtypeStruct((8, 8), "float32")
    plans = plan(([square] * 2, square), loss, ipus=4, trials=10)
    assert max(each.options.ipus_per_replica for each in plans) == 2


def test_the_default_options_are_among_those_tried():
    lines = []
    plan(mlp_shapes(batch=64, layers=1), ipus=4, trials=20, progress=lines.append)
    assert any(line.endswith(" Options()") for line in lines)


def test_when_nothing_fits_the_constraint_is_named():
    chip = dataclasses.replace(SMALL_CHIP, streaming_bytes=0)
    with pytest.raises(
        ipusim.Error, match=r"No plan fits 1 IPU.*tile memory.*state and code alone"
    ) as caught:
        plan(mlp_shapes(batch=8, width=256, layers=8), target=chip, trials=4)
    assert not caught.value.closest.report.fits


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ipus": 0}, "whole number"),
        ({"ipus": 8, "target": "pod4"}, "has 4 IPUs"),
        ({"ipus": 4, "options": {"replicas": 3}}, "batch of 2048 on 4 IPUs with replicas=3"),
        ({"options": {"replcas": 2}}, "Did you mean 'replicas'"),
    ],
)
def test_impossible_requests_are_refused(settings, message):
    with pytest.raises(ipusim.Error, match=message):
        plan(SHAPES, **settings)


@pytest.mark.slow
def test_a_transformer_plan_is_close_to_the_best_of_an_exhaustive_search():
    model = Gpt(depth=4, width=64, heads=2, sequence=32)
    shapes, chip = (model.params(), model.batch(32)), dataclasses.replace(SMALL_CHIP, tiles=32)
    best = fastest_of_all(
        model.loss,
        shapes,
        chip,
        4,
        replicas=(1, 2, 4),
        ipus_per_replica=(1, 2, 4),
        pipeline=(False, True),
        accumulation=(1, 2, 4, 8, 16, 32),
        recompute=("none", "auto"),
        shard_optimizer_state=(False, True),
    )
    assert plan(shapes, model.loss, chip, ipus=4)[0].report.seconds <= 1.1 * best


@pytest.mark.slow
def test_bert_large_is_planned_for_a_pod_from_shapes_alone():
    model, before = Bert(), len(jax.live_arrays())
    best = plan((model.params(), model.batch(65536)), model.loss, "bow-pod16")[0]
    assert best.report.fits and best.ipus <= 16 and best.report.samples == 65536
    assert all(array.nbytes < 2**20 for array in jax.live_arrays()[before:])
