import numpy as np
import pytest

import ipusim
from ipusim.ir import Builder
from ipusim.lowering.xla.evaluate import Evaluator

OPTIONS = ipusim.Options(verify_passes=True)


def compiled(builder):
    return ipusim.compile(builder, options=OPTIONS)


def test_a_write_to_a_variable_becomes_its_update():
    b = Builder()
    w = b.variable("w", [1.0, 2.0])
    before = b.mul(w, 10.0)
    written = b.in_place("add", w, 1.0)
    after = b.mul(w, 100.0)
    b.order(before, written)
    b.order(written, after)
    b.output(before, "before")
    b.output(after, "after")
    assert {op.kind for op in b.program().ops()} == {"mul", "add"}
    executable = compiled(b)
    executable.run()
    outputs = executable.run()
    np.testing.assert_array_equal(outputs["before"], [20, 30])
    np.testing.assert_array_equal(outputs["after"], [300, 400])
    np.testing.assert_array_equal(executable.read("w"), [3, 4])


def test_a_constraint_added_last_decides_what_is_read():
    b = Builder()
    w = b.variable("w", 1.0)
    read = b.mul(w, 10.0)
    b.order(b.write(w, 5.0), read)
    b.output(read, "read")
    assert compiled(b).run()["read"] == 50


def test_an_unordered_write_is_refused_with_both_lines():
    b = Builder()
    w = b.variable("w", [1.0, 2.0])
    b.output(b.mul(b.view("reverse", w, axes=[0]), 2.0))
    b.in_place("add", w, 1.0)
    with pytest.raises(ipusim.GraphError, match=r"add at .*test_aliases.*mul at .*test_aliases"):
        b.program()
    assert b.program(check_order=False).main.updates


def test_writes_to_disjoint_parts_need_no_order():
    def program(second_start):
        b = Builder()
        w = b.variable("w", np.zeros(6))
        for start in (0, second_start):
            b.in_place("add", b.view("slice", w, starts=[start], stops=[6], steps=[2]), start + 1.0)
        return b

    executable = compiled(program(1))
    executable.run()
    np.testing.assert_array_equal(executable.read("w"), [1, 2, 1, 2, 1, 2])
    with pytest.raises(ipusim.GraphError, match="ambiguity"):
        program(2).program()


@pytest.mark.parametrize("seed", range(4))
def test_random_views_and_writes_agree_with_a_flat_memory(seed):
    rng = np.random.default_rng(seed)
    b = Builder()
    memory = np.arange(24, dtype=np.float32)
    cells = np.arange(24).reshape(2, 3, 4)
    x, y = (b.variable(name, memory[c]) for name, c in zip("xy", cells, strict=True))
    views = [(x, cells[0]), (y, cells[1]), (b.view("concat", x, y, axis=0), np.vstack(cells))]
    last = None
    for step in range(12):
        t, at = views[rng.integers(len(views))]
        start, stride = int(rng.integers(len(at))), int(rng.integers(1, 3))
        bounds = {"starts": [start, 0], "stops": at.shape, "steps": [stride, 1]}
        kind, attrs, at = [
            ("transpose", {"permutation": [1, 0]}, at.T),
            ("reverse", {"axes": [1]}, at[:, ::-1]),
            ("reshape", {"shape": at.shape[::-1]}, at.reshape(at.shape[::-1])),
            ("slice", bounds, at[start::stride]),
        ][rng.integers(4)]
        written = b.in_place("sub", b.view(kind, t, **attrs), float(2**step))
        memory[at] -= 2**step
        if last:
            b.order(last, written)
        last = written
        views.append((written, at))
    for t, _ in views:
        b.output(t)
    main = b.program().main
    results = Evaluator().run(main, [v.data for v in main.inputs])
    for result, (_, at) in zip(results, views, strict=False):
        np.testing.assert_array_equal(result, memory[at])


def test_a_call_copies_back_only_what_it_modifies():
    body = Builder("bump")
    first, second = body.input(()), body.input(())
    body.output(body.add(body.in_place("add", first, 1.0), body.in_place("add", second, 1.0)))
    b = Builder()
    u, v = b.variable("u", 1.0), b.variable("v", 10.0)
    (total,) = b.call(body, u, v, modifies=[1])
    b.output(b.add(total, v), "y")
    executable = compiled(b)
    assert executable.run()["y"] == 13 + 11
    assert (executable.read("u"), executable.read("v")) == (1, 11)


def test_a_loop_streams_through_buffers_and_modifies_its_operand():
    b = Builder()
    xs, ys = b.host_buffer("xs", (2,), slots=3), b.host_buffer("ys", (2,), slots=3)
    saved = b.remote_buffer("saved", (2,), slots=2)
    body = Builder("step")
    total = body.in_place("add", body.input((2,)), body.load(xs))
    body.store(ys, total)
    body.output(total)
    (last,) = b.loop(body, 3, [b.variable("total", np.zeros(2))], modifies=[0])
    b.store(saved, last, slot=1)
    executable = compiled(b)
    data = np.arange(6.0).reshape(3, 2)
    np.testing.assert_array_equal(executable.run({"xs": data})["ys"], data.cumsum(0))
    np.testing.assert_array_equal(executable.read("total"), data.sum(0))
    np.testing.assert_array_equal(executable.read("saved"), [[0, 0], data.sum(0)])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b, w: b.view("exp", w), "exp is no view"),
        (lambda b, w: b.in_place("add", w, np.ones((3, 2))), "cannot overwrite"),
        (lambda b, w: b.load(b.remote_buffer("r", ()), 1), "no slot 1"),
        (lambda b, w: b.load(b.host_buffer("h", ()), 0), "in turn"),
        (lambda b, w: b.host_buffer("h", (), slots=0), "1 or more slots"),
        (lambda b, w: b.call(Builder("f"), modifies=[0]), "no inputs at"),
    ],
)
def test_misuse_is_named(build, message):
    b = Builder()
    with pytest.raises(ipusim.GraphError, match=message):
        build(b, b.variable("w", [1.0, 2.0]))
