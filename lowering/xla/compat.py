"""Every use of a private or unstable corner of JAX, for all the versions that ipusim supports."""

import contextlib
import functools
import inspect
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from ipusim.ir.errors import Error

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
RECOMPUTATION_SCOPE = "rematted_computation"  # JAX's, around what a gradient computes again


def is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and jax.numpy.issubdtype(dtype, jax.dtypes.prng_key)


@functools.cache
def key_data_spec(dtype: Any) -> jax.ShapeDtypeStruct:
    """The words that one typed PRNG key consists of."""
    return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), dtype))


def wrap_key(data: jax.Array, dtype: Any) -> jax.Array:
    return jax.random.wrap_key_data(data, impl=dtype._impl)


def weaken(x: jax.Array) -> jax.Array:
    """`x` with the weak type of a Python scalar."""
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


def fence(values: Sequence[Any]) -> list[Any]:
    """The values, through a call that XLA may not inline. On a CPU it drops a plain barrier before
    it fuses."""
    if jax.default_backend() in ("gpu", "tpu"):
        return list(values)
    with set_xla_metadata(inlineable="false"):
        return _barrier(list(values))


_barrier = jax.jit(lax.optimization_barrier)


def is_fence(eqn: Any) -> bool:
    """Whether `fence` made the equation. It serves the host, and is no part of a user's program."""
    is_barrier = eqn.primitive.name == "optimization_barrier"
    return is_barrier and (eqn.ctx.xla_metadata or {}).get("inlineable") == "false"


def scatter_with(
    combine: Callable[..., Any], scatter: Callable[..., jax.Array], *operands: Any
) -> jax.Array:
    """`scatter(*operands)`, a call of one of lax's, with another spelling of its operation."""
    *_, eqn = jax.make_jaxpr(scatter)(*operands).eqns
    scalar = jax.ShapeDtypeStruct((), operands[0].dtype)
    body = open_jaxpr(jax.make_jaxpr(combine)(scalar, scalar))[0]
    return bind(eqn.primitive, eqn.params | {"update_jaxpr": body}, eqn.ctx, operands)[0]


def coordinator_store() -> Any:
    """The key-value store that the hosts of `jax.distributed` share."""
    from jax._src.distributed import global_state

    return global_state.client


def with_present_settings(work: Callable[[], Any]) -> Callable[[], Any]:
    """`work`, for another thread. JAX keeps settings such as `enable_x64` for each thread."""
    settings = {holder: holder.value for holder in jax.config._value_holders.values()}

    def run() -> Any:
        with contextlib.ExitStack() as stack:
            for holder, value in settings.items():
                if callable(holder) and holder.value != value:
                    stack.enter_context(holder(value))
            return work()

    return run


def is_unset(parameter: object) -> bool:
    """True for an equation's parameter that says nothing of values: None, or a sharding."""
    return parameter is None or isinstance(parameter, jax.sharding.NamedSharding)


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and the values of its constants, whether or not it came closed."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_counts(eqn: JaxprEqn) -> tuple[int, int] | None:
    """How many of a scan's operands are constants and how many carries; None if the scan has a
    form that only JAX itself can run."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carries, _ = eqn.params["ft_in"].unpack()
    body = open_jaxpr(eqn.params["jaxpr"])[0]
    return (len(constants), len(carries)) if len(body.outvars) == len(eqn.outvars) else None


def bind(
    primitive: Primitive, params: dict[str, Any], context: Any, operands: Sequence[Any]
) -> Any:
    """Apply the primitive of an equation afresh."""
    with context.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def mapped_axes(eqn: JaxprEqn) -> Iterable[Hashable]:
    """The axes of its mesh that a `shard_map` maps over."""
    return eqn.params.get("newly_manual_axes") or eqn.params.get("manual_axes", ())


def inner_equations(eqn: JaxprEqn) -> Iterable[JaxprEqn]:
    """Those of the jaxprs among an equation's parameters."""
    for parameter in eqn.params.values():
        for each in parameter if isinstance(parameter, tuple | list) else [parameter]:
            yield from getattr(open_jaxpr(each)[0], "eqns", ())


