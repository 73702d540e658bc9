"""Programs that the tests of reports and plans share."""

import dataclasses

import jax
import jax.numpy as jnp

import ipusim

SMALL_CHIP = dataclasses.replace(ipusim.target("gc200"), tiles=16, bytes_per_tile=128 * 1024)
MARKUP = 'x</script><img src=x onerror="document.title=1"><b>$title'


def mlp_loss(params, x):
    for index, weights in enumerate(params):
        with jax.named_scope(f"layer_{index}"):
            x = jnp.tanh(x @ weights)
    return jnp.mean(x**2)


def mlp_shapes(batch, width=64, layers=4):
    params = [jax.ShapeDtypeStruct((width, width), jnp.float32)] * layers
    return params, jax.ShapeDtypeStruct((batch, width), jnp.float32)


def awkwardly_named():
    """A report whose names look like HTML and like a spreadsheet's formulas."""

    def function(inputs):
        with jax.named_scope("=SUM(A1:A9)"):
            x = jnp.tanh(inputs[MARKUP])
        with jax.named_scope("<b>bold"):
            return x @ inputs[MARKUP]

    function.__name__ = MARKUP
    return ipusim.jit(function).report({MARKUP: jax.ShapeDtypeStruct((512, 512), jnp.float32)})
