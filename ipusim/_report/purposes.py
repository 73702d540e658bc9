"""Why bytes are on a tile. Variables and constants go by their categories, such as "weights"."""

KEPT = "kept for the backward pass"
ACTIVATION = "activation"
RECOMPUTED = "recomputed activation"
STASH = "stash"
GRADIENT = "gradient"
ACCUMULATOR = "accumulator"
UPDATE = "optimizer's temporary"
PLAN = "plan's temporary"  # an op's working memory, or an operand in the layout that it wants
INPUT = "input"
STREAMED = "streamed in"
CODE = "code"
GAP = "gap"
UNKNOWN = "temporary data"  # in a report that was saved without purposes

CODE_CATEGORIES = ("control_code", "vertex_code", "exchange_code", "vertex_state", "stack")

# For a purpose that fills a tile: what to call it in a sentence, and what a user can try.
_ADVICE = {
    KEPT: (
        "activations kept for the backward pass",
        'recompute="auto", or more accumulation for a smaller micro-batch',
    ),
    ACTIVATION: ("activations", "a smaller micro-batch, or attention_serialization"),
    RECOMPUTED: ("recomputed activations", "a smaller micro-batch, or attention_serialization"),
    STASH: ("the pipeline's stashes", 'recompute="pipeline", or offload=("activations",)'),
    GRADIENT: ("gradients", "a smaller micro-batch, or more IPUs"),
    ACCUMULATOR: (
        "sums of gradients",
        'more IPUs or, for 16-bit weights, accumulator_dtype="float16"',
    ),
    UPDATE: ("the optimizer's temporaries", "more IPUs"),
    PLAN: ("an op's working memory", "a smaller batch, or a lower available_memory_proportion"),
    INPUT: ("inputs", "a smaller batch"),
    STREAMED: ("data from streaming memory", "tensor_parallel"),
    GAP: ("gaps between buffers", ""),
    "weights": ("weights", 'more IPUs, a narrower type, or offload=("weights",)'),
    "variables": ("variables", "more IPUs, or a narrower type"),
    "optimizer state": (
        "optimizer state",
        'offload=("optimizer_state",) or, with replicas, shard_optimizer_state',
    ),
}


def advice(purpose: str) -> str:
    """The end of a sentence that names the purpose, and one on what to try."""
    noun, remedy = _ADVICE.get(purpose, (purpose, ""))
    return f"{noun}. Try {remedy}." if remedy else f"{noun}."


def of_category(category: str) -> str:
    if category in CODE_CATEGORIES:
        return CODE
    return {"gaps": GAP, "temporary": UNKNOWN}.get(category, category.replace("_", " "))
