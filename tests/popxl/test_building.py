"""What a program sees while it builds: dtypes, graphs, contexts, tensors and their errors."""

import copy
import importlib
import subprocess
import sys
import typing

import numpy as np
import pytest

import ipusim
from ipusim import popart, popxl
from ipusim.popart._internal import ir as internal
from ipusim.popxl import dtypes, ops
from ipusim.popxl.errors import UndefinedValue
from ipusim.popxl.tensor import Constant, Variable

PE = popart.popart_exception
SPEC = popxl.TensorSpec((2,), popxl.float32)
MODULES = {
    "tensor": "Tensor Variable Constant TensorSpec TensorByRef HostTensor HostScalarTensor "
    "TensorLike ScalarType variable constant remote_variable replica_sharded_variable",
    "dtypes": "dtype half float double np_dtype_float8_143 np_dtype_float8_152",
    "ir": "Ir",
    "graph": "Graph",
    "module": "Module",
    "session": "Session",
    "streams": "HostToDeviceStream DeviceToHostStream h2d_stream d2h_stream",
    "remote_buffer": "RemoteBuffer remote_buffer",
    "replica_grouping": "ReplicaGrouping",
    "random_seed": "create_seeds uint64_to_two_uint32 two_uint32_to_uint64",
    "tensorlocation": "TensorLocation TensorStorage TileSet ExecutionContext "
    "ReplicatedTensorSharding",
    "context": "gcg gmg gir ipu io_tiles in_sequence name_scope",
    "errors": "UndefinedValue",
    "ops.call": "call CallSiteInfo",
    "ops.utils": "check_in_graph check_tensor_ipu_and_tile_set cast_if_needed handle_negative_axis",
    "ops.scatter_reduce": "grouped_scatter_reduce",
    "ops.collectives": "CommGroup CommGroupType",
    "transforms.autodiff": "autodiff GradGraphInfo ExpectedConnection ExpectedConnectionType",
    "testing": "get_all_dtypes get_all_int_dtypes",
}


@pytest.mark.parametrize("path", MODULES)
def test_names_are_where_programs_import_them_from(path):
    module = importlib.import_module(f"ipusim.popxl.{path}")
    assert set(MODULES[path].split()) <= set(module.__all__)


def test_a_star_import_leaves_a_programs_own_names_alone():
    assert {"Ir", "ops", "remote_buffer"} <= set(popxl.__all__) and "Builder" in popart.__all__
    assert not {"ir", "graph", "session", "context", "name"} & {*popxl.__all__, *popart.__all__}


@pytest.mark.parametrize(
    "script",
    [
        "ipusim.popxl.Ir; assert 'ipusim.popart' not in sys.modules",
        "ipusim.popart._internal.ir.Op; assert 'ipusim.popxl' not in sys.modules",
    ],
)
def test_popxl_and_popart_load_without_each_other(script):
    subprocess.run([sys.executable, "-c", f"import sys, ipusim; {script}"], check=True)


