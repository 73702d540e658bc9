import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipusim
from ipusim.ir import Builder
from ipusim.ir.transforms.distribute.pipelining import schedule
from ipusim.lowering.xla.host_passes import rolling
from tests.checks import assert_trees_close, normal
from tests.pods.models import (
    BATCH,
    PARAMS,
    assert_trains_like_optax,
    layer,
    loss_in,
    ops_of,
    plain_loss,
    predict,
    prepared,
    staged_loss,
    tangled_loss,
    trainer,
    wide_report,
)

FOUR = {"ipus_per_replica": 4, "pipeline": True}
TWO = {"ipus_per_replica": 2, "pipeline": True}


def calls(graph):
    return [op.attrs["body"].name for op in graph.ops if op.kind in ("call", "loop")]


def stashes(program):
    """The entries of each stash, by IPU."""
    found = {}
    for op in ops_of(program, "dynamic_update"):
        found.setdefault(op.settings.ipu, []).append(op.output.shape[0])
    return found


def test_the_schedule_is_a_fill_a_steady_loop_and_a_flush():
    program = prepared(loss_in(0, 0, 1, 1), accumulation=8, outline=False, **TWO)
    forward, last, backward = "stage_0_forward", "stage_1", "stage_0_backward"
    fill, flush = [forward, last, forward], [backward, last, backward]
    assert calls(program.main) == [*fill, "steady_state", *flush]
    (loop,) = ops_of(program, "loop")
    assert loop.attrs["count"] == 6
    assert sorted(calls(loop.attrs["body"])) == sorted([forward, last, backward])


def test_earlier_stages_stash_more_micro_batches_and_the_last_none():
    program = prepared(accumulation=8, outline=False, **FOUR)
    assert stashes(program) == {0: [6, 6], 1: [4, 4], 2: [2, 2]}  # a layer's input and output


def test_pipelining_pays_even_when_stages_are_small():
    small = {"width": 32, "micro_batch": 2, "accumulation": 32, "ipus_per_replica": 4}
    in_turn, pipelined = (wide_report(**small, pipeline=on) for on in (False, True))
    assert "rem" not in pipelined.cycles_by("op")
    assert 2.3 < in_turn.cycles / pipelined.cycles < 4


def test_the_program_does_not_grow_with_the_micro_batches():
    sizes = {len(list(prepared(accumulation=count, **FOUR).ops())) for count in (8, 16, 48)}
    assert len(sizes) == 1


@pytest.mark.parametrize("accumulation", [4, pytest.param(6, marks=pytest.mark.slow)])
def test_too_few_micro_batches_to_reach_a_steady_state(accumulation):
    assert not ops_of(assert_trains_like_optax(accumulation=accumulation, **FOUR), "loop")


def test_skip_connections_tied_weights_and_two_stages_on_an_ipu():
    program = assert_trains_like_optax(tangled_loss, "clipped", accumulation=6, **TWO)
    assert all(op.output.shape[1:] != (4, 4) for op in ops_of(program, "dynamic_update"))


def test_recomputation_stashes_only_what_enters_a_stage():
    options = {"loss": loss_in(0, 0, 0, 1), "accumulation": 4, "outline": False, **TWO}
    assert len(stashes(prepared(**options))[0]) == 4
    assert len(stashes(assert_trains_like_optax(recompute="pipeline", **options))[0]) == 2


def test_weights_that_are_cast_are_not_stashed():
    def loss(params, batch):
        halves = jax.tree.map(lambda x: x.astype("float16"), (params, batch))
        return staged_loss(*halves)

    program = prepared(loss, accumulation=8, outline=False, **FOUR)
    assert {op.output.shape[1:] for op in ops_of(program, "dynamic_update")} == {(12, 4)}


def test_dropout_running_statistics_and_anchors_equal_the_unpipelined_ones():
    def loss(params, batch, key, state):
        x, new_state = batch["x"], []
        for n, part in enumerate(jax.random.split(key, 2)):
            with ipusim.stage(n):
                x = layer(params[n], x) * jax.random.bernoulli(part, 0.8, x.shape)
                x = ipusim.name(x, f"h{n}")
                new_state.append(0.9 * state[n] + 0.1 * x.mean(0))
        return ((x - batch["y"]) ** 2).mean(), new_state

    def run(**options):
        chosen = ipusim.Options(accumulation=4, device_iterations=2, verify_passes=True, **options)
        subject = ipusim.Trainer(loss, optax.sgd(0.1), options=chosen)
        state = subject.init(PARAMS[:2], [jnp.zeros(4)] * 2)
        anchors = {
            "h0": ipusim.Anchor("all"),
            "h1": ipusim.Anchor("every_n", 2),
            "Gradient___h0": ipusim.Anchor("final"),
            "Gradient___0/w": ipusim.Anchor("sum"),
        }
        return subject.run(state, BATCH, anchors)

    assert_trees_close(run(**TWO), run())


