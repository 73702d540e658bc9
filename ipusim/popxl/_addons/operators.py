"""The ops. Each takes its operands as a list, and then the arguments of its C++ binding."""

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ipusim._graphcore.errors import popart_exception
from ipusim.ir.errors import IpusimWarning
from ipusim.popxl import dtypes, ops
from ipusim.popxl._addons import kernels
from ipusim.popxl._checks import check_one_dtype
from ipusim.popxl._kernels import compute, compute_all
from ipusim.popxl._nodes import GradientRequest
from ipusim.popxl._tensor import Tensor, constant
from ipusim.popxl.context import get_ir, ipu
from ipusim.popxl.replica_grouping import ReplicaGrouping

Operands = Sequence[Tensor]


def _require(holds: bool, op: str, operands: Operands, wanted: str) -> None:
    if not holds:
        raise popart_exception(f"{op} takes {wanted}, not {[x.shape for x in operands]}.")


def all_reduce_tp(xs: Operands, op: str, group: ReplicaGrouping, *identical: bool) -> Tensor:
    return _all_reduce("ReplicatedAllReduceTP", ("add",), xs[0], op, group, *identical)


def all_reduce_strided(xs: Operands, op: str, stride: int, size: int, *identical: bool) -> Tensor:
    group = get_ir().replica_grouping(stride, size)
    return _all_reduce("ReplicatedAllReduceStrided", ("add", "mean"), xs[0], op, group, *identical)


def _all_reduce(
    type: str,
    allowed: tuple[str, ...],
    x: Tensor,
    op: str,
    group: ReplicaGrouping,
    identical_inputs: bool,
    identical_gradients: bool,
) -> Tensor:
    """Identical values need no reduction, so each flag makes its direction an identity."""
    if op not in allowed:
        raise popart_exception(f"{type} reduces with {' or '.join(allowed)}, not with {op}.")

    def gradient(request: Any) -> list[Tensor]:
        flags = identical_gradients, identical_inputs
        return [_all_reduce(type, allowed, request.given[0], op, group, *flags)]

    groups = ((0,),) if identical_inputs else group._groups
    return compute(type, kernels.all_reduce, x, groups=groups, op=op, gradient=gradient)


def all_gather_strided(xs: Operands, stride: int, size: int) -> Tensor:
    group = get_ir().replica_grouping(stride, size)
    return ops.flatten(ops.collectives.replicated_all_gather(xs[0], 0, group, "new_axis"))


def reduce_scatter_strided(xs: Operands, op: Any, stride: int, size: int, is_shard: bool) -> Tensor:
    group = get_ir().replica_grouping(stride, size)
    return ops.collectives.replicated_reduce_scatter(xs[0], op, group, is_shard)


def rotary_embedding(xs: Operands, features: int, adjacent: bool) -> Tensor:
    x, sin, cos = xs
    fits = features % 2 == 0 and features <= x.shape[-1] and sin.shape[-1] == features // 2
    _require(fits, "RotaryPosEmbed", xs, f"tables for {features} of a head's features, in pairs")
    arguments: dict[str, Any] = {"features": features, "adjacent": adjacent}

    def gradient(request: Any) -> list[Tensor | None]:
        operands = request.given[0], *map(request.value_of, request.node.inputs[1:])
        return [
            compute("RotaryPosEmbedGrad", kernels.rotate_back, *operands, **arguments),
            None,
            None,
        ]

    return compute("RotaryPosEmbed", kernels.rotate, x, sin, cos, gradient=gradient, **arguments)


def sharded_cross_entropy(
    xs: Operands, group: ReplicaGrouping, availableMemoryProportion: float
) -> list[Tensor]:
    """The proportion is for the library's lookup of the labels, which needs no plan here."""
    logits, labels = xs
    fits = logits.rank == 2 and labels.shape == logits.shape[:1]
    _require(fits, "CrossEntropySharded", xs, "logits (samples, classes) and labels (samples,)")
    return compute_all(
        "CrossEntropySharded",
        kernels.sharded_cross_entropy,
        *xs,
        groups=group._groups,
        gradient=_cross_entropy_gradient,
        library_op="cross_entropy",
    )


def _cross_entropy_gradient(request: GradientRequest) -> list[Tensor | None]:
    node, dy = request.node, request.given[0]
    if dy is None:
        return [None, None]
    operands = request.value_of(node.outputs[1]), request.value_of(node.inputs[1]), dy
    return [
        compute(
            "CrossEntropyShardedGrad",
            kernels.cross_entropy_gradient,
            *operands,
            library_op="cross_entropy_grad",
        ),
        None,
    ]