def test_install_gives_the_very_same_modules():
    script = """
import ipusim
ipusim.compat.install()
ipusim.compat.install()
import popart, popxl, popxl.ops.call, popxl.transforms.autodiff, popart._internal.ir as _ir
from popxl.remote_buffer import RemoteBuffer
from popxl.ops.var_updates import accumulate_
assert popxl is ipusim.popxl and popart is ipusim.popart and RemoteBuffer is popxl.RemoteBuffer
assert all(map(callable, (popxl.ops.call, popxl.transforms.autodiff, popxl.remote_buffer)))
assert _ir.TensorType.Variable and _ir.Op and accumulate_.__module__.startswith("ipusim.")
import sys
sys.modules["popxl"] = sys
try:
    ipusim.compat.install()
except ipusim.Error as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Another 'popxl'" in done.stdout, done.stderr


def test_dtypes_describe_themselves():
    def flags(d):
        return d.is_int, d.is_floating_point, d.is_signed, d.is_complex

    assert flags(popxl.bool) == (False,) * 4
    assert flags(popxl.uint8) == (True, False, False, False)
    assert flags(popxl.float8_143) == flags(popxl.half) == (False, True, True, False)
    assert flags(popxl.complex64) == (False, False, True, True)
    assert repr(popxl.double) == "popxl.dtypes.float64"
    assert copy.deepcopy(popxl.float) is popxl.float32
    assert len(popxl.testing.get_all_dtypes()) == 15
    assert len(popxl.testing.get_all_int_dtypes(include_unsigned=False)) == 4
    for each in popxl.testing.get_all_dtypes():
        sources = (each.name, each.as_numpy(), np.zeros(1, each.as_numpy()))
        assert {popxl.dtype.as_dtype(source) for source in sources} == {each}
    assert [popxl.dtype.as_dtype(x) for x in (float, int)] == [popxl.float32, popxl.int64]


@pytest.mark.slow
def test_torch_types_and_tensors_convert(main):
    torch = pytest.importorskip("torch")
    assert popxl.dtype.as_dtype(torch.half).as_torch() is torch.float16
    assert popxl.variable(torch.ones(2, dtype=torch.float64, requires_grad=True)).spec == SPEC


def test_host_data_narrows_unless_told_otherwise(main):
    assert [popxl.variable(x).dtype.name for x in (1, 1.0, np.uint64(1), True)] == [
        *("int32", "float32", "uint32", "bool")
    ]
    wide = popxl.constant([1], downcast=False)
    assert (wide + 1).dtype is popxl.int64
    assert ops.argmax(wide).dtype is popxl.int32
    assert popxl.constant(1, popxl.float64).dtype is popxl.float64


def test_a_graph_shows_one_tensor_for_each_op(main):
    seen = []
    handle = main.register_op_created_hook(seen.append)
    a, b = popxl.variable([1.0], name="a"), popxl.constant([2.0])
    c = ops.gelu(a + b)
    main.remove_op_created_hook(handle)
    ops.relu(c)
    assert (len(main.tensors), main.variables, main.constants) == (5, (a,), (b,))
    assert [op.opType() for op in seen] == ["Add", "Gelu"]
    assert all(isinstance(op, internal.Op) for op in main._pb_graph.getOps())
    assert a._pb_tensor.tensorType() is internal.TensorType.Variable
    assert (type(a), type(b)) == (Variable, Constant)
    assert main.get_tensor("a") is a and c in main
    assert (popxl.gcg(), popxl.gmg(), popxl.gir()) == (main, main, main.ir)


def test_names_carry_scopes_and_never_clash(main):
    @popxl.name_scope("inner")
    def layer(x):
        return popxl.constant(1, name="c")

    with popxl.name_scope("outer") as scopes:
        graph = main.ir.create_graph(layer, SPEC)
    assert scopes == ["outer"]
    assert graph.name == "test_names_carry_scopes_and_never_clash.layer_subgraph(0)"
    (c,) = graph.outputs
    assert (c.name, c.id, c.scope) == ("outer/inner/c", f"{graph.id}/outer/inner/c", graph.id)
    assert [popxl.constant(1).name for _ in range(3)] == ["t", "t__t0", "t__t1"]
    assert ops.rename(popxl.constant(1), "other").name == "other"


def test_arguments_become_inputs_in_the_order_of_the_signature(main):
    class Layer(popxl.Module):
        def build(self, a, pair: typing.List[popxl.TensorByRef], *rest, flag, last=SPEC, **more):  # noqa: UP006
            self.seen = type(pair), flag
            popxl.graph_input(**a.spec, name="own")
            return iter([a, more["z"]])

    layer, x = Layer(), popxl.variable([1.0, 2.0])
    graph = main.ir.create_graph(layer, x, (x, SPEC), x, z=x, flag={"k": x})
    assert list(graph.inputs_by_name) == ["a", "pair_0", "pair_1", "rest_0", "last", "z", "own"]
    assert layer.seen == (list, {"k": x})
    assert graph.outputs == (graph.inputs[0], graph.inputs[5])
    assert graph._by_ref_inputs == set(graph.inputs[1:3])
    ops.call(graph, [x] * 7)
    assert main.called_graphs == (graph,)


def test_a_tensor_describes_itself(main):
    t = popxl.variable(np.zeros((2, 3, 4)))
    assert (t.rank, t.nelms, len(t), t.strides(), t.strides((5, 2))) == (
        3,
        24,
        2,
        (12, 4, 1),
        (2, 1),
    )
    assert t.spec.to_tuple() == ((2, 3, 4), popxl.float32, ())
    assert {t.spec: 1}[popxl.TensorSpec(**t.spec.to_dict())]
    assert t.shape_on_host == t.shape_on_replica == t.shape
    assert (t.retrieval_mode, t.replica_grouping.num_groups) == ("one_per_group", 1)
    assert t.location_info == popxl.TensorLocation() and t.in_sync_with_ipu
    assert (t == t, t == t + 0, ops.slice(t) is t) == (True, False, True)
    assert ops.utils.handle_negative_axis(t, -1) == 2
    assert ops.utils.cast_if_needed(t, popxl.float32) is t
    same = other = t
    same += 1
    other -= 1
    assert same is t and other is not t


def test_placement_follows_the_contexts(main):
    w = popxl.variable(1.0)
    with pytest.raises(UndefinedValue):
        _ = w.ipu
    with popxl.ipu(2):
        y = w + 1
    moved = ops.io_tile_copy(y.copy_to_ipu(1))
    with popxl.io_tiles():
        z = ops.init((), popxl.float32)
    places = [(x.ipu, x.tile_set) for x in (w, y, moved, z)]
    assert places == [(2, "compute"), (2, "compute"), (1, "io"), (0, "io")]
    with pytest.raises(ValueError, match="same IPU"):
        _ = y + moved


def test_a_checkpoint_draws_the_graphs(main, tmp_path):
    ops.relu(popxl.variable(1.0, name='a "name"'))
    main.ir.dot_checkpoint("built", tmp_path)
    assert '"t a \\"name\\"" -> op' in (tmp_path / "built.dot").read_text()


def test_nothing_is_built_outside_a_graph():
    for build in (popxl.gcg, popxl.gir, lambda: popxl.variable(1), lambda: ops.init((), "int32")):
        with pytest.raises(RuntimeError, match="no current graph"):
            build()


def in_subgraph(function, *arguments):
    return popxl.gir().create_graph(function, *arguments)


def fp8(shape=()):
    return popxl.constant(np.ones(shape), popxl.float8_143)


def c(value, dtype=None):
    return popxl.constant(value, dtype)


# Each is given a float32 variable of shape (2, 3).
MISTAKES = {
    TypeError: [
        lambda x: popxl.dtype(),
        lambda x: popxl.uint16.as_torch(),
        lambda x: popxl.Graph(),
        lambda x: x.ir == 1,
        lambda x: popxl.gcg() == 1,
        lambda x: 1 in popxl.gcg(),
        lambda x: popxl.in_sequence(None).__enter__(),
        lambda x: in_subgraph(3),
        lambda x: in_subgraph(lambda xs: None, [x, 1]),
        lambda x: c(np.zeros(1, dtypes.np_dtype_float8_143)),
        lambda x: c(1, popxl.float8_143),
        lambda x: ops.add(x, 1),
        lambda x: list(x),
        lambda x: 1 in x,
        lambda x: x < x,
        lambda x: x.copy_to_ipu(1),
        *(lambda x, key=key: x[key] for key in (None, ..., True, "a", 1.5, [1.5])),
        lambda x: ops.cast(x, popxl.float8_143),
        lambda x: ops.concat([x, c([[1, 2, 3]])]),
        lambda x: ops.matmul(fp8(2), fp8(2)),
        lambda x: ops.matmul_pow2scaled(x, x, c(0)),
        lambda x: ops.pow2scale_cast_to_fp8(x, c(0.0), popxl.float8_143),
        lambda x: ops.pow2scale_cast_to_fp8(x, c(0), popxl.float16),
        lambda x: ops.pow2scale_cast_from_fp8(fp8(), c(0), popxl.int32),
        lambda x: ops.call(in_subgraph(lambda y: y, x), None),
        lambda x: popxl.transforms.GradGraphInfo(),
        lambda x: x.replica_grouping == 1,
    ],
    ValueError: [
        lambda x: popxl.dtype.as_dtype(str),
        lambda x: popxl.dtype.from_name("float33"),
        lambda x: popxl.gcg().remove_op_created_hook(-1),
        lambda x: in_subgraph(lambda y: y),
        lambda x: in_subgraph(lambda: 1),
        lambda x: in_subgraph(lambda: x + 1),
        lambda x: in_subgraph(lambda: x),
        lambda x: in_subgraph(lambda: popxl.variable(1)),
        lambda x: popxl.variable(1, retrieval_mode="any"),
        lambda x: x + [],  # noqa: RUF005
        lambda x: bool(c(1)),
        lambda x: x[2],
        lambda x: x.flatten().diag(),
        *(lambda x, shape=shape: x.reshape(shape) for shape in [(0, 6), (-2, 3), (-1, -1)]),
        lambda x: x.transpose((0, 2)),
        *(lambda x, axes=axes: ops.squeeze(x[:1], axes) for axes in ([0, 0], [2], [1])),
        lambda x: ops.split(x, 2, 1),
        lambda x: ops.slice(x, [0], [1, 1]),
        lambda x: ops.subsample(x, [1, 1, 1]),
        lambda x: ops.histogram(x, [1, 1], False),
        lambda x: ops.matmul(x, x.T, partials_type=popxl.int32),
        lambda x: ops.scatter_reduce(x, c([0, 0]), "mean", axis_size=1),
        lambda x: ops.scatter_reduce(x, c([0, 0]), "sum"),
        lambda x: ops.init((), popxl.int32, init_type="one"),
        lambda x: ops.ipu_copy(x, 1),
        lambda x: ops.print_tensor(x, separator=", "),
        lambda x: ops.conv(x, x, pad_type="same"),
        lambda x: ops.interpolate(x, mode="area"),
        lambda x: ops.nll_loss(x, c([0, 0]), reduction="max"),
        lambda x: ops.pow2scale_cast_to_fp8(x, c([0]), popxl.float8_143),
        lambda x: ops.split_random_seed(c([1, 2])),
        lambda x: ops.host_store(popxl.d2h_stream((2,), x.dtype), x),
        lambda x: ops.host_store(popxl.d2h_stream(x.shape, popxl.int32), x),
        lambda x: popxl.remote_buffer((), x.dtype, 0),
        lambda x: ops.remote_store(popxl.remote_buffer((), x.dtype), 0, x),
        lambda x: ops.remote_code_load(popxl.gcg(), "executable"),
        lambda x: popxl.replica_sharded_variable([1.0]),
        lambda x: ops.collectives.replicated_all_reduce(x, "sum"),
        lambda x: ops.collectives.replicated_all_gather(x, output_shape="flat"),
        lambda x: ops.collectives.all_reduce([x, x]),
        lambda x: ops.collectives.all_reduce([x, x], [0]),
        lambda x: ops.var_updates.adam_updater(x, x, weight_decay=0.1),
        lambda x: ops.var_updates.lamb_updater(x, x, time_step=c(1), beta1=0.9),
        lambda x: ops.var_updates.adamax_updater(x, x),
    ],
    RuntimeError: [
        lambda x: popxl.Tensor(),
        lambda x: popxl.ReplicaGrouping(),
        lambda x: popxl.Ir().main_graph.__enter__(),
        lambda x: popxl.constant(1.0, log2_scale=1),
    ],
    NotImplementedError: [
        lambda x: popxl.HostToDeviceStream(),
        lambda x: popxl.Module()(),
        lambda x: ops.remote_code_load(in_subgraph(lambda: None), "buffer"),
        lambda x: ops.max_pool(x, (1,), in_dilations=(2,)),
    ],
    PE: [
        lambda x: x + c(1),
        lambda x: x + x.T,
        lambda x: x @ x,
        lambda x: ops.add_(x[0], x),
        lambda x: ops.scaled_add(x, x[0]),
        lambda x: x.reshape((4,)),
        lambda x: ops.sum(x, 2),
        lambda x: ops.topk(x, 4, 1, True, True),
        lambda x: ops.groupedgather(x, c([[0], [0]]), 0, 2),
        lambda x: ops.onehot(c([0]), c(1) + 1, c([0, 1]), 0),
        lambda x: ops.var_updates.adam_var_update(x, x, c(1.0), c(1.0), 0.1, 0),
        lambda x: ops.add(*(ops.init((2,), x.dtype, meta_shape=(n,)) for n in (3, 4))),
    ],
}


@pytest.mark.parametrize(
    ("kind", "mistake"), [(kind, each) for kind, all in MISTAKES.items() for each in all]
)
def test_mistakes_raise_the_type_that_programs_catch(main, kind, mistake):
    with pytest.raises(kind) as caught:
        mistake(popxl.variable(np.ones((2, 3))))
    by_python = "not supported between" in str(caught.value) or "positional" in str(caught.value)
    assert by_python or isinstance(caught.value, ipusim.Error)