def has_effects(eqn: JaxprEqn) -> bool:
    """True if an equation matters beyond its results. Naming an axis does not count here."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def frames(eqn: JaxprEqn) -> Iterator[tuple[CodeType, int]]:
    """The code and instruction of each frame that traced an equation, innermost first."""
    stack = eqn.source_info.traceback
    return zip(*stack.raw_frames(), strict=True) if stack else iter(())


def line_of(eqn: JaxprEqn, code: CodeType, instruction: int) -> int:
    assert eqn.source_info.traceback is not None
    return eqn.source_info.traceback.code_addr2line(code, instruction)


def starts_trace(code: CodeType) -> bool:
    """True for the frame in which JAX begins to trace a function. JAX caches traces, so the
    frames outside it may belong to an earlier call."""
    return code.co_name.startswith("trace_to_jaxpr")


def scopes(eqn: JaxprEqn) -> tuple[list[str], bool]:
    """The named scopes around an equation, and whether it is part of a backward pass."""
    stack = eqn.source_info.name_stack.stack
    names = [entry.name for entry in stack if type(entry).__name__ == "Scope"]
    return names, any(entry.name == "transpose" for entry in stack if entry.name not in names)


def policy_saves(policy: Callable[..., Any], eqn: JaxprEqn) -> bool:
    """Whether a `jax.checkpoint` policy keeps the results of an equation."""
    verdict = policy(eqn.primitive, *(var.aval for var in eqn.invars), **eqn.params)
    return verdict if isinstance(verdict, bool) else "Recompute" not in type(verdict).__name__


def transparent_primitive(name: str) -> Primitive:
    """A primitive that calls its `function` parameter. It shows in a jaxpr as one equation, and
    under `jax.vmap` or `jax.jvp` gives way to whatever the function does."""
    primitive = Primitive(name)
    primitive.multiple_results = True

    def call(*operands: Any, function: Callable[..., Any], **_: Any) -> list[Any]:
        return list(function(*operands))

    def shapes(*avals: Any, results: Sequence[Any], **_: Any) -> list[Any]:
        return [jax.core.ShapedArray(shape, dtype) for shape, dtype in results]

    def batched(_: Any, operands: Any, axes: Any, **params: Any) -> tuple[Any, list[Any]]:
        if all(axis is None for axis in axes):
            return primitive.bind(*operands, **params), [None] * len(params["results"])
        results = jax.vmap(functools.partial(call, **params), in_axes=tuple(axes))(*operands)
        return results, [0] * len(results)

    def differentiated(primals: Any, tangents: Any, **params: Any) -> Any:
        live = [None if type(tangent) is ad.Zero else tangent for tangent in tangents]
        return partial_jvp(functools.partial(call, **params), primals, live)

    primitive.def_impl(call)
    primitive.def_abstract_eval(shapes)
    mlir.register_lowering(primitive, mlir.lower_fun(call, multiple_results=True))
    batching.fancy_primitive_batchers[primitive] = batched
    ad.primitive_jvps[primitive] = differentiated
    return primitive


def partial_jvp(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]
) -> Any:
    """`jax.jvp` in those operands whose tangent is not None; the rest need no derivative."""
    live = [position for position, tangent in enumerate(tangents) if tangent is not None]

    def of_live(*values: Any) -> Any:
        given = dict(zip(live, values, strict=True))
        return function(*(given.get(position, x) for position, x in enumerate(primals)))

    return jax.jvp(of_live, [primals[i] for i in live], [tangents[i] for i in live])


def add_backend(name: str, start: Callable[[], Any]) -> None:
    """A backend beside the CPU's, whether or not JAX has started. Callbacks need the CPU's."""
    from jax._src import xla_bridge

    if xla_bridge._backends:
        xla_bridge._backends[name] = start()
        return
    xla_bridge.register_backend_factory(name, start, priority=-1, fail_quietly=False)
    if listed := jax.config.values["jax_platforms"]:
        platforms = dict.fromkeys([*listed.split(","), name, "cpu"])
        jax.config.update("jax_platforms", ",".join(platforms))


def cpu_client(devices: int | None) -> Any:
    """By default with as many devices as the CPU's own backend has."""
    from jax._src.lib import xla_client  # type: ignore[attr-defined]

    stated = jax.config.values["jax_num_cpu_devices"]
    return xla_client.make_cpu_client(num_devices=devices or (stated if stated > 0 else None))


