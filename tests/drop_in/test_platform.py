"""Programs that never call ipusim."""

import json
import os
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ipusim
from tests.drop_in import unchanged

X = np.random.default_rng(0).normal(size=(16, 16)).astype("float32")


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=False
    )


def test_an_unchanged_script_gives_its_values_and_a_report_a_program(tmp_path):
    has_nnx = not python("-c", "import flax.nnx").returncode
    names = list(unchanged.MODELS)[not has_nnx :]
    variables = {"JAX_PLATFORMS": "ipu", "IPUSIM_TARGET": "pod4", "IPUSIM_REPORTS": str(tmp_path)}
    finished = python(unchanged.__file__, *names, **variables)
    assert finished.returncode == 0, finished.stderr
    for name, losses in json.loads(finished.stdout).items():
        usual = unchanged.MODELS[name](X)
        np.testing.assert_allclose(losses, [np.asarray(next(usual)) for _ in losses], rtol=1e-5)
    reports = list(map(ipusim.Report.load, sorted(tmp_path.iterdir())))
    assert [report.name for report in reports] == [f"{name}_step" for name in names]
    assert [report.link_bytes > 0 for report in reports[-3:]] == [False, True, True]


def test_exec_ends_with_a_table(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os; os.environ['JAX_ENABLE_X64'] = '1'\n"
        "import jax, jax.numpy as jnp; assert jnp.ones(1).dtype == 'float64'\n"
        "print(len(jax.devices('ipu')), jax.devices()[0].num_tiles)\n"
        "def opted_out(x): return x + 1\n"
        "def huge(x): return (x[:, None] * x).cumsum(0)\n"
        "jax.jit(opted_out)(jax.device_put(1, jax.devices('cpu')[0]))\n"
        "jax.jit(huge).lower(jnp.ones(2**15))\n"
        "raise SystemExit(3)\n"
    )
    folder = tmp_path / "reports"
    finished = python("-m", "ipusim", "exec", "--target", "bow-pod16", "--reports", folder, script)
    assert finished.returncode == 3, finished.stderr
    first, *_, last = finished.stdout.splitlines()
    assert (first, last.split()[:3]) == (
        "16 1472",
        ["huge", "1", "overflows"],
    )
    assert "huge on bow-pod16 does not fit" in finished.stderr
    assert [path.name for path in folder.iterdir()] == ["001-huge.json"]


@pytest.mark.parametrize("ahead_of_time", ["", ".lower(1.0).compile()"])
def test_the_program_that_starts_the_backends_is_emulated_too(ahead_of_time, tmp_path):
    code = f"import jax; assert jax.jit(lambda x: 2 * x){ahead_of_time}(3.0) == 6"
    finished = python("-c", code, JAX_PLATFORMS="ipu", IPUSIM_REPORTS=str(tmp_path))
    assert finished.returncode == 0, finished.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["001-lambda.json"]


def test_merely_installed_it_does_nothing():
    code = (
        "import sys, jax; jax.jit(abs)(1); assert jax.devices()[0].platform != 'ipu'\n"
        "print(*sorted(name for name in sys.modules if name.startswith('ipusim.')))"
    )
    assert set(python("-c", code).stdout.split()) - {"ipusim._version"} == {"ipusim._plugin"}


@pytest.mark.parametrize(
    ("before", "variables", "message"),
    [
        ("jax._src.pjit._resolve_and_lower = lambda other: 0", {}, "cannot be emulated unchanged"),
        ("pass", {"IPUSIM_TARGET": "bwo"}, "IPUSIM_TARGET"),
    ],
)
def test_it_fails_sooner_than_run_unemulated(before, variables, message):
    finished = python(
        "-c", f"import jax; {before}; jax.devices()", JAX_PLATFORMS="ipu", **variables
    )
    assert finished.returncode
    assert message in finished.stderr


def layer(x):
    return jnp.tanh(x @ x)


