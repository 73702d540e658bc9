"""The intermediate representation, in plain Python.

The names below are public. The modules that they come from are not.
"""

# ruff: noqa: I001 (sorting would give each `name as name` a statement of its own)

from inspect import ismodule as _ismodule

from ipusim.ir.axes import Reduce as Reduce
from ipusim.ir.builder import Builder as Builder
from ipusim.ir.editing import Emitter as Emitter, rewrite as rewrite
from ipusim.ir.formats.graphviz import to_dot as to_dot
from ipusim.ir.formats.json_format import from_json as from_json, to_json as to_json
from ipusim.ir.graph import (
    Graph as Graph,
    Kind as Kind,
    Op as Op,
    Origin as Origin,
    Purpose as Purpose,
    Residence as Residence,
    Section as Section,
    Settings as Settings,
    Spec as Spec,
    Tensor as Tensor,
    Trait as Trait,
)
from ipusim.ir.passes import Pass as Pass, PassManager as PassManager
from ipusim.ir.ports import Anchor as Anchor, Buffer as Buffer, Port as Port, Role as Role
from ipusim.ir.program import Program as Program
from ipusim.ir.scheduler import schedule as schedule
from ipusim.ir.transforms.memory.sharding import (
    Offset as Offset,
    ShardingPlan as ShardingPlan,
    Split as Split,
    shard as shard,
)
from ipusim.ir.verifier import verify as verify

__all__ = [name for name in dir() if name[0] != "_" and not _ismodule(globals()[name])]
