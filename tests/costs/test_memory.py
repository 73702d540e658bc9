"""Memory that is not there, and memory that would be missed."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shaped

import ipusim
from ipusim.lowering.tiles.walk.allocator import Buffer, top_address
from ipusim.optimizers import SGD

GC200 = ipusim.target("gc200")
PIPELINE = {"ipus_per_replica": 2, "pipeline": True, "accumulation": 8}


def data_bytes(report):
    return report.total_bytes - report.code_bytes


def test_outlining_doubles_no_accumulator():
    def loss(weights, x):
        for number, w in enumerate(weights):
            with ipusim.stage(number // 8):
                x = jnp.tanh(x @ w)
        return x.astype("float32").mean()

    arguments = [Shaped((2048, 2048), "float16")] * 16, Shaped((64, 2048), "float16")
    outlined, plain = (
        ipusim.Trainer(loss, SGD(0.1), options=ipusim.Options(outline=each, **PIPELINE))
        for each in (True, False)
    )
    assert data_bytes(outlined.report(*arguments)) < 1.05 * data_bytes(plain.report(*arguments))


def tied_loss(params, tokens):
    with ipusim.stage(0):
        x = params["table"][tokens]
    with ipusim.stage(1):
        x = jnp.tanh(x @ params["w"])
    with ipusim.stage(2), ipusim.settings(serialize_matmul=("output_channels", 4)):
        return jnp.square(x @ params["table"].T).astype("float32").mean()


def test_a_tied_serialised_embedding_is_held_three_times():
    table = Shaped((51200, 1024), "float16")
    options = ipusim.Options(accumulator_dtype="float16", **PIPELINE)
    params = {"table": table, "w": Shaped((1024, 1024), "float16")}
    report = ipusim.Trainer(tied_loss, SGD(0.1), options=options).report(
        params, Shaped((512,), "int32")
    )
    whole = [x for x in report.ipus[0].live_tensors if x.bytes >= 2 * table.size]
    assert len(whole) <= 3  # itself, its accumulator, and one micro-batch's gradient


@pytest.mark.parametrize("folds", [False, True])
def test_stages_that_share_an_accumulator_train_as_jax_does(folds, monkeypatch):
    monkeypatch.setattr(
        "ipusim.lowering.xla.host_passes.rolling.LEAST_SAVED_OPS", 0 if folds else 10**6
    )
    generator = np.random.default_rng(0)
    params = {"table": generator.normal(size=(16, 8)), "w": generator.normal(size=(8, 8))}
    params, tokens = jax.tree.map(np.float32, params), generator.integers(0, 16, 24)
    trainer = ipusim.Trainer(tied_loss, SGD(0.1), options=ipusim.Options(**PIPELINE))
    state, _ = trainer.step(trainer.init(params), tokens)
    for name, gradient in jax.grad(tied_loss)(params, tokens).items():
        np.testing.assert_allclose(state.params[name], params[name] - 0.1 * gradient, atol=1e-5)
    prepared = trainer.inspect(params, tokens)
    (loop,) = (op for op in prepared.program.ops() if op.kind == "loop" and op.steady)
    assert [x.shape for x in loop.outputs].count((16, 8)) == 1
    assert any(op.kind == "if" for op in prepared.runnable.ops()) == folds


def test_a_scan_keeps_what_its_checkpoint_policy_says():
    def report(wrap):
        def loss(weights, x):
            layer = wrap(lambda x, w: (jnp.sin(jnp.sin(x @ w) @ w.T), None))
            return jax.lax.scan(layer, x, weights)[0].sum()

        arguments = Shaped((16, 128, 1024), "float32"), Shaped((2048, 128), "float32")
        return ipusim.Trainer(loss, SGD(0.1)).report(*arguments)

    dots = jax.checkpoint_policies.dots_saveable
    wraps = jax.checkpoint, lambda f: jax.checkpoint(f, policy=dots), lambda f: f
    for leaner, faster in itertools.pairwise(map(report, wraps)):
        assert data_bytes(leaner) < 0.8 * data_bytes(faster)
        assert leaner.cycles > faster.cycles


def test_a_hole_that_nothing_fits_is_lost():
    # No order of addresses packs these into the 40 bytes that are ever live together.
    lives = [(24, 0, 0), (16, 0, 2), (8, 1, 3), (16, 1, 1), (8, 2, 4), (24, 3, 3), (32, 4, 4)]
    assert top_address([Buffer(*each) for each in lives], 0, GC200) > 40


@pytest.mark.parametrize("seed", range(10))
def test_addresses_take_at_least_what_is_live_and_at_most_everything(seed):
    generator = np.random.default_rng(seed)
    lives = np.sort(generator.integers(0, 20, (30, 2)))
    buffers = [Buffer(8 * int(generator.integers(1, 99)), *map(int, life)) for life in lives]
    live = max(sum(b.nbytes for b in buffers if b.first <= now <= b.last) for now in range(20))
    assert live <= top_address(buffers, 64, GC200) - 64 <= sum(b.nbytes for b in buffers)


def test_partials_have_to_fit_in_interleaved_memory():
    partials = Buffer(GC200.bytes_per_tile * 3 // 4, 0, 0, is_interleaved=True)
    assert top_address([partials], 0, GC200) > GC200.bytes_per_tile
    assert top_address([partials._replace(is_interleaved=False)], 0, GC200) == partials.nbytes


def test_code_has_to_fit_below_interleaved_memory():
    x, cramped = Shaped((64, 64), "float32"), dataclasses.replace(GC200, interleaved_share=0.999)
    roomy, report = (ipusim.jit(lambda x: x @ x, target=t).report(x) for t in (GC200, cramped))
    assert roomy.fits
    assert not report.fits
    assert any("can run code only from" in note for note in report.notes)