def test_a_block_emulates_what_was_compiled_before_it_and_no_longer():
    square, x = jax.jit(lambda x: x * x), jnp.float16(300)
    assert square(x) == np.inf
    with ipusim.emulate("bow", options={"numerics": "ipu"}) as run:
        assert square(x) == square(x) == 65504
    assert square(x) == np.inf
    assert [report.target.name for report in run.reports] == ["bow"]


def test_eager_calls_give_no_report_but_an_eager_scan_does():
    with ipusim.emulate() as run:
        jax.grad(lambda x: jax.nn.softmax(layer(x)).sum())(X)
        jax.random.normal(jax.random.key(0), (3,))
        jnp.searchsorted(jnp.sort(X[0]), 0.5)
        assert run.reports == []
        jax.lax.scan(lambda total, row: (total + row, None), X[0], X)
        jax.jit(jax.vmap(jnp.dot))(X, X), jax.jit(jax.nn.softmax)(X), jax.jit(jnp.linalg.inv)(X)
    assert [report.name for report in run.reports] == ["scan", "dot", "softmax", "inv"]


def test_only_outermost_programs_are_reported_and_ipusims_own_once():
    with ipusim.emulate() as run:
        y = jax.jit(lambda x: jax.jit(layer)(x) + 1)(X)
        jax.vmap(jax.jit(layer))(np.stack([X] * 3))
        ipusim.jit(layer, target="gc2")(X)
    np.testing.assert_allclose(y, layer(X) + 1, atol=1e-6)
    assert [report.target.name for report in run.reports] == ["gc200", "gc200", "gc2"]
    assert run.reports[1].flops == 3 * run.reports[2].flops


def test_donation_keys_and_callbacks_work_as_usual():
    seen = []

    def noisy(x, key):
        jax.debug.callback(seen.append, x.sum(), ordered=True)
        return x + jax.random.normal(key, x.shape), jax.random.split(key)[0], 2.0

    expected = jax.jit(noisy)(X, jax.random.key(0))
    with ipusim.emulate() as run:
        found = jax.jit(noisy, donate_argnums=0)(x := jnp.array(X), jax.random.key(0))
    jax.effects_barrier()
    np.testing.assert_allclose(found[0], expected[0], atol=1e-6)
    assert list(map(jax.typeof, found)) == list(map(jax.typeof, expected))
    assert (x.is_deleted(), len(seen), len(run.reports)) == (True, 2, 1)


def test_results_keep_their_usual_shardings():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[::-1], (2, 2)), ("a", "b"))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("a", "b")))
    with ipusim.emulate() as run:
        found = jax.jit(layer)(x)
    np.testing.assert_allclose(found, layer(X), atol=1e-5)
    assert found.sharding == jax.jit(layer)(x).sharding
    assert run.reports[0].replicas == 4


@pytest.mark.parametrize("jit", [jax.jit, eqx.filter_jit, lambda function: function])
def test_a_report_on_someone_elses_jit(jit):
    expected = ipusim.jit(layer, target="bow").report(X)
    found = ipusim.report(jit(layer), X, target="bow")
    assert (found.name, found.cycles) == ("layer", expected.cycles)


def test_a_report_on_a_pmap_and_on_nnx(nnx):
    mapped = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")
    assert ipusim.report(mapped, X[:4]).link_bytes
    model = nnx.Linear(16, 16, rngs=nnx.Rngs(0))
    assert "Linear" in ipusim.report(nnx.jit(lambda m, x: m(x)), model, X).cycles_by("module")


@pytest.mark.slow
@pytest.mark.parametrize("library", ["diffrax", "jraph", "numpyro"])
def test_other_peoples_libraries(library, tmp_path):
    script = Path(__file__).with_name("libraries.py")
    usual = python(script, library)
    emulated = python(script, library, JAX_PLATFORMS="ipu", IPUSIM_REPORTS=str(tmp_path))
    assert emulated.returncode == 0, emulated.stderr
    np.testing.assert_allclose(json.loads(emulated.stdout), json.loads(usual.stdout), 1e-3, 1e-5)
    assert any(tmp_path.iterdir())
