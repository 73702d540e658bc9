"""Fine-tuning a file from PyTorch changes its parameters and nothing else."""

from pathlib import Path

import jax
import numpy as np
import onnx
import optax
import pytest
import safetensors.numpy

import ipusim
from ipusim import popart
from tests.onnx_models.exported import LITERALS, PARAMETERS, X, exported

STORED = Path(__file__).parents[1] / "stored" / "checkpoint_v1_literals.safetensors"
SGD = optax.sgd(0.125, momentum=0.9)


def initializers(model):
    return {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}


def test_the_metadata_tells_parameters_from_literals():
    assert list(ipusim.load(exported()).weights) == PARAMETERS
    assert list(ipusim.load(exported().SerializeToString()).weights) == PARAMETERS


def test_a_scalar_added_after_the_export_trains():
    model = exported()
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1), "temperature"))
    assert "temperature" in ipusim.load(model).weights


@pytest.mark.parametrize(
    ("producer", "node", "left_out"),
    [("pytorch", "node_mul", {"val_4"}), ("pytorch", "/Mul", set()), ("tf2onnx", "", set())],
)
def test_files_without_metadata(producer, node, left_out):
    model = exported()
    model.producer_name, model.graph.node[0].name = producer, node
    model.graph.ClearField("metadata_props")
    assert initializers(model).keys() - ipusim.load(model).weights.keys() == left_out


def test_programs_may_still_name_the_literals():
    model = ipusim.load(exported())
    zeros = {"mask": np.zeros(2, "f"), "val_4": np.zeros((), "f")}
    assert model.apply(zeros, {"x": X})["loss"] == pytest.approx(0.49 / 4)
    optimizer = ipusim.optimizers.SGD(0.1, per_weight={"body/val_4": {"learning_rate": 0.0}})
    trainer = ipusim.Trainer(
        lambda w, x: model.apply(w["body"], {"x": x})["loss"], optimizer, frozen=["body/mask"]
    )
    state, _ = trainer.step(trainer.init({"body": model.weights}), X)
    assert state.params["body"]["gain"] != model.weights["gain"]
    with pytest.raises(ipusim.Error, match="no weight"):
        ipusim.Trainer(model, SGD, frozen=["val_5"]).init()


@pytest.mark.parametrize("takes_model", [True, False])
def test_a_checkpoint_with_literals_restores_whole(takes_model, tmp_path):
    model = ipusim.load(exported())
    trainer = ipusim.Trainer(model if takes_model else lambda w, x: model.apply(w, x)["loss"], SGD)
    stored = safetensors.numpy.load_file(STORED)
    with pytest.warns(ipusim.IpusimWarning, match="mask, triu, val_4"):
        state = trainer.restore(STORED, None if takes_model else model.weights)
    assert len(jax.tree.leaves(state)) == len(stored)
    for name in PARAMETERS + LITERALS:
        np.testing.assert_array_equal(state.params[name], stored[f"params/{name}"])
        trace = state.optimizer_state[0].trace[name]
        np.testing.assert_array_equal(trace, stored[f"optimizer_state/0/trace/{name}"])
    trainer.save(trainer.step(state, {"x": X})[0], tmp_path / "next")
    with pytest.warns(ipusim.IpusimWarning):
        assert trainer.restore(tmp_path / "next", model.weights).step == 2


def test_a_checkpoint_without_a_parameter_that_was_merged_with_an_exponent_restores(tmp_path):
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (float[1] x) => (float[1] loss) <float w = {3}, float gain = {2}> {
            h = Mul(x, w)
            square = Pow(h, gain)
            loss = Mul(square, gain)
        }""")
    gain = proto.graph.value_info.add(name="gain")
    gain.metadata_props.add(key="pkg.torch.onnx.original_node_name", value="p_gain")
    gain.metadata_props.add(
        key="pkg.torch.export.graph_signature.InputSpec.kind", value="PARAMETER"
    )
    proto.graph.node[1].metadata_props.add(key="pkg.torch.onnx.fx_node", value="(args = (%h, 2)")
    model = ipusim.load(proto)
    assert sorted(model.weights) == ["gain", "w"]
    trainer = ipusim.Trainer(model, SGD)
    trainer.save(trainer.init({"w": model.weights["w"]}), tmp_path / "old")
    with pytest.warns(ipusim.IpusimWarning, match="lacks the parameters gain"):
        state = trainer.restore(tmp_path / "old")
    state, loss = trainer.step(state, {"x": np.ones(1, np.float32)})
    assert (loss, state.params) == (18, {"w": 3 - 0.125 * 12})


def test_a_nested_checkpoint_with_frozen_literals_restores(tmp_path, recwarn):
    model, frozen = ipusim.load(exported()), [f"0/body/{name}" for name in LITERALS]
    trainer = ipusim.Trainer(lambda w, x: 0.0, SGD, frozen=frozen)
    trainer.save(trainer.init([{"body": initializers(exported())}]), tmp_path / "old")
    state = trainer.restore(tmp_path / "old", [{"body": model.weights}])
    assert sorted(state.params[0]["body"]) == sorted(PARAMETERS + LITERALS) and not recwarn


def test_popart_trains_only_the_parameters_also_of_the_model_it_saved(tmp_path):
    def trained(source):
        device = popart.DeviceManager().createCpuDevice()
        flow, optimizer = popart.DataFlow(1, ["loss"]), popart.Adam()
        session = popart.TrainingSession(source, flow, "loss", optimizer, device)
        session.prepareDevice()
        session.weightsFromHost()
        session.run(popart.PyStepIO({"x": X}, session.initAnchorArrays()))
        session.modelToHost(str(tmp_path / "saved.onnx"))
        return session, onnx.load(tmp_path / "saved.onnx")

    before, other = initializers(exported()), exported()
    session, saved = trained(popart.Builder(exported().SerializeToString()).getModelProto())
    after = initializers(trained(saved.SerializeToString())[1])
    assert [name for name in before if (before[name] != after[name]).any()] == PARAMETERS
    other.producer_name = ""
    other.graph.ClearField("metadata_props")
    session.resetHostWeights(trained(other.SerializeToString())[1].SerializeToString())


@pytest.mark.slow
@pytest.mark.parametrize(("dynamo", "optimize"), [(True, True), (True, False), (False, False)])
def test_fine_tuning_follows_pytorch(dynamo, optimize, tmp_path):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.dense = torch.nn.Linear(4, 4)
            self.val_99 = torch.nn.Parameter(torch.tensor(0.7))
            self.gain = torch.nn.Parameter(torch.tensor(0.5))  # equal to a literal below
            self.power = torch.nn.Parameter(torch.tensor(2.0))  # and to the exponent

        def forward(self, x):
            h = self.dense(x) + torch.full((3, 4), -0.3).triu(1)
            h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain
            return ((h * self.val_99 * self.power + 0.5) ** 2).mean()

    torch.manual_seed(0)
    net, x = Net().eval(), torch.randn(2, 3, 4)
    settings = {"input_names": ["x"], "dynamo": dynamo, "optimize": optimize}
    torch.onnx.export(net, (x,), tmp_path / "net.onnx", **settings)
    trainer = ipusim.Trainer(ipusim.load(tmp_path / "net.onnx"), optax.sgd(0.02))
    state, theirs = trainer.init(), torch.optim.SGD(net.parameters(), 0.02)
    for _ in range(10):
        state, loss = trainer.step(state, {"x": x.numpy()})
        theirs.zero_grad()
        (expected := net(x)).backward()
        theirs.step()
        assert float(loss) == pytest.approx(expected.item(), rel=1e-4)
