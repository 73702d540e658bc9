"""Executors: their life cycle, options, optimizers and control flow, against eager PyTorch."""

import copy
import runpy
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import ipusim  # noqa: E402
import ipusim.torch  # noqa: E402
from ipusim import poptorch  # noqa: E402
from tests.pytorch.models import Encoder, Regression, eager_step  # noqa: E402

nn, close = torch.nn, torch.testing.assert_close


def batch(rows=4):
    return torch.randn(rows, 4), torch.randn(rows, 2)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def trains_alike(model, options=None, make=sgd, counts=(1, 1)):
    eager = copy.deepcopy(model)
    compiled, peer = poptorch.trainingModel(model, options, make(model)), make(eager)
    for _ in range(2):
        data = batch(2 * counts[0] * counts[1])
        compiled(*data)
        eager_step(eager, peer, data, *counts)
    close(model.state_dict(), eager.state_dict())
    return compiled


def test_life_cycle_and_weights_both_ways():
    model, (x, wanted) = Regression(), batch()
    training, inference = poptorch.trainingModel(model), poptorch.inferenceModel(model)
    before = inference(x)
    assert not training.isCompiled()
    training(x, wanted)
    assert not torch.allclose(inference(x), before)
    close(inference(x), model(x))
    inference.load_state_dict(Regression().state_dict())
    close(inference(x), before)
    inference.detachFromDevice()
    assert not inference.isAttachedToDevice()
    with pytest.raises(poptorch.Error, match="Shape"):
        inference(x[:2])
    inference.destroy()
    close(inference(x[:2]), before[:2])


def test_an_ipu_chosen_by_id_serves_one_model_at_a_time():
    first, second = (
        poptorch.inferenceModel(nn.ReLU(), poptorch.Options().useIpuId(3)) for _ in "ab"
    )
    first(torch.ones(1))
    with pytest.raises(poptorch.Error, match="holds IPU 3"):
        second(torch.ones(1))
    assert not second.isCompiled()
    first.detachFromDevice()
    assert second(torch.ones(1)) == 1


@pytest.mark.parametrize(
    ("mode", "period", "pick"),
    [
        ("All", None, lambda y: y),
        ("Final", None, lambda y: y[6:]),
        ("Sum", None, lambda y: y.view(4, 2, 2).sum(0)),
        ("EveryN", 2, lambda y: y.view(2, 2, 2, 2)[:, 1].flatten(0, 1)),
    ],
)
def test_output_modes(mode, period, pick):
    model, x = Regression(), torch.randn(8, 4)
    options = poptorch.Options().deviceIterations(4).outputMode(poptorch.OutputMode[mode], period)
    close(poptorch.inferenceModel(model, options)(x), pick(model(x)))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.2}),
        (torch.optim.Adam, {}),
        (torch.optim.AdamW, {}),
        (torch.optim.RMSprop, {"momentum": 0.5, "centered": True}),
    ],
)
def test_groups_and_a_scheduler(kind, settings):
    def make(each):
        own = {"params": each.first.parameters(), "lr": 0.03, "weight_decay": 0.1}
        return kind([own, {"params": each.second.parameters()}], lr=0.01, **settings)

    model, eager = Regression(), Regression()
    own, peer = make(model), make(eager)
    compiled = poptorch.trainingModel(model, optimizer=own)
    for step in range(3):
        data = batch()
        compiled(*data)
        eager_step(eager, peer, data)
        for group in (*own.param_groups, *peer.param_groups):
            group["lr"] /= step + 2
        compiled.setOptimizer(own)
    close(model.state_dict(), eager.state_dict())


def test_training_resumes_from_the_optimizers_state():
    def start(model):
        optimizer = poptorch.optim.Adam(model.parameters(), 0.1)
        return poptorch.trainingModel(model, optimizer=optimizer), optimizer

    model, other, data = Regression(), Regression(), batch()
    (first, saved), (second, loaded) = start(model), start(other)
    first(*data)
    other.load_state_dict(model.state_dict())
    loaded.load_state_dict(saved.state_dict())
    first(*data)
    second(*data)
    close(other.state_dict(), model.state_dict())


def test_no_grad_detach_and_buffers_keep_their_meaning():
    class Careful(Regression):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(2))

        def forward(self, x, wanted):
            with torch.no_grad():
                teacher = self.second(self.first(2 * x))
                self.seen[0] += teacher.sum()
            hidden = self.first(x)
            return nn.functional.mse_loss(self.second(hidden * hidden.detach()), wanted + teacher)

    trains_alike(Careful())


@pytest.mark.parametrize("strategy", ["ShardedExecution", "SerialPhasedExecution"])
def test_blocks(strategy):
    model, options = Regression(), poptorch.Options()
    poptorch.BeginBlock(model.first, "a", 0)
    poptorch.BeginBlock(model.second, "b", 1 if strategy == "ShardedExecution" else 0)
    options.setExecutionStrategy(
        getattr(poptorch, strategy)(["a"], ["b"])
        if "Phased" in strategy
        else poptorch.ShardedExecution()
    )
    chosen = trains_alike(model, options).inspect().options
    assert chosen.execution_phases > 1 if "Phased" in strategy else chosen.ipus_per_replica == 2


