"""PopART's optimizers, usable wherever an Optax one is."""

from ipusim.optimizers._adam import LAMB, Adam, AdaMax, AdamW
from ipusim.optimizers._adaptive import AdaDelta, AdaGrad, RMSProp
from ipusim.optimizers._base import Optimizer, OptimizerState
from ipusim.optimizers._clipping import ClipNorm
from ipusim.optimizers._loss_scaling import AutomaticLossScaling, FixedLossScaling
from ipusim.optimizers._sgd import SGD

__all__ = [
    "LAMB",
    "SGD",
    "AdaDelta",
    "AdaGrad",
    "AdaMax",
    "Adam",
    "AdamW",
    "AutomaticLossScaling",
    "ClipNorm",
    "FixedLossScaling",
    "Optimizer",
    "OptimizerState",
    "RMSProp",
]
