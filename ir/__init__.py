"""The intermediate representation, in plain Python.

The names below are public. The modules that they come from are not.
"""

from ipusim.ir.axes import Reduce
from ipusim.ir.builder import Builder
from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.formats.graphviz import to_dot
from ipusim.ir.formats.json_format import from_json, to_json
from ipusim.ir.graph import (
    Graph,
    Kind,
    Op,
    Origin,
    Purpose,
    Residence,
    Section,
    Settings,
    Spec,
    Tensor,
    Trait,
)
from ipusim.ir.passes import Pass, PassManager
from ipusim.ir.ports import Anchor, Buffer, Port, Role
from ipusim.ir.program import Program
from ipusim.ir.scheduler import schedule
from ipusim.ir.transforms.memory.sharding import Offset, ShardingPlan, Split, shard
from ipusim.ir.verifier import verify

__all__ = [
    "Anchor",
    "Buffer",
    "Builder",
    "Emitter",
    "Graph",
    "Kind",
    "Offset",
    "Op",
    "Origin",
    "Pass",
    "PassManager",
    "Port",
    "Program",
    "Purpose",
    "Reduce",
    "Residence",
    "Role",
    "Section",
    "Settings",
    "ShardingPlan",
    "Spec",
    "Split",
    "Tensor",
    "Trait",
    "from_json",
    "rewrite",
    "schedule",
    "shard",
    "to_dot",
    "to_json",
    "verify",
]
