"""What users' passes could do with the IR of the release, they still can."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipusim
from ipusim import ir

X = np.float32([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]])
W = np.float32([[1, 2, 3], [4, 5, 6]])
FLOAT = np.dtype("float32")


def row_sums_of_sines():
    b = ir.Builder()
    b.output(b.reduce(b.op("sin", b.stream("x", X.shape, batch_axis=0)), [1]), "y")
    return b.program()


def product_graph():
    x = ir.Tensor(X.shape, FLOAT, "x", ir.Kind.STREAM)
    w = ir.Tensor(W.shape, FLOAT, "w", ir.Kind.VARIABLE, W)
    y = ir.Tensor(X.shape, FLOAT)
    return ir.Graph("main", [x, w], [y], [ir.Op("mul", [x, w], [y])])


def only(program, kind):
    (op,) = (op for op in program.ops() if op.kind == kind)
    return op


def compiled(program, **options):
    return ipusim.compile(program, options=ipusim.Options(**options))


def assert_gives(expected, program, x=X, **options):
    np.testing.assert_allclose(compiled(program, **options).run({"x": x})["y"], expected, 1e-5)


def memory_categories(program):
    return {use.category for use in compiled(program).report().ipus[0].memory if use.total}


def serialized_shape(program):
    """Of the product, when the batch is run one sample at a time."""
    samples = X.shape[program.batch_axes["x"]]
    serialized = compiled(program, batch_serialization=samples).inspect().program
    return next(op.output.shape for op in serialized.ops() if op.kind == "mul" and op.output.rank)


def test_kinds_are_strings_and_attributes_a_dictionary():
    program = row_sums_of_sines()
    assert [op.kind for op in program.ops()] == ["sin", "reduce"]
    op = only(program, "reduce")
    assert isinstance(op.kind, str)
    assert op.attrs == dict(op.attrs) == {**op.attrs} == {"axes": (1,), "op": "add"}
    assert op.attrs["axes"] == (1,) and op.attrs.get("body") is None
    assert "op" in op.attrs and "body" not in op.attrs


def test_a_loop_shows_its_parts_as_attributes():
    body, b = ir.Builder("body"), ir.Builder()
    body.output(body.mul(body.input(X.shape), 2.0))
    b.output(b.loop(body, 3, [b.stream("x", X.shape)])[0], "y")
    program = b.program()
    loop = only(program, "loop")
    assert [loop.attrs[key] for key in ("count", "carried", "sliced")] == [3, 1, 0]
    assert loop.subgraphs == (loop.attrs["body"],)
    loop.attrs["count"] = 4
    only(program, "mul").kind = "add"
    assert_gives(X + 8, program)


def test_a_pass_assigns_a_kind_and_an_attribute():
    def change(program):
        only(program, "sin").kind = "cos"
        only(program, "reduce").attrs["op"] = "max"

    assert_gives(np.cos(X).max(1), row_sums_of_sines(), passes={"forward": change})


def test_a_pass_assigns_all_attributes():
    def change(program):
        op = only(program, "reduce")
        op.attrs = {**op.attrs, "op": "min"}

    assert_gives(np.sin(X).min(1), row_sums_of_sines(), passes={"imported": change})


def test_an_assigned_kind_is_costed_as_that_kind():
    def change(program):
        only(program, "sin").kind = "neg"

    cycles = compiled(row_sums_of_sines(), passes={"final": change}).report().cycles_by("op")
    assert "neg" in cycles and "sin" not in cycles


def test_a_pass_makes_an_op_by_hand():
    def change(program):
        old = only(program, "reduce")
        attrs = {"axes": (1,), "op": "mul"}
        new = ir.Op("reduce", old.inputs, old.outputs, attrs, old.settings, old.origin)
        y = ir.Tensor(new.output.shape, new.output.dtype)
        program.main.ops[-1:] = [new, ir.Op(kind="neg", inputs=[new.output], outputs=[y])]
        program.main.outputs[0] = y

    assert_gives(-np.sin(X).prod(1), row_sums_of_sines(), passes={"forward": change})


def test_a_rule_emits_an_op_with_the_attributes_of_another():
    def rule(emitter, op):
        if op.kind == "reduce":
            return [emitter.op(op.kind, emitter.op("square", *op.inputs), **op.attrs)]
        return None

    program = row_sums_of_sines()
    ir.rewrite(program.main, rule)
    assert_gives(np.square(np.sin(X)).sum(1), program)


def test_replacing_fields_of_an_op():
    program = row_sums_of_sines()
    sine, total = program.main.ops
    settings = dataclasses.replace(sine.settings, priority=2.0)
    program.main.ops = [
        dataclasses.replace(sine, kind="exp", settings=settings),
        dataclasses.replace(total, attrs={**total.attrs, "op": "max"}),
    ]
    assert (sine.kind, total.attrs["op"]) == ("sin", "add")
    assert program.main.ops[0].settings.priority == 2
    assert_gives(np.exp(X).max(1), program)


def test_replacing_fields_of_a_tensor():
    graph = product_graph()
    graph.inputs[1] = graph.ops[0].inputs[1] = dataclasses.replace(graph.inputs[1], data=2 * W)
    assert (graph.inputs[1].name, graph.inputs[1].kind) == ("w", ir.Kind.VARIABLE)
    assert_gives(2 * W * X, ir.Program(graph, ["y"]))


def test_replacing_fields_of_a_program():
    tables = {"per_replica": {"x"}, "batch_axes": {"x": 0}, "roles": {"w": "weights"}}
    program = ir.Program(product_graph(), ["z"], **tables)
    renamed = dataclasses.replace(program, output_names=["y"])
    assert {name: getattr(renamed, name) for name in tables} == tables
    assert_gives(W * X, renamed)
    changed = dataclasses.replace(program, roles={"w": "model_state"}, batch_axes={})
    assert (changed.roles, changed.batch_axes) == ({"w": "model_state"}, {})
    assert program.output_names == ["z"]
    assert {name: getattr(program, name) for name in tables} == tables


def test_the_tables_given_to_a_program_take_effect():
    program = ir.Program(
        product_graph(),
        ["y"],
        per_replica={"x"},
        batch_axes={"x": 1},
        roles={"w": "optimizer_state"},
    )
    both = np.stack([X, -X])
    assert_gives(W * both, program, both, replicas=2)
    assert serialized_shape(program) == (2, 1)
    assert "optimizer_state" in memory_categories(program)


def test_changes_to_the_tables_take_effect():
    program = ir.Program(product_graph(), ["y"])
    assert (program.per_replica, program.batch_axes, program.roles) == (set(), {}, {})
    assert (program.anchors, program.sharded) == ({}, {})
    program.per_replica.add("x")
    program.batch_axes["x"] = 1
    program.roles["w"] = "optimizer_state"
    both = np.stack([X, -X])
    assert_gives(W * both, program, both, replicas=2)
    assert serialized_shape(program) == (2, 1)
    assert "optimizer_state" in memory_categories(program)

    program.roles = {"w": "weights"}
    program.batch_axes.update(x=0)
    program.anchors["y"] = ir.Anchor("sum")
    assert "optimizer_state" not in memory_categories(program)
    assert serialized_shape(program) == (1, 3)
    assert_gives(3 * W * X, program, np.stack([X, 2 * X]), device_iterations=2)


def test_a_pass_reads_the_tables_of_a_training_step():
    seen = {}

    def look(program):
        seen.update(roles=dict(program.roles), axes=dict(program.batch_axes))
        seen.update(per_replica=set(program.per_replica))
        program.note("Looked at.")

    options = ipusim.Options(replicas=2, passes={"imported": look})
    optimizer = optax.sgd(0.1, momentum=0.9)
    trainer = ipusim.Trainer(lambda p, x: jnp.sum(x @ p["w"]), optimizer, options=options)
    assert "Looked at." in trainer.report({"w": W.T}, X).notes
    assert seen["roles"]["w"] == "weights" and "optimizer_state" in seen["roles"].values()
    assert seen["axes"] == {"batch": 0}
    assert "batch" in seen["per_replica"] and "w" not in seen["per_replica"]


@dataclasses.dataclass(frozen=True)
class Swap(ir.Pass):
    old: str
    new: str

    def run(self, program):
        only(program, self.old).kind = self.new


class CountOps(ir.Pass):
    def __init__(self):
        self.counts = []

    def run(self, program):
        self.counts.append(len(list(program.ops())))


def test_own_passes_run_in_order_under_a_manager():
    program, counter = row_sums_of_sines(), CountOps()
    manager = ir.PassManager([Swap("sin", "cos"), counter, Swap("cos", "exp")], verify_each=True)
    assert [name for name, _ in manager.run(program)] == ["Swap", "CountOps", "Swap"]
    assert counter.counts == [2]
    assert "Swap(old='sin', new='cos')" in str(manager)
    assert_gives(np.exp(X).sum(1), program)


@pytest.mark.parametrize("checkpoint", ["imported", "forward", "backward", "loops", "final"])
def test_own_passes_run_at_every_checkpoint(checkpoint):
    options = ipusim.Options(passes={checkpoint: [Swap("sin", "cos"), Swap("cos", "exp")]})
    function = ipusim.jit(jnp.sin, options=options)
    np.testing.assert_allclose(function(X), np.exp(X), 1e-5)
    assert "Swap" in [name for name, _ in function.inspect(X).timings]


def test_a_manager_names_the_pass_that_breaks_a_program():
    manager = ir.PassManager([Swap("sin", "add")], verify_each=True)
    with pytest.raises(ipusim.GraphError, match="Swap"):
        manager.run(row_sums_of_sines())
