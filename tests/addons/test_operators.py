"""The ops that were C++, against plain JAX and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import ipusim
from ipusim import popart, popxl
from ipusim.popxl import ops
from ipusim.popxl._addons.extensions import members
from ipusim.popxl.context import get_current_context
from tests.popxl.running import assert_same, evaluate, gradients, per_replica, session, stored

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def op(file, operands, *arguments, package="popxl_addons", **named):
    """Call a binding as its Python wrapper does."""
    binding, *parameters = members(f"{package}.{file}").values()
    graph = popxl.gcg()
    inputs = {n: x.id for n, x in enumerate(operands)}
    outputs = {n: graph._create_tensor_id(f"out{n}") for n in range(len(operands) + 1)}
    settings = get_current_context()._get_op_settings(file)
    if parameters:
        params = parameters[0](*arguments, **named)
        made = binding.create_op_in_graph(
            graph=graph._pb_graph, inputs=inputs, outputs=outputs, params=params, settings=settings
        )
    else:
        made = binding.createOpInGraph(graph._pb_graph, inputs, outputs, *arguments, settings)
    assert made.outId(0) == outputs[0]
    return popxl.Tensor._from_pb_tensor(made.outTensor(0))


def assert_gradients(found, function, operands, seed):
    y, pullback = jax.vjp(function, *operands)
    for actual, expected in zip(jax.tree.leaves(found), (y, *pullback(seed)), strict=True):
        assert_same(actual, expected, 1e-4)


@pytest.mark.parametrize(
    ("package", "first", "second"),
    [("popxl_addons", [0, 2], [1, 3]), ("modelling", [0, 1], [2, 3])],
)
def test_rotary_embedding_pairs_features_as_its_package_does(package, first, second):
    x, dy, angles = normal(2, 3, 2, 6), normal(2, 3, 2, 6), normal(1, 3, 2)

    def turned(x):
        z = (x[..., first] + 1j * x[..., second]) * jnp.exp(1j * angles)[:, :, None]
        return x.at[..., first].set(z.real).at[..., second].set(z.imag)

    def build():
        operands = list(map(popxl.variable, (x, np.sin(angles), np.cos(angles))))
        file = "rotary_pos_embed_binding"
        with pytest.raises(popart.popart_exception, match="in pairs"):
            op(file, operands, 5)
        return gradients(lambda *xs: op(file, xs, 4, package=package), operands, dy, [0])

    assert_gradients(evaluate(build), turned, [x], dy)


@pytest.mark.parametrize("flags", [(False, False), (True, False), (False, True)])
def test_a_reduction_of_identical_values_is_skipped(flags):
    x = normal(4, 3)

    def build():
        def strided(t):
            return op("replicated_all_reduce_strided_binding", [t], "mean", 2, 2, *flags)

        def together(t):
            group = popxl.gir().replica_grouping(group_size=2)._pb_replica_grouping
            return op("replicated_all_reduce_TP_binding", [t], "add", group, *flags)

        t = per_replica(x)
        gathered = op("replicated_all_gather_strided_binding", [t], 2, 2)
        scattered = op("replicated_reduce_scatter_strided_binding", [gathered], "add", 2, 2, False)
        return gradients(strided, [t], 1)[0], gradients(together, [t], 1), scattered

    mean, (total, (dx,)), scattered = evaluate(build, replicas=4)
    assert_same(mean, x if flags[0] else (x + x[[2, 3, 0, 1]]) / 2)
    assert_same(total, x if flags[0] else x + x[[1, 0, 3, 2]])
    assert (dx == (1 if flags[1] else 2)).all()
    assert_same(scattered, 2 * x)


def entropy(logits, labels):
    return -jax.nn.log_softmax(logits)[np.arange(len(labels)), labels]


def test_cross_entropy_over_replicas():
    logits, labels, dy = normal(5, 8), np.int32([0, 7, 3, 4, 6]), normal(5)

    def build():
        def loss(*xs):
            return op("crossentropysharded_binding", xs, popxl.gir().replica_grouping(), 0.4)

        shards = per_replica(np.stack(np.split(logits, 2, 1)))
        return gradients(loss, [shards, per_replica(np.stack([labels, labels - 4]))], dy, [0])

    losses, (dx,) = evaluate(build, replicas=2)
    assert_same(losses[0], losses[1])
    assert_gradients([losses[0], np.hstack(dx)], lambda x: entropy(x, labels), [logits], dy)


def test_cross_entropy_over_ipus():
    logits, labels, dy = normal(5, 8), np.int32([0, 7, 3, 4, 6]), normal(5)

    def build():
        def loss(left, right, labels):
            xs = left, right.copy_to_ipu(1, 0), labels, labels.copy_to_ipu(1, 0)
            return op("crossentropysharded_wr_binding", xs, [0, 1])

        operands = map(popxl.variable, (logits[:, :3], logits[:, 3:], labels))
        return gradients(loss, list(operands), dy, [0, 1])

    losses, dx = evaluate(build)
    assert_gradients([losses, np.hstack(dx)], lambda x: entropy(x, labels), [logits], dy)


def test_layer_norm_over_replicas():
    operands, dy = [normal(3, 8), normal(8), normal(8)], normal(3, 8)

    def build():
        def weighted(x, w, b, dy):
            group = popxl.gir().replica_grouping()
            return op("layer_norm_distributed_binding", [x, w, b], 1e-5, group) * dy

        shards = [per_replica(np.stack(np.split(x, 2, -1))) for x in (*operands, dy)]
        return gradients(weighted, shards, 1, [0, 1, 2])

    found = jax.tree.map(lambda x: np.concatenate(x, -1), evaluate(build, replicas=2))
    whole = lambda x, w, b: (jax.nn.standardize(x) * w + b) * dy  # noqa: E731
    assert_gradients(found, whole, operands, np.ones_like(dy))


def test_a_sharded_loss_is_costed_as_the_librarys_with_its_collectives():
    ir = popxl.Ir(4)
    with ir.main_graph:
        xs = popxl.variable(normal(64, 512)), popxl.variable(np.zeros(64, np.int32))
        stored(op("crossentropysharded_binding", xs, ir.replica_grouping(), 0.4))
    report = session(ir).report()
    assert "cross_entropy" in str(report) and report.link_bytes > 0


def test_the_small_ops():
    x, codes = normal(4, 6), RANDOM.integers(0, 16, (3, 2, 8))
    packed = (codes.reshape(3, 2, 2, 4) @ [4096, 256, 16, 1]).astype(np.uint16)
    scale, bias = normal(3, 2, 1), normal(3, 2, 1)
    sparse = scipy.sparse.csr_matrix(normal(6, 5).clip(0))

    def build():
        t, parts = popxl.variable(x), map(popxl.variable, (packed, scale, bias))
        with pytest.warns(ipusim.IpusimWarning, match="dense"):
            matrix = sparse.data, sparse.indices, sparse.indptr
            product = op("dense_sparse_matmul_impl", [t], *matrix, 5)
        return (
            op("grad_reduce_square_add_binding", [t, popxl.constant(0.25)]),
            op("group_quantize_decompress_binding", list(parts)),
            op("linear_layout_impl", [t], 1),
            product,
        )

    weights = (codes * scale + bias).reshape(3, 16)
    expected = np.square(x).sum() / 4, weights, x, x @ sparse.toarray()
    for actual, right in zip(evaluate(build), expected, strict=True):
        assert_same(actual, right)


@pytest.mark.parametrize(("dtype", "span"), [(popxl.float8_143, 18), (popxl.float8_152, 33)])
def test_the_device_picks_the_hosts_float8_scale(dtype, span):
    samples = [normal(200) * 2.0**power for power in (-20, -3, 0, 9, 22)]

    def build():
        search = {"min_fp32_exp_index": 0, "quantisation_error": 0, "format_span": span}
        return [op("fp8_mse_scale_impl", [popxl.variable(x)], **search) for x in samples]

    for x, scale in zip(samples, evaluate(build), strict=True):
        assert scale == popxl.fp8_utils.host_fp8_mse_scale(x, dtype)[1]
        narrow = popxl.fp8_utils.host_pow2scale_cast_to_fp8(x, dtype, int(scale), False)
        back = popxl.fp8_utils.host_pow2scale_cast_from_fp8(narrow, popxl.float32, -int(scale))
        assert np.linalg.norm(back - x) < 0.07 * np.linalg.norm(x)


@pytest.mark.parametrize("strided", [False, True])
def test_a_norms_gradient_reads_its_statistics(strided):
    operands, dy = [normal(2, 6, 3), normal(6), normal(6)], normal(2, 6, 3)

    def build():
        popxl.gir()._pb_ir.getSessionOptions().groupNormStridedChannelGrouping = strided
        return gradients(lambda *xs: ops.group_norm(*xs, 2), [*map(popxl.variable, operands)], dy)

    def whole(x, w, b):
        grouped = x.reshape(2, *((3, 2) if strided else (2, 3)), 3)
        white = jax.nn.standardize(grouped, (1 if strided else 2, 3)).reshape(x.shape)
        return white * w[:, None] + b[:, None]

    assert_gradients(evaluate(build), whole, operands, dy)
