import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipusim
from ipusim.ir import Builder, Section
from tests.checks import assert_trees_close, normal
from tests.pods.models import (
    BATCH,
    PARAMS,
    assert_moves_are_explicit,
    assert_trains_like_optax,
    layer,
    loss_in,
    ops_of,
    plain_loss,
    predict,
    prepared,
    staged_loss,
    tangled_loss,
    trainer,
)


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def chain_loss(params, batch):
    for w in params:
        batch = jnp.tanh(batch @ w)
    return batch.mean()


def chain(widths, batch=64, optimizer=None, **options):
    params = [shaped(a, b) for a, b in itertools.pairwise(widths)]
    subject = ipusim.Trainer(chain_loss, optimizer or optax.sgd(0.1), options=options)
    return subject.inspect(params, shaped(batch, widths[0]))


def forward_ipus(program):
    products = ops_of(program, "matmul")
    return [op.settings.ipu for op in products if op.settings.section is Section.FORWARD]


def test_stage_n_runs_on_ipu_n_modulo_their_number():
    assert forward_ipus(prepared(ipus_per_replica=3, outline=False)) == [0, 1, 2, 0]


def test_stages_change_nothing_on_one_ipu():
    assert not ops_of(prepared(), "ipu_copy")


def test_only_activations_and_their_gradients_cross():
    program = prepared(optimizer="adam", ipus_per_replica=4, replicas=2, merge_collectives=True)
    crossing = [
        (op.attrs["source"], op.attrs["destination"], x.shape)
        for op in ops_of(program, "ipu_copy")
        for x in op.inputs
        if x.size > 1
    ]
    hops = [(0, 1), (1, 2), (2, 3), (3, 2), (2, 1), (1, 0)]
    assert crossing == [(*hop, (48, 4)) for hop in hops]
    assert_moves_are_explicit(program)


def test_copies_between_the_same_ipus_merge():
    def function(x):
        with ipusim.stage(0):
            a, b = jnp.sin(x), jnp.cos(x)
        with ipusim.stage(1):
            return a * b

    f = ipusim.jit(function, options=ipusim.Options(ipus_per_replica=2))
    (copy,) = ops_of(f.inspect(BATCH["x"]).program, "ipu_copy")
    assert len(copy.inputs) == 2
    assert_trees_close(f(BATCH["x"]), function(BATCH["x"]))


def test_a_tied_weight_crosses_once_a_step():
    program = assert_trains_like_optax(tangled_loss, ipus_per_replica=3, accumulation=2)
    (loop,) = ops_of(program, "loop")
    crossing = [x.shape for op in ops_of(program, "ipu_copy") for x in op.inputs]
    inside = [x.shape for op in loop.attrs["body"].ops if op.kind == "ipu_copy" for x in op.inputs]
    assert crossing.count((4, 4)) == 2  # the weight one way, and part of its gradient the other
    assert (4, 4) not in inside


def test_an_update_under_a_condition_stays_with_its_weights():
    program = assert_trains_like_optax(optimizer="guarded", ipus_per_replica=2)
    assert all(x.shape != (4, 4) for op in ops_of(program, "ipu_copy") for x in op.inputs)


@pytest.mark.parametrize("loss", [staged_loss, plain_loss])
def test_a_step_written_with_jax_grad(loss):
    def step(params, batch):
        return jax.tree.map(lambda w, g: w - 0.1 * g, params, jax.grad(loss)(params, batch))

    f = ipusim.jit(step, options=ipusim.Options(ipus_per_replica=4, verify_passes=True))
    assert_trees_close(f(PARAMS, BATCH), jax.jit(step)(PARAMS, BATCH))
    program = f.inspect(PARAMS, BATCH).program
    assert {op.settings.ipu for op in ops_of(program, "matmul")} == {0, 1, 2, 3}
    assert all(x.shape != (4, 4) for op in ops_of(program, "ipu_copy") for x in op.inputs)


def test_stages_inside_a_loop():
    def function(params, x):
        return jax.lax.scan(lambda h, _: (predict(params, h), h.sum()), x, length=3)

    f = ipusim.jit(function, options=ipusim.Options(ipus_per_replica=2, verify_passes=True))
    assert_trees_close(f(PARAMS, BATCH["x"]), function(PARAMS, BATCH["x"]))
    program = f.inspect(PARAMS, BATCH["x"]).program
    assert len(ops_of(program, "ipu_copy")) == 4  # three onwards, and the carried value back
    assert_moves_are_explicit(program)


def test_equal_layers_are_shared_out_equally():
    program = chain([256] * 9, ipus_per_replica=4, outline=False).program
    assert forward_ipus(program) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_wide_layers_get_more_ipus():
    program = chain([2048, 2048, *[256] * 7], ipus_per_replica=2, outline=False).program
    assert forward_ipus(program) == [0, *[1] * 7]


