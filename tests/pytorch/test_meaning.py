"""Where the device could part from eager PyTorch, it agrees with it or the user is told."""

import copy

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402

import ipusim  # noqa: E402
import ipusim.torch  # noqa: E402
from ipusim import poptorch  # noqa: E402
from tests.pytorch.models import Regression, eager_step  # noqa: E402

nn, close = torch.nn, torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("error::ipusim.IpusimWarning")
DATA = torch.linspace(-2, 3, 16).view(4, 4).sin(), torch.linspace(0, 1, 8).view(4, 2)


class Custom(Regression):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, wanted):
        return self.function(self, x, wanted)

    def predict(self, x):
        return super().forward(x)


def line_of(function, offset=0):
    return f"test_meaning.py:{function.__code__.co_firstlineno + offset}"


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def require_eager_weights(model, options=None, overrides=None, batches=(DATA, DATA), parts=1):
    eager = copy.deepcopy(model)
    compiled = poptorch.trainingModel(model, options, sgd(model), overrides=overrides)
    for batch in batches:
        compiled(*batch)
        eager_step(eager, sgd(eager), batch, parts)
    close(model.state_dict(), eager.state_dict())


def test_a_plan_that_trains_refuses_a_goal():
    model = Regression()
    with pytest.raises(ipusim.Error, match="`goal` is for inference"):
        ipusim.torch.plan(model, *DATA, optimizer=sgd(model), goal="latency")


def test_a_plan_follows_blocks_under_the_options_that_they_need():
    model, options = Regression(), {"device_iterations": 2}
    poptorch.BeginBlock(model.second, ipu_id=1)
    plans = ipusim.torch.plan(model, DATA[0], ipus=2, goal="latency", options=options, trials=1)
    assert plans[0].ipus == 2
    with pytest.raises(ipusim.Error, match="Did you mean 'latency'"):
        ipusim.torch.plan(model, DATA[0], goal="latence")


def test_a_plan_leaves_arguments_of_unlike_lengths_whole():
    def scaled(x, scales):
        return x * scales.sum()

    plans = ipusim.torch.plan(scaled, torch.ones(8, 64), torch.ones(4), ipus=4, progress=False)
    assert {(plan.options.replicas, plan.options.accumulation) for plan in plans} == {(1, 1)}


def summed(model, x, wanted):
    return F.mse_loss(model.predict(x), wanted, reduction="sum")


def unreduced(model, x, wanted):
    return F.l1_loss(model.predict(x), wanted, reduction="none")


def one_sum_of_two(model, x, wanted):
    return poptorch.identity_loss(F.mse_loss(y := model.predict(x), wanted) + 0.1 * y.sum(), "none")


def summed_classes(model, x, wanted):
    return F.cross_entropy(model.predict(x), wanted.argmax(1), reduction="sum")


@pytest.mark.parametrize("parts", [2, 4])
@pytest.mark.parametrize("loss", [summed, unreduced, one_sum_of_two, summed_classes])
def test_averaging_a_summed_loss_warns(loss, parts):
    model = Custom(loss)
    with pytest.warns(ipusim.IpusimWarning, match=f"sum at .*{line_of(loss, 1)}.* {parts} micro"):
        ipusim.torch.report(model, *DATA, optimizer=sgd(model), options={"accumulation": parts})


def test_the_advice_for_a_summed_loss_gives_the_whole_batchs_step():
    options = poptorch.Options()
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
    require_eager_weights(Custom(summed), options, {"accumulation": 2, "replicas": 2})


@pytest.mark.parametrize("parts", [2, 4])
def test_a_mean_with_a_penalty_is_no_sum(parts):
    def loss(model, x, wanted):
        y, penalty = model.predict(x), model.first.weight.square().sum()
        means = F.mse_loss(y, wanted) + F.cross_entropy(y, wanted.argmax(1)) + y[:, 0].mean()
        return poptorch.identity_loss(means + y.sum() / len(x) + penalty, "sum")

    require_eager_weights(Custom(loss), overrides={"accumulation": parts})


