"""Op sharding: running an op as several smaller ones, each on a part of its operands.

`cuts` cuts one op along an axis of its own, and `following` traces one through a graph. `regions`
groups the cut ops, and `assembly` replaces each group by its shards. `plan` is the public face.
"""

from ipusim.ir.transforms.memory.sharding.forms import Offset, Split
from ipusim.ir.transforms.memory.sharding.plan import ShardingPlan, shard

__all__ = ["Offset", "ShardingPlan", "Split", "shard"]