def test_a_forward_only_run_shares_the_weights_and_their_ipus():
    subject = trainer(plain_loss, accumulation=4, **TWO)
    state, _ = subject.step(subject.init(PARAMS), BATCH)
    assert_trees_close(subject.evaluate(state, BATCH), plain_loss(subject.params(state), BATCH))


@pytest.mark.parametrize("batching", [{"accumulation": 6}, {"device_iterations": 4}])
def test_inference(batching):
    f = ipusim.jit(predict, options=ipusim.Options(verify_passes=True, **FOUR, **batching))
    assert_trees_close(f(PARAMS, BATCH["x"]), predict(PARAMS, BATCH["x"]))
    program = f.inspect(PARAMS, BATCH["x"]).program
    (loop,) = ops_of(program, "loop")
    assert len(calls(loop.attrs["body"])) == 4 and not stashes(program)


def test_an_onnx_model_is_cut_and_pipelined():
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        chain (float[N, 4] x) => (float[N, 4] y) {
            a = MatMul(x, w0)  b = Tanh(a)  c = MatMul(b, w1)  y = Add(c, x)
        }""")
    w0, w1 = PARAMS[0]["w"], PARAMS[1]["w"]
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (w0, w1), ("w0", "w1")))
    options = ipusim.Options(device_iterations=4, **TWO)
    loaded = ipusim.load(model, shapes={"x": BATCH["x"].shape}, options=options)
    expected = np.tanh(BATCH["x"] @ w0) @ w1 + BATCH["x"]
    np.testing.assert_allclose(loaded.run({"x": BATCH["x"]})["y"], expected, atol=1e-5)
    assert "steady_state" in loaded.ir()


def placed_chain(*settings):
    b = Builder()
    x = b.stream("x", (2,))
    for each in settings:
        with b.settings(**each):
            x = b.op("sin", x)
    b.output(x, "y", "all")
    return b


def test_stages_are_inferred_from_ipus():
    b = placed_chain({"ipu": 1}, {"ipu": 0}, {"ipu": 0}, {"ipu": 1})
    executable = ipusim.compile(b, options=ipusim.Options(device_iterations=4, **TWO))
    places = [
        (op.settings.stage, op.settings.ipu) for op in ops_of(executable.inspect().program, "sin")
    ]
    assert sorted(places) == [(0, 1), (1, 0), (1, 0), (2, 1)]
    x = normal(4, 2)
    expected = np.sin(np.sin(np.sin(np.sin(x))))
    np.testing.assert_allclose(executable.run({"x": x})["y"], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([{"stage": 0, "ipu": 0}, {"stage": 0, "ipu": 1}, {"stage": 1}], "Stage 0 is on two IPUs"),
        ([{"stage": 0}, {"stage": 1}, {"stage": 2}, {"ipu": 0}], "Only some ops have a stage"),
    ],
)
def test_stages_and_ipus_that_disagree(settings, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.compile(placed_chain(*settings), options=ipusim.Options(accumulation=4, **TWO))


def looping_loss(params, batch):
    return jax.lax.scan(lambda x, _: (predict(params, x), None), batch["x"], length=2)[0].mean()


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (staged_loss, {"accumulation": 3}, "4 stages need at least 4, and there are 3"),
        (staged_loss, {"device_iterations": 8}, "Set accumulation to 4"),
        (staged_loss, {}, "Too few micro-batches"),
        (plain_loss, {"ipus_per_replica": 1, "accumulation": 4}, "at least two stages"),
        (loss_in(0, 1, 3, 3), {"accumulation": 8}, "Stage 2 is missing"),
        (loss_in(0, 1, 0, 1), {"accumulation": 8}, "only moves on to later stages"),
        (looping_loss, {"accumulation": 8}, "holds ops of several stages"),
        (staged_loss, {"accumulation": 8, "execution_phases": 4}, "one or the other"),
    ],
)
def test_bad_pipelines(loss, options, message):
    with pytest.raises(ipusim.Error, match=message):
        prepared(loss, **{**FOUR, **options})


def test_state_that_a_later_stage_writes_and_an_earlier_one_reads():
    def loss(params, batch, state):
        out = predict(params, batch["x"] + state)
        return out.mean(), out.mean(0)

    subject = trainer(loss, accumulation=8, **FOUR)
    with pytest.raises(ipusim.Error, match="model_state changes with every micro-batch"):
        subject.report(PARAMS, BATCH, jnp.zeros(4))


def test_four_balanced_stages_are_two_to_four_times_faster_pipelined():
    serial = wide_report(ipus_per_replica=4, accumulation=32)
    pipelined = wide_report(accumulation=32, **FOUR)
    assert 2 < serial.cycles / pipelined.cycles < 4
    assert 2 < pipelined.samples_per_second / serial.samples_per_second < 4
    assert (pipelined.flops, pipelined.link_bytes) == (serial.flops, serial.link_bytes)


def test_the_report_shows_stashes_the_bubble_and_the_slowest_stage():
    stages = (0, 1, 1, 1, 1, 2, 3, 3)
    short, long = (wide_report(stages, accumulation=count, **FOUR) for count in (8, 64))
    activation = 64 * 1024 * 4
    entries = [ipu.stash_bytes // activation for ipu in long.ipus]
    assert entries == [2 * 6, 5 * 4, 2 * 2, 0]  # a stage's input and each layer's output
    assert long.slowest_stage == 1
    assert 0 < long.bubble < short.bubble


@pytest.mark.parametrize(
    "options",
    [
        {"loss": loss_in(0, 0, 1, 1), **TWO},
        pytest.param(
            {"loss": tangled_loss, "offload": ("weights", "activations"), "replicas": 3, **TWO},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"io_tiles": 32, "overlap_io": "all_loops", "device_iterations": 2, **TWO},
            marks=pytest.mark.slow,
        ),
        pytest.param({"io_tiles": 32, "overlap_io": "inner_loop"}, marks=pytest.mark.slow),
    ],
)
def test_xla_gets_each_stage_once_and_the_same_values(options, monkeypatch):
    def run(least_saved_ops):
        monkeypatch.setattr(rolling, "LEAST_SAVED_OPS", least_saved_ops)
        subject = trainer(accumulation=8, **options)
        result = subject.run(subject.init(PARAMS), BATCH, ["loss"])
        return result, subject.inspect(PARAMS, BATCH).runnable

    (folded, program), (literal, _) = run(1), run(10**9)
    ipusim.ir.verify(program)
    assert not any(op.kind == "call" and op.attrs["carried"] for op in program.main.ops)
    assert_trees_close(folded, literal)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (staged_loss, {"accumulation": 4}),
        (staged_loss, {"accumulation": 8, "replicas": 2, "recompute": "pipeline"}),
        (tangled_loss, {"accumulation": 4, "offload": ("activations",)}),
    ],
)
def test_a_deep_pipeline_is_one_loop_and_trains_alike(monkeypatch, loss, options):
    monkeypatch.setattr(schedule, "LONGEST_WRITTEN_RAMP", 0)
    program = prepared(loss, **FOUR, **options)
    assert {op.delay for op in ops_of(program, "delayed_call")} >= {0, 1, 2, 3, 4}
    assert not any(op.body.name.startswith("stage") for op in ops_of(program, "call"))
    assert_trains_like_optax(loss, **FOUR, **options)


@pytest.mark.parametrize("accumulation", [4, 32])
def test_a_deep_pipeline_costs_what_it_would_if_written_out(monkeypatch, accumulation):
    written = wide_report(accumulation=accumulation, **FOUR)
    monkeypatch.setattr(schedule, "LONGEST_WRITTEN_RAMP", 0)
    deep = wide_report(accumulation=accumulation, **FOUR)
    assert "fill_and_flush" in deep.cycles_by("op").keys() - written.cycles_by("op").keys()
    assert (deep.flops, deep.link_bytes) == (written.flops, written.link_bytes)
    assert deep.cycles == pytest.approx(written.cycles, rel=0.01)
    assert deep.peak_tile_bytes == pytest.approx(written.peak_tile_bytes, rel=0.05)
