"""Op sharding: running an op as several smaller ones, each on a part of its operands.

`axes` knows where each op can be cut, and `following` traces one axis through a graph. `regions`
groups the cut ops, and `assembly` replaces each group by its shards. `plan` is the public face.
"""

from ipusim.ir.transforms.memory.sharding.forms import Offset, Reduce, Split
from ipusim.ir.transforms.memory.sharding.plan import ShardingPlan, shard

__all__ = ["Offset", "Reduce", "ShardingPlan", "Split", "shard"]
