"""The intermediate representation, in plain Python.

The names below are public. The modules that they come from are not.
"""

from ipusim.ir.builder import Builder
from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Kind, Op, Origin, Section, Settings, Spec, Tensor
from ipusim.ir.formats.graphviz import to_dot
from ipusim.ir.formats.json_format import from_json, to_json
from ipusim.ir.passes import Pass, PassManager
from ipusim.ir.program import Anchor, Buffer, Program
from ipusim.ir.scheduler import schedule
from ipusim.ir.transforms.memory.sharding import Offset, Reduce, ShardingPlan, Split, shard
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
    "Program",
    "Reduce",
    "Section",
    "Settings",
    "ShardingPlan",
    "Spec",
    "Split",
    "Tensor",
    "from_json",
    "rewrite",
    "schedule",
    "shard",
    "to_dot",
    "to_json",
    "verify",
]
