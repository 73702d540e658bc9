"""PopART's `reserved...Prefix` functions. The package exports every plain name here."""

from collections import abc as _abc

from ipusim.popart import _names


def _giving(prefix: str) -> _abc.Callable[[], str]:
    return lambda: prefix


reservedGradientPrefix = _giving(_names.GRADIENT)
reservedAccumPrefix = _giving(_names.ACCUMULATOR)
reservedAcclPrefix = _giving(_names.SLOTS["accl"])
reservedAccl1Prefix = _giving(_names.SLOTS["accl1"])
reservedAccl2Prefix = _giving(_names.SLOTS["accl2"])
reservedAccl3Prefix = _giving(_names.SLOTS["accl3"])
reservedAcclToUpdatePrefix = _giving(_names.TO_UPDATE)
reservedAcclToReducePrefix = _giving("AcclIntoReduce___")
reservedAcclFinalOutPrefix = _giving("AcclFinalOut___")
reservedStepPrefix = _giving(_names.STEP)
reservedUpdatedVarPrefix = _giving(_names.UPDATED)
reservedStashedPrefix = _giving("Stashed___")
reservedRestoredPrefix = _giving(_names.RESTORED)
reservedLossScalingPrefix = _giving(_names.LOSS_SCALING)
reservedRandomSeedPrefix = _giving(_names.RANDOM_SEED)
reservedRemoteArgPrefix = _giving("RemoteArg___")
reservedDefaultScaledLearningRate0Prefix = _giving("scaledLearningRate0___default___")
reservedDefaultScaledLearningRate1Prefix = _giving("scaledLearningRate1___default___")
reservedDefaultWeightDecayScaleFactor0Prefix = _giving("weightDecayScaleFactor0___default___")
reservedDefaultWeightDecayScaleFactor1Prefix = _giving("weightDecayScaleFactor1___default___")
reservedSpecificScaledLearningRate0Prefix = _giving("scaledLearningRate0___specific___")
reservedSpecificScaledLearningRate1Prefix = _giving("scaledLearningRate1___specific___")
reservedSpecificWeightDecayScaleFactor0Prefix = _giving("weightDecayScaleFactor0___specific___")
reservedSpecificWeightDecayScaleFactor1Prefix = _giving("weightDecayScaleFactor1___specific___")
