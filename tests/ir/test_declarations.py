"""Ops, ports, tensors and passes say what they are, and nothing is read into a name or a size."""

import copy
import dataclasses
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipusim
from ipusim._core.passes import host_passes_for, passes_for
from ipusim.ir import Builder, Op, Pass, PassManager, Purpose, Role, Trait, from_json, to_json
from ipusim.ir.graph import KINDS
from ipusim.ir.ops.control import Loop
from ipusim.ir.transforms.simplify.prune import prune
from tests.checks import normal

PARAMS, BATCH = [normal(8, 8, seed=n) for n in range(4)], normal(16, 8)
PIPELINED = {"accumulation": 4, "ipus_per_replica": 2, "pipeline": True}


def loss(params, x):
    for w in params:
        x = jnp.tanh(x @ w)
    return (x**2).mean()


def prepared(**options):
    return ipusim.Trainer(loss, optax.adam(0.1), options=options).inspect(PARAMS, BATCH)


def purposes(program):
    return {x.purpose for graph in program.graphs() for x in graph.tensors()} - {None}


def test_an_op_follows_its_kind_and_its_attributes():
    b = Builder()
    op = b.emit("reduce", b.stream("x", (4, 2)), axes=(0,))
    assert op.has(Trait.ARITHMETIC) and op.axes == (0,)
    op.attrs["op"] = "max"
    assert op.op == "max" and not op.has(Trait.ARITHMETIC)
    op.axes = (1,)
    assert op.attrs == {"op": "max", "axes": (1,)}
    op.kind, op.attrs = "identity", {}
    assert op.has(Trait.VIEW) and not hasattr(op, "axes")


def test_no_attribute_hides_a_member_of_every_op():
    members = {*dir(Op), *(field.name for field in dataclasses.fields(Op))}
    assert {name for cls, _ in KINDS.values() for name in cls.attributes} & members == set()


def test_an_unknown_op_is_taken_to_have_effects():
    b = Builder()
    b.graph.ops.append(unknown := Op("mystery", [b.stream("x", ())], []))
    prune(b.graph)
    assert b.graph.ops == [unknown] and not unknown.is_repeatable


@pytest.mark.parametrize(
    ("attrs", "message"),
    [
        ({"axes": (0,), "axis": 0}, "no attribute 'axis'. Did you mean 'axes'"),
        ({}, "value for axes"),
    ],
)
def test_wrong_attributes_are_named(attrs, message):
    b = Builder()
    with pytest.raises(ipusim.GraphError, match=message):
        b.op("reduce", b.stream("x", (4,)), **attrs)


def test_a_loop_names_its_parts():
    def f(start, rows, w):
        return jax.lax.scan(lambda c, row: (c * w.sum() + row.sum(), row * c), start, rows)

    program = ipusim.jit(f).inspect(1.0, normal(5, 2), normal(3)).at("imported")
    (loop,) = (op for op in program.ops() if isinstance(op, Loop))
    assert [[x.name for x in part] for part in loop.operands] == [["start"], ["rows"], ["w"]]
    assert [[x.shape for x in part] for part in loop.parameters] == [[()], [(2,)], [(3,)]]
    assert [(x.shape, row.shape) for x, row in loop.stacks.items()] == [((5, 2), (2,))]


def test_a_name_makes_no_stash():
    b = Builder()
    x = b.stream("stash/0", (512, 512))
    y = b.matmul(x, x, name="stashed_hidden")
    b.output(b.matmul(y, y))
    assert ipusim.compile(b).report().stash_bytes == 0


def test_a_stash_needs_no_name():
    def forget_names(program):
        for x in (x for graph in program.graphs() for x in graph.tensors()):
            x.name = "" if x.purpose is Purpose.STASH else x.name

    nameless = prepared(**PIPELINED, passes={"final": forget_names})
    assert nameless.report.stash_bytes == prepared(**PIPELINED).report.stash_bytes > 0


def test_passes_say_why_they_made_a_tensor():
    assert purposes(prepared().program) == {Purpose.GRADIENT}
    assert purposes(prepared(**PIPELINED, recompute="all").program) == set(Purpose)


def test_ports_hold_wherever_passes_move_their_values():
    options = {"replicas": 2, "accumulation": 2, "shard_optimizer_state": True}
    program = prepared(**options, offload=("weights", "optimizer_state")).program
    ports = {buffer.name: program.port(buffer) for buffer in program.buffers()}
    assert ports["batch"] == ipusim.ir.Port(Role.BATCH, batch_axis=0, per_replica=True)
    assert ports["0"].role is Role.WEIGHTS
    assert ports["optimizer_state/0/mu/0"].shard_of == (8, 8)
    seeds = [x.name for x in program.main.inputs if program.port(x).role is Role.SEED]
    assert seeds == ["step", "seed"]


