import dataclasses
import math

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fnuz

from ipusim.ir.builder import Builder
from ipusim.lowering.tiles.contraction.kernels import kernel_cycles
from ipusim.lowering.tiles.contraction.problem import Precision
from ipusim.lowering.tiles.mapping import linear_layout
from ipusim.lowering.tiles.op_plan import Choices
from ipusim.lowering.tiles.planner import plan_op
from ipusim.lowering.tiles.targets import target

GC200 = target("gc200")
HALF_PARTIALS = Choices(partials="float16")


def matmul(m, k, n, dtype="float16"):
    b = Builder()
    return b.emit("matmul", b.input((m, k), dtype), b.input((k, n), dtype), contract=((1,), (0,)))


def conv(x, kernel, stride=1, dilation=1, groups=1):
    b = Builder()
    return b.emit(
        "conv",
        b.input(x, "float16"),
        b.input(kernel, "float16"),
        lhs_spec=(0, 3, 1, 2),
        rhs_spec=(3, 2, 0, 1),
        out_spec=(0, 3, 1, 2),
        strides=(stride, stride),
        padding=tuple((size // 2, size // 2) for size in kernel[:2]),
        lhs_dilation=(dilation, dilation),
        rhs_dilation=(1, 1),
        feature_groups=groups,
    )


def cost(op, machine=GC200, choices=HALF_PARTIALS):
    return plan_op(op, [None, None], machine, choices)


def check_sound(plan, op, machine):
    precision = plan.detail.problem.precision
    peak = 2 * machine.tiles * machine.macs_per_cycle(precision.operand, precision.partial)
    assert plan.detail.tiles_used <= machine.tiles
    assert plan.flops <= peak * plan.compute_cycles
    assert plan.temporary_bytes.min() >= 0
    layouts = (*plan.input_layouts, *plan.output_layouts)
    for tensor, layout in zip((*op.inputs, op.output), layouts, strict=True):
        assert layout.bytes_per_tile.sum() == tensor.nbytes


@pytest.mark.parametrize(("rows", "measured"), [(128, 845), (1024, 4424), (2048, 8525)])
def test_the_matrix_unit_takes_the_cycles_measured_on_bow(rows, measured):
    cycles = kernel_cycles("amp", (1, rows, 1, 1), 1, 1, Precision(2, 2, 2), target("bow"))
    assert cycles == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize("seed", range(40))
def test_a_matmul_plan_covers_the_product_and_never_beats_the_peak(seed):
    rng = np.random.default_rng(seed)
    m, k, n = (int(size) for size in np.exp(rng.uniform(0, 9, 3)))
    machine = dataclasses.replace(
        target(["gc2", "gc200"][seed % 2]), tiles=int(rng.choice([1, 7, 64, 1472]))
    )
    op = matmul(m, k, n, rng.choice(["float16", "float32", "int32"]))
    plan = cost(op, machine, Choices(available_memory_proportion=rng.uniform(0.01, 1)))
    check_sound(plan, op, machine)
    detail = plan.detail
    _, rows, depth, columns = detail.block
    assert plan.flops == 2 * m * k * n
    assert rows * detail.row_split * detail.serial_rows >= m
    assert depth * detail.depth_split * detail.serial_depth >= k
    assert columns * detail.column_split * detail.serial_columns >= n
    assert math.prod(detail.reduction_fan_ins) >= detail.depth_split


@pytest.mark.parametrize("seed", range(20))
def test_a_convolution_plan_never_beats_the_peak(seed):
    rng = np.random.default_rng(seed)
    batch, height, width, inputs, outputs = (int(n) for n in np.exp(rng.uniform(0, 4.5, 5)))
    rows, columns, stride, dilation = (int(n) for n in rng.integers(1, (6, 6, 3, 3)))
    groups = int(rng.choice([1, 1, 8]))
    x, kernel = (batch, height, width, groups * inputs), (rows, columns, inputs, groups * outputs)
    op = conv(x, kernel, stride, dilation, groups)
    machine = dataclasses.replace(GC200, tiles=int(rng.choice([1, 30, 1472])))
    check_sound(cost(op, machine), op, machine)


def test_less_memory_gives_serial_steps_and_costs_time():
    op = matmul(4096, 4096, 4096)
    roomy, tight = (cost(op, choices=Choices(available_memory_proportion=p)) for p in (0.6, 0.1))
    assert tight.temporary_bytes.max() <= 0.1 * GC200.bytes_per_tile < roomy.temporary_bytes.max()
    assert tight.detail.serial_steps > roomy.detail.serial_steps
    assert tight.cycles > roomy.cycles


def test_an_ops_own_settings_win_over_the_options():
    op = matmul(2048, 2048, 2048)
    op.settings = dataclasses.replace(op.settings, partials="float32")
    assert cost(op).detail.partial_dtype == np.float32


def test_half_partials_are_faster_but_ignored_for_floats():
    op = matmul(2048, 2048, 2048)
    assert cost(op).cycles < 0.7 * cost(op, choices=Choices()).cycles
    assert cost(matmul(64, 64, 64, "float32")).detail.partial_dtype == np.float32


def test_fp8_is_faster_only_where_there_is_hardware_for_it():
    half, quarter = (matmul(2048, 2048, 2048, dtype) for dtype in ("float16", float8_e4m3fnuz))
    assert cost(quarter, target("c600")).cycles < 0.7 * cost(half, target("c600")).cycles
    assert cost(quarter).compute_cycles > 0.9 * cost(half).compute_cycles


def test_an_operand_stored_along_the_wrong_axis_is_transposed_under_the_same_plan():
    op = matmul(256, 2048, 2048)
    planned = cost(op)
    linear = plan_op(
        op, [None, linear_layout((2048, 2048), "float16", GC200)], GC200, HALF_PARTIALS
    )
    assert linear.compute_cycles > planned.compute_cycles
    assert linear.detail == planned.detail


def test_shallow_windows_are_unrolled_and_depthwise_ones_leave_the_matrix_unit():
    assert cost(conv((4, 224, 224, 3), (7, 7, 3, 64), stride=2)).detail.expanded
    depthwise = conv((4, 56, 56, 128), (3, 3, 1, 128), groups=128)
    assert cost(depthwise).detail.method == "groupwise"


def test_the_zeros_of_a_dilated_input_are_not_multiplied():
    dilated = cost(conv((8, 28, 28, 256), (3, 3, 256, 256), dilation=2))
    dense = cost(conv((8, 55, 55, 256), (3, 3, 256, 256)))
    assert dilated.compute_cycles < 0.6 * dense.compute_cycles
