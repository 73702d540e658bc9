"""Lets a backward pass run a subgraph again, though an effect in it must happen only once.

The forward op also returns what its effects gave. Its replay takes that, and has no effect.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ipusim.ir.editing import Emitter, unshared
from ipusim.ir.graph import Graph, Op, Tensor
from ipusim.ir.ops.control import Call, Control, Loop, Parts
from ipusim.ir.ops.opaque import Opaque


@dataclass(frozen=True)
class Replayed:
    """The derivative of an op that has already run, which ignores the recordings after it."""

    function: Callable[..., Any] | None
    operands: int

    def __call__(self, *values: Any) -> Any:
        if self.function is None:
            raise ValueError("its trip count is unknown.")
        return self.function(*values[: self.operands])


def replay_of(op: Control) -> Control:
    """Has `op` record its effects, and returns an op of no graph that repeats the rest of it.

    The replay takes the recordings as its last operands or, in a loop, as its last scanned ones.
    """
    results = list(op.outputs)
    op.map_subgraphs(unshared)
    replays, recorded = zip(*map(_replayed_graph, op.bodies), strict=True)
    twin = dataclasses.replace(
        op,
        inputs=list(op.inputs),
        attrs=dict(op.attrs),
        after=(),
        outputs=[Tensor(*y.spec) for y in results],
    )
    if isinstance(op, Loop) and isinstance(twin, Loop):
        twin.body, (body,), (rows,) = replays[0], replays, recorded
        given = twin.bindings | {new: op.add_stack(old) for old, new in rows.items()}
        carried, scanned, captured = twin.parts(body.inputs)
        twin.rebind(Parts(carried, [*scanned, *rows.values()], captured), given)
        return twin

    # All branches have one signature, so each returns zeros for the recordings of the others.
    every = [
        (body, old, new)
        for body, own in zip(op.bodies, recorded, strict=True)
        for old, new in own.items()
    ]
    for body, replay in zip(op.bodies, replays, strict=True):
        for owner, old, new in every:
            body.outputs.append(old if owner is body else Emitter(body).full(old.spec))
            replay.inputs.append(new if owner is body else Tensor(*new.spec))
    recordings = [Tensor(*old.spec) for _, old, _ in every]
    op.outputs, twin.inputs = [*results, *recordings], [*op.inputs, *recordings]
    twin.map_subgraphs(dict(zip(op.bodies, replays, strict=True)).__getitem__)
    if isinstance(op, Call) and isinstance(twin, Call) and op.derivative:
        twin.derivative = Replayed(op.derivative, len(op.inputs))
    return twin


def _replayed_graph(body: Graph) -> tuple[Graph, dict[Tensor, Tensor]]:
    """A copy without effects, and the new inputs that it needs, by what they are in `body`."""
    e = Emitter(Graph(body.name))
    values = {x: e.parameter_like(x) for x in body.inputs}
    recorded: dict[Tensor, Tensor] = {}
    for op in body.ops:
        results = list(op.outputs)
        if not op.resources:
            e.copy_ops([op], values)
        elif results:
            is_counted = isinstance(op, Control) and not (isinstance(op, Loop) and op.condition)
            twin = replay_of(op) if is_counted and isinstance(op, Control) else _recalled(op)
            for y in op.outputs:
                if y in twin.inputs:
                    values[y] = recorded[y] = Tensor(*y.spec)
            (copy,) = e.copy_ops([twin], values)
            values.update(zip(results, copy.outputs, strict=True))
    e.graph.outputs = [values.get(y, y) for y in body.outputs]
    return e.graph, recorded


def _recalled(op: Op) -> Op:
    """A call that returns the results of `op`, and has its derivative."""
    inputs = [*op.inputs, *op.outputs]
    parameters = [Tensor(*x.spec) for x in inputs]
    body = Graph("recalled", parameters, parameters[len(op.inputs) :])
    derivative = Replayed(op.function if isinstance(op, Opaque) else None, len(op.inputs))
    attrs = Call.defaults | {"body": body, "derivative": derivative}
    return Op("call", inputs, [Tensor(*y.spec) for y in op.outputs], attrs, op.settings, op.origin)
