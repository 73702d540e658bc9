"""Host passes change the graph that runs, and not the values."""

import jax
import jax.numpy as jnp
import optax
import pytest

import ipusim
from benchmarks.models import Gpt
from benchmarks.models.layers import random_like
from tests.checks import assert_trees_close, normal


@pytest.mark.parametrize(
    ("bounds", "is_joined"),
    [([(0, 2), (5, 6), (2, 5)], True), ([(0, 3), (2, 6)], False), ([(0, 2), (3, 6)], False)],
)
def test_the_gradients_of_parts_are_joined_if_they_tile_the_whole(bounds, is_joined):
    gradient = jax.grad(lambda x: sum(jnp.sin(x[:, a:b] * b).sum() for a, b in bounds))
    compiled, x = ipusim.jit(gradient), normal(3, 6)
    kinds = {op.kind for op in compiled.inspect(x).runnable.ops()}
    assert ("concat" in kinds) == is_joined == ("pad" not in kinds)
    assert_trees_close(compiled(x), gradient(x))


def test_the_layers_of_different_stages_share_one_graph():
    model = Gpt(depth=8, width=8, heads=2, sequence=4, vocabulary=8)
    params, batch = random_like(model.params()), random_like(model.batch(4))
    cuts = {"stage_cuts": (0.25, 0.5, 0.75), "recompute": "pipeline"}
    options = ipusim.Options(ipus_per_replica=4, pipeline=True, accumulation=4, **cuts)
    trainer = ipusim.Trainer(model.loss, optax.sgd(1), options=options)
    prepared = trainer.inspect(params, batch)
    shared, apart = (
        {op.body for op in program.ops() if op.kind == "call"}
        for program in (prepared.runnable, prepared.for_host)
    )
    assert 0 < len(shared) < len(apart)
    state, _ = trainer.step(trainer.init(params), batch)
    slopes = jax.jit(jax.grad(model.loss))(params, batch)
    assert_trees_close(state.params, jax.tree.map(jnp.subtract, params, slopes), 1e-4)
