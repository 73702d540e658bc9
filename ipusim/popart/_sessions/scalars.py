"""What PopART's optimizers compute on the way to an update, so that it can be anchored."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ipusim.popart import _names

_PLAIN = {
    "learning_rate": "learningRate",
    "weight_decay": "weightDecay",
    "beta1": "adamBeta1",
    "beta2": "adamBeta2",
    "max_weight_norm": "maxWeightNorm",
}


def intermediates(
    state: Any, gradients: Mapping[str, Any], scale: Any, asked: Collection[str]
) -> dict[str, Any]:
    """Those of them that are `asked` for. A default's id ends in its type, not in a weight."""
    found: dict[str, Any] = {}
    if not asked:
        return found
    for id in ("", *gradients):
        own = {**state.hyperparams, **state.per_weight.get(id, {})}
        if not id or id in state.per_weight:
            scalars = _of_sgd(own, scale) if "dampening" in own else _of_others(own, scale)
            for name, value in scalars.items():
                if id:
                    found[f"{name}___specific___{id}"] = value
                else:
                    found[f"{name}___default___FLOAT"] = value
                    found[f"{name}___default___FLOAT16"] = value.astype(np.float16)
        if (before := (state.accl or {}).get(id)) is not None:
            velocity = before + (1 - own["dampening"]) * own["velocity_scaling"] * gradients[id]
            found[_names.TO_UPDATE + id] = velocity.astype(before.dtype)
    return {id: value for id, value in found.items() if id in asked}


def _of_sgd(own: Mapping[str, Any], scale: Any) -> dict[str, Any]:
    kept, velocity_scale = 1 - own["dampening"], own["velocity_scaling"]
    rate = own["learning_rate"] * kept
    found = {
        "scaledLearningRate0": rate / scale,
        "weightDecayScaleFactor0": 1 - rate * own["weight_decay"],
        "scaledLearningRate1": own["learning_rate"] / velocity_scale,
        "scaledWeightDecay1": kept * own["weight_decay"] * velocity_scale,
        "dampeningScaleFactor1": kept * velocity_scale / scale,
    }
    return found | ({"scaledMomentum1": own["momentum"]} if "momentum" in own else {})


def _of_others(own: Mapping[str, Any], scale: Any) -> dict[str, Any]:
    found = {name: own[field] for field, name in _PLAIN.items() if field in own}
    return found | {
        "lossScaling": scale,
        "adamEps" if "beta1" in own else "adaptiveEps": own["eps"],
    }
