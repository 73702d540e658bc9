import copy
import pickle

import pytest

torch = pytest.importorskip("torch")

import ipusim  # noqa: E402
from ipusim.poptorch import _logging, _printing, enums, options, testing  # noqa: E402
from ipusim.poptorch.options import Options, Phase, Stage  # noqa: E402


def test_setters_chain_and_values_read_back():
    opts = Options().deviceIterations(4).replicationFactor(2)
    opts.Training.gradientAccumulation(8)
    opts.Precision.setPartialsType(torch.half)
    opts.TensorLocations.setWeightLocation(options.TensorLocationSettings().useOnChipStorage(False))
    opts.log_dir = "logs"
    assert (opts.device_iterations, opts("log_dir")) == (4, "logs")
    assert not opts.exists("random_seed")
    flat = opts.outputMode(enums.OutputMode.All).toDict()
    assert flat["gradient_accumulation"] == 8
    assert flat["partialsTypeMatMuls"] == "half"
    assert flat["location_weight"] == {"onChip": 0}
    assert "gradient_accumulation=8" in repr(opts)


@pytest.mark.parametrize(
    ("misuse", "kind", "text"),
    [
        (lambda o: o.deviceIteration, AttributeError, "Did you mean 'deviceIterations'"),
        (lambda o: setattr(o, "iterations", 1), AssertionError, "no option 'iterations'"),
        (lambda o: setattr(o, "_mine", 1), AttributeError, "no new names"),
        (lambda o: o.deviceIterations("4"), AssertionError, "type int"),
        (lambda o: o.outputMode(enums.OutputMode.EveryN), AssertionError, "period"),
        (lambda o: o.toDict(), AssertionError, "output mode"),
        (lambda o: o.inputReplicaGrouping(2, enums.CommGroupType.Orthogonal), ValueError, "divide"),
        (lambda o: o.setAvailableMemoryProportion({"0": 0.2}), AssertionError, "IPU0"),
        (lambda o: o.TensorLocations.numIOTiles(33), AssertionError, "even"),
        (lambda o: o.Training.accumulationAndReplicationReductionType(1), ValueError, "Mean"),
        (lambda o: o.Jit.traceModel(True), ValueError, "Remove"),
        (lambda o: _logging.setLogLevel(5), ValueError, "Invalid log level integer"),
        (lambda o: _logging.setLogLevel("LOUD"), ValueError, "Unknown log level: LOUD"),
    ],
)
def test_errors_have_poptorchs_types(misuse, kind, text):
    with pytest.raises(kind, match=text) as caught:
        misuse(Options())
    assert isinstance(caught.value, ipusim.Error)


@pytest.mark.parametrize(
    "change",
    [
        lambda o: o.deviceIterations(2),
        lambda o: o.anchorTensor("a", "b"),
        lambda o: o.enableProfiling(),
        lambda o: o.setExecutionStrategy(options.ShardedExecution()),
        lambda o: o.Training.gradientAccumulation(2),
        lambda o: o.Precision.enableStochasticRounding(True),
        lambda o: o.Distributed.configureProcessId(1, 2),
    ],
)
def test_frozen_options_change_only_in_a_clone(change):
    opts = Options()
    opts._freeze()
    before = copy.deepcopy(opts._as_dict())
    for frozen in (opts, pickle.loads(pickle.dumps(opts))):
        with pytest.raises(AttributeError, match="Can't modify frozen Options"):
            change(frozen)
    clone = opts.clone()
    change(clone)
    assert opts._as_dict() == before != clone._as_dict()


def test_a_file_of_calls(tmp_path):
    path = tmp_path / "run.conf"
    path.write_text(
        "# comment\n\ndeviceIterations(2 * 3)  # six\n"
        "setExecutionStrategy(poptorch.ShardedExecution(poptorch.AutoStage.AutoIncrement))\n"
        '_Popart.set("engineOptions", {"a": "b"})\n'
    )
    flat = Options().loadFromFile(path)._as_dict()
    assert (flat["device_iterations"], flat["execution_mode"]) == (6, 1)
    assert flat["engineOptions"] == {"a": "b"}


@pytest.mark.parametrize("line", ["deviceIterations(2", "logDir(input())", "__class__()"])
def test_a_bad_line_is_named(tmp_path, line):
    path = tmp_path / "run.conf"
    path.write_text(f"\n{line}\n")
    with pytest.raises(options.ConfigFileError, match=r"line 2 of run\.conf"):
        Options().loadFromFile(path)


def test_defaults_from_the_environment(monkeypatch):
    text = '{"Training.gradientAccumulation": 3, "outputMode": ["OutputMode.EveryN", 2]}'
    monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", text)
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    opts = Options()
    assert (opts.Training.gradient_accumulation, opts.Distributed.numProcesses) == (3, 4)
    assert (opts.output_mode, opts.output_return_period) == (enums.OutputMode.EveryN, 2)


def test_automatic_stages():
    assert options.PipelinedExecution()._place("a", 2) == (2, None, 2)
    with pytest.raises(AssertionError, match="no ipu_id"):
        options.PipelinedExecution()._place("a", None)
    counted = options.PipelinedExecution(enums.AutoStage.AutoIncrement)
    assert [counted._place(name, 0).stage for name in "aba"] == [1, 2, 1]
    counted._start()
    assert counted._place("b", None) == (1, None, 1)


def test_listed_stages():
    strategy = options.ShardedExecution("a", ["b", "c"], Stage("d").ipu(0))
    assert strategy._place("c", None) == (1, None, 1)
    assert strategy._place("d", 3) == (2, None, 0)
    with pytest.raises(AssertionError, match="no block 'e'"):
        strategy._place("e", 0)
    with pytest.raises(AssertionError, match="twice"):
        options.PipelinedExecution("a", ["a"])


def test_phases():
    strategy = options.ParallelPhasedExecution(Phase(Stage("a"), Stage("b")), ["c"])
    strategy.phase(0).ipus(0, 2)
    assert strategy._place("b", None) == (1, 0, 2)
    with pytest.raises(ipusim.Error, match="both even or both odd"):
        strategy._place("c", 0)
    assert strategy._without_effect() == []
    assert strategy.sendTensorsOffChipAfterFwd()._without_effect() == ["sendTensorsOffChipAfterFwd"]


def test_module_repr_adds_hooks_to_torchs():
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(1, 2)), torch.nn.ReLU())
    assert _printing.module_repr(model) == repr(model)
    model[1].register_forward_pre_hook(print)
    assert f"(1): {print!r} ReLU()" in _printing.module_repr(model)


def test_allclose_compares_nesting_too():
    one = torch.ones(2)
    assert testing.allclose((one, [one]), (one, [one]))
    assert not testing.allclose((one, [one]), (one, (one,)))
    assert not testing.allclose([one], [one + 1])
