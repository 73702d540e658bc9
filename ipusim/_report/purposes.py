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

# What a user can do about each, if it fills a tile.
REMEDIES = {
    KEPT: 'Try recompute="auto", or more accumulation for a smaller micro-batch',
    ACTIVATION: "Try a smaller micro-batch, or attention_serialization",
    RECOMPUTED: "Try a smaller micro-batch, or attention_serialization",
    STASH: 'Try recompute="pipeline", or offload=("activations",)',
    GRADIENT: "Try a smaller micro-batch, or more IPUs",
    ACCUMULATOR: 'Try more IPUs or, for 16-bit weights, accumulator_dtype="float16"',
    PLAN: "Try a lower available_memory_proportion, or matmul_serialization",
    "weights": 'Try more IPUs, a narrower type, or offload=("weights",)',
    "optimizer state": 'Try offload=("optimizer_state",) or, with replicas, shard_optimizer_state',
}


def of_category(category: str) -> str:
    if category in CODE_CATEGORIES:
        return CODE
    return {"gaps": GAP, "temporary": UNKNOWN}.get(category, category.replace("_", " "))
