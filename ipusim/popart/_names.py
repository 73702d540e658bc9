"""The prefixes that, before a tensor's id, name the tensors derived from it."""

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


def reservedGradientPrefix() -> str:
    return GRADIENT


def reservedAccumPrefix() -> str:
    return ACCUMULATOR


def reservedAcclPrefix() -> str:
    return SLOTS["accl"]


def reservedAccl1Prefix() -> str:
    return SLOTS["accl1"]


def reservedAccl2Prefix() -> str:
    return SLOTS["accl2"]


def reservedAccl3Prefix() -> str:
    return SLOTS["accl3"]


def reservedAcclToUpdatePrefix() -> str:
    return "AcclIntoUpdate___"


def reservedAcclToReducePrefix() -> str:
    return "AcclIntoReduce___"


def reservedAcclFinalOutPrefix() -> str:
    return "AcclFinalOut___"


def reservedStepPrefix() -> str:
    return STEP


def reservedUpdatedVarPrefix() -> str:
    return UPDATED


def reservedStashedPrefix() -> str:
    return "Stashed___"


def reservedRestoredPrefix() -> str:
    return RESTORED


def reservedLossScalingPrefix() -> str:
    return LOSS_SCALING


def reservedRandomSeedPrefix() -> str:
    return RANDOM_SEED


def reservedRemoteArgPrefix() -> str:
    return "RemoteArg___"


def reservedDefaultScaledLearningRate0Prefix() -> str:
    return "scaledLearningRate0___default___"


def reservedDefaultScaledLearningRate1Prefix() -> str:
    return "scaledLearningRate1___default___"


def reservedDefaultWeightDecayScaleFactor0Prefix() -> str:
    return "weightDecayScaleFactor0___default___"


def reservedDefaultWeightDecayScaleFactor1Prefix() -> str:
    return "weightDecayScaleFactor1___default___"


def reservedSpecificScaledLearningRate0Prefix() -> str:
    return "scaledLearningRate0___specific___"


def reservedSpecificScaledLearningRate1Prefix() -> str:
    return "scaledLearningRate1___specific___"


def reservedSpecificWeightDecayScaleFactor0Prefix() -> str:
    return "weightDecayScaleFactor0___specific___"


def reservedSpecificWeightDecayScaleFactor1Prefix() -> str:
    return "weightDecayScaleFactor1___specific___"
