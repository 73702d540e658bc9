"""Cuts a scan over layers into runs of trips, and whatever else has a row a layer with it."""

import dataclasses
import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from ipusim.ir.axes import Reduce
from ipusim.ir.editing import Emitter, clone, with_entry
from ipusim.ir.graph import Graph, Op, Spec, Tensor
from ipusim.ir.ops.control import Loop
from ipusim.ir.ops.markers import Gradient
from ipusim.ir.ports import Anchor
from ipusim.ir.program import Program
from ipusim.ir.transforms.memory.layers import ROWS, layer_cuts
from ipusim.ir.transforms.memory.sharding import pieces
from ipusim.ir.transforms.memory.sharding.following import unshare_fills
from ipusim.ir.transforms.memory.sharding.forms import Cut, Split
from ipusim.ir.transforms.simplify.prune import prune


def cut_scan(program: Program, loop: Loop, lengths: Sequence[int]) -> dict[Op, list[Op]]:
    """Returns, for each op that is cut, its runs in the order in which the loop makes them."""
    unshare_fills(program.main)
    edges = [0, *itertools.accumulate(lengths[::-1] if loop.reverse else lengths)]
    cutter = _Runs(program, list(itertools.pairwise(edges)))
    runs = cutter.cut(*layer_cuts(program.main, [loop]))
    return {op: ops[::-1] if loop.reverse else ops for op, ops in runs.items()}


