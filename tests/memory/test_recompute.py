import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipusim
from ipusim.ir.views import is_view
from tests.checks import assert_trees_close, normal
from tests.ir.liveness import peak_live_bytes
from tests.memory.networks import jitted, network, ops_of, options, trained, trainer

DEEP = ["layer_norm", "residual", "dropout"] * 4


def repeated(program):
    return [op for op in ops_of(program, recomputed=True) if not is_view(op)]


def prepared(loss, params, batch, **fields):
    return trainer(loss, outline=False, **fields).inspect(params, batch).program


@pytest.mark.parametrize(
    ("policy", "run"), [("auto", trained), ("norm_only", jitted), ("all", jitted)]
)
def test_a_policy_keeps_values_and_dropout_masks(policy, run):
    loss, params, batch = network(DEEP[:6])
    actual, program = run(loss, params, batch, recompute=policy)
    assert_trees_close(actual, jax.jit(jax.value_and_grad(loss))(params, batch), 1e-4)
    assert repeated(program)


def test_what_each_policy_repeats_and_saves():
    arguments = network(["dense", *DEEP])
    programs = {p: prepared(*arguments, recompute=p) for p in ("none", "norm_only", "auto", "all")}
    counts = [len(repeated(program)) for program in programs.values()]
    assert 0 == counts[0] < counts[1] < counts[2] < counts[3]
    peaks = {policy: peak_live_bytes(program.main) for policy, program in programs.items()}
    assert max(peaks["auto"], peaks["all"]) < peaks["norm_only"] < peaks["none"]
    norms = repeated(programs["norm_only"])
    assert {op.origin.module for op in norms} == {f"layer_{n}" for n in (1, 4, 7, 10)}


def test_the_pipeline_policy_keeps_what_enters_a_stage_and_spares_the_last():
    def loss(w, x):
        for number in range(3):
            with ipusim.stage(number):
                x = jnp.sin(jnp.sin(x @ w[number]) @ w[number])
        return x.sum()

    t = trainer(loss, recompute="pipeline")
    program = t.inspect([normal(3, 3)] * 3, normal(2, 3)).program
    again = [op.settings.stage for op in repeated(program) if op.kind == "matmul"]
    assert sorted(again) == [0, 0, 1, 1]


def marked(w, x, scope):
    with scope:
        hidden = jnp.sin(x @ w).T
    return jnp.cos(w @ hidden).sum()


@pytest.mark.parametrize("run", [trained, jitted])
def test_marked_ops_are_repeated_and_no_others(run):
    w, x = normal(3, 3), normal(2, 3)

    def loss(w, x):
        return marked(w, x, ipusim.settings(recompute=True))

    actual, program = run(loss, w, x)
    assert_trees_close(actual, jax.value_and_grad(loss)(w, x))
    assert [op.kind for op in repeated(program) if op.kind != "cos"] == ["matmul", "sin"]


def test_ops_marked_to_keep_are_the_checkpoints_of_a_policy():
    def loss(w, x):
        return marked(w, x, ipusim.settings(recompute=False))

    program = prepared(loss, normal(3, 3), normal(2, 3), recompute="all")
    assert [op.kind for op in repeated(program)] == ["matmul"]


def test_jax_checkpoint_works_alone_and_with_a_policy():
    arguments = network(["checkpoint"] * 3)
    alone = [op.title for op in repeated(prepared(*arguments))]
    assert sorted(alone) == ["matmul"] * 6 + ["tanh"] * 3  # each region's result is kept
    assert len(repeated(prepared(*arguments, recompute="auto"))) >= len(alone)


def test_a_scan_that_jax_differentiated_stacks_less():
    loss, params, batch = network(["scanned_layers"])

    def stacked(program):
        loop = ops_of(program, "loop", section="forward")[-1]
        return sum(y.nbytes for y in loop.outputs[loop.attrs["carried"] :])

    actual, program = jitted(loss, params, batch, recompute="auto")
    assert_trees_close(actual, jax.jit(jax.value_and_grad(loss))(params, batch))
    plain = ipusim.jit(jax.grad(loss)).inspect(params, batch).program
    assert stacked(program) == 3 * batch["x"].nbytes < stacked(plain)


def test_running_statistics_and_effects_happen_once():
    seen = []

    def loss(w, x, state):
        for _ in range(3):
            x = jnp.sin(x @ w)
            jax.debug.callback(seen.append, x[0, 0])
            state = 0.5 * state + x.mean()
        return x.sum(), state

    w, x = normal(3, 3), normal(2, 3)
    t = ipusim.Trainer(loss, optax.sgd(0.1), options=options(recompute="all"))
    state, _ = t.step(t.init(w, np.float32(1)), x)
    jax.block_until_ready(state), jax.effects_barrier()
    assert len(seen) == 3
    assert repeated(t.inspect(state, x).program)
    assert_trees_close(state.model_state, loss(w, x, np.float32(1))[1])


def test_marks_by_hand_do_not_mix_with_a_policy():
    def loss(w, x):
        return marked(w, x, ipusim.settings(recompute=True))

    with pytest.raises(ipusim.Error, match=r"matmul at .*test_recompute.py.* by hand"):
        prepared(loss, normal(3, 3), normal(2, 3), recompute="auto")
    with pytest.raises(ipusim.Error, match="True or False"), ipusim.settings(recompute="auto"):
        pass
    with pytest.raises(ipusim.Error, match="Did you mean"), ipusim.settings(recomput=True):
        pass


def test_a_policy_without_a_backward_pass_says_so():
    with pytest.warns(ipusim.IpusimWarning, match="no backward pass"):
        ipusim.jit(jnp.sin, options=options(recompute="auto"))(1.0)
