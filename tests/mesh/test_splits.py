"""Splits for a model whose author wrote none."""

import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shaped

import ipusim
from benchmarks.models import Gpt, random_like
from benchmarks.models.decoder import SIZES
from tests.mesh import decoders
from tests.mesh.decoders import BATCH, EVERYTHING, assert_close, assert_trains_as_jax_does, tiny

TOGETHER = {"replicas": 2, "tensor_parallel": 2, "ipus_per_replica": 2, "pipeline": True}
TOGETHER |= {"accumulation": 4, "shard_weights": True}


def kinds(program):
    return [op.kind for op in program.ops()]


def cut_axes(program):
    return {name: [axis for _, axis, _ in port.splits] for name, port in program.ports.items()}


def test_tensor_parallel_splits_heads_mlps_and_the_vocabulary():
    program = assert_trains_as_jax_does(tiny(), tensor_parallel=2)
    axes = cut_axes(program)
    assert [axes[f"blocks/{name}"] for name in ("q", "k", "v", "gate", "up")] == [[2]] * 5
    assert axes["blocks/o"] == axes["blocks/down"] == axes["head"] == [1]
    assert axes["tokens"] == [0]
    assert "all_gather" not in kinds(program)


def test_a_fused_projection_is_split_by_heads():
    model = Gpt(depth=1, width=256, heads=4, vocabulary=64, sequence=16)
    trainer = ipusim.Trainer(model.loss, decoders.OPTIMIZER, options={"tensor_parallel": 2})
    params, batch = random_like((model.params(), model.batch(2)))
    trainer.verify(params, batch)
    ports = trainer.inspect(params, batch).program.ports
    assert ports["blocks/0/qkv/kernel"].splits == (("<tensor_parallel>", 1, 3),)


def test_sharded_weights_are_gathered_a_layer_at_a_time():
    program = assert_trains_as_jax_does(tiny(), replicas=2, shard_weights=True, accumulation=2)
    gathered = [op.output for op in program.ops() if op.kind == "all_gather"]
    assert max(x.size for x in gathered) == 32 * 48  # one layer's, not the stack
    assert "reduce_scatter" in kinds(program)
    assert all(op.output.size == 1 for op in program.ops() if op.kind == "all_reduce")


def test_a_scan_is_cut_over_a_pipeline():
    program = assert_trains_as_jax_does(tiny(), ipus_per_replica=3, pipeline=True, accumulation=4)
    rows = [x.shape[0] for x in program.main.inputs if x.name.startswith("blocks/q[")]
    assert len(rows) == 3
    assert sum(rows) == 4


def test_what_is_joined_from_a_cut_scan_is_joined_in_every_micro_batch():
    def loss(w, x):
        y, rows = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), h.sum(0)), x, w.swapaxes(0, 1))
        return y.var(), rows

    w, x = random_like((Shaped((8, 4, 8), "float32"), Shaped((4, 8), "float32")))

    def stepped(**options):
        trainer = ipusim.Trainer(loss, decoders.OPTIMIZER, has_aux=True, options=options)
        return trainer.run(trainer.init(w), x, {ipusim.gradient_of("value"): "sum"})

    cut = stepped(accumulation=2, ipus_per_replica=2, offload="accumulators")
    assert_close(cut, stepped(accumulation=2))


@pytest.mark.parametrize("options", [{"accumulation": 2}, {"io_tiles": 32}])
def test_offloading_streams_one_layer_a_trip(options):
    program = assert_trains_as_jax_does(tiny(), offload=EVERYTHING, **options)
    assert {b.slots for b in program.buffers() if b.name.startswith("blocks/")} == {4}
    assert not any(x.shape == (4, 32, 48) for graph in program.graphs() for x in graph.tensors())
    assert ("tile_copy" in kinds(program)) == ("io_tiles" in options)


def test_scores_and_logits_are_never_whole():
    model = dataclasses.replace(tiny(), width=24)  # so that no head is as wide as the sequence
    program = assert_trains_as_jax_does(model, attention_serialization=2, loss_serialization=4)
    shapes = {x.shape for graph in program.graphs() for x in graph.tensors()}
    print(
        [
            (g.name, op)
            for g in program.graphs()
            for op in g.ops
            if any(x.shape in {(16, 4, 8, 8), (16, 8, 40)} for x in op.outputs)
        ]
    )
    assert {(16, 4, 4, 8), (4, 8, 40)} <= shapes
    assert not {(16, 4, 8, 8), (16, 8, 40)} & shapes


def test_what_a_loop_carries_stays_each_replicas_own():
    def loss(w, xs):
        total, _ = jax.lax.scan(
            lambda h, x: (h + x, None), jnp.zeros_like(xs[:, 0]), xs.swapaxes(0, 1)
        )
        return jnp.square(total * w).mean()

    w, xs = random_like((Shaped((8,), "float32"), Shaped((8, 3, 8), "float32")))
    options = {"replicas": 2, "shard_weights": True}
    trainer = ipusim.Trainer(loss, ipusim.optimizers.SGD(1.0), options=options)
    expected = w - (jax.grad(loss)(w, xs[:4]) + jax.grad(loss)(w, xs[4:])) / 2
    assert_close(trainer.step(trainer.init(w), xs)[0].params, expected)


