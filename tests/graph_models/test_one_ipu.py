"""PopART's test models that need one IPU, with their values worked out in NumPy."""

import jax
import numpy as np
import pytest

import ipusim
from ipusim.ir import Builder, Section
from tests.checks import normal
from tests.graph_models.common import COUNTING, close, halve_and_descend, l1, ops_of, prepare


def rows(start, stop):
    return {"starts": (start, 0), "stops": (stop, 4), "steps": (1, 1)}


def test_model_1_a_call_modifies_part_of_a_weight_through_a_view():
    update = Builder("update")
    update.output(halve_and_descend(update, update.input((1, 4)), update.input((1, 4))))
    unused = Builder("unused")
    unused.output(unused.op("identity", unused.input((2, 4))))

    b = Builder()
    t0, t4 = b.variable("t0", COUNTING), b.variable("t4", COUNTING)
    t1, t2 = b.op("slice", t0, **rows(0, 1)), b.op("slice", t0, **rows(1, 3))
    t3 = b.view("slice", t0, **rows(3, 4))
    b.order(t2, t1)
    b.order(t3, t1)
    (t7,) = b.call(update, t3, t1, modifies=[0])
    b.call(unused, t2)
    t6 = b.op("concat", t1, t1, t3, t3, axis=0)
    b.order(t7, t6)
    b.in_place("add", t4, t6)
    b.output(t3, "t3", "all")
    executable = prepare(b)

    weight, total = COUNTING.copy(), COUNTING.copy()
    for _ in range(2):
        weight[3] = (weight[3] - weight[0]) / 2
        total += weight[[0, 0, 3, 3]]
        close(executable.run()["t3"], weight[3:])
        close(executable.read("t0"), weight)
        close(executable.read("t4"), total)
    assert "@unused" not in executable.ir()


def test_model_2_ordered_writes_to_two_views_of_a_weight():
    b = Builder()
    t0, t1 = b.variable("t0", COUNTING), b.variable("t1", COUNTING[:2] * 10)
    top, bottom = b.view("slice", t0, **rows(0, 2)), b.view("slice", t0, **rows(2, 4))
    copied = b.write(top, t1)
    updated = halve_and_descend(b, bottom, t1)
    t5 = b.add(bottom, t1)  # written after the update, but ordered before it
    for first, second in [(top, bottom), (copied, t5), (t5, updated)]:
        b.order(first, second)
    b.output(t5, "t5", "all")
    executable = prepare(b)

    other = COUNTING[:2] * 10
    close(executable.run()["t5"], COUNTING[2:] + other)
    close(executable.read("t0"), np.concatenate([other, (COUNTING[2:] - other) / 2]))


@pytest.mark.parametrize(("replicas", "broadcast"), [(1, False), (2, False), (2, True)])
def test_model_4_a_stream_accumulates_into_a_weight(replicas, broadcast):
    b = Builder()
    x = b.stream("x", (2, 2), broadcast=broadcast)
    differs = replicas > 1 and not broadcast
    w = b.variable("w", np.zeros((replicas, 2, 2) if differs else (2, 2)), per_replica=differs)
    b.output(b.add(b.in_place("add", w, x), np.full((2, 2), 5, np.float32)), "y", "all")
    executable = prepare(b, replicas=replicas)

    value = normal(replicas, 2, 2) if differs else np.full((2, 2), 2, np.float32)
    shape = (replicas, 2, 2) if replicas > 1 else (2, 2)
    for runs in (1, 2):
        close(executable.run({"x": value})["y"], np.broadcast_to(runs * value + 5, shape))


def test_model_6_a_custom_gradient_reads_one_operand_and_two_result_gradients():
    op = ipusim.custom_op(
        lambda a, b, c: (2 * a, 3 * b, 4 * c),
        gradient=lambda operands, _, gradients: (gradients[0], operands[1], gradients[2]),
    )
    inner = Builder("A")
    for result in op.add_to(inner, *(inner.input(()) for _ in range(3))):
        inner.output(result)

    b = Builder()
    operands = [b.stream(name, ()) for name in "abc"]
    y0, y1, y2 = b.call(inner, *operands)
    loss = b.add(b.add(b.mul(y0, 10.0), b.mul(y1, 20.0)), b.mul(y2, 30.0))
    b.output(loss, "loss")
    for name, gradient in zip("abc", b.gradients(loss, operands), strict=True):
        b.output(gradient, f"d{name}")

    outputs = prepare(b).run({"a": 1.0, "b": 7.0, "c": 2.0})
    assert outputs == {"loss": 20 + 420 + 240, "da": 10, "db": 7, "dc": 30}


