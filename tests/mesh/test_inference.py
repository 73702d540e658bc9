"""Decoding: resident weights, caches, and loops whose length the user knows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shaped

import ipusim
from benchmarks.models import random_like
from benchmarks.models.decoder import SIZES
from tests.mesh.decoders import assert_close, tiny

HELD = {"resident_argnums": 0, "donate_argnums": 1}
TOKEN = Shaped((1,), "int32")


def test_resident_weights_are_not_sent_and_not_lost():
    w, x = jnp.ones((64, 64)), jnp.ones((2, 64))
    sent, held = (ipusim.jit(lambda w, x: x @ w, resident_argnums=n) for n in (None, 0))
    assert sent.report(w, x).host_bytes - held.report(w, x).host_bytes == w.nbytes
    assert_close([held(w, x), held(w, x)], [x @ w] * 2)


@pytest.mark.parametrize(
    "options",
    [{}, {"tensor_parallel": 2}, {"tensor_parallel": 2, "offload": "weights", "io_tiles": 32}],
)
def test_decoding_gives_jaxs_tokens_and_cache(options):
    model = tiny()
    params, token = random_like(model.params()), np.array([3, 5], "int32")

    def decoded(jit):
        return jit(lambda *given: model.decode(*given, count=6))(
            params, random_like(model.cache(2)), token
        )

    assert_close(decoded(lambda f: ipusim.jit(f, options=options, **HELD)), decoded(jax.jit), 1e-5)


def test_one_step_is_cut_over_ipus_with_its_cache():
    def step(weights, cache, x):
        def layer(x, own):
            x = jnp.tanh(x @ own[0]) + own[1].sum(0)
            return x, own[1].at[1].set(x)

        return jax.lax.scan(layer, x, (weights, cache))

    shapes = (
        Shaped((4, 8, 8), "float32"),
        Shaped((4, 3, 2, 8), "float32"),
        Shaped((2, 8), "float32"),
    )
    cut = ipusim.jit(step, options={"ipus_per_replica": 2}, **HELD)
    assert_close(cut(*random_like(shapes)), jax.jit(step)(*random_like(shapes)))
    assert not any(op.kind == "concat" for op in cut.inspect(*shapes).program.ops())


def test_a_cache_is_held_once():
    model = SIZES["150M"]
    small, large = (
        ipusim.jit(model.decode, **HELD).report(
            model.params(), model.cache(n), Shaped((n,), "int32")
        )
        for n in (8, 40)
    )
    grown = sum(x.size * 2 for x in model.cache(32))
    assert large.total_bytes - small.total_bytes < 1.7 * grown


def test_trips_give_a_while_loop_its_count():
    def halve(x, trips):
        with ipusim.settings(trips=trips):
            return jax.lax.while_loop(lambda y: y.max() > 1, lambda y: y / 2, x)

    ten, fifty = (
        ipusim.jit(halve, static_argnums=1).report(Shaped((999, 999), "float32"), n)
        for n in (10, 50)
    )
    assert fifty.cycles == pytest.approx(5 * ten.cycles, rel=0.1)
    assert (fifty.verdict, fifty.notes) == ("fits", ())
    with pytest.raises(ipusim.Error, match="whole number"), ipusim.settings(trips=0):
        pass


def test_the_largest_decoder_gets_a_plan_for_latency():
    model, lines = SIZES["6.7B"], []
    arguments = model.params(), model.cache(1), TOKEN
    best = ipusim.plan_inference(
        model.decode, *arguments, target="bow-pod16", goal="latency", progress=lines.append, **HELD
    )[0]
    assert 128 / best.report.seconds > 4
    assert (
        ipusim.jit(model.decode, target="bow-pod16", options=best.options, **HELD).report(
            *arguments
        )
        == best.report
    )
    assert any("does not fit; weights" in line for line in lines)


def test_throughput_leaves_ipus_for_copies_where_latency_takes_them():
    model = SIZES["150M"]
    few, many = (
        ipusim.plan_inference(
            lambda w, x: jnp.tanh(x @ w[0]) @ w[1],
            [Shaped((8192, 8192), model.dtype)] * 2,
            Shaped((1, 4096, 8192), model.dtype),
            ipus=4,
            goal=goal,
            resident_argnums=0,
            progress=False,
        )[0]
        for goal in ("throughput", "latency")
    )
    assert few.ipus < many.ipus
    assert few.report.seconds > many.report.seconds
    with pytest.raises(ipusim.Error, match="Unknown goal"):
        ipusim.plan_inference(jnp.sin, TOKEN, goal="speed")


def test_a_plan_counts_the_ipus_of_the_models_own_mesh():
    mesh = jax.sharding.AbstractMesh((8,), ("a",), (jax.sharding.AxisType.Auto,))
    rows = jax.NamedSharding(mesh, jax.P("a"))
    given = jnp.dot, Shaped((4096, 64), "float32", sharding=rows), Shaped((64, 64), "float32")
    settings = {"target": "pod16", "trials": 4, "progress": False, "resident_argnums": 1}
    assert max(plan.ipus for plan in ipusim.plan_inference(*given, **settings)) <= 16
    with pytest.raises(ipusim.NoPlanError, match="mesh takes 8"):
        ipusim.plan_inference(*given, ipus=4, **settings)


def test_a_plan_keeps_a_batch_whole_if_its_samples_mix():
    x = Shaped((4096, 64), "float32")
    plans = ipusim.plan_inference(lambda x: x - x.mean(0), x, ipus=4, trials=4, progress=False)
    assert {(plan.options.replicas, plan.options.accumulation) for plan in plans} == {(1, 1)}


def test_a_resident_argument_must_exist():
    with pytest.raises(ipusim.Error, match="no such argument"):
        ipusim.jit(jnp.sin, resident_argnums=1)(1.0)


def test_a_plan_that_cannot_fit_says_how_many_ipus_would_do():
    weights, x = [Shaped((8192, 8192), "float32")] * 6, Shaped((4, 8192), "float32")

    def chain(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x

    with pytest.raises(ipusim.NoPlanError, match=r"[24] IPUs would do, with Options"):
        ipusim.plan_inference(chain, weights, x, target="c600", resident_argnums=0, progress=False)
