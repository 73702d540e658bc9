"""Random sharding annotations, beside XLA's partitioner. It needs eight devices:

XLA_FLAGS=--xla_force_host_platform_device_count=8 python -m tests.mesh.against_xla FIRST COUNT
"""

import math
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np

import ipusim

SHAPES = (16, 32), (32, 64), (64, 32)
_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\((.*)"
)


def mlp(x, a, b, constrain):
    return jnp.tanh(constrain(jax.nn.relu(x @ a)) @ b)


def attention(x, a, b, constrain):
    q, k = jnp.split(constrain(x @ a), 2, 1)
    return jax.nn.softmax(q @ k.T) @ x + (x @ b.T)[:, :32]


def gradient(x, a, b, constrain):
    return jax.grad(lambda a, x: jnp.square(mlp(x, a, b, constrain) - x).mean())(a, x)


def scanned(x, a, b, constrain):
    return jax.lax.scan(lambda x, _: (mlp(x, a, b, constrain), None), x, length=1, unroll=False)[0]


def random_sharding(generator, mesh):
    places = generator.integers(0, 3, len(mesh.axis_names))
    axes = [
        tuple(name for name, at in zip(mesh.axis_names, places, strict=True) if at == n)
        for n in (0, 1)
    ]
    return jax.NamedSharding(mesh, jax.P(*(each or None for each in axes)))


def our_bytes(program):
    """Of the results of collectives, as XLA's are counted. Its reduce-scatters are all-reduces."""
    ops = [op for op in program.ops() if op.has(ipusim.ir.Trait.COLLECTIVE) and op.inputs]
    return sum(max(x.nbytes for x in (*op.inputs, *op.outputs)) for op in ops)


def xla_bytes(text):
    types = (match[1] for line in text.splitlines() if (match := _COLLECTIVE.search(line)))
    shapes = (shape for each in types for shape in re.findall(r"f32\[([\d,]*)\]", each))
    return sum(4 * math.prod(int(n) for n in shape.split(",") if n) for shape in shapes)


def compare(seed):
    generator = np.random.default_rng(seed)
    shape = [(4,), (2, 2), (2, 4)][seed % 3]
    mesh = jax.sharding.Mesh(
        np.reshape(jax.devices()[: math.prod(shape)], shape), ("a", "b")[: len(shape)]
    )
    model = [mlp, attention, gradient, scanned][seed % 4]
    *given, inner, out = (random_sharding(generator, mesh) for _ in range(5))
    is_constrained = generator.random() < 0.5

    def function(x, a, b):
        return model(
            x, a, b, lambda y: jax.lax.with_sharding_constraint(y, inner) if is_constrained else y
        )

    arguments = [generator.normal(0, 0.3, each).astype("float32") for each in SHAPES]
    ours, theirs = (
        jit(function, in_shardings=tuple(given), out_shardings=out) for jit in (ipusim.jit, jax.jit)
    )
    np.testing.assert_allclose(ours(*arguments), theirs(*arguments), atol=1e-5)
    return our_bytes(ours.inspect(*arguments).program), xla_bytes(
        theirs.lower(*arguments).compile().as_text()
    )


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    moved = {seed: compare(seed) for seed in range(first, first + count)}
    print("In all, ours and XLA's:", *np.sum(list(moved.values()), 0))
    worse = {seed: pair for seed, pair in moved.items() if pair[0] > 1.2 * pair[1]}
    sys.exit(f"More than 1.2 times XLA's bytes: {worse}" if worse else 0)
