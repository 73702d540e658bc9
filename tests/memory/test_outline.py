import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ipusim
from ipusim.ir import Builder, verify
from ipusim.ir.editing import clone_program
from ipusim.ir.transforms.memory.outline import Outline
from tests.checks import assert_trees_close, normal
from tests.memory.networks import network, ops_of, options, trained, trainer

BLOCK = ["attention", "residual", "layer_norm"]


def test_repeated_layers_become_calls_of_one_graph_and_keep_their_values():
    loss, params, batch = network(["dense", *BLOCK * 3])
    actual, program = trained(loss, params, batch, outline=True)
    assert_trees_close(actual, jax.jit(jax.value_and_grad(loss))(params, batch), 1e-4)
    calls = ops_of(program, "call")
    assert len(calls) >= 2 * len({call.attrs["body"] for call in calls}) >= 4


def test_code_shrinks_while_work_and_its_origins_stay():
    loss, params, batch = network(BLOCK * 8)
    on, off = (trainer(loss, outline=value).report(params, batch) for value in (True, False))
    assert on.code_bytes < 0.8 * off.code_bytes
    assert on.peak_tile_bytes < off.peak_tile_bytes
    assert on.flops == off.flops and on.cycles == pytest.approx(off.cycles, rel=0.05)
    assert on.cycles_by("module").keys() == off.cycles_by("module").keys()


def test_runs_that_differ_in_wiring_or_in_a_number_are_told_apart():
    def f(x, y, ws):
        for number, w in enumerate(ws):
            h = jnp.tanh(x @ w @ w @ w @ w)
            x = h - (x if number % 2 else y) * (0.25 if number == 4 else 0.5)
        return x

    arguments = normal(3, 3), normal(3, 3, seed=1), [normal(3, 3, seed=n) / 2 for n in range(6)]
    g = ipusim.jit(f, options=options(outline=True))
    assert_trees_close(g(*arguments), f(*arguments), 1e-4)
    assert ops_of(g.inspect(*arguments).program, "call")


def expressions(graph, arguments, table):
    """A number for each output that tells exactly how it is computed, looking through calls."""
    values = dict(zip(graph.inputs, arguments, strict=True))
    for op in graph.ops:
        operands = [values.get(x) if x in values else x.data.tobytes() for x in op.inputs]
        if op.kind == "call":
            results = expressions(op.attrs["body"], operands, table)
        else:
            results = [table.setdefault((op.kind, *operands), len(table))]
        values.update(zip(op.outputs, results, strict=True))
    return [values[x] for x in graph.outputs]


@pytest.mark.parametrize("seed", range(40 * int(os.environ.get("IPUSIM_FUZZ_SCALE", 1))))
def test_fuzz_random_graphs_compute_the_same_expressions(seed):
    draw = random.Random(seed)
    motif = [(draw.choice("mmmast"), draw.randint(1, 4)) for _ in range(draw.randint(8, 14))]
    b = Builder()
    tensors = [b.stream(name, (2, 2)) for name in "abcd"]
    for kind, back in [("m", 1), ("m", 2), ("m", 1), *motif] * 8:
        x, y = tensors[-1], tensors[-(back if draw.random() < 0.98 else draw.randint(1, 4))]
        if kind == "s":
            y = b.constant(np.full(draw.choice([(), (), (2, 2)]), draw.choice([1.0] * 9 + [2.0])))
        tensors.append({"m": b.matmul, "t": lambda x, _: b.transpose(x)}.get(kind, b.add)(x, y))
        if draw.random() < 0.05 and len(tensors) > 10:
            b.order(tensors[-5], tensors[-1])
    for tensor in [*draw.sample(tensors[4:-1], 5), tensors[-1]]:
        b.output(tensor)
    before = b.program()
    after = clone_program(before)
    Outline().run(after)
    verify(after)
    table = {}
    assert expressions(after.main, "abcd", table) == expressions(before.main, "abcd", table)
    assert ops_of(after, "call")
