"""Runs a model's `forward` once, on one micro-batch with no values, to get its program."""

import collections
import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from ipusim._graphcore.errors import BadState
from ipusim._torch import dtypes
from ipusim._torch.calls import Calls
from ipusim._torch.interpreter import Interpreter
from ipusim._torch.origins import modules_of
from ipusim._torch.run import Run
from ipusim._torch.tensors import Array, Cell, undisturbed
from ipusim._tracing import scopes
from ipusim._tracing.importer import trace
from ipusim.ir.graph import Residence, Tensor
from ipusim.ir.ports import Port, Role
from ipusim.ir.program import Program
from ipusim.poptorch._arguments import Call, rebuilt, tensors_in
from ipusim.poptorch._errors import Error
from ipusim.poptorch._snapshot import Snapshot
from ipusim.poptorch._strategies import Strategy

SEED = "randomSeed___"
_KEY = jax.ShapeDtypeStruct((2,), np.uint32)
_HOOKS: dict[str, Any] = {when: collections.OrderedDict() for when in ("before", "after")}


class Scene:
    """What PopTorch's ops act on while a model is compiled.

    Attributes:
        marks: For some named tensors, settings for the op that made each.
        overlaps: How the transfers of inputs and of results overlap with compute.
    """

    def __init__(self, run: Run, strategy: Strategy) -> None:
        self.run, self.calls, self.strategy = run, Calls(run), strategy
        self.has_blocks, self.anonymous_blocks = False, 0
        self.marks: dict[str, dict[str, Any]] = {}
        self.overlaps: dict[tuple[str, Cell], str] = {}

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For PyTorch to run on real tensors."""
        _OPEN.scene = None
        try:
            with undisturbed():
                yield
        finally:
            _OPEN.scene = self

    def mark(self, x: torch.Tensor, **settings: Any) -> torch.Tensor:
        self.marks[name := f"<mark {len(self.marks)}>"] = settings
        return self.run.apply(lambda value: scopes.name(value, name), x).to(x.dtype)


class _PerThread(threading.local):
    scene: Scene | None = None


_OPEN = _PerThread()


def current() -> Scene | None:
    return _OPEN.scene


def isRunningOnIpu() -> bool:
    """True inside a `forward` that is being compiled."""
    return _OPEN.scene is not None


def _register(when: str, hook: Callable[[], Any]) -> RemovableHandle:
    if not callable(hook):
        raise BadState(f"A hook must be callable, which {hook!r} is not.")
    handle = RemovableHandle(_HOOKS[when])
    _HOOKS[when][handle.id] = hook
    return handle


def registerPreCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    return _register("before", hook)


def registerPostCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    return _register("after", hook)


def variables_of(model: Any) -> dict[str, torch.Tensor]:
    """Tied tensors come once, under their first name."""
    owner = getattr(model, "__self__", model)
    if not isinstance(owner, torch.nn.Module):
        return {}
    return dict([*owner.named_parameters(), *owner.named_buffers()])


def input_name(position: int) -> str:
    return f"input/{position}" if position else "input"


class Capture:
    """
    Attributes:
        program: It has ports and updates, and no outputs yet.
        tensors: The inputs, the variables and the `watched` modules' results, by name.
        result: What `forward` returned, with tensors that only stand for positions.
        results: For each of those, its tensor in the program, or its value if that is constant.
        written: The last value of each input and variable that `forward` overwrites.
        write_lines: Where each of those is first written in place.
        differentiated: The variables that required a gradient when `forward` read them.
        losses: The result of each loss function, with its line.
    """

    def __init__(
        self,
        model: Any,
        call: Call,
        shapes: Sequence[tuple[int, ...]],
        strategy: Strategy,
        trains: bool,
        watched: Collection[str] = (),
    ) -> None:
        self._model, self._call, self._watched = model, call, watched
        self._strategy, self._trains = strategy, trains
        self.variables = variables_of(model)
        if lazy := next((name for name, x in self.variables.items() if is_lazy(x)), None):
            raise Error(f"{lazy} has no shape yet. Call the model once in PyTorch to give it one.")
        self._examples = {input_name(n): x for n, x in enumerate(tensors_in(call.structure))}
        specs = [
            *map(_spec, self.variables.values(), (x.shape for x in self.variables.values())),
            *map(_spec, self._examples.values(), shapes),
        ]
        name = type(model).__name__ if isinstance(model, torch.nn.Module) else "main"
        for hook in list(_HOOKS["before"].values()):
            hook()
        try:
            graph, returned, _ = trace(self._forward, _KEY, *specs, name=name)
        finally:
            for hook in list(_HOOKS["after"].values()):
                hook()
        found = jax.tree.unflatten(jax.tree.structure(returned), graph.outputs)
        graph.outputs = []
        self.program = Program(graph)
        self.tensors = self._declare() | found["watched"]
        self.written: dict[str, Tensor] = found["written"]
        self.losses = list(zip(found["losses"], self._loss_lines, strict=True))
        computed = iter(found["results"])
        self.results = [next(computed) if x is None else x for x in self._constants]

    def _forward(self, key: Array, *values: Array) -> dict[str, Any]:
        run = Run(
            self._model, lambda: jax.random.wrap_key_data(key, impl="threefry2x32"), self._trains
        )
        scene, given = Scene(run, self._strategy), iter(values)
        run.settings = {"stage": 0, "ipu": 0, "phase": 0}
        self._strategy._start()
        watched: dict[str, Array] = {}
        before, watching = Snapshot(self._model, self.variables), self._watching(run, watched)
        with contextlib.closing(before), watching, Interpreter(run).running(), _open(scene):
            named = {name: run.bind(x, next(given)) for name, x in self.variables.items()}
            inputs = {name: run.wrap(next(given), x.dtype) for name, x in self._examples.items()}
            cells = {name: x.cell for name, x in (named | inputs).items()}
            args, kwargs = rebuilt(self._call.structure, iter(inputs.values()))
            with scene.calls:
                result = self._model(*args, **kwargs)
            results = [run.traced(x) for x in tensors_in(result)]
            reads = [x.cell.read() for x in results if x.known is None]
            written = {name: cell.read() for name, cell in cells.items() if cell.writes}
            written |= {name: run.read(x) for name, x in before.assigned(run.has_met).items()}
        before.warn_of_changed_numbers()
        self.differentiated = [name for name in named if cells[name] in run.differentiated]
        self.write_lines = {name: cell.first_write for name, cell in cells.items() if cell.writes}
        self._constants = [None if x.known is None else x.known.clone() for x in results]
        self.result = rebuilt(result, (torch.empty(0) for _ in results))
        self.has_blocks, self.marks, self.draws = scene.has_blocks, scene.marks, run.draws > 0
        ends = {("input", cells[name]): name for name in inputs}
        ends |= {("output", x.cell): f"output/{n}" for n, x in enumerate(results)}
        if stray := [end for end, cell in scene.overlaps if (end, cell) not in ends]:
            raise Error(f"set_overlap_for_{stray[0]} takes only the model's own {stray[0]}s.")
        self.overlaps = {ends[end]: mode for end, mode in scene.overlaps.items()}
        self._loss_lines = [line for _, line in scene.calls.losses]
        losses = [loss for loss, _ in scene.calls.losses]
        return {"results": reads, "written": written, "losses": losses, "watched": watched}

    @contextlib.contextmanager
    def _watching(self, run: Run, found: dict[str, Array]) -> Iterator[None]:
        def keep(name: str, result: Any) -> None:
            if not run.depth and (first := next(tensors_in(result), None)) is not None:
                found.setdefault(name, run.read(first))

        with contextlib.ExitStack() as hooks:
            for name, module in activations_of(self._model).items():
                if name in self._watched:
                    hook = module.register_forward_hook(lambda _, __, y, name=name: keep(name, y))
                    hooks.enter_context(hook)
            yield

    def _declare(self) -> dict[str, Tensor]:
        program = self.program
        key, *rest = program.main.inputs
        tensors = dict(zip([*self.variables, *self._examples], rest, strict=True))
        for name, x in tensors.items():
            if name in self._examples:
                port = Port(Role.BATCH, 0 if x.shape else None, per_replica=True)
                program.declare(x, name, Residence.HOST, port)
            else:
                is_weight = isinstance(self.variables[name], torch.nn.Parameter)
                program.declare(
                    x, name, Residence.DEVICE, Port(Role.WEIGHTS if is_weight else Role.MODEL_STATE)
                )
        program.declare(key, SEED, Residence.HOST, Port(Role.SEED, per_replica=True))
        if not self.draws:
            del program.ports[SEED]
            program.main.inputs.remove(key)
        return tensors


def activations_of(model: Any) -> dict[str, torch.nn.Module]:
    """The names under which the results of a model's parts can be anchored."""
    return {f"{name}/output": module for name, module in modules_of(model).items() if name}


def _spec(x: torch.Tensor, shape: Sequence[int]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(shape), dtypes.on_device(x.dtype))


@contextlib.contextmanager
def _open(scene: Scene) -> Iterator[None]:
    """Distributions would check their arguments' values."""
    distribution = torch.distributions.Distribution
    validates, _OPEN.scene = distribution._validate_args, scene
    distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        _OPEN.scene = None
        distribution.set_default_validate_args(validates)
