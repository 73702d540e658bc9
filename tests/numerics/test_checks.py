import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipusim

CHECKED = ipusim.Options(numerics="ipu", floating_point_checks=True, verify_passes=True)


def two_hazards(x):
    squares = x * x
    return jnp.log(squares - 4)


@pytest.mark.parametrize("numerics", ["ipu", "host"])
def test_the_first_op_to_fail_is_named_with_its_line(numerics):
    options = ipusim.Options(numerics=numerics, floating_point_checks=True)
    run, line = ipusim.jit(two_hazards, options=options), two_hazards.__code__.co_firstlineno
    np.testing.assert_allclose(run(np.float16([3, 3])), np.log(5), rtol=1e-3)
    with pytest.raises(ipusim.Error, match=rf"mul at .*test_checks.py:{line + 1} overflowed"):
        run(np.float16([1, 300]))
    with pytest.raises(ipusim.Error, match=rf"log at .*:{line + 2} gave NaN"):
        run(np.float16([1, 3]))
    with pytest.raises(ipusim.Error, match=r"log at .* divided by zero"):
        run(np.float16([2, 3]))


def test_faults_leave_loops_and_only_the_branch_that_ran():
    def program(x, trips):
        def trip(i, x):
            return jax.lax.cond(i < trips, lambda x: x * 2, lambda x: x, x)

        return jax.lax.fori_loop(0, 20, trip, x)

    run = ipusim.jit(program, options=CHECKED)
    assert run(np.float16(1), 15) == 2**15
    with pytest.raises(ipusim.Error, match=r"mul .* overflowed float16"):
        run(np.float16(1), 16)


def test_a_mask_of_infinities_is_no_fault():
    run = ipusim.jit(lambda x: jax.nn.softmax(x + np.float16([0, -np.inf])), options=CHECKED)
    assert run(np.float16([1, 2])).tolist() == [1, 0]


def test_a_fault_on_any_replica_is_raised():
    with pytest.raises(ipusim.Error, match="sqrt gave NaN"):
        ipusim.pmap(jnp.sqrt, "i", options=CHECKED)(np.float32([1, 4, -1, 9]))


def test_a_fault_in_training_is_raised():
    trainer = ipusim.Trainer(lambda w, x: jnp.mean(jnp.exp(w * x)), optax.sgd(0.1), options=CHECKED)
    state, _ = trainer.step(trainer.init(np.float16([1])), np.float16([1]))
    with pytest.raises(ipusim.Error, match=r"exp .* overflowed"):
        trainer.step(state, np.float16([20]))


def test_a_checked_function_still_composes_with_jax():
    run = ipusim.jit(lambda x: {"root": jnp.sqrt(x)}, options=CHECKED)
    assert jax.jit(jax.grad(lambda x: run(x)["root"]))(4.0) == 0.25
    assert run.eval_shape(4.0)["root"].shape == ()
    with pytest.raises(ipusim.Error, match="sqrt"):
        jax.vmap(run)(np.float32([1, -1]))