class Lowering(NamedTuple):
    """An outermost program, after all transformations. A sharding that is left open is None."""

    name: str
    jaxpr: Any
    in_shardings: Sequence[Any]
    out_shardings: Sequence[Any]
    donated: Sequence[bool]
    devices: Sequence[Any]
    is_jaxs_own: bool  # JAX has jitted the function, and not its user
    # Those of the results as XLA would choose them, which on several devices takes a compilation.
    usual_out_shardings: Callable[[], Sequence[Any]]


_LOWERING_PARAMETERS = (
    "args jaxpr in_shardings out_shardings in_layouts out_layouts donated_invars ctx_mesh name "
    "keep_unused inline lowering_platforms lowering_parameters pgle_profiler compiler_options_kvs"
)
_interceptors: list[Callable[[Lowering], Lowering]] = []
_catching = threading.local()


class _Caught(BaseException):
    """Ends a lowering that was begun only to see its program."""


def intercept_lowering(replace: Callable[[Lowering], Lowering]) -> None:
    _patch_lowering()
    _interceptors.append(replace)


def lowering_of(lower: Callable[[], object]) -> Lowering:
    _patch_lowering()
    _catching.is_on = True
    try:
        lower()
    except _Caught as caught:
        return caught.args[0]
    finally:
        _catching.is_on = False
    raise Error("That function's `lower` gave JAX nothing to compile. Pass a jitted function.")


@functools.cache
def _patch_lowering() -> None:
    from jax._src import pjit
    from jax._src.stages import DeviceAssignmentMismatchError

    original: Any = getattr(pjit, "_resolve_and_lower", None)
    if not original or " ".join(inspect.signature(original).parameters) != _LOWERING_PARAMETERS:
        raise Error(
            f"JAX {jax.__version__} compiles programs in a way that this ipusim does not know, so "
            "they cannot be emulated unchanged. Upgrade ipusim, or call ipusim.jit yourself."
        )

    def lower(args: Iterable[Any], is_asked_for: bool = False, **params: Any) -> Any:
        """`is_asked_for` by `.lower()`, and not by a call."""
        args = list(args)
        if params["lowering_platforms"]:
            return original(args, **params)
        lowering = given = _lowering(original, args, params)
        if is_asked_for:
            lowering = given = given._replace(is_jaxs_own=False)
        if is_asked_for and getattr(_catching, "is_on", False):
            raise _Caught(lowering)
        for replace in _interceptors:
            lowering = replace(lowering)
        if lowering is not given:
            pairs = zip(lowering.out_shardings, params["out_shardings"], strict=True)
            params["out_shardings"] = tuple(new or old for new, old in pairs)
            params["jaxpr"] = _with_debug_info(lowering.jaxpr, given.jaxpr)
        return original(args, **params)

    ahead: Any = jax.stages.Traced.lower

    def lower_ahead(traced: Any, **options: Any) -> Any:
        """The newest JAX does not take this way through `_resolve_and_lower` by itself."""
        if any(options.values()):  # it is for export, or for another platform
            return ahead(traced, **options)
        lo = traced.lojax
        try:
            computation = lower(**_ahead_of_time(traced), is_asked_for=True)
        except DeviceAssignmentMismatchError:
            return ahead(traced)  # which explains it
        types = {"in_types": lo._in_types, "out_types": lo._out_types}
        return jax.stages.Lowered(computation, lo.args_info, lo.out_tree, **types)

    pjit._resolve_and_lower = lower  # type: ignore[assignment]
    jax.stages.Traced.lower = lower_ahead  # type: ignore[method-assign,assignment]
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is original.__code__:
            given = {name: frame.f_locals[name] for name in _LOWERING_PARAMETERS.split()}
        elif frame.f_code is ahead.__code__:
            given = _ahead_of_time(frame.f_locals["self"])
        else:
            continue
        given["jaxpr"] = _with_debug_info(given["jaxpr"], given["jaxpr"])  # past JAX's cache
        _lower_again(frame, functools.partial(lower, **given))
        return


def _ahead_of_time(traced: Any) -> dict[str, Any]:
    """The arguments of `_resolve_and_lower`."""
    rest = {"lowering_platforms": None, "lowering_parameters": mlir.LoweringParameters()}
    return {
        "args": traced.lojax._meta_tys_flat,
        **traced.lojax._params,
        **rest,
        "pgle_profiler": None,
    }


