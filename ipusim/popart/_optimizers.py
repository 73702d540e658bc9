"""PopART's optimizers: tables of `(value, isConst)` that describe one of `ipusim.optimizers`."""

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ipusim import optimizers
from ipusim._graphcore.errors import as_popart_errors, popart_exception
from ipusim.ir.errors import suggest
from ipusim.popart._tensor_info import DataType, to_numpy

SGDAccumulatorAndMomentum = enum.Enum("SGDAccumulatorAndMomentum", "Combined Separate", start=0)
AdamMode = enum.Enum("AdamMode", "Adam AdamNoBias AdaMax Lamb LambNoBias", start=0)
AdaptiveMode = enum.Enum("AdaptiveMode", "AdaGrad RMSProp CenteredRMSProp AdaDelta", start=0)
WeightDecayMode = enum.Enum("WeightDecayMode", "Decay L2Regularization", start=0)

_DECAY_MODES = {WeightDecayMode.Decay: "decoupled", WeightDecayMode.L2Regularization: "l2"}
_FIELDS = {
    "learningRate": "learning_rate",
    "weightDecay": "weight_decay",
    "velocityScaling": "velocity_scaling",
    "maxWeightNorm": "max_weight_norm",
}


class OptimizerValue(NamedTuple):
    value: float = 0.0
    is_const: bool = True

    def val(self) -> float:
        return self.value

    def isConst(self) -> bool:
        return self.is_const


_ZERO = OptimizerValue()
Table = dict[str, OptimizerValue]


@dataclass(frozen=True)
class OptimizerValueMap:
    """One hyper-parameter of every weight."""

    _default: OptimizerValue
    _specific: Table

    def get(self, id: str) -> OptimizerValue:
        return self._specific.get(id, self._default)

    def getDefault(self) -> OptimizerValue:
        return self._default


@dataclass
class ClipNormSettings:
    """One group of weights, or all of them if `weightIds` is None."""

    weightIds: Sequence[str] | None
    maxNorm: float

    @classmethod
    def clipWeights(cls, weightIds: Sequence[str], maxNorm: float) -> "ClipNormSettings":
        return cls(weightIds, maxNorm)

    @classmethod
    def clipAllWeights(cls, maxNorm: float) -> "ClipNormSettings":
        return cls(None, maxNorm)


class Optimizer:
    _DEFAULTS: ClassVar[Mapping[str, float]] = {}  # under the keys of `insertSpecific`
    _has_scaled_state = False

    def __init__(
        self,
        values: Mapping[str, Any] | None,
        clip: Sequence[ClipNormSettings],
        accumulator_type: DataType,
    ) -> None:
        keys = {f"default{key[0].upper()}{key[1:]}": key for key in self._DEFAULTS}
        keys |= {key: key for key in ("lossScaling", "nesterov") if key in self._DEFAULTS}
        self._values = {key: OptimizerValue(value) for key, value in self._DEFAULTS.items()}
        self._values |= _read(values or {}, keys)
        self._specific: dict[str, Table] = {}
        self._clip = list(clip)
        self._accumulator_type = _state_type(accumulator_type)
        self._check()

    def insertSpecific(self, id: str, values: Mapping[str, Any]) -> None:
        """Override some hyper-parameters for one weight."""
        if id in self._specific:
            raise popart_exception(f"The optimizer has specific values for {id!r} already.")
        keys = {key: key for key in self._DEFAULTS if key != "lossScaling"}
        self._specific[id] = _read(values, keys)
        try:
            self._check()
        except popart_exception:
            del self._specific[id]
            raise

    def lossScaling(self) -> OptimizerValue:
        return self._values["lossScaling"]

    def getLossScalingVal(self) -> float:
        return self.lossScaling().value

    def __getattr__(self, name: str) -> Any:
        """`learningRates()`, `momentums()`, `beta1s()` and so on."""
        key = name.removesuffix("s")
        if (key == name) != (key == "nesterov") or key not in self._DEFAULTS:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        specific = {id: own[key] for id, own in self._specific.items() if key in own}
        return lambda: OptimizerValueMap(self._values[key], specific)

    def _check(self) -> None:
        with as_popart_errors():
            self._build(self._specific)

    def _form(self) -> tuple[type[optimizers.Optimizer], dict[str, Any]]:
        """The class that does the work, and its arguments other than hyper-parameters."""
        raise NotImplementedError

    def _tables(self) -> list[Table]:
        return [self._values, *(self._values | own for own in self._specific.values())]

    def _build(self, weights: Collection[str]) -> optimizers.Optimizer:
        kind, arguments = self._form()

        def numbers(table: Table) -> dict[str, float]:
            named = {_FIELDS.get(key, key): given.value for key, given in table.items()}
            return {name: value for name, value in named.items() if name in kind._RANGES}

        defaults = numbers(self._values)
        per_weight = {id: numbers(own) for id, own in self._specific.items() if id in weights}
        if self._values.get("momentum") == _ZERO:  # so there is no velocity to keep
            del defaults["momentum"]
            for id, own in per_weight.items():
                if self._specific[id].get("momentum") == _ZERO:
                    del own["momentum"]
        return kind(
            **defaults,
            **arguments,
            per_weight=per_weight,
            clip=[optimizers.ClipNorm(group.maxNorm, group.weightIds) for group in self._clip],
            loss_scaling=self.getLossScalingVal(),
        )

    def _constants(self) -> dict[tuple[str, str], float]:
        """The values that no replacement may change, by weight ("" for all) and field."""
        return {
            (id, _FIELDS.get(key, key)): given.value
            for id, table in {"": self._values, **self._specific}.items()
            for key, given in table.items()
            if given.is_const
        }


