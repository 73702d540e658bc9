"""Absurd counts are refused at once, and large ones that cost nothing are not."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import ipusim
from ipusim import popart, popxl
from ipusim._core import limits


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def report(function, *arguments, target="gc200", **options):
    return ipusim.jit(function, target=target, options=options).report(*arguments)


def loss(w, x):
    return (jnp.tanh(x @ w) @ w).sum()


def step(samples, function=loss, **options):
    trainer = ipusim.Trainer(function, optax.sgd(0.1), options=options)
    return trainer.report(shaped(4, 4), shaped(samples, 4))


def in_stages(stages):
    def function(w, x):
        for n in stages:
            with ipusim.stage(n):
                x = x @ w
        return x.sum()

    return function


def on_ipu(n):
    ir = popxl.Ir()
    with ir.main_graph, popxl.ipu(n):
        popxl.ops.host_store(popxl.d2h_stream((), popxl.float32), popxl.variable(1.0) * 2)
    popxl.Session(ir, "ipu_model")


def replicated_session(n):
    builder, options = popart.Builder(), popart.SessionOptions()
    y = builder.aiOnnx.relu([builder.addInputTensor(popart.TensorInfo("FLOAT", [4]))])
    options.enableReplicatedGraphs, options.replicatedGraphCount = True, n
    device = popart.DeviceManager().acquireAvailableDevice(n)
    flow = popart.DataFlow(1, [y])
    popart.InferenceSession(builder.getModelProto(), flow, device, userOptions=options)


def unrolled_matmul(n):
    splits = ("output_channels", n)
    report(jnp.dot, shaped(4, 4), shaped(4, n), matmul_serialization=splits, shard_method="static")


ABSURD = {
    "IPUs": [
        lambda: report(jnp.sin, 1.0, ipus_per_replica=10**6),
        lambda: on_ipu(10**9),
        lambda: ipusim.plan(loss, optax.sgd(0.1), shaped(4, 4), shaped(8, 4), ipus=10**9),
    ],
    "replicas": [
        lambda: step(2**30, replicas=2**30),
        lambda: ipusim.pmap(lambda: 1.0, axis_size=10**9)(),
        lambda: popxl.Ir(10**9),
        lambda: replicated_session(10**9),
    ],
    "stages": [lambda: step(2048, in_stages(range(513)), pipeline=True, accumulation=2048)],
    "shards": [
        lambda: step(2**20, batch_serialization=2**20, shard_method="dynamic"),
        lambda: unrolled_matmul(2**20),
    ],
    "elements": [
        lambda: report(jnp.sin, shaped(2**29, 2**29)),
        lambda: report(jnp.sin, shaped(2**70), ipus_per_replica=2),
        lambda: report(lambda x: jnp.broadcast_to(x, (2**40, 2**40)), 1.0),
        lambda: report(lambda x: jnp.broadcast_to(x, (2**40, 2**40)).ravel()[:4], 1.0),
    ],
    "bytes": [lambda: report(lambda *x: sum(x), *[shaped(2**52)] * 200)],
    "devices": [lambda: ipusim.hosts.use_cpu_devices(10**6)],
}


@pytest.mark.parametrize(("what", "call"), [(k, call) for k, v in ABSURD.items() for call in v])
def test_an_absurd_count_is_refused(what, call):
    with pytest.raises(ipusim.Error, match=f"{what}.* past the limit"):
        call()


def test_stages_count_once_the_model_is_cut(monkeypatch):
    def deep(w, x):
        for _ in range(12):
            x = x @ w
        return x.sum()

    monkeypatch.setattr(limits, "MAX_STAGES", 6)
    options = {"pipeline": True, "ipus_per_replica": 8, "accumulation": 32}
    assert step(32, **options).fits
    with pytest.raises(ipusim.Error, match="8 pipeline stages are past the limit"):
        step(32, deep, **options)


def test_large_counts_that_cost_nothing_are_taken():
    assert report(jnp.sin, shaped(2**30), replicas=2**30).fits
    assert report(lambda x: jnp.broadcast_to(x, (2**30,) * 3)[0, 0, :4], 1.0).fits
    assert step(8, in_stages([0, 10**9])).fits
    assert step(8, execution_phases=10**9).fits
    assert step(2**20, batch_serialization=2**20).cycles


@pytest.mark.parametrize("tiles", [1, 1472, 8192])
def test_the_largest_tensor_gives_no_negative_count(tiles):
    size = (2**63 - 1) // max(tiles, 1024)
    target = dataclasses.replace(ipusim.target("gc200"), tiles=tiles)
    made = report(jnp.sort, shaped(size), target=target)
    assert not re.search(r'(?<!"margin_bytes":)[ \[]-\d', made.to_json())
    assert sum(made.ipus[0].tile_bytes) >= 4 * size
