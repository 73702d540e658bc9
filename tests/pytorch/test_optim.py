import copy
import pickle

import pytest

torch = pytest.importorskip("torch")

from ipusim.poptorch import optim  # noqa: E402

NAMES = ["SGD", "Adam", "AdamW", "RMSprop", "LAMB"]


def weights():
    weight = torch.nn.Parameter(torch.tensor([3.0, -4.0]))
    weight.grad = torch.tensor([0.5, 2.0])
    return [weight]


@pytest.mark.parametrize("name", NAMES[:-1])
def test_a_step_on_the_cpu_is_torchs(name):
    ours, theirs = weights(), weights()
    getattr(optim, name)(ours, lr=0.1, loss_scaling=8.0).step()
    getattr(torch.optim, name)(theirs, lr=0.1).step()
    assert torch.equal(ours[0], theirs[0])


@pytest.mark.parametrize(("limit", "length"), [(None, 5.0), (2.0, 2.0)])
def test_lamb_steps_by_the_weights_norm(limit, length):
    (weight,) = weights()
    optim.LAMB([weight], lr=0.1, weight_decay=0.0, max_weight_norm=limit).step()
    torch.testing.assert_close(weight.data, torch.tensor([3.0, -4.0]) - 0.1 * length / 2**0.5)


def test_what_was_passed_is_variable():
    attrs = optim.SGD(weights(), 0.1, momentum=0.0).variable_attrs
    assert [attrs.isConstant(n) for n in ("lr", "momentum", "loss_scaling")] == [False, False, True]
    attrs.markAsVariable("loss_scaling")
    assert not attrs.isConstant("loss_scaling")
    with pytest.raises(AssertionError, match="no value 'velocity_scaling'"):
        attrs.markAsVariable("velocity_scaling")
    combined = optim.SGD(weights(), 0.1, use_combined_accum=True, velocity_scaling=4.0)
    assert combined.param_groups[0]["velocity_scaling"] == 4.0


def test_accumulators_are_half_or_float():
    with pytest.raises(AssertionError, match="first_order_momentum_accum_type takes"):
        optim.Adam(weights(), first_order_momentum_accum_type=torch.float64)


@pytest.mark.parametrize("name", NAMES)
def test_copies_carry_the_devices_state(name):
    optimizer = getattr(optim, name)(weights(), lr=0.1, accum_type=torch.half)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert optimizer.state_dict()["ipu_state"] is None
    optimizer._read_state = lambda: ({"Accl1___w": 1}, {"lossScaling_FLOAT": 2})
    for twin in (pickle.loads(pickle.dumps(optimizer)), copy.deepcopy(optimizer)):
        assert twin._read_state is None
        assert twin._has_new_state
        assert twin.accum_type == torch.half
        assert twin.state_dict() == optimizer.state_dict()


def test_a_load_hides_the_device_until_it_is_uploaded():
    optimizer = optim.Adam(weights())
    optimizer._read_state = lambda: ({"m": 1}, {})
    optimizer.load_state_dict(optimizer.state_dict() | {"ipu_state": {"m": 2}})
    assert optimizer.state_dict()["ipu_state"] == {"m": 2}
    optimizer._has_new_state = False
    assert optimizer.state_dict()["ipu_state"] == {"m": 1}
    with pytest.raises(RuntimeError, match="Only IPU optimizer states"):
        optimizer.load_state_dict(torch.optim.Adam(weights()).state_dict())
