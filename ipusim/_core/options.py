"""`Options`: everything about how a program is prepared and run."""

import dataclasses
import numbers
import os
import typing
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ipusim.ir.errors import Error, IpusimWarning, suggest
from ipusim.ir.transforms.simplify.patterns import PATTERNS
from ipusim.lowering.tiles.op_plan import Choices

CHECKPOINTS = ("imported", "forward", "backward", "loops", "final")
OFFLOADABLE = ("weights", "optimizer_state", "accumulators", "activations")
COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather")
MATMUL_AXES = ("input_channels", "reducing_dim", "output_channels")
_AT_LEAST_ZERO = ("seed", "io_tiles")


@dataclass(frozen=True, kw_only=True)
class Options:
    """With the defaults, values equal `jax.jit`'s. docs/options.md describes each field."""

    # The batch
    accumulation: int = 1
    accumulator_dtype: Literal["float32", "float16"] = "float32"
    device_iterations: int = 1
    replicas: int = 1
    synthetic_data: Literal["off", "zeros", "normal", "uniform"] = "off"
    seed: int = 0

    # Fitting one IPU
    recompute: Literal["none", "auto", "norm_only", "pipeline", "all"] = "none"
    batch_serialization: int = 1
    batch_serialization_context: Literal["backward", "forward"] = "backward"
    shard_method: Literal["loop", "static", "dynamic"] = "loop"
    matmul_serialization: tuple[str, int] | None = None
    attention_serialization: int = 1
    loss_serialization: int = 1
    outline: bool = True
    in_place: bool = True

    # Several IPUs, and memory off the chip
    ipus_per_replica: int = 1
    pipeline: bool = False
    stage_cuts: tuple[float, ...] = ()
    execution_phases: int = 1
    tensor_parallel: int = 1
    shard_weights: bool = False
    shard_optimizer_state: bool = False
    shard_accumulators: bool = False
    offload: tuple[str, ...] = ()
    io_tiles: int = 0
    overlap_io: Literal["just_in_time", "inner_loop", "all_loops"] = "just_in_time"
    overlap_streams: Mapping[str, str] | tuple[tuple[str, str], ...] = ()
    merge_collectives: bool = False
    merge_exchanges: bool = True
    merged_collectives: tuple[str, ...] = ()
    merge_updates: int | Literal["none", "all"] | tuple[Any, ...] = "none"

    # Tiles and arithmetic
    execution: Literal["fused", "tiled"] = "fused"
    numerics: Literal["host", "ipu"] = "host"
    partials: Literal["float32", "float16"] = "float32"
    stochastic_rounding: bool = False
    half_overflow: Literal["saturate", "nan"] = "saturate"
    floating_point_checks: bool = False
    check_fp8_scale: bool = True
    available_memory_proportion: float = 0.6
    input_layout: Literal["planned", "linear"] = "planned"
    when_out_of_memory: Literal["warn", "raise", "ignore"] = "warn"

    # The passes themselves
    patterns: Literal["none", "minimal", "default", "all"] = "default"
    pattern_switches: Mapping[str, bool] | tuple[tuple[str, bool], ...] = ()
    passes: Mapping[str, Any] | tuple[tuple[str, Callable[..., Any]], ...] = ()
    verify_passes: bool = False
    dump_dir: str | os.PathLike[str] | None = None
    cache_dir: str | os.PathLike[str] | None = None

    def __new__(cls, *args: Any, **given: Any) -> "Options":
        if args:
            raise Error("Options takes keywords only, as in Options(replicas=4).")
        for name in given.keys() - _TYPES.keys():
            raise Error(f"Unknown option {name!r}. {suggest(name, _TYPES)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, kind in _TYPES.items():
            check = _CHECKS.get(name, _check_simple)
            object.__setattr__(self, name, check(name, getattr(self, name), kind))

    def changed(self) -> dict[str, Any]:
        """The fields that are not at their defaults."""
        fields = dataclasses.fields(self)
        return {f.name: getattr(self, f.name) for f in fields if getattr(self, f.name) != f.default}

    def __repr__(self) -> str:
        return f"Options({', '.join(f'{k}={v!r}' for k, v in self.changed().items())})"


_TYPES = typing.get_type_hints(Options)


def resolve(options: Options | Mapping[str, Any] | None) -> Options:
    """What a user passed as `options`, as an `Options`."""
    if isinstance(options, Options):
        return options
    if options is None or isinstance(options, Mapping):
        return Options(**(options or {}))
    raise Error(f"`options` takes an ipusim.Options, not {options!r}.")


def own_fields(given: Options | Mapping[str, Any] | None) -> dict[str, Any]:
    """What a user has set. A mapping can also hold an option at its default."""
    return dict(given) if isinstance(given, Mapping) else resolve(given).changed()


def overridden(
    fields: Mapping[str, Any], given: Options | Mapping[str, Any] | None, fixed: Collection[str]
) -> Options:
    """The `fields` that a session's own settings stand for, with what the user has `given`.

    The `fixed` ones shape the session's arrays, and so stay as they are.
    """
    own = own_fields(given)
    for name in fixed:
        if own.pop(name, fields[name]) != fields[name]:
            message = f"Option {name} has no effect here: the session has made it {fields[name]}."
            warnings.warn(message, IpusimWarning, stacklevel=4)
    return Options(**{**fields, **own})


def planning_choices(options: Options) -> Choices:
    """The options that the tile planners read."""
    return Choices(
        partials=options.partials,
        available_memory_proportion=options.available_memory_proportion,
        input_layout=options.input_layout,
        as_written=options.patterns == "none",
        outline=options.outline,
    )


def _refuse(name: str, value: Any, wanted: str) -> typing.NoReturn:
    raise Error(f"Option {name} must be {wanted}, not {value!r}.")


def _one_of(name: str, value: Any, choices: typing.Iterable[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise Error(f"Option {name} cannot be {value!r}. {suggest(value, choices)}")
    return value


def _is_number(value: Any, kind: type = numbers.Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _check_simple(name: str, value: Any, kind: Any) -> Any:
    if kind is bool:
        return value if isinstance(value, bool) else _refuse(name, value, "True or False")
    if kind is int:
        least = 0 if name in _AT_LEAST_ZERO else 1
        if not _is_number(value, numbers.Integral) or not least <= value < 2**32:
            _refuse(name, value, f"an integer from {least} to 2**32 - 1")
        return int(value)
    return _one_of(name, value, typing.get_args(kind))


def _check_recompute(name: str, value: Any, kind: Any) -> str:
    spellings = {"standard": "auto", "norm-only": "norm_only"}
    return _check_simple(
        name, spellings.get(value, value) if isinstance(value, str) else value, kind
    )


def _check_proportion(name: str, value: Any, _: Any) -> float:
    if not _is_number(value) or not 0 < value <= 1:
        _refuse(name, value, "above 0 and at most 1")
    return float(value)


def _as_tuple(name: str, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple | set | frozenset):
        _refuse(name, value, "a tuple")
    return tuple(value)


def _check_offload(name: str, value: Any, _: Any) -> tuple[str, ...]:
    kinds = (value,) if isinstance(value, str) else _as_tuple(name, value)
    if kinds == ("none",):
        return kinds
    chosen = [_one_of(name, kind, OFFLOADABLE) for kind in kinds if kind != "none"]
    return tuple(sorted(set(chosen), key=OFFLOADABLE.index))


def _check_cuts(name: str, value: Any, _: Any) -> tuple[float, ...]:
    cuts = _as_tuple(name, value)
    if not all(_is_number(c) and 0 < c < 1 for c in cuts) or list(cuts) != sorted(set(cuts)):
        _refuse(name, value, "rising fractions between 0 and 1")
    return tuple(map(float, cuts))


def _check_matmul(name: str, value: Any, _: Any) -> tuple[str, int] | None:
    if value is None:
        return None
    if len(_as_tuple(name, value)) != 2:
        _refuse(name, value, 'an axis and a factor, such as ("output_channels", 4)')
    return _one_of(name, value[0], MATMUL_AXES), _check_simple(name, value[1], int)


def _check_merge(name: str, value: Any, _: Any) -> int | str | tuple[Any, ...]:
    if isinstance(value, str):
        return _one_of(name, value, ("none", "all"))
    if not isinstance(value, list | tuple):
        return _check_simple(name, value, int)
    if (*value[:1], len(value)) not in (("tight", 2), ("loose", 3)):
        _refuse(name, value, '("tight", bytes) or ("loose", bytes, bytes at the peak)')
    if not all(_is_number(size, numbers.Integral) and size >= 0 for size in value[1:]):
        _refuse(name, value, "a rule, and then whole numbers of bytes")
    return value[0], *map(int, value[1:])


def _check_collectives(name: str, value: Any, _: Any) -> tuple[str, ...]:
    return tuple(sorted({_one_of(name, kind, COLLECTIVES) for kind in _as_tuple(name, value)}))


def _pairs(name: str, value: Any) -> list[Any]:
    pairs = list(value.items() if isinstance(value, Mapping) else _as_tuple(name, value))
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        _refuse(name, value, "a dictionary")
    return pairs


def _check_switches(name: str, value: Any, _: Any) -> tuple[tuple[str, bool], ...]:
    pairs = _pairs(name, value)
    return tuple(sorted((_one_of(name, k, PATTERNS), _check_simple(k, v, bool)) for k, v in pairs))


def _check_overlaps(name: str, value: Any, _: Any) -> tuple[tuple[str, str], ...]:
    pairs = _pairs(name, value)
    return tuple(sorted((str(k), _check_simple(name, v, _TYPES["overlap_io"])) for k, v in pairs))


def _check_passes(name: str, value: Any, _: Any) -> tuple[tuple[str, Any], ...]:
    checked = []
    for checkpoint, steps in _pairs(name, value):
        for step in steps if isinstance(steps, list | tuple) else [steps]:
            if not callable(step) and not hasattr(step, "run"):
                _refuse(name, step, "functions of a program, or `ipusim.ir.Pass` objects")
            checked.append((_one_of(name, checkpoint, CHECKPOINTS), step))
    return tuple(checked)


def _check_folder(name: str, value: Any, _: Any) -> str | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        _refuse(name, value, "the path of a folder")
    return os.fspath(value) if value else None


_CHECKS: dict[str, Callable[[str, Any, Any], Any]] = {
    "recompute": _check_recompute,
    "available_memory_proportion": _check_proportion,
    "offload": _check_offload,
    "stage_cuts": _check_cuts,
    "matmul_serialization": _check_matmul,
    "merge_updates": _check_merge,
    "merged_collectives": _check_collectives,
    "pattern_switches": _check_switches,
    "overlap_streams": _check_overlaps,
    "passes": _check_passes,
    "dump_dir": _check_folder,
    "cache_dir": _check_folder,
}
