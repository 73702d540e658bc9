"""A report says why: the names and purposes of tensors, the plans of ops, and who is busy."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import optax
import pytest

import ipusim
from tests.report.programs import SMALL_CHIP, mlp_loss, mlp_shapes

PIPELINE = {"ipus_per_replica": 2, "pipeline": True, "accumulation": 4}
KEPT = "kept for the backward pass"


def report_of(batch=1024, target=SMALL_CHIP, **options):
    trainer = ipusim.Trainer(mlp_loss, optax.adam(0.1), target=target, options=options)
    return trainer.report(*mlp_shapes(batch))


def names(report, purpose):
    return {x.name for ipu in report.ipus for x in ipu.tensors if x.purpose == purpose}


@pytest.mark.parametrize(
    "options",
    [
        {},
        PIPELINE | {"recompute": "pipeline"},
        {"accumulation": 2, "offload": ("weights", "optimizer_state"), "io_tiles": 4},
        {"batch_serialization": 4, "replicas": 2, "shard_optimizer_state": True},
    ],
)
def test_what_is_live_adds_up_at_every_step_and_all_of_it_has_a_name(options):
    report = report_of(**options)
    for number, step in enumerate(report.steps):
        live = report.live_at(number)
        assert sum(tensor.tile_bytes for tensor in live) == step.live_bytes
        assert all(tensor.name and tensor.purpose != "temporary data" for tensor in live)
    for group in ("purpose", "module"):
        assert sum(report.memory_by(group).values()) == report.peak_tile_bytes
    with pytest.raises(ipusim.Error, match="no step"):
        report.live_at(len(report.steps))


def test_activations_are_kept_only_for_a_backward_pass():
    params, x = mlp_shapes(1024)
    by_jax = ipusim.jit(jax.grad(mlp_loss), target=SMALL_CHIP).report(params, x)
    for report in (report_of(), by_jax):
        kept = {name.partition(",")[0] for name in names(report, KEPT)}
        assert kept >= {f"tanh in layer_{n}" for n in range(3)}
        assert all("programs.py:" in name for name in names(report, KEPT))
    inference = ipusim.jit(mlp_loss, target=SMALL_CHIP).report(params, x)
    assert not names(inference, KEPT) and names(inference, "activation")


def test_recomputation_stashes_and_sums_are_told_apart():
    plain, again = report_of(), report_of(recompute="all")
    assert names(again, "recomputed activation") and not names(plain, "recomputed activation")
    piped = report_of(**PIPELINE)
    assert names(piped, "accumulator") >= {f"summed gradient of {n}" for n in range(4)}
    assert any(name.startswith("stash in layer_0") for name in names(piped, "stash"))


def test_an_op_gives_its_shapes_its_plan_and_its_limit():
    def function(x, w, few):
        return x @ w, jnp.exp(few)

    x = jax.ShapeDtypeStruct((2048, 2048), jnp.float16)
    report = ipusim.jit(function).report(x, x, jnp.ones(8))
    product, small = (next(op for op in report.ops if op.kind == k) for k in ("matmul", "exp"))
    assert product.shapes == "float16[2048,2048], float16[2048,2048] -> float16[2048,2048]"
    seconds = product.busy_cycles / report.target.clock_hz
    rate = 2 * 2048**3 / seconds / report.target.peak_flops()
    assert product.peak_share == pytest.approx(rate, abs=1e-4)
    assert product.limit == "matrix unit" and "cut into" in product.plan
    assert product.tiles > 1400 and product.exchange_bytes > 2 * 2 * 2048**2
    assert small.limit == "few tiles" and small.tiles < 8
    assert product.shapes in str(report)


def test_rows_unpack_as_they_did_and_keep_their_further_fields():
    report = report_of()
    name, _, _, _, _, _ = tensor = report.fullest_ipu.live_tensors[0]
    assert name == tensor.name and len(report.ops[0]) == 14
    assert pickle.loads(pickle.dumps(report)) == report
    assert tensor._replace(name="x").purpose == tensor.purpose
    assert tensor._replace(purpose="other") != tensor == tuple(tensor)


def test_utilisation_counts_waiting_and_idle_ipus():
    pod = dataclasses.replace(SMALL_CHIP, ipus=8)
    in_turn = report_of(target=pod, ipus_per_replica=2, accumulation=4)
    piped = report_of(target=pod, **PIPELINE)
    assert in_turn.utilisation < piped.utilisation <= max(piped.ipu_utilisation) <= 1
    assert max(piped.ipu_utilisation) == pytest.approx(1 - piped.bubble)
    assert piped.pod_utilisation == pytest.approx(piped.utilisation / 4)


def test_each_axis_has_the_time_of_its_own_collectives():
    assert not report_of().collectives
    (replicas,) = report_of(replicas=2).collectives
    both = report_of(replicas=2, tensor_parallel=2)
    assert replicas.axis == "replicas"
    assert {row.axis for row in both.collectives} == {"replicas", "tensor_parallel"}
    exchanges = (op for op in both.ops if op.kind.startswith(("all_", "reduce_scatter")))
    assert sum(row.cycles for row in both.collectives) == sum(op.busy_cycles for op in exchanges)