def shrinking(model, x, wanted):
    with torch.no_grad():
        model.first.weight.mul_(0.5)
    return F.mse_loss(model.predict(x), wanted)


def shifting(model, x, wanted):
    model.second.bias.data += wanted.mean(0)
    return F.mse_loss(model.predict(x), wanted)


@pytest.mark.parametrize(
    ("loss", "offset", "option"), [(shrinking, 2, "accumulation"), (shifting, 1, "replicas")]
)
def test_a_write_to_a_weight_that_would_be_lost_names_its_line(loss, offset, option):
    with pytest.raises(poptorch.Error, match=f"overwritten at .*{line_of(loss, offset)}"):
        poptorch.trainingModel(Custom(loss), overrides={option: 2})(*DATA)


def test_other_writes_to_weights_are_as_in_pytorch():
    require_eager_weights(Custom(shifting))
    require_eager_weights(Custom(shrinking), overrides={"replicas": 2})
    frozen = Custom(shrinking)
    frozen.first.requires_grad_(False)
    require_eager_weights(frozen, overrides={"accumulation": 2}, parts=2)


@pytest.mark.parametrize("iterations", [1, 4])
def test_a_sum_of_booleans_counts(iterations):
    options = poptorch.Options().deviceIterations(iterations).outputMode(poptorch.OutputMode.Sum)
    x = DATA[0]
    counts, constant = poptorch.inferenceModel(lambda x: (x > 0, torch.tensor(True)), options)(x)
    close(counts, (x > 0).view(iterations, -1, 4).sum(0).int())
    close(constant, torch.tensor(iterations).int())


def test_torchs_cond_infers():
    def function(x):
        return torch.cond(
            x.sum() > 0, lambda y: {"y": y.sin()}, lambda y: {"y": y.flip(0) * x}, (x + 1,)
        )

    compiled, x = poptorch.inferenceModel(function), torch.tensor([1.0, 2.0])
    for each in x, -x:
        close(compiled(each), function(each))


def test_torchs_cond_trains():
    def loss(model, x, wanted):
        branches = model.second, lambda y: y[:, :2].tanh()
        is_first, hidden = wanted.sum() > 0, model.first(x)
        if poptorch.isRunningOnIpu():
            return F.mse_loss(torch.cond(is_first, *branches, (hidden,)), wanted)
        return F.mse_loss(branches[0 if is_first else 1](hidden), wanted)

    require_eager_weights(Custom(loss), batches=[DATA, (DATA[0], -DATA[1])])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.sum, (x,)), "same shapes"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, lambda y: (y, y), (x,)), "same shapes"),
        (lambda x: torch.while_loop(lambda y: y.sum() < 9, lambda y: (y + 1,), (x,)), "while_loop"),
    ],
)
def test_control_flow_that_cannot_be_compiled_names_its_line(function, message):
    with pytest.raises(poptorch.Error, match=message) as caught:
        poptorch.inferenceModel(function)(torch.ones(2))
    assert line_of(function) in str(caught.value)


def test_blocks_that_return_to_an_ipu_need_stages_of_their_own():
    def loss(model, x, wanted):
        with poptorch.Block(ipu_id=0):
            x = model.first(x)
        with poptorch.Block(ipu_id=1):
            x = model.second(x)
        with poptorch.Block(ipu_id=0):
            return F.mse_loss(x, wanted)

    options, batch = poptorch.Options(), (torch.randn(6, 4), torch.randn(6, 2))
    options.Training.gradientAccumulation(6)
    with pytest.raises(poptorch.Error, match=rf"{line_of(loss, 6)}.*AutoStage\.AutoIncrement"):
        poptorch.trainingModel(Custom(loss), options)(*batch)
    strategy = poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement)
    options = options.clone().setExecutionStrategy(strategy)
    require_eager_weights(Custom(loss), options, {"recompute": "none"}, batches=[batch])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.eval(), r"train\(\) was called on the model"),
        (lambda m: m.second.bias.requires_grad_(False), r"changed for second\.bias"),
        (lambda m: setattr(m.first, "bias", nn.Parameter(torch.ones(6))), r"to first\.bias"),
    ],
)
def test_a_change_after_compiling_warns_once(change, message):
    model = Regression()
    compiled = poptorch.trainingModel(model)
    model.eval().train()
    compiled(*DATA)
    change(model)
    with pytest.warns(ipusim.IpusimWarning, match=message):
        compiled(*DATA)
    compiled(*DATA)
    model.train()
    compiled(*DATA)


