"""Scatter-reduce and its gradients against a plain loop."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ipusim
from ipusim import Error, scatter_reduce

REDUCTIONS = ["sum", "mean", "max", "min", "mul", "none"]
SIZE = 4
# The data's shape, the index's as given, the index's at the data's rank, and the arguments.
FORMS = {
    "flat": ((7,), (7,), (7,), {"axis": 0}),
    "vector": ((2, 6, 3), (6,), (1, 6, 1), {"axis": -2}),
    "elementwise": ((6, 2, 3), (6, 2, 3), (6, 2, 3), {"axis": 0}),
    "grouped vector": ((2, 3, 6), (2, 6), (2, 1, 6), {"axis": 2, "group_size": 2}),
    "grouped elementwise": ((2, 6, 3), (2, 6, 3), (2, 6, 3), {"axis": 1, "group_size": 2}),
    "corner": ((7, 3, 2), (5, 2, 1), (5, 2, 1), {"axis": 0, "broadcast_index": False}),
}


def fold(terms, reduction):
    """The value of one slot, and its derivative by each term."""
    if not terms:
        return int(reduction == "mul"), []
    positions = range(len(terms))
    if reduction in ("sum", "mean"):
        share = 1 if reduction == "sum" else 1 / len(terms)
        return sum(terms) * share, [share] * len(terms)
    if reduction == "mul":
        return math.prod(terms), [math.prod(terms[:i] + terms[i + 1 :]) for i in positions]
    if reduction == "none":
        return terms[-1], [i == len(terms) - 1 for i in positions]
    best = max(terms) if reduction == "max" else min(terms)
    return best, [term == best for term in terms]


def loop(src, index, initial, dy, axis, reduction):
    d_src, d_initial, y = np.zeros(src.shape), np.zeros(dy.shape), np.zeros(dy.shape)
    sources = {
        at: [] if initial is None else [(initial, d_initial, at)] for at in np.ndindex(y.shape)
    }
    for at in np.ndindex(index.shape):
        if 0 <= index[at] < SIZE:
            sources[(*at[:axis], index[at], *at[axis + 1 :])].append((src, d_src, at))
    for slot, terms in sources.items():
        y[slot], derivatives = fold([float(values[at]) for values, _, at in terms], reduction)
        for (_, gradient, at), derivative in zip(terms, derivatives, strict=True):
            gradient[at] = derivative * dy[slot]
    return y, d_src, None if initial is None else d_initial


def draw(form, with_initial, rng):
    """Small integers, so that there are ties and zeros; indices that miss on both sides."""
    src_shape, given, aligned, arguments = FORMS[form]
    axis = arguments["axis"] % len(src_shape)
    src = rng.integers(-2, 3, src_shape).astype(np.float32)
    index = rng.integers(-1, SIZE + 1, given).astype(np.int32)
    covered = aligned if form == "corner" else src_shape
    shape = list(src_shape if with_initial else covered)
    shape[axis] = SIZE
    initial = rng.integers(-2, 3, shape).astype(np.float32) if with_initial else None
    dy = rng.normal(size=shape).astype(np.float32)
    return (src, index, initial, dy), np.broadcast_to(index.reshape(aligned), covered), axis


def check_against_loop(compile, reduction, cases):
    def evaluate(operands):
        results = []
        for (form, _), (src, index, initial, dy) in zip(cases, operands, strict=True):
            settings = {"size": SIZE, "reduction": reduction, **FORMS[form][3]}
            scatter = functools.partial(scatter_reduce, index=index, **settings)
            y, back = jax.vjp(lambda x, start, f=scatter: f(x, initial=start), src, initial)
            results.append((y, *back(dy)))
        return results

    compiled, rng = compile(evaluate), np.random.default_rng(0)
    for _ in range(8):
        drawn = [draw(*case, rng) for case in cases]
        results = compiled([operands for operands, _, _ in drawn])
        for case, result, ((src, _, initial, dy), index, axis) in zip(
            cases, results, drawn, strict=True
        ):
            expected = loop(src, index, initial, dy, axis, reduction)
            for got, want in zip(*map(jax.tree.leaves, (result, expected)), strict=True):
                np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, err_msg=str(case))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_values_and_gradients_in_every_form(reduction):
    check_against_loop(
        jax.jit, reduction, [(form, flag) for form in FORMS for flag in (False, True)]
    )


@pytest.mark.parametrize(
    "reduction",
    [r if r in ("max", "mul") else pytest.param(r, marks=pytest.mark.slow) for r in REDUCTIONS],
)
def test_the_same_on_the_emulator(reduction):
    cases = [("vector", True), ("grouped elementwise", False), ("corner", True)]
    check_against_loop(ipusim.jit, reduction, cases)


@pytest.mark.parametrize("dtype", [np.uint32, np.int32, np.uint8])
def test_extreme_integers(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    src, index = np.array([low, high, high, low, low + 1], dtype), [0, 0, 1, 2, 2]
    least, most = (scatter_reduce(src, index, size=4, reduction=r) for r in ("min", "max"))
    assert least.dtype == most.dtype == dtype
    assert least.tolist() == [low, high, low, 0]
    assert most.tolist() == [high, high, low + 1, 0]


def test_an_integer_mean_rounds_down_without_overflow():
    mean = scatter_reduce(np.int8([100, 101, -1, -2]), [0, 0, 1, 1], reduction="mean")
    assert mean.tolist() == [100, -2]


def test_half_sums_accumulate_in_float():
    total = scatter_reduce(np.full(4096, 0.1, np.float16), np.zeros(4096, np.uint8), size=300)
    assert total.dtype == np.float16
    assert total[0] == 409.5


def test_infinities_win_and_dropped_rows_never_leak():
    src, index = jnp.array([-np.inf, np.nan, 2.0]), np.int64([0, 2**32 + 1, 1])
    assert scatter_reduce(src, index, size=3, reduction="max").tolist() == [-np.inf, 2, 0]
    gradient = jax.grad(lambda x: scatter_reduce(x, index, size=2, reduction="mul")[1])(src)
    assert gradient[1:].tolist() == [0, 1]


@pytest.mark.parametrize("reduction", ["mean", "max", "mul", "none"])
def test_no_data_at_all(reduction):
    result = scatter_reduce(np.zeros((0, 2)), [], size=1, reduction=reduction, initial=3)
    assert result.tolist() == [[3, 3]]


def test_vmap_forward_mode_and_second_derivatives():
    def product(src, index):
        return scatter_reduce(src, index, size=2, reduction="mul")[0]

    src, index = jnp.array([[2.0, 0, 5], [2, 3, 5]]), jnp.array([[0, 0, 0], [0, 1, 0]])
    assert jax.jit(jax.vmap(jax.jacfwd(product)))(src, index).tolist() == [[0, 10, 0], [5, 0, 2]]
    hessian = jax.jit(jax.hessian(product))(src[1], index[0])
    np.testing.assert_allclose(hessian, [[0, 5, 3], [5, 0, 2], [3, 2, 0]], atol=1e-5)


def test_the_gradient_of_a_half_product_survives_its_underflow():
    src = jnp.float16([2**-13, 2**-13])
    gradient = jax.grad(lambda x: scatter_reduce(x, [0, 0], reduction="mul")[0])(src)
    assert gradient.tolist() == src.tolist()


@pytest.mark.parametrize(
    ("index_shape", "arguments", "message"),
    [
        ((4, 3), {}, "partial broadcasting"),
        ((3,), {}, r"of shape \(4,\)"),
        ((4, 3, 2, 1), {}, "more axes"),
        ((4,), {"broadcast_index": False}, "needs the data's rank"),
        ((4,), {"reduction": "summ"}, "Did you mean 'sum'"),
        ((4,), {"axis": 3}, "out of range"),
        ((4,), {"size": 0}, "at least 1"),
        ((4,), {"size": None}, "Pass size="),
        ((4, 3), {"group_size": 4}, "holds the groups"),
        ((4, 3), {"group_size": 2, "axis": 1}, "group_size=2"),
        ((4,), {"initial": np.zeros((5, 2, 2))}, r"fills \(5, 3, 2\)"),
        ((4,), {"initial": np.zeros((6, 3, 2))}, "size=5"),
        ((4,), {"initial": np.zeros((5, 3, 2), int)}, "cannot hold"),
    ],
)
def test_bad_arguments(index_shape, arguments, message):
    scatter = functools.partial(scatter_reduce, **{"size": 5, **arguments})
    with pytest.raises(Error, match=message):
        jax.eval_shape(scatter, np.zeros((4, 3, 2)), np.zeros(index_shape, np.int32))


@pytest.mark.parametrize(("reduction", "ufunc"), [("max", np.maximum), ("min", np.minimum)])
def test_a_large_extreme_keeps_infinities_and_nans(reduction, ufunc):
    random = np.random.default_rng(0)
    src = random.standard_normal((2**14, 64), np.float32)
    src.flat[random.choice(src.size, 3000)] = np.tile([np.nan, np.inf, -np.inf], 1000)
    index = random.integers(0, 5000, len(src), np.int32)
    expected = np.zeros((5000, 64), np.float32)
    expected[index] = -np.inf if reduction == "max" else np.inf
    with np.errstate(invalid="ignore"):
        ufunc.at(expected, index, src)
    scatter = ipusim.jit(lambda x, at: ipusim.scatter_reduce(x, at, size=5000, reduction=reduction))
    np.testing.assert_array_equal(scatter(src, index), expected)
    both = jax.vmap(scatter, (None, 0))(src, np.stack([index, index + 5000]))
    np.testing.assert_array_equal(both, [expected, np.zeros_like(expected)])
