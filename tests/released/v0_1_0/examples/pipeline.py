"""Trains a small language model as a pipeline over four IPUs, and predicts what that gains."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ipusim

VOCABULARY, WIDTH, SEQUENCE, MICRO_BATCHES = 16, 32, 8, 16


def weight_shapes(vocabulary, width):
    block = {"up": (width, 4 * width), "down": (4 * width, width)}
    return {"embedding": (vocabulary, width), "blocks": [block] * 4}


def loss_fn(params, tokens):
    with ipusim.stage(0):
        x = params["embedding"][tokens[:, :-1]]
    for stage, block in enumerate(params["blocks"]):
        with ipusim.stage(stage):
            x = x + jax.nn.relu(x @ block["up"]) @ block["down"]
    # Stage 4 is on IPU 0 again, where the embedding is, so the tied weight is never copied.
    with ipusim.stage(4):
        logits = x @ params["embedding"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def trainer_for(**options):
    chosen = ipusim.Options(ipus_per_replica=4, accumulation=MICRO_BATCHES, **options)
    return ipusim.Trainer(loss_fn, optax.adam(0.003), target="pod4", options=chosen)


def for_each_weight(make, *sizes):
    return jax.tree.map(make, weight_shapes(*sizes), is_leaf=lambda x: isinstance(x, tuple))


def train(steps=30):
    """The language counts upwards, so each token follows from the one before."""
    rng = np.random.default_rng(0)
    params = for_each_weight(
        lambda shape: jnp.float32(rng.normal(0, 0.1, shape)), VOCABULARY, WIDTH
    )
    trainer = trainer_for(pipeline=True)
    state = trainer.init(params)
    for step in range(steps):
        starts = rng.integers(0, VOCABULARY, (2 * MICRO_BATCHES, 1))
        state, loss = trainer.step(state, jnp.int32((starts + np.arange(SEQUENCE)) % VOCABULARY))
        if step % 10 == 0:
            print(f"step {step:2}  loss {loss:.3f}")
    return float(loss)


def predict_at_full_size():
    params = for_each_weight(lambda shape: jax.ShapeDtypeStruct(shape, "float32"), 1024, 1024)
    tokens = jax.ShapeDtypeStruct((4 * MICRO_BATCHES, 129), "int32")
    for name, options in {
        "one stage at a time": {},
        "pipelined": {"pipeline": True},
        "pipelined, recomputed": {"pipeline": True, "recompute": "pipeline"},
    }.items():
        report = trainer_for(**options).report(params, tokens)
        print(
            f"{name:<22} predicted {report.samples_per_second:6,.0f} samples/s, "
            f"{report.peak_tile_bytes // 1024} KiB on the fullest tile"
        )


if __name__ == "__main__":
    print(f"final loss {train():.3f}")
    predict_at_full_size()
