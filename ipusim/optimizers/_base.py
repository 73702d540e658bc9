"""What all optimizers share: the state, values per weight, and the walk over the weights."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from ipusim.ir.errors import Error, suggest
from ipusim.lowering.xla.compat import is_tracer
from ipusim.optimizers._clipping import ClipNorm, clip_gradients, resolve_groups
from ipusim.optimizers._injection import Injected, marked, unmarked
from ipusim.optimizers._loss_scaling import as_loss_scaling
from ipusim.optimizers._values import NON_NEGATIVE, Range, check_number, select_weights

# A number, or a schedule: a function of the number of steps taken so far.
Hyper = float | Callable[[jax.Array], Any]
Arrays = dict[str, jax.Array]

SLOTS = ("accl", "accl1", "accl2", "accl3")
_FLOAT32 = jnp.dtype("float32")  # Optax would take `jnp.float32`, a callable, for a schedule


class OptimizerState(NamedTuple):
    """Each `accl` field is a tree like the weights, or `None` where the optimizer has no use."""

    step: jax.Array
    hyperparams: Arrays
    per_weight: dict[str, Arrays]
    max_norms: tuple[jax.Array, ...]
    # What a replacement must keep. As keys, the facts are part of the tree and are never traced.
    # The names in `hyperparams` are not repeated here, where `optax.tree_utils` would find them.
    structure: dict[str, None]
    accl: Any = None
    accl1: Any = None
    accl2: Any = None
    accl3: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer(abc.ABC):
    """An Optax-compatible gradient transformation.

    Attributes:
        per_weight: hyper-parameters that differ for some weights, as
            `{"dense/bias": {"weight_decay": 0.0}}`. A key is a weight's path joined by "/", a
            parent of such paths or a glob pattern; later entries win.
        clip: a largest norm for all gradients together, or one `ClipNorm` a group.
        loss_scaling: a number, `"auto"` or an `AutomaticLossScaling`, which `Trainer` applies.
            `update` itself always takes unscaled gradients.
        state_dtype: the type of the state, or a mapping from `accl` field to type. `None` is the
            weight's own type.
    """

    learning_rate: Hyper
    _: dataclasses.KW_ONLY
    weight_decay: Hyper = 0.0
    per_weight: Mapping[str, Mapping[str, Hyper]] = dataclasses.field(default_factory=dict)
    clip: Any = ()
    loss_scaling: Any = None
    state_dtype: Any = _FLOAT32

    # The fields that are hyper-parameters. Every other field of a subclass is structure.
    _RANGES: ClassVar[Mapping[str, Range]] = {
        "learning_rate": NON_NEGATIVE,
        "weight_decay": NON_NEGATIVE,
    }

    @abc.abstractmethod
    def _initial_slots(self, weight: jax.Array, values: Arrays) -> Arrays:
        """One weight's state, by field of `OptimizerState`."""

    @abc.abstractmethod
    def _step(
        self, gradient: jax.Array, weight: jax.Array, slots: Arrays, values: Arrays
    ) -> tuple[jax.Array, Arrays]:
        """What to add to one weight, and its next state."""

    def _derived_values(self, values: Arrays, step: jax.Array) -> Arrays:
        """Scalars that all weights with the same hyper-parameters share."""
        return {}

    def _reads_weights(self) -> bool:
        return self._is_ever_nonzero("weight_decay")

    def __post_init__(self) -> None:
        object.__setattr__(self, "clip", _as_groups(self.clip))
        object.__setattr__(self, "loss_scaling", as_loss_scaling(self.loss_scaling))
        object.__setattr__(self, "per_weight", _copy_overrides(self.per_weight))
        for name, value in self._defaults().items():
            object.__setattr__(self, name, marked(value))
        self._slot_dtypes()
        for given in self._tables():
            for name, value in given.items():
                if name not in self._RANGES:
                    raise Error(
                        f"{type(self).__name__} has no hyper-parameter {name!r} to set per weight. "
                        f"{suggest(name, self._RANGES)}"
                    )
                if not callable(unmarked(value)):
                    check_number(name, unmarked(value), self._RANGES[name])

    def init(self, params: Any) -> OptimizerState:
        names, weights, tree = _flatten(params)
        for name, weight in zip(names, weights, strict=True):
            if not jnp.issubdtype(weight.dtype, jnp.floating):
                raise Error(
                    f"Weight {name!r} is {weight.dtype}, and only floating-point weights can be "
                    "trained. Cast it, or keep it out of the weights."
                )
        resolve_groups(self.clip, names)
        state = OptimizerState(step=jnp.int32(0), **self._settings())
        if not weights:
            return state._replace(**dict.fromkeys(self._used_slots(state), params))
        dtypes = self._slot_dtypes()
        slots = [
            {
                field: slot.astype(weight.dtype if dtypes[field] is None else dtypes[field])
                for field, slot in self._initial_slots(widen(weight), values).items()
            }
            for weight, values in zip(weights, self._values(state, names), strict=True)
        ]
        return state._replace(**_slot_trees(slots, tree))

    def update(
        self, updates: Any, state: OptimizerState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, OptimizerState]:
        """Turn gradients into what `optax.apply_updates` adds to the weights, in their type."""
        self._check_structure(state)
        names, gradients, tree = _flatten(updates)
        if params is not None:
            weights = tree.flatten_up_to(params)
        elif self._reads_weights():
            raise Error(f"This {type(self).__name__} reads the weights: pass `params` to update.")
        else:
            weights = [jnp.full_like(gradient, self._absent_weight()) for gradient in gradients]
        dtypes = [gradient.dtype for gradient in gradients]
        gradients = [widen(gradient) for gradient in gradients]
        limits = [
            group.max_norm.value if isinstance(group.max_norm, Injected) else stored
            for group, stored in zip(self.clip, state.max_norms, strict=True)
        ]
        gradients = clip_gradients(gradients, resolve_groups(self.clip, names), limits)

        changes, slots = [], []
        for gradient, weight, stored, values in zip(
            gradients,
            weights,
            _slots_by_weight(state, tree),
            self._values(state, names),
            strict=True,
        ):
            wide = {field: widen(slot) for field, slot in stored.items()}
            change, following = self._step(gradient, jnp.asarray(weight), wide, values)
            changes.append(change)
            slots.append({field: following[field].astype(stored[field].dtype) for field in stored})
        state = state._replace(step=state.step + 1, **_slot_trees(slots, tree))
        return tree.unflatten(map(jnp.astype, changes, dtypes)), state

    def adopt(self, state: OptimizerState) -> OptimizerState:
        """Another optimizer's state with this one's hyper-parameters. Nothing recompiles."""
        self._check_structure(state)
        if any(callable(value) for given in self._tables() for value in given.values()):
            raise Error(
                "A schedule is compiled into the step, so an optimizer that has one cannot "
                "replace another. Give plain numbers, or change `state.hyperparams`."
            )
        return state._replace(**self._settings())

    def _defaults(self) -> dict[str, Hyper]:
        given = {name: getattr(self, name) for name in self._RANGES}
        return {name: value for name, value in given.items() if value is not None}

    def _tables(self) -> list[Mapping[str, Hyper]]:
        return [self._defaults(), *self.per_weight.values()]

    def _is_ever_nonzero(self, name: str) -> bool:
        """As far as is known while tracing."""
        values = [unmarked(given.get(name, 0)) for given in self._tables()]
        return any(callable(x) or float(x) != 0 for x in values if not is_tracer(x))

    def _absent_weight(self) -> Any:
        """Zero, or NaN if a traced decay turns out to need the weights that were not given."""
        weight: Any = 0.0
        for given in self._tables():
            if is_tracer(decay := unmarked(given.get("weight_decay"))):
                weight = jnp.where(decay == 0, weight, jnp.nan)
        return weight

    def _used_slots(self, state: OptimizerState) -> Arrays:
        """The slots of a scalar weight that has all the hyper-parameters that any weight has."""
        values = {name: jnp.float32(1) for given in self._tables() for name in given}
        values |= self._derived_values(values, state.step)
        return self._initial_slots(jnp.float32(0), values)

    def _settings(self) -> dict[str, Any]:
        """The fields of the state that come from this object and not from training."""
        return {
            "hyperparams": _as_scalars(self._defaults()),
            "per_weight": {key: _as_scalars(given) for key, given in self.per_weight.items()},
            "max_norms": tuple(jnp.float32(unmarked(group.max_norm)) for group in self.clip),
            "structure": dict.fromkeys(fact for fact in self._facts() if fact not in self._RANGES),
        }

    def _facts(self) -> list[str]:
        shared = {field.name for field in dataclasses.fields(Optimizer)}
        facts = [type(self).__name__]
        for field in dataclasses.fields(self):
            if field.name not in shared and field.name not in self._RANGES:
                facts.append(f"{field.name}={getattr(self, field.name)!r}")
        facts += [_describe(name, value) for name, value in self._defaults().items()]
        for rank, (key, given) in enumerate(self.per_weight.items()):
            facts += [
                f"{_describe(name, value)} for {key!r} (entry {rank})"
                for name, value in given.items()
            ]
        for rank, group in enumerate(self.clip):
            facts.append(f"clipping group {rank} of {group.weights or 'all weights'}")
        for slot, dtype in self._slot_dtypes().items():
            if dtype is None or dtype != jnp.float32:
                facts.append(f"{slot} in {'the weight type' if dtype is None else dtype}")
        if self.loss_scaling is not None:
            facts.append(self.loss_scaling.structure)
        return sorted(facts)

    def _check_structure(self, state: Any) -> None:
        if not isinstance(state, OptimizerState):
            raise Error(
                f"{type(self).__name__} cannot use a {type(state).__name__}: that is the state of "
                "an optimizer of another structure. Start from its own `init`."
            )
        ours, theirs = set(self._facts()), {*state.structure, *state.hyperparams}
        if ours != theirs:
            raise Error(
                "The optimizer has another structure than the one that made this state. "
                f"Only the new one has: {', '.join(sorted(ours - theirs)) or 'nothing'}. "
                f"Only the old one has: {', '.join(sorted(theirs - ours)) or 'nothing'}. "
                "A replacement may change only numbers; otherwise start again from `init`."
            )

    def _slot_dtypes(self) -> dict[str, Any]:
        given = self.state_dtype
        if not isinstance(given, Mapping):
            given = dict.fromkeys(SLOTS, given)
        for field in given:
            if field not in SLOTS:
                raise Error(f"state_dtype names no field {field!r}. {suggest(field, SLOTS)}")
        return {field: _float_type(given.get(field, jnp.float32)) for field in SLOTS}

    def _values(self, state: OptimizerState, names: Sequence[str]) -> list[Arrays]:
        """Each weight's hyper-parameters at this step, computed once for weights that agree."""
        keys_of: list[tuple[str, ...]] = [() for _ in names]
        for key in self.per_weight:
            for position in select_weights(key, names, "per_weight"):
                keys_of[position] += (key,)
        defaults = _read(self._defaults(), state.hyperparams, state.step)
        by_keys = {}
        for keys in dict.fromkeys(keys_of):
            values = dict(defaults)
            for key in keys:
                values |= _read(self.per_weight[key], state.per_weight[key], state.step)
            by_keys[keys] = values | self._derived_values(values, state.step)
        return [by_keys[keys] for keys in keys_of]


