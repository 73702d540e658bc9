import jax
import jax.numpy as jnp
import optax
import pytest

import ipusim
from tests.checks import assert_trees_close
from tests.training.models import BATCH, PARAMS, train, train_with_optax, trainer

OPTIMIZERS = {
    "clipped_lamb": optax.chain(optax.clip_by_global_norm(0.3), optax.lamb(0.05, weight_decay=0.1)),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "popart_lamb": ipusim.optimizers.LAMB(0.05, clip=0.3, loss_scaling="auto"),
}


def kinds(trainer):
    return [op.kind for op in trainer.inspect(PARAMS, BATCH).program.ops()]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("clipped_lamb", {"replicas": 4}),
        ("clipped_lamb", {"replicas": 8, "accumulation": 2, "merge_collectives": True}),
        ("adafactor", {"replicas": 2}),
        ("clipped_lamb", {"replicas": 2, "accumulation": 2, "shard_accumulators": True}),
        ("popart_lamb", {"replicas": 4, "merge_updates": "all"}),
    ],
    ids=str,
)
def test_values_with_sizes_that_do_not_divide(name, options):
    sharded = trainer(OPTIMIZERS[name], shard_optimizer_state=True, **options)
    assert "reduce_scatter" in kinds(sharded)
    assert_trees_close(train(sharded), train_with_optax(OPTIMIZERS[name]))


def test_only_the_weights_are_gathered_and_the_peak_falls():
    assert (
        kinds(trainer(optax.adam(0.1), replicas=4, shard_optimizer_state=True)).count("all_gather")
        == 3
    )
    shapes = jax.ShapeDtypeStruct((2048, 2048), "float32"), jnp.ones((8, 2048))
    whole, sharded = (
        trainer(
            optax.adam(0.1), lambda w, x: (x @ w).mean(), replicas=8, shard_optimizer_state=on
        ).report(*shapes)
        for on in (False, True)
    )
    assert sharded.peak_tile_bytes < 0.8 * whole.peak_tile_bytes


def test_merged_collectives():
    merged = trainer(replicas=2, merge_collectives=True)
    assert (kinds(trainer(replicas=2)).count("all_reduce"), kinds(merged).count("all_reduce")) == (
        3,
        1,
    )
    assert_trees_close(train(merged), train_with_optax(optax.sgd(0.1)))


def test_the_user_is_told_when_no_collective_is_of_a_kind_to_merge():
    idle = trainer(replicas=2, merged_collectives=("all_gather",))
    assert "all_gather" not in kinds(idle)
    with pytest.warns(ipusim.IpusimWarning, match="merged_collectives .* has no all_gather"):
        train(idle, 1)


def test_the_user_is_told_when_there_is_nothing_to_shard():
    with pytest.warns(ipusim.IpusimWarning, match="no effect with one replica"):
        train(trainer(shard_optimizer_state=True), 1)
