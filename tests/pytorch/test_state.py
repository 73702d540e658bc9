"""State in optimizers, modules and arguments either keeps its meaning, or the user is told."""

import dataclasses

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import ipusim  # noqa: E402
import ipusim.torch  # noqa: E402
from ipusim import poptorch  # noqa: E402
from tests.pytorch.models import Regression, eager_step  # noqa: E402

nn, close = torch.nn, torch.testing.assert_close
DATA = torch.linspace(-2, 3, 16).view(4, 4).sin(), torch.linspace(0, 1, 8).view(4, 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.1, 0.9, 0.2),
        lambda p: torch.optim.Adam(p, 0.1),
        lambda p: torch.optim.RMSprop(p, 0.01, momentum=0.5),
        lambda p: torch.optim.RMSprop(p, 0.01, momentum=0.5, centered=True),
    ],
)
def test_eager_and_compiled_steps_share_the_optimizers_state(make):
    model, eager = Regression(), Regression()
    own, peer = make(model.parameters()), make(eager.parameters())
    eager_step(model, own, DATA)
    compiled = poptorch.trainingModel(model, optimizer=own)
    compiled(*DATA)
    own.load_state_dict(own.state_dict())
    compiled(*DATA)
    compiled.destroy()
    eager_step(model, own, DATA)
    for _ in range(4):
        eager_step(eager, peer, DATA)
    close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)


def test_clipping():
    model, eager = Regression(), Regression()
    optimizer = poptorch.optim.SGD(model.parameters(), 1.0, loss_scaling=4, max_grad_norm=0.05)
    poptorch.trainingModel(model, optimizer=optimizer)(*DATA)
    eager(*DATA).backward()
    assert nn.utils.clip_grad_norm_(eager.parameters(), 0.05) > 0.1
    torch.optim.SGD(eager.parameters(), 1.0).step()
    close(model.state_dict(), eager.state_dict())


def test_arithmetic_after_the_loss_warns_and_a_metric_is_no_loss():
    class Scaled(Regression):
        def forward(self, x, wanted):
            with torch.no_grad():
                metric = nn.functional.l1_loss(super().forward(x), wanted)
            return 3 * super().forward(x, wanted), metric

    with pytest.warns(ipusim.IpusimWarning, match="identity_loss"):
        poptorch.trainingModel(Scaled()).compile(*DATA)


def test_an_optimizer_of_another_model_warns():
    optimizer = torch.optim.SGD(Regression().parameters(), 0.1)
    with pytest.warns(ipusim.IpusimWarning, match="4 of the optimizer's tensors"):
        poptorch.trainingModel(Regression(), optimizer=optimizer).report(*DATA)


def test_a_change_on_the_host_warns_until_it_is_copied():
    model = Regression()
    compiled = poptorch.inferenceModel(model)
    before = compiled(DATA[0])
    nn.init.zeros_(model.second.bias)
    with pytest.warns(ipusim.IpusimWarning, match=r"second\.bias was changed on the host"):
        close(compiled(DATA[0]), before)
    compiled.copyWeightsToDevice()
    close(compiled(DATA[0]), model(DATA[0]))


def test_dataclasses_carry_tensors_and_arrays_must_not_change():
    @dataclasses.dataclass
    class Box:
        x: torch.Tensor

    compiled = poptorch.inferenceModel(lambda box, scale: Box(box.x * float(scale[0])))
    box, scale = Box(torch.ones(2)), np.array([2.0])
    compiled(box, scale)
    box.x = torch.arange(2.0)
    close(compiled(box, scale).x, 2 * box.x)
    scale[0] = 3
    with pytest.raises(poptorch.Error, match="Value mismatch for scale"):
        compiled(box, scale)


@pytest.mark.parametrize("mode", ["All", "Sum", "Final"])
def test_constant_results_follow_the_output_mode(mode):
    def function(x):
        return x, torch.ones(len(x)), x.sum(), torch.tensor(float(len(x)))

    options = poptorch.Options().deviceIterations(2).replicationFactor(2)
    options.outputMode(poptorch.OutputMode[mode])
    results = poptorch.inferenceModel(function, options)(torch.ones(8))
    close(results[1::2], results[::2])


