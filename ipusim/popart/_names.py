"""The prefixes that, before a tensor's id, name the tensors derived from it."""

from collections.abc import Callable

from ipusim.ir.transforms.training.autodiff import GRADIENT_PREFIX

GRADIENT = GRADIENT_PREFIX
ACCUMULATOR = "Accum___"
STEP = "Step___"
UPDATED = "UpdatedVar___"
RESTORED = "Restored___"
LOSS_SCALING = "lossScaling_"
RANDOM_SEED = "randomSeed___"
SLOTS = {"accl": "Accl___", "accl1": "Accl1___", "accl2": "Accl2___", "accl3": "Accl3___"}
OPTIMIZER_STATE = (ACCUMULATOR, STEP, *SLOTS.values())
OUTPUT = "out/"  # of an anchor in the IR, where it must differ from an input of the same id


def _giving(prefix: str) -> Callable[[], str]:
    return lambda: prefix


reservedGradientPrefix = _giving(GRADIENT)
reservedAccumPrefix = _giving(ACCUMULATOR)
reservedAcclPrefix = _giving(SLOTS["accl"])
reservedAccl1Prefix = _giving(SLOTS["accl1"])
reservedAccl2Prefix = _giving(SLOTS["accl2"])
reservedAccl3Prefix = _giving(SLOTS["accl3"])
reservedAcclToUpdatePrefix = _giving("AcclIntoUpdate___")
reservedAcclToReducePrefix = _giving("AcclIntoReduce___")
reservedAcclFinalOutPrefix = _giving("AcclFinalOut___")
reservedStepPrefix = _giving(STEP)
reservedUpdatedVarPrefix = _giving(UPDATED)
reservedStashedPrefix = _giving("Stashed___")
reservedRestoredPrefix = _giving(RESTORED)
reservedLossScalingPrefix = _giving(LOSS_SCALING)
reservedRandomSeedPrefix = _giving(RANDOM_SEED)
reservedRemoteArgPrefix = _giving("RemoteArg___")
reservedDefaultScaledLearningRate0Prefix = _giving("scaledLearningRate0___default___")
reservedDefaultScaledLearningRate1Prefix = _giving("scaledLearningRate1___default___")
reservedDefaultWeightDecayScaleFactor0Prefix = _giving("weightDecayScaleFactor0___default___")
reservedDefaultWeightDecayScaleFactor1Prefix = _giving("weightDecayScaleFactor1___default___")
reservedSpecificScaledLearningRate0Prefix = _giving("scaledLearningRate0___specific___")
reservedSpecificScaledLearningRate1Prefix = _giving("scaledLearningRate1___specific___")
reservedSpecificWeightDecayScaleFactor0Prefix = _giving("weightDecayScaleFactor0___specific___")
reservedSpecificWeightDecayScaleFactor1Prefix = _giving("weightDecayScaleFactor1___specific___")
