"""Tensors and the functions that make them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ipusim.popxl._tensor import (
    Constant,
    Tensor,
    TensorByRef,
    TensorSpec,
    constant,
    graph_input,
    graph_output,
)
from ipusim.popxl._variables import (
    Variable,
    remote_replica_sharded_variable,
    remote_variable,
    replica_sharded_buffer,
    replica_sharded_variable,
    variable,
)

__all__ = [
    "Constant",
    "HostScalarTensor",
    "HostTensor",
    "ScalarType",
    "Tensor",
    "TensorByRef",
    "TensorLike",
    "TensorSpec",
    "Variable",
    "constant",
    "graph_input",
    "graph_output",
    "host_tensor_types",
    "remote_replica_sharded_variable",
    "remote_variable",
    "replica_sharded_buffer",
    "replica_sharded_variable",
    "variable",
]

ScalarType = int | float | bool
HostTensor = np.ndarray | Iterable[Any]  # torch tensors too
HostScalarTensor = ScalarType | HostTensor
TensorLike = Tensor | HostScalarTensor
host_tensor_types = (np.ndarray, Iterable)
