"""Random networks under random stacks of transforms keep their values and gradients."""

import os

import jax
import pytest

from tests.checks import assert_trees_close
from tests.memory.networks import (
    assert_overwrites_are_safe,
    jitted,
    random_network,
    random_options,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore::ipusim.IpusimWarning")
ROUNDS = 8 * int(os.environ.get("IPUSIM_FUZZ_SCALE", 1))


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_fuzz_values_and_gradients_are_jaxs(seed):
    loss, params, batch = random_network(seed)
    run = trained if seed % 2 else jitted
    actual, program = run(loss, params, batch, **random_options(seed))
    assert_trees_close(actual, jax.jit(jax.value_and_grad(loss))(params, batch), 2e-4)
    assert_overwrites_are_safe(program)
