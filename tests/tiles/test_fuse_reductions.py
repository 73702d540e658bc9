import numpy as np

from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Graph, Kind, Spec
from ipusim.ir.program import Program
from ipusim.ir.transforms.simplify.fuse_reductions import FuseReductions
from ipusim.ir.verifier import verify

HALF = np.dtype("float16")


def fused(build):
    emitter = Emitter(Graph("main"))
    x = emitter.parameter(Spec((4, 8), HALF), "x", Kind.STREAM)
    emitter.graph.outputs = build(emitter, x)
    program = Program(emitter.graph, [f"out{i}" for i in range(len(emitter.graph.outputs))])
    FuseReductions().run(program)
    verify(program)
    return [op.attrs.get("op", op.kind) for op in program.main.ops]


def sum_of_halves(emitter, x, axis):
    wide = emitter.op("reduce", emitter.cast(x, "float32"), axes=(axis,))
    return emitter.cast(wide, HALF)


def test_a_sum_of_squared_halves_becomes_one_op():
    assert fused(lambda e, x: [sum_of_halves(e, e.op("mul", x, x), 1)]) == ["square_add"]


def test_chained_sums_are_each_fused():
    def build(e, x):
        return [sum_of_halves(e, e.op("square", sum_of_halves(e, x, 1)), 0)]

    assert fused(build) == ["add", "square_add"]


def test_a_square_that_is_needed_elsewhere_stays():
    def build(e, x):
        square = e.op("square", x)
        return [square, e.op("reduce", square, axes=(0,))]

    assert fused(build) == ["square", "add"]
