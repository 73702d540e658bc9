"""Training steps under `ipusim.Trainer`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import ipusim
from ipusim.optimizers import SGD, Adam, AutomaticLossScaling, FixedLossScaling
from tests.golden.case import Result, indices, wave
from tests.golden.programs.via_jit import layers, weights

PLAIN = optax.sgd(0.1)
MOMENTUM = optax.sgd(0.1, momentum=0.9)
BATCH = wave(16, 8)


def trained(loss_fn, optimizer, params, batch=BATCH, **options):
    """Two steps, so that the second reads the state that the first has left."""
    trainer = ipusim.Trainer(loss_fn, optimizer, options=ipusim.Options(**options))
    state, first = trainer.step(trainer.init(params), batch)
    state, second = trainer.step(state, batch)
    values = {"losses": np.array([first, second]), "params": trainer.params(state)}
    if state.loss_scale is not None:
        values["loss_scale"] = state.loss_scale
    prepared = trainer.inspect(params, batch)
    return Result(prepared.report, prepared.text(), values)


def loss(params, x):
    return jnp.square(layers(params, x)).mean()


def staged_loss(params, x):
    for stage, w in enumerate(params):
        with ipusim.stage(stage):
            x = jnp.sin(x @ w)
    return jnp.square(x).mean()


def half_loss(params, x):
    return jnp.square((x @ params).astype(jnp.float32)).mean()


def trainer_adam():
    return trained(loss, optax.adam(0.01), weights(1))


def trainer_loops_and_replicas():
    return trained(loss, MOMENTUM, weights(1), accumulation=2, device_iterations=2, replicas=2)


def trainer_state_aux_and_anchors():
    def loss_fn(params, batch, state):
        hidden = ipusim.name(jnp.tanh(batch["x"] @ params["frozen"] @ params["w"]), "hidden")
        error = (hidden.sum(1) * batch["mask"]).sum() / batch["mask"].sum()
        return error, {"mean": 0.5 * state["mean"] + hidden.mean()}, hidden.max()

    trainer = ipusim.Trainer(
        loss_fn,
        PLAIN,
        options=ipusim.Options(accumulation=2),
        has_aux=True,
        frozen=["frozen"],
        micro_batch_weight=lambda batch: batch["mask"].sum(),
    )
    params = dict(zip(["frozen", "w"], weights(2, 4), strict=True))
    batch, model_state = {"x": wave(4, 4), "mask": np.float32([1, 0, 1, 1])}, {"mean": 1.0}
    anchors = {"hidden": "all", ipusim.gradient_of("w"): "sum"}
    step = trainer.run(trainer.init(params, model_state), batch, anchors)
    values = {
        "loss": step.loss,
        "aux": step.aux,
        "anchors": step.anchors,
        "params": step.state.params,
        "model_state": step.state.model_state,
        "evaluated": trainer.evaluate(step.state, batch),
    }
    prepared = trainer.inspect(params, batch, model_state)
    return Result(prepared.report, prepared.text(), values)


def trainer_dropout_on_synthetic_data():
    # The values would be those of jax.random.
    def loss_fn(params, x, key):
        return loss(params, x * jax.random.bernoulli(key, 0.9, x.shape))

    options = ipusim.Options(accumulation=2, synthetic_data="normal", seed=3)
    prepared = ipusim.Trainer(loss_fn, PLAIN, options=options).inspect(weights(1), BATCH)
    return Result(prepared.report, prepared.text())


def trainer_scan_and_cond():
    def loss_fn(stack, x):
        x, _ = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)
        return lax.cond(x.max() > 0, jnp.square, jnp.sin, x).mean()

    return trained(loss_fn, PLAIN, np.stack(weights(3)))


def trainer_recompute_auto():
    return trained(loss, PLAIN, weights(4), wave(64, 8), recompute="auto")


def trainer_recompute_norm_only():
    def loss_fn(params, x):
        x = x @ params[0]
        x = x - x.mean(-1, keepdims=True)
        x = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5)
        return loss(params[1:], x)

    return trained(loss_fn, PLAIN, weights(2), recompute="norm_only")


def trainer_recompute_marked():
    def loss_fn(params, x):
        x = jax.checkpoint(layers)(params[:1], x) @ params[1]
        with ipusim.settings(recompute=True):
            x = jnp.sin(2 * x)
        return jnp.square(x).mean()

    return trained(loss_fn, PLAIN, weights(2))


def trainer_recompute_all():
    def loss_fn(params, x):
        with ipusim.settings(recompute=False):
            x = jnp.tanh(x) @ params[0]
        return loss(params[1:], jnp.sin(x))

    return trained(loss_fn, PLAIN, weights(2), recompute="all")


def trainer_batch_serialization():
    return trained(loss, PLAIN, weights(2), batch_serialization=4)


def trainer_batch_serialization_before_autodiff():
    options = {"batch_serialization_context": "forward", "shard_method": "static"}
    return trained(loss, PLAIN, weights(1), batch_serialization=2, **options)


def trainer_matmul_serialization():
    return trained(loss, PLAIN, weights(1), matmul_serialization=("output_channels", 2))


def trainer_automatic_placement():
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), PLAIN)
    return trained(loss, optimizer, weights(2), ipus_per_replica=2)


def trainer_pipeline():
    options = {"ipus_per_replica": 3, "pipeline": True, "accumulation": 8}
    return trained(staged_loss, PLAIN, weights(3), **options)


def trainer_pipeline_tied_and_recomputed():
    def loss_fn(params, ids):
        with ipusim.stage(0):
            x = jnp.tanh(params["table"][ids])
        with ipusim.stage(1):
            return jnp.square(x @ params["table"].T).mean()

    options = {"ipus_per_replica": 2, "pipeline": True, "accumulation": 4, "recompute": "pipeline"}
    return trained(loss_fn, PLAIN, {"table": wave(12, 8)}, indices(16, below=12), **options)


def trainer_pipeline_replicated_with_offloaded_stashes():
    options = {"ipus_per_replica": 2, "pipeline": True, "accumulation": 4, "replicas": 2}
    return trained(staged_loss, PLAIN, weights(2), offload=("activations",), **options)


def trainer_phases():
    return trained(staged_loss, MOMENTUM, weights(2), execution_phases=2, accumulation=2)


def trainer_offload_without_merged_exchanges():
    offload = ("weights", "optimizer_state", "accumulators")
    options = {"offload": offload, "merge_exchanges": False, "accumulation": 2}
    return trained(loss, MOMENTUM, weights(1), **options)


def trainer_io_tiles_inner_loop():
    return trained(loss, PLAIN, weights(1), accumulation=4, io_tiles=32, overlap_io="inner_loop")


def trainer_io_tiles_all_loops():
    options = {"accumulation": 4, "device_iterations": 2, "overlap_io": "all_loops"}
    return trained(loss, PLAIN, weights(1), io_tiles=32, **options)


def trainer_sharded_state_and_merged_collectives():
    options = {"replicas": 4, "shard_optimizer_state": True, "merge_collectives": True}
    return trained(loss, MOMENTUM, weights(2), **options)


def trainer_merged_updates():
    return trained(loss, Adam(0.01, clip=0.1), weights(2), merge_updates="all")


def trainer_fixed_loss_scaling():
    optimizer = SGD(0.1, momentum=0.9, loss_scaling=FixedLossScaling(128))
    half = wave(8, 4, dtype=np.float16), BATCH.astype(np.float16)
    return trained(half_loss, optimizer, *half, accumulation=2, numerics="ipu")


def trainer_automatic_loss_scaling():
    optimizer = SGD(0.1, loss_scaling=AutomaticLossScaling(1024, period=1))
    return trained(half_loss, optimizer, wave(8, 4, dtype=np.float16), BATCH.astype(np.float16))


def trainer_stochastic_rounding():
    # The values would be those of the random bits.
    options = ipusim.Options(numerics="ipu", stochastic_rounding=True, accumulation=2)
    half = wave(8, 4, dtype=np.float16), BATCH.astype(np.float16)
    prepared = ipusim.Trainer(half_loss, PLAIN, options=options).inspect(*half)
    return Result(prepared.report, prepared.text())


PROGRAMS = [
    trainer_adam,
    trainer_loops_and_replicas,
    trainer_state_aux_and_anchors,
    trainer_dropout_on_synthetic_data,
    trainer_scan_and_cond,
    trainer_recompute_auto,
    trainer_recompute_norm_only,
    trainer_recompute_marked,
    trainer_recompute_all,
    trainer_batch_serialization,
    trainer_batch_serialization_before_autodiff,
    trainer_matmul_serialization,
    trainer_automatic_placement,
    trainer_pipeline,
    trainer_pipeline_tied_and_recomputed,
    trainer_pipeline_replicated_with_offloaded_stashes,
    trainer_phases,
    trainer_offload_without_merged_exchanges,
    trainer_io_tiles_inner_loop,
    trainer_io_tiles_all_loops,
    trainer_sharded_state_and_merged_collectives,
    trainer_merged_updates,
    trainer_fixed_loss_scaling,
    trainer_automatic_loss_scaling,
    trainer_stochastic_rounding,
]
