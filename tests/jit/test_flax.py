import jax
import numpy as np
import optax
import pytest

import ipusim
from benchmarks.models import workloads
from tests.checks import assert_trees_close, normal

WORKLOADS = {
    "mlp": lambda: workloads.mlp(4, width=8),
    "convolutional": lambda: workloads.conv_net(2, 8, width=4, groups=2),
    "transformer": lambda: workloads.transformer(2, 4, width=8, layers=1, vocabulary=16),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_linen_training_steps(name):
    loss_fn, params, batch = WORKLOADS[name]()
    optimizer = optax.sgd(0.1, momentum=0.9)
    step, arguments = (
        workloads.optax_step(loss_fn, optimizer),
        (params, optimizer.init(params), batch),
    )
    expected = jax.jit(step)(*arguments)
    assert_trees_close(ipusim.jit(step)(*arguments), expected)
    trainer = ipusim.Trainer(loss_fn, optimizer, options=ipusim.Options(accumulation=2))
    state, loss = trainer.step(trainer.init(params), batch)
    assert_trees_close((state.params, state.optimizer_state, loss), expected)


def test_an_nnx_step_with_dropout_and_batch_norm(nnx):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )
    graph, state = nnx.split((model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)))

    def step(state, x):
        model, optimizer = nnx.merge(graph, state)
        loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 3).mean())(model)
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer)), loss

    x = normal(8, 3)
    assert_trees_close(ipusim.jit(step)(state, x), jax.jit(step)(state, x))
    assert np.isfinite(ipusim.jit(step).report(state, x).seconds)
