import jax
import jax.numpy as jnp
import optax

import ipusim


def loss(params, batch):
    x = batch["x"]
    for n, w in enumerate(params):
        with ipusim.stage(n // 2):
            x = jnp.tanh(x @ w)
    return ((x - batch["y"]) ** 2).mean()


def report(**options):
    shaped = jax.ShapeDtypeStruct((1024, 1024), "float32")
    trainer = ipusim.Trainer(loss, optax.adam(1e-3), options=ipusim.Options(**options))
    return trainer.report([shaped] * 8, {"x": shaped, "y": shaped})


in_turn = report(ipus_per_replica=4, accumulation=32)
pipelined = report(ipus_per_replica=4, accumulation=32, pipeline=True)
assert 2 < in_turn.cycles / pipelined.cycles < 4
print(pipelined.bubble, pipelined.slowest_stage, pipelined.stash_bytes)


on_chip, offloaded = (
    report(accumulation=32, offload=kinds) for kinds in [(), ("optimizer_state",)]
)
assert offloaded.peak_tile_bytes < on_chip.peak_tile_bytes
assert offloaded.remote_bytes == 2 * 8 * 1024 * 1024 * 4


assert report(execution_phases=4).peak_tile_bytes < report().peak_tile_bytes


waiting = report(accumulation=8, io_tiles=32)
overlapped = report(accumulation=8, io_tiles=32, overlap_io="inner_loop")
assert overlapped.hidden_host_seconds > 0 and overlapped.seconds < waiting.seconds