def test_half_precision():
    model, (x, wanted) = Regression(), batch()
    half = copy.deepcopy(model).half()
    optimizer = poptorch.optim.SGD(half.parameters(), 0.1, loss_scaling=128)
    assert (
        poptorch.trainingModel(half, optimizer=optimizer)(x.half(), wanted.half()).dtype
        == torch.half
    )
    eager_step(model, sgd(model), (x, wanted))
    close(half.float().state_dict(), model.state_dict(), rtol=0, atol=2e-3)


def test_loops_and_branches():
    class Flow(nn.Module):
        def forward(self, x):
            (x,) = poptorch.for_loop(3, lambda y: y * 2 + 1, [x])
            return poptorch.cond(x.sum() > 0, torch.sin, [x], torch.cos, [x])[0]

    compiled = poptorch.inferenceModel(Flow())
    for x, function in ((torch.ones(2), torch.sin), (-torch.ones(2), torch.cos)):
        close(compiled(x), function(8 * x + 7))


@pytest.mark.parametrize("iterations", [1, 2])
def test_overlapped_tuples(iterations):
    class Overlapped(nn.Module):
        def forward(self, parts):
            mode = poptorch.OverlapMode.OverlapDeviceIterationLoop
            joined = torch.cat(poptorch.set_overlap_for_input(parts, mode)) + 1
            return poptorch.set_overlap_for_output(joined.chunk(2), mode)

    options, parts = poptorch.Options().deviceIterations(iterations), torch.randn(4, 2).chunk(2)
    options.TensorLocations.numIOTiles(32)
    with pytest.warns(ipusim.IpusimWarning) if iterations == 1 else torch.no_grad():
        close(poptorch.inferenceModel(Overlapped(), options)(parts), [x + 1 for x in parts])


def test_what_cannot_be_compiled_names_the_line():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return 2 * x

    class Faulty(Regression):
        def forward(self, x, branches):
            self.line = sys._getframe().f_lineno + 1
            y = (x if x.sum() > 0 else -x) if branches else Twice.apply(x)
            return poptorch.identity_loss(self.first(y), "sum")

    model = Faulty()
    with pytest.raises(ipusim.Error) as error:
        poptorch.trainingModel(model)(torch.ones(1, 4), True)
    assert f"test_executor.py:{model.line}" in str(error.value)
    with pytest.raises(ipusim.Error, match=r"Twice, at .*test_executor.py:\d+"):
        poptorch.trainingModel(model)(torch.ones(1, 4), False)


def test_options_without_effect_say_so():
    options = poptorch.Options().disableModuleNamescope().modelName("named")
    with pytest.warns(ipusim.IpusimWarning, match="disableModuleNamescope"):
        report = poptorch.inferenceModel(nn.ReLU(), options).report(torch.ones(1))
    assert report.name == "named"


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda o: o.maxRepeatLogs(None), "max_repeat_logs"),
        (lambda o: o.useIpuModel(True), "use_model"),
        (lambda o: o._Popart.set("rearrangeAnchorsOnHost", True), "rearrangeAnchorsOnHost"),
        (lambda o: o._Popart.set("automaticLossScalingSettings.updatePeriod", 2), "updatePeriod"),
        (lambda o: poptorch.DataLoader(o, [0], rebatched_worker_size=1), "rebatched_worker_size"),
        (lambda o: poptorch.DataLoader(o, [0], async_options={"buffer_size": 5}), "async_options"),
    ],
)
def test_settings_that_nothing_reads_warn(change, name):
    options = poptorch.Options()
    with pytest.warns(ipusim.IpusimWarning, match=name):
        change(options)
        poptorch.inferenceModel(nn.ReLU(), options).report(torch.ones(1))


def test_a_count_of_ipus_that_cannot_be_reserved(monkeypatch):
    compiled = poptorch.inferenceModel(nn.ReLU(), poptorch.Options().replicationFactor(3))
    with pytest.warns(ipusim.IpusimWarning, match="autoRoundNumIPUs"):
        compiled.report(torch.ones(3))
    monkeypatch.setattr("ipusim._graphcore.strictness.is_strict", True)
    with pytest.raises(poptorch.Error, match="autoRoundNumIPUs"):
        compiled.report(torch.ones(3))


def test_a_report_from_the_meta_device_is_that_of_the_real_model():
    def report(device):
        with torch.device(device):
            model = Encoder()
            return ipusim.torch.report(model, *model.batch(2), optimizer=sgd(model))

    weightless, real = report("meta"), report("cpu")
    assert weightless.to_json() == real.to_json()
    assert "encoder/layers/1" in real.to_json()
    assert "models.py" in real.to_json()


def test_a_plans_options_train():
    model = Regression()
    plans = ipusim.torch.plan(model, *batch(), optimizer=sgd(model), ipus=2, trials=3)
    chosen = plans[0].options
    eager, data = Regression(), batch()
    poptorch.trainingModel(model, chosen, sgd(model))(*data)
    eager_step(eager, sgd(eager), data)
    close(model.state_dict(), eager.state_dict())


def test_the_jax_entry_points_send_a_module_here():
    with pytest.raises(ipusim.Error, match=r"ipusim\.torch\.report"):
        ipusim.report(Regression(), torch.ones(1, 4))


def test_the_example(capsys):
    example = Path(__file__).parents[2] / "examples" / "poptorch_pipeline.py"
    runpy.run_path(str(example), run_name="__main__")
    assert "fits" in capsys.readouterr().out
