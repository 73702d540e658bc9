"""A report says why: the names and purposes of tensors, the plans of ops, and who is busy."""

import dataclasses
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import ipusim
from ipusim import popxl
from tests.checks import normal
from tests.onnx_models.models import load, parse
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


def test_an_overflow_on_an_io_tile_says_so_and_more_of_them_are_tried():
    report = report_of(8192, "bow", io_tiles=1, overlap_io="inner_loop", accumulation=2)
    assert not report.fits and "is an IO tile" in str(report)
    assert any("io_tiles" in fix.changes for fix in report.fixes)


def test_an_older_file_lists_its_largest_tensors_at_the_peak():
    report = ipusim.Report.load(Path(__file__).parents[1] / "stored/report_v1.json")
    stored = {x.name for x in report.fullest_ipu.live_tensors if x.category == "temporary"}
    assert stored and stored <= {x.name for x in report.live_at()}
    assert sum(x.tile_bytes for x in report.live_at()) == report.peak_tile_bytes


def test_the_names_of_onnx_nodes_give_modules():
    text = 'g (float[8,8] x) => (y) { ["/stem/fc/MatMul"] h = MatMul(x, w)  [last] y = Tanh(h) }'
    report = load(parse(text, w=normal(8, 8))).report()
    assert "stem/fc" in report.cycles_by("module")
    assert "node /stem/fc/MatMul" in {op.source for op in report.ops}


def test_popxl_has_modules_and_a_backward_pass():
    def layer(x, w):
        with popxl.name_scope("dense"):
            return popxl.ops.gelu(x @ w)

    ir = popxl.Ir()
    with ir.main_graph:
        x = popxl.ops.host_load(popxl.h2d_stream((64, 32), popxl.float32))
        w = popxl.variable(normal(32, 32))
        graph = ir.create_graph(layer, x, w)
        reverse = popxl.transforms.autodiff(graph, grads_required=graph.inputs[1:])
        call = popxl.ops.call_with_info(graph, x, w)
        given = reverse.inputs_dict(call)
        (gradient,) = popxl.ops.call(reverse.graph, call.outputs[0], inputs_dict=given)
        popxl.ops.scaled_add_(w, gradient, b=-0.1)
    report = popxl.Session(ir, "ipu_model").report()
    products = {(op.module, op.section) for op in report.ops if op.kind == "matmul"}
    assert products == {("dense", "forward"), ("dense", "backward")}
    assert any("mat_mul_out" in name for name in names(report, KEPT))
    assert not any("grad" in name for name in names(report, KEPT))


def test_logits_that_fill_the_tile_are_kept_activations_and_the_loss_is_named():
    def loss(w, batch):
        logits = batch["x"] @ w + 1
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

    shape = jax.ShapeDtypeStruct
    batch = {"x": shape((16, 256, 256), "float32"), "y": shape((16, 256), "int32")}
    report = ipusim.Trainer(loss, optax.sgd(0.1)).report(shape((256, 50_000), "float32"), batch)
    assert report.memory_by("purpose")[KEPT] > 0.2 * report.peak_tile_bytes
    assert "The peak is in the loss" in str(report)