def cross_entropy_over_ipus(xs: Operands, ipus: Sequence[int]) -> Tensor:
    """The operands are each IPU's logits, and then each IPU's copy of the labels."""
    logits, labels = xs[: len(ipus)], xs[len(ipus) :]
    starts = itertools.accumulate((x.shape[1] for x in logits), initial=0)
    parts = []
    for home, x, own_labels, start in zip(ipus, logits, labels, starts, strict=False):
        with ipu(home):
            part = compute(
                "RowStatistics", kernels.row_statistics, x, own_labels, first_class=start
            )
        parts.append(part if home == ipus[0] else ops.ipu_copy(part, ipus[0]))
    with ipu(ipus[0]):
        return compute("JoinedLoss", kernels.joined_loss, *parts, dtype=logits[0].dtype._device)


def sharded_layer_norm(xs: Operands, epsilon: float, group: ReplicaGrouping) -> Tensor:
    check_one_dtype("LayerNormDistributed", *xs)
    arguments: dict[str, Any] = {
        "library_op": "layer_norm",
        "epsilon": epsilon,
        "groups": group._groups,
    }
    return compute("LayerNormDistributed", kernels.sharded_layer_norm, *xs, **arguments)


def scaled_sum_of_squares(xs: Operands) -> Tensor:
    return compute("GradReduceSquareAdd", kernels.scaled_sum_of_squares, *xs)


def decompress(xs: Operands) -> Tensor:
    return compute("GroupQuantizeDecompress", kernels.decompress, *xs)


class ScaleSearch(NamedTuple):
    min_fp32_exp_index: int
    quantisation_error: float
    format_span: int  # the exponents that the format has, which tell the two apart


def best_float8_scale(xs: Operands, params: ScaleSearch) -> Tensor:
    dtype = dtypes.float8_143 if params.format_span < 32 else dtypes.float8_152
    return compute("Fp8FindBestScale", kernels.best_float8_scale, *xs, dtype=dtype._device)


class Layout(NamedTuple):
    bs: int


def linear_layout(xs: Operands, params: Layout) -> Tensor:
    """The tile model lays every tensor out for the ops that read it."""
    return ops.rename(xs[0], "linear_layout")


class SparseMatrix(NamedTuple):
    nz: np.ndarray
    cols: np.ndarray
    rows: np.ndarray  # where each row starts
    output_cols: int


def sparse_matmul(xs: Operands, params: SparseMatrix) -> Tensor:
    warnings.warn("A sparse matmul is costed as a dense one.", IpusimWarning, stacklevel=2)
    counts: np.ndarray = np.diff(params.rows.astype(np.int64))
    dense = np.zeros((len(counts), params.output_cols), np.float32)
    np.add.at(dense, (np.repeat(np.arange(len(counts)), counts), params.cols), params.nz)
    return ops.matmul(xs[0], constant(dense, xs[0].dtype))


Operator = Callable[..., Tensor | list[Tensor]]

# By the name of the C++ file: its op's class, the op, and the class of the op's parameters.
BY_FILE: dict[str, tuple[str, Operator, dict[str, type]]] = {
    "crossentropysharded_binding": ("CrossEntropyShardedOp", sharded_cross_entropy, {}),
    "crossentropysharded_wr_binding": ("CrossEntropyShardedOp", cross_entropy_over_ipus, {}),
    "dense_sparse_matmul_impl": (
        "DenseSparseMatMulOp",
        sparse_matmul,
        {"DenseSparseMatMulParams": SparseMatrix},
    ),
    "fp8_mse_scale_impl": (
        "Fp8FindBestScaleOp",
        best_float8_scale,
        {"Fp8ScalingBiasParams": ScaleSearch},
    ),
    "grad_reduce_square_add_binding": ("GradReduceSquareAddOp", scaled_sum_of_squares, {}),
    "group_quantize_decompress_binding": ("GroupQuantizeDecompressOp", decompress, {}),
    "layer_norm_distributed_binding": ("LayerNormDistributedOp", sharded_layer_norm, {}),
    "linear_layout_impl": ("LinearLayoutOp", linear_layout, {"LinearLayoutParams": Layout}),
    "replicated_all_gather_strided_binding": (
        "ReplicatedAllGatherStridedOp",
        all_gather_strided,
        {},
    ),
    "replicated_all_reduce_TP_binding": ("ReplicatedAllReduceTPOp", all_reduce_tp, {}),
    "replicated_all_reduce_strided_binding": (
        "ReplicatedAllReduceStridedOp",
        all_reduce_strided,
        {},
    ),
    "replicated_reduce_scatter_strided_binding": (
        "ReplicatedReduceScatterStridedOp",
        reduce_scatter_strided,
        {},
    ),
    "rotary_pos_embed_binding": (
        "RotaryPosEmbedOp",
        functools.partial(rotary_embedding, adjacent=True),
        {},
    ),
}
