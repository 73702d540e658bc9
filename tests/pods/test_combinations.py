"""Every option alone, and random mixtures of them, against plain Optax on the global batch."""

import os
import random

import jax
import jax.numpy as jnp
import pytest

import ipusim
from tests.pods.models import (
    OPTIMIZERS,
    assert_trains_like_optax,
    layer,
    plain_loss,
    staged_loss,
    tangled_loss,
)

pytestmark = pytest.mark.filterwarnings("ignore::ipusim.IpusimWarning")
SCALE = int(os.environ.get("IPUSIM_FUZZ_SCALE", 1))
OFFLOADABLE = ("weights", "optimizer_state", "accumulators", "activations")


def structured_loss(params, batch):
    """Stages that hold a loop, a checkpoint, a branch and a custom derivative."""
    with ipusim.stage(0):
        x, _ = jax.lax.scan(lambda h, _: (layer(params[0], h), None), batch["x"], length=2)
    with ipusim.stage(1):
        x = jax.checkpoint(lambda h: layer(params[1], jnp.sin(h)))(x)
    x = jax.nn.relu(x) + x
    with ipusim.stage(2):
        x = jax.lax.cond(params[2]["b"][0] > 0, layer, lambda w, h: -layer(w, h), params[2], x)
        x = layer(params[3], x)
    return ((x - batch["y"]) ** 2).mean()


ALONE = [
    {"ipus_per_replica": 4},
    {"ipus_per_replica": 2, "loss": plain_loss},
    {"ipus_per_replica": 2, "loss": plain_loss, "stage_cuts": (0.2, 0.5, 0.8)},
    {"ipus_per_replica": 4, "pipeline": True, "accumulation": 8},
    {"offload": ("weights",)},
    {"offload": ("optimizer_state",), "optimizer": "adam"},
    {"offload": ("accumulators",), "accumulation": 2},
    {"offload": ("activations",)},
    {"offload": ("weights",), "merge_exchanges": False},
    {"execution_phases": 4},
    {"io_tiles": 32, "accumulation": 2},
    {"io_tiles": 32, "accumulation": 4, "overlap_io": "inner_loop"},
]


@pytest.mark.parametrize("options", ALONE, ids=lambda options: "-".join(options))
def test_an_option_alone(options):
    assert_trains_like_optax(**options)


def random_options(seed):
    rng = random.Random(seed)
    loss = rng.choice([staged_loss, plain_loss, tangled_loss, structured_loss])
    ipus = rng.choice([1, 2, 2, 3, 4])
    mode = rng.choice(["pipeline", "pipeline", "plain", "phases"])
    # Three replicas share a device, and two have one each.
    options = {"replicas": rng.choice([1, 1, 2, 3]), "accumulation": rng.choice([1, 2, 4])}
    if mode == "pipeline":
        ipus = max(ipus, 2)
        options.update(pipeline=True, accumulation=rng.choice([4, 8]))
    elif mode == "phases":
        options["execution_phases"] = 4
    options.update(loss=loss, ipus_per_replica=ipus, optimizer=rng.choice(sorted(OPTIMIZERS)))
    extras = {
        "offload": tuple(rng.sample(OFFLOADABLE, rng.randint(1, 4))),
        "recompute": rng.choice(["auto", "pipeline", "all"]),
        "batch_serialization": 2,
        "batch_serialization_context": "forward",
        "shard_method": rng.choice(["static", "dynamic"]),
        "matmul_serialization": (rng.choice(["output_channels", "reducing_dim"]), 2),
        "shard_optimizer_state": options["replicas"] > 1,
        "merge_collectives": True,
        "merge_updates": "all",
        "merge_exchanges": False,
        "outline": False,
        "patterns": rng.choice(["none", "all"]),
    }
    options.update((name, value) for name, value in extras.items() if rng.random() < 0.35)
    if rng.random() < 0.35:
        options.update(io_tiles=32, overlap_io=rng.choice(["just_in_time", "inner_loop"]))
    return options


@pytest.mark.parametrize("seed", range(3 * SCALE))
def test_fuzz_mixtures(seed):
    assert_trains_like_optax(**random_options(seed))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1000 + 60 * SCALE))
def test_fuzz_many_mixtures(seed):
    assert_trains_like_optax(**random_options(seed))
