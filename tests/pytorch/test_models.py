"""Whole models train to the weights and buffers of eager PyTorch."""

import copy
import functools

import pytest

torch = pytest.importorskip("torch")

from ipusim import poptorch  # noqa: E402
from tests.pytorch import models  # noqa: E402

MODELS = [models.ResNet, models.Tagger, models.GraphNetwork, models.Encoder]
MODELS += [
    pytest.param(functools.partial(models.Pretrained, name), id=name, marks=pytest.mark.slow)
    for name in ("bert", "gpt2", "llama")
]


@pytest.mark.parametrize("pipelined", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("make", MODELS)
def test_three_steps(make, pipelined):
    torch.manual_seed(0)
    model = make().train()
    eager, before = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    optimizers = [
        torch.optim.SGD(each.parameters(), 0.05, 0.9, weight_decay=0.01) for each in (model, eager)
    ]
    options, counts = poptorch.Options(), (3, 2) if pipelined else (1, 1)
    options.replicationFactor(counts[1]).Training.gradientAccumulation(counts[0])
    if pipelined:
        poptorch.BeginBlock(model.second_stage(), ipu_id=1)
    compiled = poptorch.trainingModel(model, options, optimizers[0])
    for _ in range(3):
        batch = model.batch(2 * counts[0] * counts[1])
        compiled(*batch)
        models.eager_step(eager, optimizers[1], batch, *counts)
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=2e-4, atol=2e-5)
    assert sum(not torch.equal(x, before[name]) for name, x in model.state_dict().items()) > 3
    report = compiled.report()
    assert (len(report.ipus), report.replicas) == ((2, 2) if pipelined else (1, 1))