def _lower_again(begun: FrameType, lower: Callable[[], Any]) -> None:
    """A lowering that starts the backends is under way when a plugin loads. So its last step,
    which makes its result, is replaced once."""
    from jax._src.interpreters import pxla

    usual = pxla.MeshComputation

    def last_step(*args: Any, **kwargs: Any) -> Any:
        if all(frame is not begun for frame, _ in traceback.walk_stack(sys._getframe())):
            return usual(*args, **kwargs)
        pxla.MeshComputation = usual  # type: ignore[misc]
        return lower()

    pxla.MeshComputation = last_step  # type: ignore[assignment,misc]


def _with_debug_info(jaxpr: Any, like: Any) -> Any:
    inner, info = open_jaxpr(jaxpr)[0], open_jaxpr(like)[0].debug_info
    renamed = inner.replace(debug_info=info)
    return renamed if inner is jaxpr else jaxpr.replace(jaxpr=renamed)


def _lowering(original: Callable[..., Any], args: list[Any], params: dict[str, Any]) -> Lowering:
    from jax._src import dispatch

    def stated(sharding: Any) -> Any:
        return sharding if isinstance(sharding, jax.sharding.Sharding) else None

    pairs = zip(params["in_shardings"], args, strict=True)
    inputs = [stated(given) or (x.sharding if x.committed else None) for given, x in pairs]
    outputs = list(map(stated, params["out_shardings"]))

    def placed() -> Iterator[Any]:
        yield from (getattr(each, "mesh", each) for each in (*inputs, *outputs))
        yield params["ctx_mesh"]
        inner = dispatch.get_intermediate_shardings(open_jaxpr(params["jaxpr"])[0])
        yield from (getattr(each, "mesh", each) for each, _ in inner)

    devices = next(filter(None, map(_devices_of, placed())), None) or [_default_device()]

    def usual_out_shardings() -> Sequence[Any]:
        if len(devices) == 1 or all(outputs):
            return outputs
        return original(args, **params).compile()._out_shardings[: len(outputs)]

    program = params["name"], params["jaxpr"], inputs, outputs, params["donated_invars"]
    return Lowering(*program, devices, _is_jaxs_own(params["jaxpr"]), usual_out_shardings)


def _is_jaxs_own(jaxpr: Any) -> bool:
    source = open_jaxpr(jaxpr)[0].debug_info.func_src_info
    if (" at " in source and _JAX_FOLDER not in source) or "pmap.py" in source:
        return False
    # Or did a user jit a public function, as in `jax.jit(jnp.dot)`?
    callers = itertools.islice((frame for frame, _ in traceback.walk_stack(sys._getframe())), 16)
    call = next((frame for frame in callers if frame.f_code.co_name == "cache_miss"), None)
    function = call and call.f_locals.get("fun")
    while function is not None:
        name, home = getattr(function, "__name__", "_"), inspect.getmodule(function)
        if name[0] != "_" and any(getattr(m, name, 0) is function for m in (home, jax.numpy)):
            return False
        function = getattr(function, "__wrapped__", getattr(function, "func", None))
    return True


def _devices_of(place: Any) -> list[Any]:
    if isinstance(place, jax.sharding.Mesh):
        return [] if place.empty else list(place.devices.flat)
    return list(place._device_assignment) if isinstance(place, jax.sharding.Sharding) else []


def _default_device() -> Any:
    chosen = jax.config.values["jax_default_device"]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def argument_names(jaxpr: Any) -> Sequence[str | None]:
    inner = open_jaxpr(jaxpr)[0]
    return inner.debug_info.arg_names or [None] * len(jaxpr.in_avals)


def mapped_name(jaxpr: Any) -> str | None:
    """The name of the function that a `jax.pmap` maps, if that is the program."""
    inner = open_jaxpr(jaxpr)[0]
    is_pmap = "pmap.py" in inner.debug_info.func_src_info
    equations = (e for eqn in inner.eqns if is_pmap for e in inner_equations(eqn))
    names = (codes[-1].co_name for codes in map(callers_outside_jax, equations) if codes)
    return next(names, "pmap" if is_pmap else None)


def callers_outside_jax(eqn: JaxprEqn) -> list[CodeType]:
    """The functions of an equation's own trace, innermost first."""
    codes = itertools.takewhile(lambda code: not starts_trace(code), (c for c, _ in frames(eqn)))
    return [code for code in codes if not code.co_filename.startswith(_JAX_FOLDER)]
