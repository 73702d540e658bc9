import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.popxl.running import assert_same

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_classifier_learns():
    assert runpy.run_path(str(EXAMPLES / "popxl_classifier.py"))["mean_loss"] < 0.3


def test_the_pipeline_takes_the_step_that_plain_adam_takes():
    example = runpy.run_path(str(EXAMPLES / "popxl_pipeline.py"))
    assert example["mean_loss"] < 0.3
    session, weights, x, y = (example[name] for name in ("session", "weights", "x", "y"))
    for variable in session.ir.main_graph.variables[len(weights) :]:
        session.write_variable_data(variable, np.zeros(variable.shape, np.float32))
    before = [session.get_tensor_data(w).copy() for w in weights]
    with session:
        session.run({example["inputs"]: x, example["labels"]: y})

    def loss(w):
        logits = jax.nn.gelu(jnp.asarray(x) @ w[0]) @ w[1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    means = [v for v in session.ir.main_graph.variables if v.name.startswith("mean")]
    for w, old, mean, slope in zip(
        weights, before, means, jax.jit(jax.grad(loss))(before), strict=True
    ):
        assert_same(session.get_tensor_data(mean), 0.1 * np.asarray(slope))
        assert_same(session.get_tensor_data(w), old - 0.02 * slope / (abs(slope) + 1e-7), 1e-4)
