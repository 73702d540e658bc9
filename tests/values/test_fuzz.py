"""Random programs under random stacks of options, against plain JAX in float32, unsplit."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipusim
from tests.values import drawn

pytestmark = pytest.mark.filterwarnings("ignore::ipusim.IpusimWarning")
SCALE = int(os.environ.get("IPUSIM_FUZZ_SCALE", 1))
STACKS = 10  # for each program, which spares compiling its reference
TOLERANCES = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.06}
KEEP_GRADIENTS = optax.trace(0.0, accumulator_dtype=np.float32)


@functools.lru_cache(1)
def reference(program):
    if program.seed % 5 == 4:
        jax.clear_caches()  # thousands of compiled programs would exhaust the memory maps
    function = jax.value_and_grad(program.loss) if program.trains else program.forward
    widened = jax.tree.map(lambda x: x.astype(np.float32), program.arguments())
    return jax.block_until_ready(jax.jit(function)(*widened))


def assert_near(actual, expected, tolerance):
    a, b = (
        np.concatenate([np.ravel(x).astype(float) for x in jax.tree.leaves(tree)])
        for tree in (actual, expected)
    )
    assert np.isfinite(b).all()
    assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)


def assert_trains(program, options, expected):
    def loss(weights, x, state):
        large = x[:, 0, 0] > 1
        counted = {"calls": state["calls"] + 1, "large": state["large"] + large.sum()}
        return program.loss(weights, x), counted | {"any": state["any"] | large.any()}

    weights, x = program.arguments()
    start = {"calls": jnp.uint32(2**32 - 2000), "large": jnp.int32(0), "any": jnp.bool(False)}
    trainer = ipusim.Trainer(loss, KEEP_GRADIENTS, options=options)
    state, value = trainer.step(trainer.init(weights, start), x)
    assert_near(value, expected[0], TOLERANCES[program.dtype])
    assert_near(state.optimizer_state, expected[1], TOLERANCES[program.dtype])

    large = (np.asarray(x[:, 0, 0]) > 1).reshape(options.accumulation, options.replicas, -1).sum(-1)
    mean = functools.reduce(lambda total, counts: round((total + counts).mean()), large, 0)
    calls = 2**32 - 2000 + options.accumulation
    assert state.model_state == {"calls": np.uint32(calls), "large": mean, "any": large.any()}


def check(seed, stack):
    program = drawn.program(seed)
    options = ipusim.Options(when_out_of_memory="ignore", **drawn.options(program, stack))
    print(program, options)
    expected = reference(program)
    jax.effects_barrier()
    drawn.SEEN.clear()
    if program.trains:
        assert_trains(program, options, expected)
    else:
        y = ipusim.jit(program.forward, options=options)(*program.arguments())
        assert (y.shape, y.dtype) == (expected.shape, program.dtype)
        assert_near(y, expected, TOLERANCES[program.dtype])
    jax.effects_barrier()
    assert sum(drawn.SEEN) == program.elements_observed


@pytest.mark.parametrize("seed", range(10_000, 10_012))
def test_drawn_programs_give_jaxs_values(seed):
    check(seed, 0)


@pytest.mark.slow
@pytest.mark.parametrize("case", range(200 * SCALE))
def test_fuzz_drawn_programs(case):
    check(*divmod(case, STACKS))
