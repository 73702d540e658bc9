"""Every axis along which an op is said to split gives the op's own values."""

import jax
import numpy as np
import pytest

from ipusim._tracing.importer import trace
from ipusim.ir import Emitter, Graph, Program, verify
from ipusim.ir.graph import is_float
from ipusim.ir.transforms.memory.sharding import ShardingPlan, Split, shard
from ipusim.ir.transforms.memory.sharding.cuts import cut_from_input
from ipusim.ir.transforms.simplify.merge_duplicates import signature
from ipusim.lowering.xla.evaluate import Evaluator
from tests.checks import assert_trees_close
from tests.memory.networks import LAYERS, network

QUICK = ["time_major", "pool", "looked_up"]


def cases(graph):
    """Each distinct op that is more than elementwise, with each split of an operand it allows."""
    distinct = {(signature(op), *(x.spec for x in op.inputs)): op for op in graph.ops}
    for op in distinct.values():
        if op.attrs and not op.subgraphs:
            for position, x in enumerate(op.inputs):
                for axis, length in enumerate(x.shape):
                    split = Split(axis, 2 if length == 8 else 1)
                    if length % 2 == 0 and cut_from_input(op, position, split, 2):
                        yield op, position, split


@pytest.mark.parametrize(
    "names", [QUICK, pytest.param([n for n in LAYERS if n not in QUICK], marks=pytest.mark.slow)]
)
def test_every_cut_is_exact(names):
    loss, params, batch = network(names)
    source = trace(jax.value_and_grad(loss), params, batch).graph
    emitter, plans = Emitter(graph := Graph("cases")), []
    for number, (op, position, split) in enumerate(cases(source)):
        operands = [emitter.parameter(x.spec, f"x{number}.{i}") for i, x in enumerate(op.inputs)]
        copy = emitter.emit(op.kind, operands, **op.attrs)
        graph.outputs += copy.outputs
        method = ["static", "dynamic"][number % 2] if number % 8 else "loop"
        plans.append((copy, ShardingPlan(2, {operands[position]: split}, method)))
    assert len(plans) > 30

    draw = np.random.default_rng(0)
    values = [
        (draw.normal(size=x.shape) if is_float(x.dtype) else draw.integers(0, 4, x.shape)).astype(
            x.dtype
        )
        for x in graph.inputs
    ]
    expected = jax.jit(lambda v: Evaluator().run(graph, v))(values)
    for op, plan in plans:
        shard(graph, op, plan)
    verify(Program(graph, [str(n) for n in range(len(graph.outputs))]))
    assert_trees_close(jax.jit(lambda v: Evaluator().run(graph, v))(values), expected, 1e-4)
