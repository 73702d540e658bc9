"""Every use of a private or unstable corner of JAX, for all the versions that ipusim supports."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import CodeType
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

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
    traceback = eqn.source_info.traceback
    return zip(*traceback.raw_frames(), strict=True) if traceback else iter(())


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