@pytest.mark.parametrize("modifies", [(), (0,)])
def test_the_call_site_model_keeps_two_calls_of_one_graph_apart(modifies):
    copy = Builder("sub")
    copy.output(copy.write(copy.input((4, 4)), copy.input((4, 4))))
    b = Builder()
    t0, t1, t2, t3 = (b.variable(f"t{n}", COUNTING + 100 * n) for n in range(4))
    b.output(*b.call(copy, t0, t1, modifies=modifies), "t4")
    b.output(*b.call(copy, t2, t3, modifies=modifies), "t5")
    executable = prepare(b)

    outputs = executable.run()
    close(outputs["t4"], COUNTING + 100)
    close(outputs["t5"], COUNTING + 300)
    for n, source in enumerate((1, 1, 3, 3) if modifies else range(4)):
        close(executable.read(f"t{n}"), COUNTING + 100 * source)


def sgd_by_hand(momentum, dampening):
    def step(w, g, state, _):
        state["v"] = momentum * state.get("v", 0) + (1 - dampening) * (g + 0.1 * w)
        return w - 0.1 * state["v"]

    return step


def adam_by_hand(is_lamb):
    def step(w, g, state, t):
        g = g + 0.1 * w
        state["m"] = 0.99 * state.get("m", 0) + 0.01 * g
        state["v"] = 0.9 * state.get("v", 0) + 0.1 * g**2
        x = state["m"] / (1 - 0.99**t) / (np.sqrt(state["v"] / (1 - 0.9**t)) + 1e-6)
        trust = min(np.linalg.norm(w), 10) / np.linalg.norm(x) if is_lamb else 1
        return w - 0.1 * trust * x

    return step


SGD, Adam, LAMB = ipusim.optimizers.SGD, ipusim.optimizers.Adam, ipusim.optimizers.LAMB
MOMENTUM = {"momentum": 0.8, "dampening": 0.1, "velocity_scaling": 0.1, "weight_decay": 0.1}
MOMENTS = {"beta1": 0.99, "beta2": 0.9, "weight_decay": 0.1, "weight_decay_mode": "l2"}
OPTIMIZERS = {
    "SGD0": (SGD(0.1, weight_decay=0.1), sgd_by_hand(0, 0)),
    "SGD1": (SGD(0.1, combined=True, **MOMENTUM), sgd_by_hand(0.8, 0.1)),
    "SGD2": (SGD(0.1, **MOMENTUM), sgd_by_hand(0.8, 0.1)),
    "Adam": (Adam(0.1, **MOMENTS), adam_by_hand(is_lamb=False)),
    "Lamb": (LAMB(0.1, **MOMENTS), adam_by_hand(is_lamb=True)),
}


def add_optimizer(b, optimizer, weights, gradients):
    leaves, tree = jax.tree.flatten(optimizer.init([w.data for w in weights]))
    state = [b.variable(f"state{n}", leaf) for n, leaf in enumerate(leaves)]

    def update(w0, w1, g0, g1, *old):
        (change0, change1), new = optimizer.update([g0, g1], tree.unflatten(old), [w0, w1])
        return w0 + change0, w1 + change1, *jax.tree.leaves(new)

    with b.settings(section=Section.UPDATE):
        totals = [b.op("accumulate", gradient) for gradient in gradients]
        results = ipusim.custom_op(update).add_to(b, *weights, *totals, *state)
    for variable, new in zip([*weights, *state], results, strict=True):
        b.update(variable, new)


@pytest.mark.parametrize("accumulation", [pytest.param(1, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_optimizer_model(name, accumulation):
    optimizer, by_hand = OPTIMIZERS[name]
    b = Builder()
    weights = [b.variable("t0", COUNTING), b.variable("t1", COUNTING[0])]
    loss = l1(b, b.add(weights[1], b.matmul(weights[0], b.stream("t2", (4, 4)))), 1.0)
    add_optimizer(b, optimizer, weights, b.gradients(loss, weights))
    executable = prepare(b, device_iterations=2, accumulation=accumulation)
    data = normal(2, accumulation, 4, 4)
    executable.run({"t2": data.reshape(-1, 4, 4)})

    matrix, bias, states = COUNTING.astype(float), COUNTING[0].astype(float), ({}, {})
    for t, micro_batches in enumerate(data, 1):
        slopes = np.sign(matrix @ micro_batches + bias) / 16
        matrix = by_hand(matrix, np.einsum("mij,mkj->ik", slopes, micro_batches), states[0], t)
        bias = by_hand(bias, slopes.sum((0, 1)), states[1], t)
    close(executable.read("t0"), matrix)
    close(executable.read("t1"), bias)
    assert len(ops_of(executable, "loop")) == 1 + (accumulation > 1)
