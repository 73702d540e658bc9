import numpy as np

import ipusim
from ipusim.ir import Builder

b = Builder()
x = b.stream("x", (8, 4))
w = b.variable("w", np.ones((4, 2)))
loss = b.reduce(b.op("square", b.matmul(x, w)), name="loss")
(gradient,) = b.gradients(loss, [w])
b.update(w, b.sub(w, b.mul(gradient, 0.01)))
b.output(loss)

program = ipusim.compile(b, target="gc200")
inputs = {"x": np.ones((8, 4))}
assert program.run(inputs)["loss"] > program.run(inputs)["loss"]
print(program.ir(), program.report(), program.read("w"))


b = Builder()
counts = b.variable("counts", np.zeros(4))
b.in_place("add", b.view("slice", counts, starts=(1,), stops=(3,), steps=(1,)), 5)
program = ipusim.compile(b)
program.run()
assert program.read("counts").tolist() == [0, 5, 5, 0]


import jax
import jax.numpy as jnp

quantise = ipusim.custom_op(
    jnp.round,
    shape=lambda x: x,
    gradient=lambda operands, result, result_gradient: result_gradient,
    cycles=lambda x: 100 + x.size // 1000,
)
assert jax.grad(ipusim.jit(quantise))(0.3) == 1


def use_cosines(program):
    def rule(emitter, op):
        return [emitter.op("cos", *op.inputs)] if op.kind == "sin" else None

    for graph in program.graphs():
        ipusim.ir.rewrite(graph, rule)


f = ipusim.jit(jnp.sin, options=ipusim.Options(passes={"forward": use_cosines}))
assert f(0.0) == 1

prepared = f.inspect(0.0)
print(prepared.passes, prepared.timings, prepared.hash)
assert "sin(" in prepared.text("imported")
prepared.save("graph.dot")
prepared.save("graph.json", "imported")
