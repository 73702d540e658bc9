"""The IR's own autodiff against jax.grad."""

import jax
import pytest

import ipusim
from ipusim._tracing.importer import trace
from ipusim.ir import Builder, Emitter
from tests.checks import assert_trees_close
from tests.jit.test_values import DIFFERENTIABLE, X, total


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients(name):
    function = total(DIFFERENTIABLE[name])
    b = Builder()
    x = b.stream("x", X.shape)
    (loss,) = Emitter(b.graph).inline(trace(function, X).graph, [x])
    b.output(*b.gradients(loss, [x]), "dx")
    actual = ipusim.compile(b, options=ipusim.Options(verify_passes=True)).run({"x": X})["dx"]
    assert_trees_close(actual, jax.jit(jax.grad(function))(X), 1e-4)
