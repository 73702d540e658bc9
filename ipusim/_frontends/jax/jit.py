"""`ipusim.jit`: `jax.jit`, by way of the IR."""

import contextlib
import functools
import inspect
import itertools
import sys
import threading
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax

from ipusim._core import progress
from ipusim._core.batches import BatchSplit
from ipusim._core.collector import paused_collector
from ipusim._core.options import Options, resolve
from ipusim._core.prepared import Prepared
from ipusim._core.runner import dispatcher
from ipusim._frontends.jax.calls import Declared, TracedCall, trace_call
from ipusim._frontends.jax.modules import Shared, is_box
from ipusim._frontends.jax.mutation import Boxing, NeedsBoxes, plain_result
from ipusim._tracing.arguments import Arguments, as_tuple, parameter_names
from ipusim._tracing.shardings import is_importing
from ipusim.ir.errors import Error, suggest
from ipusim.lowering.tiles import targets
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla.numerics.faults import unwrap

if TYPE_CHECKING:
    from ipusim._report import Report

_PASSED_ON = ("in_shardings", "out_shardings", "keep_unused", "device", "backend", "inline")
_TAKE_ARGUMENTS = ("report", "ir", "inspect", "lower", "trace", "eval_shape")


@jax.tree_util.register_static
class _Ticket(int):
    """The number of a traced signature. JAX keeps what a trace returns long after the function
    has gone, so a trace returns this and not the program."""


class _Given(threading.local):
    call: Any = None  # the arguments, since a tracer hides the sharding of its array
    wait: contextlib.ExitStack | None = None  # what shows progress until the call returns


