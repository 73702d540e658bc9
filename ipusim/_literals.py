"""The literals of the loaded ONNX models, which `model.weights` held in ipusim 0.1.

Programs and checkpoints still name them, to a trainer or an optimizer that sees only a loss
function and a tree of weights. A loaded model therefore lists its literals here while it lives.
"""

import weakref
from collections.abc import Collection

BY_MODEL: weakref.WeakKeyDictionary[object, Collection[str]] = weakref.WeakKeyDictionary()
# The parameters that it lacked instead, since the exporter had merged them with a setting.
UNMERGED: weakref.WeakKeyDictionary[object, Collection[str]] = weakref.WeakKeyDictionary()


def beside(names: Collection[str]) -> list[str]:
    """The paths that the literals would have in a tree whose leaves have these paths."""
    parents = {name[: end + 1] for name in names for end, c in enumerate(name) if c == "/"}
    literals = {literal for own in BY_MODEL.values() for literal in own}
    return sorted(parent + literal for parent in {"", *parents} for literal in literals)
