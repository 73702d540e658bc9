"""Graphcore's PopXL API, on ipusim.

A program records its ops as `_nodes`, most of which are `jax.numpy` functions (`_kernels`). A
`Session` hands them to the IR's builder (`_lowering`), and runs what the usual passes make of it.
"""

# ruff: noqa: I001 (sorting would give each `name as name` a statement of its own)

from inspect import ismodule as _ismodule

# `ops` must start to load before `_tensor` does, since each imports the other.
from ipusim.popxl import dtypes, errors, fp8_utils, ops, tensor, testing, transforms, utils
from ipusim.popxl.context import (
    gcg as gcg,
    get_current_graph as get_current_graph,
    get_ir as get_ir,
    get_main_graph as get_main_graph,
    gir as gir,
    gmg as gmg,
    in_sequence as in_sequence,
    io_tiles as io_tiles,
    ipu as ipu,
    name_scope as name_scope,
)
from ipusim.popxl.dtypes import (
    bool as bool,
    complex64 as complex64,
    complex128 as complex128,
    double as double,
    dtype as dtype,
    float as float,
    float8_143 as float8_143,
    float8_152 as float8_152,
    float16 as float16,
    float32 as float32,
    float64 as float64,
    half as half,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    uint8 as uint8,
    uint16 as uint16,
    uint32 as uint32,
    uint64 as uint64,
)
from ipusim.popxl.graph import Graph as Graph
from ipusim.popxl.ir import Ir as Ir
from ipusim.popxl.module import Module as Module
from ipusim.popxl.random_seed import create_seeds as create_seeds
from ipusim.popxl.remote_buffer import RemoteBuffer as RemoteBuffer, remote_buffer as remote_buffer
from ipusim.popxl.replica_grouping import ReplicaGrouping as ReplicaGrouping
from ipusim.popxl.session import Session as Session
from ipusim.popxl.streams import (
    DeviceToHostStream as DeviceToHostStream,
    HostToDeviceStream as HostToDeviceStream,
    d2h_stream as d2h_stream,
    h2d_stream as h2d_stream,
)
from ipusim.popxl.tensor import (
    Tensor as Tensor,
    TensorByRef as TensorByRef,
    TensorSpec as TensorSpec,
    constant as constant,
    graph_input as graph_input,
    graph_output as graph_output,
    remote_replica_sharded_variable as remote_replica_sharded_variable,
    remote_variable as remote_variable,
    replica_sharded_buffer as replica_sharded_buffer,
    replica_sharded_variable as replica_sharded_variable,
    variable as variable,
)
from ipusim.popxl.tensorlocation import (
    ExecutionContext as ExecutionContext,
    ReplicatedTensorSharding as ReplicatedTensorSharding,
    TensorLocation as TensorLocation,
    TensorStorage as TensorStorage,
    TileSet as TileSet,
)

# The other submodules, such as `ir` and `session`, would replace a program's own variables.
__all__ = ["dtypes", "errors", "fp8_utils", "ops", "tensor", "testing", "transforms", "utils"]
__all__ += [name for name in dir() if name[0] != "_" and not _ismodule(globals()[name])]