def _read(values: Mapping[str, Any], keys: Mapping[str, str]) -> Table:
    table = {}
    for key, given in values.items():
        if key not in keys:
            raise popart_exception(f"Invalid optimizer key {key!r}. {suggest(key, keys)}")
        try:
            value, is_const = given if isinstance(given, tuple) else None  # type: ignore[misc]
            table[keys[key]] = OptimizerValue(float(value), bool(is_const))
        except (TypeError, ValueError):
            raise popart_exception(
                f"Invalid type for {key!r}: it takes a tuple (value, isConst), not {given!r}."
            ) from None
    return table


def _state_type(given: DataType) -> Any:
    return None if given is DataType.UNDEFINED else to_numpy(given)


class SGD(Optimizer):
    _DEFAULTS: ClassVar[Mapping[str, float]] = {
        "learningRate": 0.1,
        "weightDecay": 0.0,
        "momentum": 0.0,
        "dampening": 0.0,
        "velocityScaling": 1.0,
        "lossScaling": 1.0,
        "nesterov": 0.0,
    }

    def __init__(
        self,
        pyd: Mapping[str, Any] | None = None,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        accumulatorAndMomentum: SGDAccumulatorAndMomentum = SGDAccumulatorAndMomentum.Combined,
        accumType: DataType = DataType.UNDEFINED,
        accl1Type: DataType = DataType.UNDEFINED,
        debugContext: str = "sgd",
    ) -> None:
        self._combined = accumulatorAndMomentum is SGDAccumulatorAndMomentum.Combined
        self._velocity_type = _state_type(accl1Type)
        super().__init__(pyd, clip_norm_settings, accumType)

    def _form(self) -> tuple[type[optimizers.Optimizer], dict[str, Any]]:
        tables, nesterov = self._tables(), bool(self._values["nesterov"].value)
        if any(table["learningRate"] == _ZERO for table in tables):
            raise popart_exception(
                "A constant learning rate of zero would never train. Make it (0.0, False)."
            )
        if any(bool(table["nesterov"].value) != nesterov for table in tables):
            raise popart_exception("nesterov must be the same for all weights.")
        if nesterov and any(table["dampening"].value for table in tables):
            raise popart_exception("Nesterov momentum cannot be dampened. Drop one of the two.")
        return optimizers.SGD, {
            "nesterov": nesterov and self._values["momentum"] != _ZERO,
            "combined": self._combined,
            "state_dtype": self._velocity_type,
        }


class ConstSGD(SGD):
    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0.0,
        loss_scaling: float = 1.0,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
    ) -> None:
        values = {
            "defaultLearningRate": (learning_rate, True),
            "defaultWeightDecay": (weight_decay, True),
            "lossScaling": (loss_scaling, True),
        }
        super().__init__(values, clip_norm_settings)


class Adam(Optimizer):
    _DEFAULTS: ClassVar[Mapping[str, float]] = {
        "learningRate": 0.1,
        "weightDecay": 0.0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-6,
        "maxWeightNorm": 10.0,
        "lossScaling": 1.0,
    }

    def __init__(
        self,
        values: Mapping[str, Any] | None = None,
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
        debugContext: str = "adam",
    ) -> None:
        self._mode, self._decay_mode = mode, weight_decay_mode
        self._types = {"accl1": _state_type(accl1_type), "accl2": _state_type(accl2_type)}
        self._has_scaled_state = bool(scaled_optimizer_state)
        if scaled_optimizer_state:  # it guards half state against underflow, as float32 does
            self._types = {}
        super().__init__(values, clip_norm_settings, accum_type)

    def _form(self) -> tuple[type[optimizers.Optimizer], dict[str, Any]]:
        kinds = {"Adam": optimizers.Adam, "AdaMax": optimizers.AdaMax, "Lamb": optimizers.LAMB}
        return kinds[self._mode.name.removesuffix("NoBias")], {
            "bias_correction": not self._mode.name.endswith("NoBias"),
            "weight_decay_mode": _DECAY_MODES[self._decay_mode],
            "state_dtype": self._types,
        }


class Adaptive(Optimizer):
    _DEFAULTS: ClassVar[Mapping[str, float]] = {
        "learningRate": 0.01,
        "weightDecay": 0.0,
        "alpha": 0.99,
        "momentum": 0.0,
        "eps": 1e-6,
        "lossScaling": 1.0,
    }

    def __init__(
        self,
        values: Mapping[str, Any] | None = None,
        mode: AdaptiveMode = AdaptiveMode.RMSProp,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        accl3_type: DataType = DataType.UNDEFINED,
        rmsprop_tf_variant: bool = False,
        debugContext: str = "adaptive",
    ) -> None:
        self._mode, self._decay_mode, self._tf_variant = mode, weight_decay_mode, rmsprop_tf_variant
        types = {"accl1": accl1_type, "accl2": accl2_type, "accl3": accl3_type}
        self._types = {slot: _state_type(given) for slot, given in types.items()}
        super().__init__(values, (), accum_type)

    def _form(self) -> tuple[type[optimizers.Optimizer], dict[str, Any]]:
        shared = {"weight_decay_mode": _DECAY_MODES[self._decay_mode], "state_dtype": self._types}
        if self._mode.name.endswith("RMSProp"):
            centered = self._mode is AdaptiveMode.CenteredRMSProp
            return optimizers.RMSProp, shared | {
                "centered": centered,
                "tf_variant": bool(self._tf_variant),
            }
        if self._tf_variant:
            raise popart_exception(f"rmsprop_tf_variant is for RMSProp, not {self._mode.name}.")
        return getattr(optimizers, self._mode.name), shared
