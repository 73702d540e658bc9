"""The simplifying passes, and the pipeline that runs them."""

import dataclasses
import subprocess
import sys
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ipusim
from ipusim import Options
from tests.checks import assert_trees_close, normal

X = normal(4, 6)


def kinds(function, checkpoint="final", **options):
    program = ipusim.jit(function, options=Options(**options)).inspect(X).at(checkpoint)
    return Counter(op.kind for op in program.ops())


def excluding(pattern):
    def exclude(program):
        for op in program.ops():
            op.settings = dataclasses.replace(op.settings, excluded_patterns=(pattern,))

    return {"imported": exclude}


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: x + jnp.sqrt(jnp.asarray(np.arange(24.0).reshape(4, 6)) * 4)[::-1], {"add": 1}),
        (lambda x: lax.cond(jnp.float32(2) > 1, jnp.sin, jnp.cos, x), {"sin": 1}),
        (lambda x: [jnp.exp(x @ x.T), -x][1], {"neg": 1}),
        (lambda x: jnp.sin(x * 2) + jnp.sin(x * 2), {"mul": 1, "sin": 1, "add": 1}),
        (lambda x: x.T.T.reshape(2, 12).reshape(3, 8), {"reshape": 1}),
        (lambda x: (x.T @ x[:, :2]).T, {"transpose": 1, "slice": 1, "matmul": 1}),
        (lambda x: x[1:, 1:][1:, ::2][:, :], {"slice": 1}),
        (lambda x: jnp.negative(-x) * jnp.ones((6, 4)).T + jnp.full(x.shape, 3.0), {"add": 1}),
    ],
    ids=["fold", "fold_branch", "prune", "merge", "views", "matmul", "slices", "neutral"],
)
def test_the_graph_shrinks_and_the_values_stay(function, left):
    assert kinds(function, "imported").total() > kinds(function).total()
    assert kinds(function) == left
    assert_trees_close(ipusim.jit(function)(X), jax.jit(function)(X))


def test_a_matmul_that_is_read_twice_is_computed_once():
    assert kinds(lambda x: (lambda y: (y, y.T))(x @ x[:2].T))["matmul"] == 1


def test_pattern_levels_and_switches():
    def function(x):
        return jnp.negative(-x.reshape(24).reshape(6, 4)) / 4

    assert kinds(function, patterns="none") == {"reshape": 2, "neg": 2, "div": 1}
    assert kinds(function, patterns="minimal") == {"reshape": 1, "neg": 2, "div": 1}
    assert kinds(function) == {"reshape": 1, "div": 1}
    assert kinds(function, patterns="all") == {"reshape": 1, "mul": 1}
    assert kinds(function, pattern_switches={"double_negation": False})["neg"] == 2
    assert kinds(function, passes=excluding("merge_reshapes"))["reshape"] == 2
    assert_trees_close(ipusim.jit(function, options=Options(patterns="all"))(X), function(X))


def test_the_passes_are_listed_and_timed():
    prepared = ipusim.jit(jnp.sin, options=Options(recompute="all")).inspect(X)
    assert "Recompute(policy='all')" in str(prepared.passes).splitlines()
    assert [name for name, _ in prepared.timings] == [step.name for step in prepared.passes.passes]


def crash(program):
    raise KeyError("oops")


def disconnect(program):
    del program.main.ops[0]


@pytest.mark.parametrize(("step", "what"), [(crash, "crash failed"), (disconnect, "malformed")])
def test_a_failing_pass_is_named_and_the_ir_dumped(step, what, tmp_path):
    options = Options(passes={"backward": step}, dump_dir=tmp_path / "dumps")
    with pytest.raises(ipusim.GraphError, match=f"(?s){what}.*before it: .*Autodiff.*dumps"):
        ipusim.jit(jnp.sin, options=options).ir(X)
    assert sorted(path.suffix for path in (tmp_path / "dumps").iterdir()) == [
        ".dot",
        ".json",
        ".txt",
    ]