@dataclasses.dataclass(frozen=True, eq=False)
class DecayModeOptimizer(Optimizer):
    """An optimizer whose weight decay joins the gradient ("l2") or the update ("decoupled")."""

    _: dataclasses.KW_ONLY
    weight_decay_mode: str = "decoupled"

    def __post_init__(self) -> None:
        super().__post_init__()
        modes = ("decoupled", "l2")
        if self.weight_decay_mode not in modes:
            raise Error(
                f"Unknown weight_decay_mode {self.weight_decay_mode!r}. "
                f"{suggest(self.weight_decay_mode, modes)}"
            )

    def _decayed(self, mode: str, term: jax.Array, weight: jax.Array, values: Arrays) -> jax.Array:
        """`term`, with the decay added if `mode` is the one in use."""
        if mode != self.weight_decay_mode:
            return term
        return term + values["weight_decay"] * widen(weight)


def widen(array: jax.Array) -> jax.Array:
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def blend(average: jax.Array, sample: jax.Array, decay: jax.Array) -> jax.Array:
    """One step of an exponential moving average."""
    return decay * average + (1 - decay) * sample


def _flatten(tree: Any) -> tuple[list[str], list[jax.Array], Any]:
    entries, structure = jax.tree_util.tree_flatten_with_path(tree)
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in entries]
    return names, [jnp.asarray(leaf) for _, leaf in entries], structure


