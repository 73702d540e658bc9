"""Random networks under random stacks of transforms keep their values and gradients."""

import os
import sys

import jax
import pytest

import ipusim
from tests.checks import assert_trees_close
from tests.memory.networks import (
    assert_overwrites_are_safe,
    jitted,
    ops_of,
    options,
    random_network,
    random_options,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore::ipusim.IpusimWarning")
ROUNDS = 6 * int(os.environ.get("IPUSIM_FUZZ_SCALE", 1))


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_fuzz_values_and_gradients_are_jaxs(seed):
    loss, params, batch = random_network(seed)
    run = trained if seed % 2 else jitted
    actual, program = run(loss, params, batch, **random_options(seed))
    assert_trees_close(actual, jax.jit(jax.value_and_grad(loss))(params, batch), 2e-4)
    assert_overwrites_are_safe(program)


def test_no_transform_recurses_on_depth():
    b = ipusim.ir.Builder()
    x, w = b.stream("x", (4, 2), batch_axis=0), b.variable("w", [[1.0, 2.0]] * 2)
    x = b.matmul(x, w)
    for _ in range(sys.getrecursionlimit()):
        x = b.op("sin", x)
    b.output(*b.gradients(b.reduce(x), [w]))
    prepared = ipusim.compile(b, options=options(recompute="auto", batch_serialization=2)).inspect()
    assert ops_of(prepared.program, "loop") and ops_of(prepared.program, recomputed=True)