def test_the_hash_follows_graph_options_and_target():
    def hashed(function=lambda x: jnp.sort(x) * 2, **arguments):
        return ipusim.jit(function, **arguments).inspect(X).hash

    assert hashed() == hashed(lambda x: jnp.sort(x) * 2)
    others = [
        hashed(lambda x: jnp.sort(x) * 3),
        hashed(lambda x: jnp.sort(x, 0) * 2),
        hashed(target="bow"),
        hashed(options=Options(partials="float16")),
    ]
    assert len({hashed(), *others}) == 5


CACHED_RUN = """
import sys, jax, jax.numpy as jnp, numpy as np, ipusim
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
gradient = jax.grad(lambda x: jax.nn.relu(jnp.sort(x @ x)).sum())
f = ipusim.jit(gradient, options={"cache_dir": sys.argv[1]})
x = np.eye(3, dtype="float32")
print(f(x).tolist(), f.inspect(x).hash, f.report(x).cycles)
"""


def test_a_second_process_hits_both_caches(tmp_path):
    def run():
        command = [sys.executable, "-c", CACHED_RUN, tmp_path]
        printed = subprocess.check_output(command, cwd=Path(__file__).parents[2])
        return printed, sorted(path.name for path in tmp_path.iterdir())

    printed, files = run()
    assert len(files) >= 2 and run() == (printed, files)


def test_a_damaged_cache_entry_is_a_miss(tmp_path, monkeypatch):
    def report():
        return ipusim.jit(jnp.tanh, options=Options(cache_dir=tmp_path)).report(X)

    first = report()
    (entry,) = tmp_path.iterdir()
    whole = entry.read_text()
    entry.write_text(whole.replace('"flops": ', '"flops": 1'))
    assert report() == first and entry.read_text() == whole
    monkeypatch.setattr("ipusim._core.prepared.build_report", None)
    assert report() == first


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"replica": 2}, "Did you mean 'replicas'"),
        ({"recompute": "atuo"}, "Did you mean 'auto'"),
        ({"replicas": 0}, "integer from 1"),
        ({"accumulation": 2.0}, "integer"),
        ({"pipeline": "yes"}, "True or False"),
        ({"offload": ["weight"]}, "Did you mean 'weights'"),
        ({"available_memory_proportion": 1.5}, "at most 1"),
        ({"pattern_switches": {"merge_reshape": False}}, "Did you mean 'merge_reshapes'"),
        ({"passes": {"backwards": print}}, "Did you mean 'backward'"),
    ],
)
def test_bad_options(arguments, message):
    with pytest.raises(ipusim.Error, match=message):
        Options(**arguments)


@pytest.mark.parametrize("mode", ["zeros", "normal", "uniform"])
def test_synthetic_data_replaces_the_batch(mode):
    function = ipusim.jit(lambda w, x: x * w, options=Options(synthetic_data=mode))
    batch = np.full((4000,), 7, np.float32)
    values = function(2.0, batch) / 2
    spread = {"zeros": 0, "normal": 1, "uniform": 3**-0.5}[mode]
    assert (values.mean(), values.std()) == pytest.approx((0, spread), abs=0.05)
    assert function.report(2.0, batch).host_bytes < 1.1 * batch.nbytes


def test_limits(monkeypatch):
    def nested(x, depth):
        return lax.cond(x > 0, lambda: nested(x, depth - 1), lambda: x) if depth else x

    huge = ipusim.jit(lambda x: jnp.outer(x, x), options=Options(when_out_of_memory="ignore"))
    with pytest.raises(ipusim.Error, match="past the limit"):
        huge(np.ones(2**22, np.float32))
    monkeypatch.setattr("ipusim._core.limits.MAX_NESTING", 3)
    with pytest.raises(ipusim.Error, match="nest 4 deep"):
        ipusim.jit(lambda x: nested(x, 4))(1.0)
