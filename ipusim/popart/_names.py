"""The prefixes that, before a tensor's id, name the tensors derived from it."""

from ipusim.ir.transforms.training.autodiff import GRADIENT_PREFIX

GRADIENT = GRADIENT_PREFIX
ACCUMULATOR = "Accum___"
TO_UPDATE = "AcclIntoUpdate___"
REDUCED = "FinalReducedGradient___"
STEP = "Step___"
UPDATED = "UpdatedVar___"
RESTORED = "Restored___"
LOSS_SCALING = "lossScaling_"
RANDOM_SEED = "randomSeed___"
SLOTS = {"accl": "Accl___", "accl1": "Accl1___", "accl2": "Accl2___", "accl3": "Accl3___"}
OPTIMIZER_STATE = (ACCUMULATOR, STEP, *SLOTS.values())
OUTPUT = "out/"  # of an anchor in the IR, where it must differ from an input of the same id
SCALE_FACTOR = "lossScaleUpdateFactor"  # what automatic loss scaling multiplies the scale by
SCALE_COUNTER = "Histogram_counter"  # its steps since it last looked at the gradients
SCALING_STATE = (SCALE_FACTOR, SCALE_COUNTER)
