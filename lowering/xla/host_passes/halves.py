"""The program for half of a batch, if a convolutional network treats its samples apart.

XLA's convolutions leave a second core partly idle, and it runs one kernel of a program at a time.
Two runs at once fill the gaps.
"""

import dataclasses

from ipusim.ir.editing import clone_program
from ipusim.ir.graph import Op
from ipusim.ir.ops.compute import Conv
from ipusim.ir.program import Program
from ipusim.ir.transforms.memory.sharding.following import Follower
from ipusim.ir.transforms.memory.sharding.forms import Split
from ipusim.lowering.xla.host_passes.inlining import InlineCalls

LEAST_PRODUCTS = 10**9  # some ten milliseconds


def half_of(program: Program) -> Program | None:
    """Its batch inputs and all its outputs are half as long."""
    axes = program.batch_inputs()
    is_even = all(axis == 0 and x.shape[0] % 2 == 0 for x, axis in axes.items())
    is_pure = program.replicas == 1 and not program.main.updates and not program.buffers()
    if not (axes and is_even and is_pure):
        return None
    if not any(isinstance(op, Conv) for op in program.ops()):
        return None
    whole = clone_program(program)
    InlineCalls().run(whole)
    main, follower = whole.main, Follower(2)
    if sum(map(_products, main.ops)) < LEAST_PRODUCTS or any(op.resources for op in main.ops):
        return None
    batch = whole.batch_inputs()
    trail = follower.follow_inside(main, [Split(0) if x in batch else None for x in main.inputs])
    if trail is None or any(trail.forms.get(y) != Split(0) for y in main.outputs):
        return None
    half = follower.sharded_graph(main, trail, [Split(0)] * len(main.outputs))
    which = half.inputs.pop()
    if which in half.reads():
        return None
    for old, new in zip(main.inputs, half.inputs, strict=True):
        new.kind = old.kind
    return dataclasses.replace(whole, main=half)


def _products(op: Op) -> int:
    if not isinstance(op, Conv) or not op.output.size:
        return 0
    return op.output.size * op.inputs[1].size // op.output.shape[op.out_spec[1]]
