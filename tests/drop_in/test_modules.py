"""Modules of Flax NNX and Equinox, and references, beside the libraries' own jits."""

import copy

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipusim

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


def assert_close(found, wanted):
    def arrays(tree):
        leaves = (x for x in jax.tree.leaves(tree) if eqx.is_array(x))
        return [jax.random.key_data(x) if "key" in str(x.dtype) else x for x in leaves]

    for a, b in zip(arrays(found), arrays(wanted), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


@pytest.fixture
def network(nnx):
    class Network(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.first, self.last = (nnx.Linear(4, 4, use_bias=False, rngs=rngs) for _ in range(2))
            self.norm, self.drop = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)
            self.again = self.first

        def __call__(self, x):
            return self.last(self.drop(self.norm(self.first(x)))) + self.again(x)

    return Network


def loss(model, x):
    return jnp.square(model(x) - x).mean()


def trained(nnx, jit, model):
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)

    @jit
    def step(model, optimizer, x):
        value, gradients = nnx.value_and_grad(loss)(model, x)
        optimizer.update(model, gradients)
        return value

    return [step(model, optimizer, X) for _ in range(3)], model, optimizer, step


def test_an_nnx_model_learns_as_under_nnx_jit(nnx, network):
    *found, step = trained(nnx, ipusim.jit, network())
    assert_close(found, trained(nnx, nnx.jit, network())[:3])
    assert found[1].again is found[1].first
    assert step.report(*found[1:], X).host_bytes == X.nbytes + 4


def test_a_new_variable_arrives(nnx, network):
    model = network()
    ipusim.jit(lambda model, x: setattr(model, "seen", nnx.Intermediate(2 * x)))(model, X)
    assert_close(model.seen, 2 * X)


def test_a_donated_module_lives_on_and_a_returned_one_is_the_same(nnx, network):
    model, twin = network(), network()
    run = ipusim.jit(lambda model, x: (model(x), model.norm), donate_argnums=0)
    for _ in range(2):
        y, norm = run(model, X)
        assert_close(y, twin(X))
    assert norm is model.norm


def test_changes_of_structure_arrive(nnx, network):
    def rebuild(model):
        model.eval()
        model.extra = nnx.Linear(4, 2, rngs=nnx.Rngs(1))
        del model.again

    model, twin = network(), network()
    drop = model.drop
    ipusim.jit(rebuild)(model), rebuild(twin)
    assert_close(model, twin)
    assert drop.deterministic


def test_changes_that_cannot_come_back_are_warned_of(nnx):
    drop, options = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), {"replicas": 2}
    with pytest.warns(ipusim.IpusimWarning, match="lost when a batch is split"):
        assert ipusim.jit(lambda drop, x: drop(x), options=options)(drop, X).shape == X.shape


def test_a_call_after_lowering_still_changes_a_module(nnx, network):
    model, twin, run = network(), network(), ipusim.jit(lambda model, x: model(x))
    assert_close(run.lower(model, X).compile()(model, X), run(model, X))
    twin(X)
    assert_close(model, twin)


def test_optax_masks_see_an_nnx_state(nnx, network):
    model = network()
    mask = jax.tree.map(lambda w: w.ndim == 2, nnx.state(model, nnx.Param))
    optimizer = optax.chain(optax.masked(optax.set_to_zero(), mask), optax.sgd(0.1))
    trainer = ipusim.Trainer(loss, optimizer)
    after = trainer.step(trainer.init(model), X)[0].params
    assert_close(after.first, model.first)
    assert (after.norm.bias[...] != 0).all()


def test_split_state_is_not_changed(nnx, network):
    graph, state = nnx.split(network())
    before = copy.deepcopy(state)
    ipusim.jit(lambda state, x: nnx.merge(graph, state)(x))(state, X)
    assert_close(state, before)


def test_a_trainer_takes_an_nnx_module(nnx, network, tmp_path):
    trainer = ipusim.Trainer(loss, optax.sgd(0.1, 0.9))
    state = trainer.step(trainer.init(network()), X)[0]
    trainer.save(state, tmp_path / "state.safetensors")
    state = trainer.restore(tmp_path / "state.safetensors", network())
    for _ in range(2):
        state, _ = trainer.step(state, X)
    assert_close(state.params, trained(nnx, nnx.jit, network())[1])
    state.params.eval()
    assert_close(trainer.evaluate(state, X), loss(state.params, X))


def test_a_module_trains_on_replicas(nnx, network):
    options = {"replicas": 2, "accumulation": 2}
    ipusim.Trainer(loss, optax.adam(0.1), options=options).verify(network(), X)


def test_reports_name_nnx_modules(nnx, network):
    cycles = ipusim.Trainer(loss, optax.sgd(0.1)).report(network(), X).cycles_by("module")
    assert {"Network/first", "Network/norm", "Network/drop", "Network/again"} <= cycles.keys()


def mlp():
    return eqx.nn.MLP(4, 4, 8, 2, jax.nn.tanh, key=jax.random.key(0))


def batched_loss(model, x):
    return loss(jax.vmap(model), x)


def descended(model, x):
    gradients = eqx.filter_grad(batched_loss)(model, x)
    return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradients))


def test_an_equinox_module_goes_in_and_comes_out():
    assert_close(ipusim.jit(mlp)()(X[0]), mlp()(X[0]))
    step = ipusim.jit(descended)
    assert_close(step(step(mlp(), X), X)(X[0]), descended(descended(mlp(), X), X)(X[0]))
    assert "MLP/Linear" in step.report(mlp(), X).cycles_by("module")


def test_a_trainer_takes_an_equinox_module():
    trainer = ipusim.Trainer(batched_loss, optax.sgd(0.1), options={"accumulation": 2})
    assert_close(trainer.step(trainer.init(mlp()), X)[0].params, descended(mlp(), X))


def test_a_reference_is_changed():
    def bump(counter, x):
        counter[1:] += jax.nn.relu(x)
        return counter[...].sum()

    counter, compiled = jax.new_ref(jnp.zeros(3)), ipusim.jit(bump)
    assert [compiled(counter, 1.0), compiled(counter, 2.0)] == [2, 6]
    assert counter[...].tolist() == [0, 3, 3]
    assert compiled.report(counter, 1.0).fits
    with ipusim.emulate(options={"numerics": "ipu"}):
        assert jax.jit(bump)(counter, 1.0) == 8
        assert jax.jit(lambda x: bump(counter, x))(1.0) == 10
    assert counter[...].tolist() == [0, 5, 5]


def test_a_method_has_a_report():
    class Scaled:
        @ipusim.jit(static_argnums=0)
        def apply(self, x):
            return 2 * x

    one = Scaled()
    assert_close(one.apply(X), 2 * X)
    assert one.apply.report(X) == Scaled.apply.report(one, X)
    assert one.apply == one.apply


def test_a_compiled_function_survives_cloudpickle():
    scaled = ipusim.jit(lambda x, n: n * x, target="bow", static_argnames="n")
    summed = ipusim.pmap(lambda x: jax.lax.psum(x, "i"), "i")
    scaled(X, n=2)
    again, mapped = cloudpickle.loads(cloudpickle.dumps((scaled, summed)))
    assert_close((again(X, n=3), mapped(X)[0]), (3 * X, X.sum(0)))
    assert again.report(X, n=3).seconds == scaled.report(X, n=3).seconds