class _Runs:
    def __init__(self, program: Program, runs: list[tuple[int, int]]) -> None:
        self._program, self._runs, self._count = program, runs, runs[-1][1]
        self._e = Emitter(program.main)
        self._parts: dict[
            Tensor, tuple[int, list[Tensor]]
        ] = {}  # with the axis that they lie along
        self._wholes: dict[Tensor, Tensor] = {}

    def cut(self, cuts: dict[Op, Cut], inputs: set[Tensor]) -> dict[Op, list[Op]]:
        graph, e = self._program.main, self._e
        graph.inputs = [
            part for x in graph.inputs for part in (self._declared(x) if x in inputs else [x])
        ]
        originals, graph.ops = graph.ops, []
        made: dict[Op, list[Op]] = {}
        for op in originals:
            e.settings, e.origin = op.settings, op.origin
            op.after = tuple(new for earlier in op.after for new in made.get(earlier, [earlier]))
            if op in cuts:
                made[op] = self._emit(op, cuts[op])
                continue
            if isinstance(op, Gradient):
                self._expand(op)
            op.inputs = list(map(self._whole, op.inputs))
            graph.ops.append(op)
        self._finish(graph, inputs)
        prune(graph)
        return made

    def _declared(self, x: Tensor) -> list[Tensor]:
        self._parts[x] = 0, [Tensor(*self._spec(x, 0, run), kind=x.kind) for run in self._runs]
        for part, name in zip(self._parts[x][1], self._names(x.name, x), strict=True):
            part.name = name
        return self._parts[x][1]

    def _names(self, name: str, x: Tensor) -> list[str]:
        ports, port = self._program.ports, self._program.port(name)
        own = {
            f"{name}[{a}:{b}]": dataclasses.replace(port, rows_of=(name, x.shape, a, b))
            for a, b in self._runs
        }
        ports.update(own)
        return list(own)

    def _spec(self, x: Tensor, axis: int, run: tuple[int, int]) -> Spec:
        length = x.shape[axis] // self._count * (run[1] - run[0])
        return Spec(with_entry(x.shape, axis, length), x.dtype)

    def _whole(self, x: Tensor) -> Tensor:
        if x in self._parts and x not in self._wholes:
            axis, parts = self._parts[x]
            with self._beside(parts[-1]):
                self._wholes[x] = self._e.op("concat", *parts, axis=axis)
        return self._wholes.get(x, x)

    def _beside(self, x: Tensor) -> AbstractContextManager[object]:
        """What is made of a micro-batch's tensor must not wait for the update that reads it."""
        maker = next((op for op in reversed(self._e.graph.ops) if x in op.outputs), None)
        return self._e.like(maker) if maker else nullcontext()

    def _part(self, x: Tensor, form: object, number: int) -> Tensor:
        if not isinstance(form, Split):
            return self._whole(x)
        if x in self._parts and self._parts[x][0] == form.axis:
            return self._parts[x][1][number]
        start, stop = (x.shape[form.axis] // self._count * n for n in self._runs[number])
        with self._beside(whole := self._whole(x)):
            return self._e.slice_axis(whole, form.axis, start, stop)

    def _emit(self, op: Op, cut: Cut) -> list[Op]:
        is_reversed = isinstance(op, Loop) and op.reverse
        made: dict[int, Op] = {}
        state: list[Tensor] = []
        for number in sorted(range(len(self._runs)), reverse=is_reversed):
            run = self._runs[number]
            operands = [
                self._part(x, form, number) for x, form in zip(op.inputs, cut.inputs, strict=True)
            ]
            operands[: len(state)] = state
            if isinstance(op, Loop):
                attrs = {"count": run[1] - run[0], "body": clone(op.body)}
            else:
                results = [
                    self._spec(y, form.axis, run) if isinstance(form, Split) else y.spec
                    for y, form in zip(op.outputs, cut.outputs, strict=True)
                ]
                attrs = op.resized([x.spec for x in operands], results)
            new = made[number] = self._e.emit(op.kind, operands, **op.attrs | attrs)
            new.after = op.after
            state = op.result_parts(new.outputs).carried if isinstance(op, Loop) else []
        for position, (y, form) in enumerate(zip(op.outputs, cut.outputs, strict=True)):
            parts = [made[number].outputs[position] for number in range(len(made))]
            if isinstance(form, Split):
                self._parts[y] = form.axis, parts
            elif isinstance(form, Reduce):
                for part in parts:
                    self._wholes[y] = pieces.folded(self._e, self._wholes.get(y), part, form)
            else:
                self._wholes[y] = state[position]
                state[position].name = y.name
        return [made[number] for number in range(len(made))]

    def _expand(self, op: Gradient) -> None:
        """A tensor that is made in parts has a gradient for each."""
        wrt, gradients, required = list[Tensor](), list[Tensor](), list[int]()
        for position, (x, dx) in enumerate(zip(op.wrt, op.outputs, strict=True)):
            axis, parts = self._parts.get(x, (0, [x]))
            own = [dx] if x not in self._parts else [Tensor(*part.spec) for part in parts]
            self._parts.update({dx: (axis, own)} if x in self._parts else {})
            required += range(len(wrt), len(wrt) + len(parts)) if position in op.required else ()
            wrt, gradients = [*wrt, *parts], [*gradients, *own]
        op.inputs, op.outputs, op.required = [*op.inputs[:2], *wrt], gradients, tuple(required)

    def _finish(self, graph: Graph, inputs: set[Tensor]) -> None:
        program, numbers = self._program, range(len(self._runs))
        updates, graph.updates = graph.updates, {}
        for old, new in updates.items():
            for n in numbers if old in inputs else ():
                graph.updates[self._parts[old][1][n]] = self._part(new, ROWS, n)
            graph.updates.update({} if old in inputs else {old: self._whole(new)})
        outputs: dict[str, Tensor] = {}
        for name, y in zip(program.output_names, graph.outputs, strict=True):
            is_in_rows = y in self._parts and self._parts[y][0] == 0 and y.shape[0] == self._count
            if is_in_rows and program.anchors.get(name, Anchor()) == Anchor():
                outputs.update(zip(self._names(name, y), self._parts[y][1], strict=True))
            else:
                outputs[name] = self._whole(y)
        program.output_names, graph.outputs = list(outputs), list(outputs.values())