def test_json_keeps_ports_and_purposes():
    program = prepared(**PIPELINED, replicas=2, shard_optimizer_state=True).program
    loaded = from_json(to_json(program))
    assert loaded.ports == program.ports and purposes(loaded) == purposes(program)


EVERYTHING = ipusim.Options(
    **PIPELINED,
    replicas=2,
    recompute="all",
    batch_serialization=2,
    shard_optimizer_state=True,
    merge_updates="all",
    merge_collectives=True,
    offload=("weights",),
    numerics="ipu",
    stochastic_rounding=True,
    floating_point_checks=True,
)


def test_a_pass_on_the_wrong_side_of_another_is_refused():
    target = ipusim.target("gc200")
    tried = 0
    for passes in (
        passes_for(EVERYTHING, target),
        host_passes_for(prepared().program, EVERYTHING, target),
    ):
        PassManager(passes)
        for step in passes:
            others = [each for each in passes if each is not step]
            names = {each.name for each in others}
            for needed, moved in (
                (step.follows, [step, *others]),
                (step.precedes, [*others, step]),
            ):
                if names.intersection(needed):
                    tried += 1
                    with pytest.raises(ipusim.GraphError, match=r"must run (after|before)"):
                        PassManager(moved)
    assert tried > 30


def test_passes_name_only_passes_that_exist():
    own = [cls for cls in Pass.__subclasses__() if cls.__module__.startswith("ipusim.")]
    named = set(itertools.chain.from_iterable((*cls.follows, *cls.precedes) for cls in own))
    assert named and named <= {cls.__name__ for cls in own}


def test_a_users_pass_states_its_place_too():
    class Late(Pass):
        follows = ("Autodiff",)

        def run(self, program):
            program.note("ran")

    assert prepared(passes={"backward": Late()}).program.notes == ["ran"]
    with pytest.raises(ipusim.GraphError, match="Late must run after Autodiff"):
        prepared(passes={"forward": Late()})


def test_a_users_pass_may_have_the_name_of_one_of_ours():
    class Offload(Pass):
        def run(self, program):
            program.note("ran")

    assert prepared(passes={"imported": Offload()}).program.notes == ["ran"]


@pytest.mark.parametrize("name", ["abs", "sort", "cumsum"])
def test_a_custom_op_is_not_known_by_its_name(name):
    centre = ipusim.custom_op(lambda x: x - x.mean(0), name=name)
    f = ipusim.jit(lambda x: centre(jnp.sin(x)), options={"batch_serialization": 4})
    with pytest.warns(ipusim.IpusimWarning, match="not known to keep samples apart"):
        np.testing.assert_allclose(f(BATCH), centre(np.sin(BATCH)), atol=1e-6)


def test_the_tables_of_ports_are_a_dictionary_and_a_set():
    program = prepared().at("imported")
    axes, copied = program.batch_axes, copy.deepcopy(program.per_replica)
    program.batch_axes = {}
    program.per_replica.difference_update(["batch"])
    assert program.port("batch") == ipusim.ir.Port(Role.BATCH) and copied == {"batch"}
    program.batch_axes = axes
    assert json.dumps({"other": 1} | program.batch_axes) == '{"other": 1, "batch": 0}'


def test_a_constant_is_written_and_read_in_its_own_order():
    b, w = Builder(), normal(3, 8)
    b.output(b.matmul(b.stream("x", BATCH.shape), b.transpose(b.variable("w", w))), "y")
    program = b.program()
    program.ports["w"] = ipusim.ir.Port(Role.CONSTANT)
    executable = ipusim.compile(program, options={"patterns": "none"})
    assert executable.inspect().runnable.port("w").stored_as == (1, 0)
    np.testing.assert_allclose(executable.run({"x": BATCH})["y"], BATCH @ w.T, atol=1e-5)
    np.testing.assert_array_equal(executable.read("w"), w)


def test_variables_outlive_a_run_that_fails():
    def refuse(x):
        raise ValueError("no")

    b = Builder()
    w = b.variable("w", np.ones(4))
    b.update(w, ipusim.custom_op(lambda x: jax.pure_callback(refuse, x, x)).add_to(b, w))
    executable = ipusim.compile(b)
    with pytest.raises(Exception, match="no"):
        executable.run()
    assert executable.read("w").tolist() == [1] * 4


def test_host_passes_are_verified_too(monkeypatch):
    def run(self, program):
        program.main.ops.reverse()

    monkeypatch.setattr("ipusim.lowering.xla.host_passes.rounding.RoundResults.run", run)
    f = ipusim.jit(lambda x: jnp.sin(x) * x, options={"numerics": "ipu", "verify_passes": True})
    with pytest.raises(ipusim.GraphError, match="Pass RoundResults left the program malformed"):
        f(np.ones(2, np.float16))