def test_a_table_that_is_cheap_but_large_counts_too():
    def loss(params, tokens):
        return chain_loss(params["layers"], params["table"][tokens])

    params = {"table": shaped(50_000, 256), "layers": [shaped(256, 256)] * 8}
    subject = ipusim.Trainer(
        loss, optax.sgd(0.1), options={"ipus_per_replica": 2, "outline": False}
    )
    ipus = forward_ipus(subject.inspect(params, shaped(512, dtype="int32")).program)
    assert ipus.count(0) < 3


def test_cuts_are_fractions_of_the_cycles():
    program = chain([256] * 9, ipus_per_replica=2, stage_cuts=(0.25, 0.875), outline=False).program
    assert forward_ipus(program) == [0, 0, 1, 1, 1, 1, 1, 0]


def test_four_ipus_hold_a_quarter_each():
    one, four = (chain([1024] * 9, ipus_per_replica=n).report for n in (1, 4))
    assert len(four.ipus) == 4 and four.link_bytes == 6 * 64 * 1024 * 4
    weights = [sum(u.total for u in i.memory if u.category == "weights") for i in four.ipus]
    assert weights == [2 * 1024 * 1024 * 4] * 4
    assert four.peak_tile_bytes < one.peak_tile_bytes


def test_the_updates_of_different_ipus_overlap():
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))

    def update_cycles(ipus):
        options = {"accumulation": 2, "ipus_per_replica": ipus}
        report = chain([1024] * 9, optimizer=optimizer, **options).report
        loop = next(step for step in report.steps if step.kind.startswith("loop"))
        return max(step.start + step.cycles for step in report.steps) - loop.start - loop.cycles

    assert update_cycles(4) < 0.35 * update_cycles(1)


def test_idle_ipus_are_pointed_out():
    with pytest.warns(ipusim.IpusimWarning, match="Only 2 of the 4 IPUs"):
        subject = trainer(loss_in(0, 0, 1, 1), ipus_per_replica=4)
        subject.step(subject.init(PARAMS), BATCH)


def test_a_loop_that_outweighs_the_other_stages_is_pointed_out():
    def loss(w, x):
        return (jax.lax.fori_loop(0, 8, lambda _, x: jnp.tanh(x @ w), x) ** 2).mean()

    report = trainer(loss, ipus_per_replica=2).report(shaped(64, 64), shaped(16, 64))
    assert any("stages are uneven" in note for note in report.notes)


def scaled_outside(params, batch):
    hidden = predict(params, batch["x"]) * params[0]["b"]
    return hidden.mean()


def mixed_between(params, batch):
    with ipusim.stage(0):
        x = layer(params[0], batch["x"])
    x = x @ (x.T @ x)
    with ipusim.stage(1):
        return layer(params[1], x).mean()


@pytest.mark.parametrize(
    "loss", [loss_in(0, None, 1, 1), loss_in(0, 1, 1, None), scaled_outside, mixed_between]
)
def test_a_layer_without_a_stage_is_refused(loss):
    with pytest.raises(ipusim.Error, match=r"(?s)Only some ops are placed.*\.py:\d+.*stage\(n\)"):
        prepared(loss, ipus_per_replica=2)


def test_a_loss_with_a_product_needs_no_stage():
    def contrastive(params, batch):
        out = predict(params, batch["x"].astype("float16").astype("float32"))
        return jax.nn.logsumexp(out @ out.T)

    assert forward_ipus(prepared(contrastive, ipus_per_replica=4, outline=False))[-1] == 3


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (loss_in(0, 0, 2, 2), {"ipus_per_replica": 3}, r"Stage 1 is missing.*models\.py"),
        (loss_in(1, 1, 2, 2), {"ipus_per_replica": 2}, "Stage 0 is missing"),
        (staged_loss, {"ipus_per_replica": 2, "stage_cuts": (0.5,)}, "one or the other"),
        (staged_loss, {"ipus_per_replica": 4, "replicas": 2, "target": "pod4"}, "needs 8"),
    ],
)
def test_bad_placement(loss, options, message):
    with pytest.raises(ipusim.Error, match=message):
        prepared(loss, **options)


def test_an_ipu_that_the_replica_lacks():
    b = Builder()
    with b.settings(ipu=2):
        b.output(b.op("neg", b.stream("x", (2,))))
    with pytest.raises(ipusim.Error, match=r"IPU 2, but a replica has 2\. Set ipus_per_replica=3"):
        ipusim.compile(b, options=ipusim.Options(ipus_per_replica=2))


def test_copies_written_by_hand_are_kept_and_differentiated():
    b = Builder()
    x = b.stream("x", (3,))
    with b.settings(ipu=0):
        moved = b.op("ipu_copy", b.op("sin", x), source=0, destination=1)
    with b.settings(ipu=1):
        loss = b.reduce(b.op("exp", moved))
    b.output(b.gradients(loss, [x])[0], "dx")
    executable = ipusim.compile(b, options=ipusim.Options(ipus_per_replica=2))
    value = normal(3)
    expected = np.exp(np.sin(value)) * np.cos(value)
    np.testing.assert_allclose(executable.run({"x": value})["dx"], expected, rtol=1e-5)
    copies = ops_of(executable.inspect().program, "ipu_copy")
    assert [op.attrs["destination"] for op in copies] == [1, 0]
