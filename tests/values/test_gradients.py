"""Unread results, effects and nesting, under the IR's own autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import io_callback

import ipusim
from ipusim.ir.transforms.training import activity
from tests.checks import assert_trees_close
from tests.memory.networks import trained
from tests.values import drawn


@pytest.mark.parametrize("name", drawn.SINGULAR)
def test_a_result_that_the_loss_never_reads_sends_no_cotangent(name):
    program = drawn.Drawn(0, ("dense", name), "float32", 2, True)
    expected = jax.jit(jax.value_and_grad(program.loss))(*program.arguments())
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(expected))
    assert_trees_close(trained(program.loss, *program.arguments())[0], expected, 1e-4)


def summed(term, w, xs):
    return lax.scan(lambda total, x: (total + term(w, x), None), 0.0, xs)[0]


@pytest.mark.filterwarnings("ignore::ipusim.IpusimWarning")
@pytest.mark.parametrize("recompute", ["none", "all"])
@pytest.mark.parametrize(
    "around",
    [
        summed,
        lambda term, w, xs: summed(lambda w, x: summed(term, w, x[None]), w, xs),
        lambda term, w, xs: summed(lambda w, x: lax.cond(x < 9, term, jnp.add, w, x), w, xs),
        lambda term, w, xs: sum(lax.cond(x < 9, term, jnp.add, w, x) for x in xs),
    ],
    ids=["loop", "two_loops", "branch_in_a_loop", "branches"],
)
def test_an_effect_happens_once(around, recompute):
    calls = []

    def count(_):
        calls.append(1)
        return np.float32(len(calls))

    def term(w, x):
        return w * io_callback(count, jax.ShapeDtypeStruct((), "float32"), x)

    found, _ = trained(lambda w, xs: around(term, w, xs), 1.0, jnp.arange(3.0), recompute=recompute)
    assert (*found, len(calls)) == (6, 6, 3)


def test_the_work_of_differentiating_nested_loops_is_polynomial(monkeypatch):
    flows, reads = activity._graph_flows, []
    monkeypatch.setattr(activity, "_graph_flows", lambda graph: reads.append(1) or flows(graph))

    def nested(depth, x):
        if not depth:
            return jnp.sin(x)
        return lax.scan(lambda h, _: (nested(depth - 1, h), None), x, length=2)[0]

    def work(depth):
        reads.clear()
        ipusim.Trainer(lambda w, x: nested(depth, w * x).mean(), optax.sgd(0.1)).ir(1.0, np.ones(4))
        return len(reads)

    assert 0 < work(12) < 10 * work(6)