def test_weights_that_share_only_their_data_warn_when_they_change():
    model = Regression()
    model.second.weight.data = model.first.weight.data[:, :2].t()
    close(poptorch.inferenceModel(model)(DATA[0]), model(DATA[0]))
    with pytest.warns(ipusim.IpusimWarning, match=r"first\.weight and second\.weight share"):
        poptorch.trainingModel(model).compile(*DATA)


def test_weights_that_lie_side_by_side_share_nothing():
    model = Regression()
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    require_eager_weights(model)


@pytest.mark.parametrize("flags", [(False, True), (True, False)])
def test_a_layer_can_be_frozen_for_one_of_its_uses(flags):
    def loss(model, x, wanted):
        y = 0
        for flag in flags:
            model.second.requires_grad_(flag)
            y = y + model.predict(x := x.cos())
        model.second.requires_grad_(True)
        return F.mse_loss(y, wanted)

    require_eager_weights(Custom(loss))


def test_lists_of_tensors_are_updated_together():
    def loss(model, x, wanted):
        means, biases = [model.one, model.other], [model.first.bias, model.second.bias]
        with torch.no_grad():
            torch._foreach_copy_(means[:1], biases[:1])
            torch._foreach_mul_(means, [2.0, 3.0])
            torch._foreach_lerp_(means, biases, 0.1)
            torch._foreach_sub_(means, torch._foreach_div(biases, 4), alpha=3)
            torch._foreach_add_(means, 1)
        return F.mse_loss(model.predict(x), wanted)

    model = Custom(loss)
    model.one, model.other = nn.Buffer(torch.ones(6)), nn.Buffer(torch.ones(2))
    require_eager_weights(model)


def test_a_count_in_python_warns():
    def loss(model, x, wanted):
        model.steps += 1
        return F.mse_loss(model.predict(x) / model.steps, wanted)

    model = Custom(loss)
    model.steps = 0
    with pytest.warns(ipusim.IpusimWarning, match="forward changes steps"):
        poptorch.trainingModel(model).report(*DATA)


@pytest.mark.parametrize(
    "register",
    [
        lambda model, _: model.first.bias.register_post_accumulate_grad_hook(print),
        lambda model, _: model.first.register_full_backward_pre_hook(print),
        lambda _, optimizer: optimizer.register_step_post_hook(print),
    ],
)
def test_hooks_that_never_run_warn(register):
    model = Regression()
    register(model, optimizer := sgd(model))
    with pytest.warns(ipusim.IpusimWarning, match="hooks .*have no effect"):
        poptorch.trainingModel(model, optimizer=optimizer).report(*DATA)


def test_a_lazy_layer_needs_a_first_call():
    with pytest.raises(poptorch.Error, match="weight has no shape yet"):
        poptorch.inferenceModel(nn.LazyLinear(2))(DATA[0])


def test_a_bound_method_keeps_a_buffer_that_it_replaces():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("input_total", torch.zeros(2))

        def forward(self, x):
            self.input_total = self.input_total + x
            return self.input_total

    model = poptorch.inferenceModel(Counter().forward)
    close([model(torch.ones(2)) for _ in range(2)], [torch.ones(2), 2 * torch.ones(2)])
    assert len(model.getPerfCounters()["input"]) == 1