def test_ipusims_seed_repeats_dropout():
    def mask(seed):
        return poptorch.inferenceModel(nn.Dropout(), overrides={"seed": seed})(torch.ones(64))

    assert torch.equal(mask(3), mask(3))
    assert not torch.equal(mask(3), mask(4))


def test_caches_are_emptied_and_lost_assignments_warn():
    class Keeps(nn.Module):
        def __init__(self):
            super().__init__()
            self.cache, self.total = {}, torch.zeros(2)

        def forward(self, x):
            self.total = self.total + x
            return x + self.cache.setdefault(len(x), torch.arange(len(x)))

    model = Keeps()
    with pytest.warns(ipusim.IpusimWarning, match="assigns to total"):
        ipusim.torch.report(model, torch.ones(2))
    close(model(torch.ones(2)), torch.tensor([1.0, 2.0]))


def test_combined_sgd_follows_pytorchs_as_its_numbers_change():
    model, eager = Regression(), Regression()
    numbers = {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.2}
    peer = torch.optim.SGD(eager.parameters(), **numbers)
    own = poptorch.optim.SGD(
        model.parameters(), **numbers, use_combined_accum=True, velocity_scaling=8.0
    )
    compiled = poptorch.trainingModel(model, optimizer=own)
    for step, change in enumerate([{"momentum": 0.5}, {"weight_decay": 0.0}, {}, {}]):
        compiled(*DATA)
        eager_step(eager, peer, DATA)
        close(model.state_dict(), eager.state_dict())
        if step == 1:
            own.load_state_dict(own.state_dict())
        peer.param_groups[0].update(change)
        own.param_groups[0].update(change, velocity_scaling=2.0**step)
        compiled.setOptimizer(own)
    velocity = peer.state[eager.first.bias]["momentum_buffer"]
    close(own.state_dict()["ipu_state"]["Accl___first.bias"], 8 * velocity)


@pytest.mark.parametrize("is_relaxed", [False, True])
def test_what_the_device_does_not_read_of_an_optimizer_is_logged_once(caplog, is_relaxed):
    model = Regression()
    optimizer = poptorch.optim.AdamW([{"params": model.parameters(), "loss_scaling": 8}], 0.1)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    options = poptorch.Options().relaxOptimizerAttributesChecks(is_relaxed)
    compiled = poptorch.trainingModel(model, options, optimizer)
    with caplog.at_level("DEBUG", poptorch.logger.name):
        compiled.setOptimizer(optimizer)
        optimizer.lr = 0.5
        compiled.setOptimizer(optimizer)
        compiled.setOptimizer(optimizer)
    level = "DEBUG" if is_relaxed else "WARNING"
    found = [(record.levelname, record.args[0]) for record in caplog.records]
    assert found == [(level, "'loss_scaling'"), (level, "'lr'")]


@pytest.mark.parametrize("keeps", [True, False])
def test_a_saved_executable_keeps_the_random_state(tmp_path, keeps):
    first, second = (poptorch.inferenceModel(nn.ReLU()) for _ in "ab")
    first(DATA[0])
    first.save(tmp_path, save_rng_state=keeps)
    second.loadExecutable(tmp_path)
    second.compile(DATA[0])
    assert (second.rng_state == first.rng_state) == keeps


def test_a_scaled_velocity_starts_from_that_of_eager_steps():
    model, eager = Regression(), Regression()
    own = poptorch.optim.SGD(
        model.parameters(), 0.1, 0.9, use_combined_accum=True, velocity_scaling=4.0
    )
    peer = torch.optim.SGD(eager.parameters(), 0.1, 0.9)
    eager_step(model, own, DATA)
    poptorch.trainingModel(model, optimizer=own)(*DATA)
    for _ in range(2):
        eager_step(eager, peer, DATA)
    close(model.state_dict(), eager.state_dict())