@pytest.mark.parametrize("is_scanned", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_all_together(is_scanned):
    more = {"attention_serialization": 2, "loss_serialization": 2, "offload": EVERYTHING}
    program = assert_trains_as_jax_does(tiny(is_scanned), not is_scanned, **TOGETHER, **more)
    assert program.replicas == 4


@pytest.mark.slow
@pytest.mark.parametrize("devices", [2, 4])
def test_all_together_on_several_devices(devices):
    code = (
        f"from tests.mesh.decoders import *; assert_trains_as_jax_does(tiny(), True, **{TOGETHER})"
    )
    flags = {"XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}"}
    subprocess.run([sys.executable, "-c", code], env=os.environ | flags, check=True)


def test_a_checkpoint_restores_under_another_split(tmp_path):
    model, path = tiny(is_scanned=False), tmp_path / "state.safetensors"
    first = decoders.trainer(model, tensor_parallel=2, replicas=2, shard_optimizer_state=True)
    first.save(decoders.trained(first, first.init(random_like(model.params())), 1), path)
    second = decoders.trainer(model, replicas=4, shard_weights=True)
    state = decoders.trained(second, second.restore(path, model.params()), 2)
    assert_close(state.params, decoders.expected(model))


@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_a_table_that_is_split_by_rows_treats_wild_indices_as_jax_does(mode):
    def look_up(table, ids):
        return table.at[ids].get(mode=mode), table.at[ids].add(1.0, mode=mode).sum(1)

    table, ids = np.arange(24.0, dtype="float32").reshape(8, 3), np.array([0, 3, 4, 7, 9, -1, -20])
    split = ipusim.jit(look_up, resident_argnums=0, options={"tensor_parallel": 2})
    assert split.inspect(table, ids).program.ports["table"].splits
    assert_close(split(table, ids), jax.jit(look_up)(table, ids))


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({"tensor_parallel": 7}, "tensor_parallel=7 has no effect"),
        ({"shard_weights": True}, "shard_weights has no effect"),
        ({"attention_serialization": 2}, "attention_serialization has no effect"),
        ({"loss_serialization": 2}, "loss_serialization has no effect"),
    ],
)
def test_an_option_that_can_do_nothing_says_so(options, note):
    x = Shaped((8, 8), "float32")
    assert any(note in each for each in ipusim.jit(jnp.matmul, options=options).report(x, x).notes)


def test_a_callback_runs_once():
    seen = []

    def noisy(w, x):
        jax.debug.callback(seen.append, (x @ w).sum())
        return x @ w

    ipusim.jit(noisy, resident_argnums=0, options={"tensor_parallel": 2})(
        jnp.ones((4, 4)), jnp.ones((2, 4))
    )
    jax.effects_barrier()
    assert seen == [32]


def large_report(size, batch, **options):
    model = SIZES[size]
    trainer = ipusim.Trainer(
        model.loss, ipusim.optimizers.AdamW(1e-3), target="bow-pod16", options=options
    )
    return trainer.report(model.params(), model.batch(batch))


def test_the_largest_decoder_trains_on_a_pod():
    report = large_report("6.7B", 128, tensor_parallel=16, accumulation=64, offload=EVERYTHING)
    assert report.fits
    assert [(axis.name, axis.size, axis.links) for axis in report.mesh] == [
        ("tensor_parallel", 16, "IPU-Links")
    ]


def test_io_tiles_hide_the_next_layers_weights():
    options = {"replicas": 16, "accumulation": 2, "offload": ("weights", "optimizer_state")}
    waiting, ahead = (large_report("150M", 256, io_tiles=n, **options) for n in (0, 32))
    assert ahead.seconds < 0.9 * waiting.seconds


def test_one_long_sequence_fits_when_serialised():
    model = dataclasses.replace(SIZES["150M"], depth=2, sequence=8192)
    whole, serial = (
        ipusim.Trainer(model.loss, ipusim.optimizers.SGD(0.1), options=options).report(
            model.params(), model.batch(1)
        )
        for options in (
            {},
            {
                "attention_serialization": 64,
                "loss_serialization": 32,
                "available_memory_proportion": 0.1,
            },
        )
    )
    assert serial.fits
    assert whole.peak_tile_bytes > 4 * serial.peak_tile_bytes


def test_a_fix_has_its_options():
    model = dataclasses.replace(SIZES["150M"], depth=2, sequence=2048)
    arguments, optimizer = (model.params(), model.batch(1)), ipusim.optimizers.SGD(0.1)
    fix = ipusim.Trainer(model.loss, optimizer, options={"seed": 3}).report(*arguments).fixes[0]
    assert fix.options.seed == 3
    again = ipusim.Trainer(model.loss, optimizer, options=fix.options).report(*arguments)
    assert again.peak_tile_bytes == fix.peak_tile_bytes


def test_the_ir_of_a_partitioned_program_reads_back():
    program = decoders.trainer(tiny(), **TOGETHER).inspect(tiny().params(), BATCH).program
    again = ipusim.ir.from_json(ipusim.ir.to_json(program))
    assert (again.mesh, again.ports) == (program.mesh, program.ports)