class CompiledFunction:
    """A function that runs on the emulator. It is traced once for each signature, as in JAX."""

    def __init__(
        self,
        fun: Callable[..., Any],
        target: Target,
        options: Options,
        analyse: Callable[[Arguments], Any],
        static: Mapping[str, Any],
        jit_arguments: Mapping[str, Any],
        nested: Callable[[Arguments, Sequence[Any]], Any] | None = None,
        boxing: Boxing | None = None,
    ) -> None:
        """`analyse` gives an object with `.arguments`, `.prepared` and `.run(leaves)`. `nested`
        is what a function that maps does instead, while another of ipusim's is traced."""
        functools.update_wrapper(self, fun, updated=())
        self.target, self.options, self._analyse = target, options, analyse
        self._boxing, fun = boxing, boxing.inside(fun) if boxing else fun
        self._recipe: tuple[Any, ...] | None = None
        calls: dict[int, Any] = {}
        self._calls, tickets = calls, itertools.count()
        given = self._given = _Given()

        def trace(*args: Any, **kwargs: Any) -> _Ticket:
            of_call = given.call
            original = of_call or (args, kwargs)
            if boxing and boxing.is_needed(*original):
                if of_call:
                    raise NeedsBoxes
                boxing.is_on = True  # so that no call finds what `lower` has traced without boxes
            ticket, arguments = _Ticket(next(tickets)), Arguments(fun, args, kwargs)
            shardings = arguments.shardings_in(*original)
            with paused_collector(), progress.shown("tracing"):
                calls[ticket] = analyse(arguments.with_shardings(shardings))
            return ticket

        def run(*args: Any, **kwargs: Any) -> Any:
            if given.call and not given.wait:  # XLA compiles after this returns
                given.wait = contextlib.ExitStack()
                given.wait.enter_context(progress.shown("compiling"))
            call = calls[self._traces.eval_shape(*args, **kwargs)]
            return call.run(call.arguments.leaves(args, kwargs))

        # Both go through jax.jit, so that its rules decide what is static and when to retrace.
        self._traces: Any = jax.jit(functools.update_wrapper(trace, fun, updated=()), **static)
        run = functools.update_wrapper(run, fun, updated=())
        self._jitted: Any = jax.jit(run, **static, **jit_arguments)
        self._call = _remembering(dispatcher(self._jitted, options, nested is not None), given)
        if boxing:
            self._call = boxing.outside(self._call)
        if nested:
            self._call = _or_nested(self._call, fun, nested, static)

    @property
    def __call__(self) -> Callable[..., Any]:
        return self._call  # a property, so that a call spends no Python frame here

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> Any:
        """It is compiled afresh wherever it is loaded."""
        if self._recipe is None:
            raise Error("A trainer's step cannot be pickled. Save its state with `save`.")
        return self._recipe

    def report(self, *args: Any, **kwargs: Any) -> "Report":
        """Whether a call would fit and how long it would take. Shapes are enough."""
        return self._prepared(*args, **kwargs).report

    def ir(self, *args: Any, **kwargs: Any) -> str:
        """The prepared graph of a call, as text."""
        return self._prepared(*args, **kwargs).text()

    def inspect(self, *args: Any, **kwargs: Any) -> Prepared:
        """The passes of a call, their times, and the IR at each checkpoint."""
        return self._prepared(*args, **kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return self._jitted.lower(*args, **kwargs)

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        return self._jitted.trace(*args, **kwargs)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        shapes = unwrap(self._jitted.eval_shape(*args, **kwargs))
        return plain_result(shapes) if self._boxing else shapes

    def clear_cache(self) -> None:
        self._traces.clear_cache()
        self._jitted.clear_cache()
        self._calls.clear()

    def _boxed(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if not self._boxing or not self._boxing.is_needed(args, kwargs):
            return args, kwargs
        self._boxing.is_on = True
        return self._boxing.boxed(args, kwargs)[:2]

    def _prepared(self, *args: Any, **kwargs: Any) -> Prepared:
        args, kwargs = self._boxed(args, kwargs)
        ticket = _remembering(self._traces.eval_shape, self._given)(*args, **kwargs)
        arguments = self._calls[ticket].arguments
        if (shardings := arguments.shardings_in(args, kwargs)) != arguments.shardings:
            self._calls[ticket] = self._analyse(arguments.with_shardings(shardings))
        return self._calls[ticket].prepared


class _Method:
    """A compiled function as an attribute of an instance, which all its methods are given first."""

    def __init__(self, function: CompiledFunction, instance: object) -> None:
        self.__func__, self.__self__ = function, instance
        self._bound = types.MethodType(function, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._bound(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "__signature__":
            return inspect.signature(self._bound)
        found = getattr(self._bound, name)
        return functools.partial(found, self.__self__) if name in _TAKE_ARGUMENTS else found

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Method) and self._bound == other._bound

    def __hash__(self) -> int:
        return hash(self._bound)

    def __reduce__(self) -> Any:
        return _Method, (self.__func__, self.__self__)


def _or_nested(
    call: Callable[..., Any],
    fun: Callable[..., Any],
    nested: Callable[..., Any],
    static: Mapping[str, Any],
) -> Callable[..., Any]:
    def inside(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(fun, args, kwargs)
        return nested(arguments, arguments.leaves(args, kwargs))

    jitted = jax.jit(functools.update_wrapper(inside, fun, updated=()), **static)
    return lambda *args, **kwargs: (jitted if is_importing() else call)(*args, **kwargs)


def _remembering(function: Callable[..., Any], given: _Given) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        given.call = args, kwargs
        try:
            return function(*args, **kwargs)
        finally:
            given.call = None
            if wait := given.wait:
                given.wait = None
                wait.close()

    return call


def jit(
    fun: Callable[..., Any] | None = None,
    *,
    target: str | Target = "gc200",
    options: Options | None = None,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    batch_argnums: int | Sequence[int] | None = None,
    resident_argnums: int | Sequence[int] | None = None,
    **jit_arguments: Any,
) -> Any:
    """A drop-in for `jax.jit` that runs `fun` on an emulated IPU. It also works as a decorator.

    Donated arguments stay on the device, and so cost no host transfer in the report. So do those
    in `resident_argnums`, such as weights, which can be used again afterwards.
    `batch_argnums` names the arguments whose leading axis holds samples, for the options that
    split a batch; by default they are those whose leading axis is as long as the last one's.
    """
    machine, chosen = targets.target(target), resolve(options)
    if "torch" in sys.modules and isinstance(fun, sys.modules["torch"].nn.Module):
        raise Error(
            f"{type(fun).__name__} is a PyTorch model, which JAX cannot trace. Use "
            "ipusim.torch.report, ipusim.torch.plan or ipusim.poptorch."
        )
    for name in jit_arguments.keys() - {*_PASSED_ON, "compiler_options"}:
        known = [*_PASSED_ON, *jit.__kwdefaults__]  # type: ignore[misc]
        raise Error(f"ipusim.jit has no argument {name!r}. {suggest(name, known)}")
    if jit_arguments.get("backend") == "ipu":  # which is where it runs anyway
        del jit_arguments["backend"]
    static: dict[str, Any] = {"static_argnums": static_argnums, "static_argnames": static_argnames}
    donation = {"donate_argnums": donate_argnums, "donate_argnames": donate_argnames}
    donated = (*as_tuple(donate_argnums), *as_tuple(donate_argnames))

    def analyse(arguments: Arguments) -> TracedCall:
        batch = None if batch_argnums is None else arguments.names_at(as_tuple(batch_argnums))
        arguments.require(as_tuple(resident_argnums), "resident_argnums")
        changing = [*_in_modules(arguments), *arguments.names_at(donated)]
        held = changing, arguments.names_at(as_tuple(resident_argnums))
        shardings = jit_arguments.get("in_shardings"), jit_arguments.get("out_shardings")
        return trace_call(arguments, machine, chosen, Declared(*held, batch, *shardings))

    def compile_function(function: Callable[..., Any]) -> CompiledFunction:
        if not callable(function):
            raise Error(f"ipusim.jit takes a function, not {function!r}.")
        passed_on = {**donation, **jit_arguments}
        fixed = {*as_tuple(static_argnums), *as_tuple(static_argnames)}
        pairs = (pair for pair in enumerate(parameter_names(function)) if fixed & {*pair})
        boxing = Boxing(fixed.union(*pairs), bool(donated), _obstacle(chosen, jit_arguments))
        compiled = CompiledFunction(
            function, machine, chosen, analyse, static, passed_on, None, boxing
        )
        roles: Any = {"batch_argnums": batch_argnums, "resident_argnums": resident_argnums}
        again = functools.partial(
            jit, target=machine, options=chosen, **static, **passed_on, **roles
        )
        compiled._recipe = again, (function,)
        return compiled

    return compile_function if fun is None else compile_function(fun)


def _obstacle(options: Options, jit_arguments: Mapping[str, Any]) -> str:
    """Why changes to an NNX argument could not come back."""
    if BatchSplit.of(options).parts > 1:
        return "when a batch is split"
    is_sharded = any(jit_arguments.get(name) for name in ("in_shardings", "out_shardings"))
    return "with in_shardings or out_shardings" if is_sharded else ""


def _in_modules(arguments: Arguments) -> list[str]:
    """The variables of NNX objects, which stay on the device."""

    def marked(x: Any) -> Any:
        return jax.tree.map(lambda _: is_box(x) and isinstance(x.structure, Shared), x)

    marks = jax.tree.leaves(jax.tree.map(marked, list(arguments.trees().values()), is_leaf=is_box))
    return list(itertools.compress(arguments.shapes, marks))