def _slot_trees(slots: Sequence[Arrays], tree: Any) -> dict[str, Any]:
    used = {field for own in slots for field in own}
    return {field: tree.unflatten([own.get(field) for own in slots]) for field in sorted(used)}


def _slots_by_weight(state: OptimizerState, tree: Any) -> list[Arrays]:
    slots: list[Arrays] = [{} for _ in range(tree.num_leaves)]
    for field in SLOTS:
        if getattr(state, field) is not None:
            for own, slot in zip(slots, tree.flatten_up_to(getattr(state, field)), strict=True):
                if slot is not None:
                    own[field] = slot
    return slots


def _as_scalars(given: Mapping[str, Hyper]) -> Arrays:
    return {name: jnp.float32(value) for name, value in given.items() if not callable(value)}


def _read(given: Mapping[str, Hyper], stored: Arrays, step: jax.Array) -> Arrays:
    return {
        name: jnp.asarray(value(step) if callable(value) else stored[name], jnp.float32)
        for name, value in given.items()
    }


def _describe(name: str, value: Hyper) -> str:
    return f"a schedule of {name}" if callable(value) else name


def _as_groups(clip: Any) -> tuple[ClipNorm, ...]:
    if clip is None:
        return ()
    groups = clip if isinstance(clip, list | tuple) else [clip]
    return tuple(group if isinstance(group, ClipNorm) else ClipNorm(group) for group in groups)


def _copy_overrides(per_weight: Any) -> dict[str, dict[str, Hyper]]:
    if not isinstance(per_weight, Mapping) or not all(
        isinstance(key, str) and isinstance(given, Mapping) for key, given in per_weight.items()
    ):
        raise Error(
            "per_weight maps a weight's name to its hyper-parameters, as in "
            f"{{'dense/bias': {{'weight_decay': 0.0}}}}; got {per_weight!r}."
        )
    return {
        key: {name: marked(x) for name, x in given.items()} for key, given in per_weight.items()
    }


def _float_type(dtype: Any) -> Any:
    if dtype is None:
        return None
    if isinstance(dtype, jax.Array):  # `inject_hyperparams` has called the type, as a schedule
        dtype = dtype.dtype
    try:
        if jnp.issubdtype(dtype, jnp.floating):
            return jnp.dtype(dtype)
    except TypeError:
        pass
    raise Error(f"state_dtype must be a floating-point type or None, not {dtype!r}.")
