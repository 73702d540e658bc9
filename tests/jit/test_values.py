"""ipusim.jit gives what jax.jit gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ipusim
from tests.checks import assert_trees_close, normal

X = normal(4, 4)


@jax.custom_vjp
def doubled_gradient(x):
    return x * 3


doubled_gradient.defvjp(lambda x: (x * 3, None), lambda _, g: (g * 6,))


def pooled(x, combine=lax.max, start=-jnp.inf):
    return lax.reduce_window(x, start, combine, (2, 2), (2, 1), "SAME")


DIFFERENTIABLE = {
    "elementwise": lambda x: [jnp.tanh(x) * x**3 / 7, jnp.where(x > 0, x, 1), jnp.clip(x, 0, 1)],
    "movement": lambda x: [
        jnp.concatenate(jnp.split(x.T, [1])[::-1])[::-1, ::2],
        jnp.pad(x, 1).reshape(-1),
        jnp.stack(list(x), 1),
        jnp.tile(x, (2, 3)),
    ],
    "indexing": lambda x: [
        x[jnp.array([3, 0, 3])],
        x.at[jnp.array([1, 1, 9])].add(x[:3]),
        x.at[1].set(2.0).at[:, 0].max(x[2]),
        lax.dynamic_update_slice(x, lax.dynamic_slice(x, (jnp.argmax(x[0]), 1), (2, 2)), (-1, 0)),
    ],
    "reductions": lambda x: [x.sum(0), x.max(), x.prod(1), x.var(), jax.nn.softmax(x)],
    "matmul": lambda x: jnp.einsum("bi,bj,jk->bik", x, x, x),
    "convolution": lambda x: lax.conv(x.reshape(1, 2, 2, 4), x.reshape(2, 2, 2, 2), (1, 2), "SAME"),
    "pooling": lambda x: [pooled(x), pooled(x, lax.add, 0.0), pooled(x, lax.min, jnp.inf)],
    "scan": lambda x: lax.scan(lambda c, r: (jnp.sin(c @ x) + r, c * r), x[0], x, reverse=True),
    "nested_loops": lambda x: lax.fori_loop(
        0, 2, lambda i, a: lax.scan(lambda c, r: (c * r + i, c), a[0], a)[1] / 2, x
    ),
    "cond": lambda x: [
        lax.cond(x[0, 0] > 0, jnp.exp, lambda a: a * x, x),
        lax.switch(jnp.argmax(x[1]), [jnp.sin, jnp.cos, jnp.negative], x),
    ],
    "remat": lambda x: jax.checkpoint(lambda a: jnp.exp(jnp.sin(a @ x)))(x),
    "custom_derivatives": lambda x: [doubled_gradient(x), jax.nn.relu(x - x[0, 0])],
    "stop_gradient": lambda x: x * lax.stop_gradient(x),
    "opaque": lambda x: [jnp.sort(x), jnp.cumsum(x, 1), jnp.linalg.inv(x), jnp.fft.fft(x).real],
}
OTHERS = {
    "while": lambda x: lax.while_loop(lambda a: a.sum() < x.max() * 90, lambda a: a + x**2, x),
    "batched_while": jax.vmap(lambda r: lax.while_loop(lambda a: a < 3, lambda a: a + 1, r[0])),
    "integers": lambda x: [(x * 9).astype(int) // 2 % 3 << 1, ~(x > 0), jnp.round(x * 4)],
    "halves": lambda x: [x.astype(jnp.float16).sum(), x.astype(jnp.bfloat16) * 2],
    "constants": lambda x: [1, 2.5, jnp.arange(3) + np.ones(3), x, x, None, jnp.zeros((0, 2))],
    "gradient_of_remat": jax.grad(lambda x: DIFFERENTIABLE["remat"](x).sum()),
    "gradient_of_scan": jax.grad(lambda x: DIFFERENTIABLE["scan"](x)[1].sum()),
    "callback": lambda x: jax.pure_callback(np.square, jax.ShapeDtypeStruct(x.shape, x.dtype), x),
}


def checked(function, **arguments):
    return ipusim.jit(function, options=ipusim.Options(verify_passes=True), **arguments)


def total(function):
    return lambda x: sum(jnp.sin(y).sum() for y in jax.tree.leaves(function(x)))


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, *OTHERS])
def test_values(name):
    function = {**DIFFERENTIABLE, **OTHERS}[name]
    actual, expected = checked(function)(X), jax.jit(function)(X)
    assert_trees_close(actual, expected)
    weak_types = functools.partial(jax.tree.map, lambda y: y.weak_type)
    assert weak_types(actual) == weak_types(expected)


@pytest.mark.parametrize("name", ["scan", "cond", "remat", "custom_derivatives", "stop_gradient"])
def test_under_grad_vmap_and_jit(name):
    function, batch = total(DIFFERENTIABLE[name]), normal(2, 4, 4)
    for transform in (lambda f: jax.jit(jax.vmap(jax.grad(f))), lambda f: jax.vmap(f)):
        assert_trees_close(transform(checked(function))(batch), transform(function)(batch), 1e-4)


def test_closure_over_an_outer_tracer():
    def outer(jit, w):
        return jit(lambda x: jax.nn.relu(x * w).sum())(X)

    assert_trees_close(*(jax.grad(outer, 1)(jit, 2.0) for jit in (ipusim.jit, jax.jit)))


@pytest.mark.parametrize("key", [jax.random.key(1), jax.random.PRNGKey(1)], ids=["typed", "raw"])
def test_random_keys(key):
    def draw(key):
        first, second = jax.random.split(key)
        keys = jax.random.split(second, 3)
        return first, lax.scan(lambda k, r: (r, jax.random.normal(k, (2,))), first, keys)

    assert_trees_close(checked(draw)(key), jax.jit(draw)(key))
    assert_trees_close(checked(lambda: draw(key))(), jax.jit(draw)(key))


def test_static_arguments_and_keywords():
    traces = []

    @ipusim.jit(static_argnums=1, static_argnames="mode")
    def power(x, n, *, mode="plain", offsets=None):
        traces.append(n)
        return {"y": x**n + (offsets["a"] if mode == "shifted" else 0)}

    power.report(jax.ShapeDtypeStruct((4, 4), np.float32), 2)
    for _ in range(2):
        np.testing.assert_allclose(power(X, 2)["y"], X**2)
    np.testing.assert_allclose(power(X, 3, mode="shifted", offsets={"a": 1})["y"], X**3 + 1, 1e-5)
    assert traces == [2, 3]


def test_donated_arguments_are_variables_and_are_consumed():
    step = ipusim.jit(lambda w, x: w + x, donate_argnums=0)
    w = jnp.ones((4, 4))
    assert "variable %w" in step.ir(w, X) and "stream %x" in step.ir(w, X)
    np.testing.assert_allclose(step(w, X), X + 1)
    assert w.is_deleted()


def test_as_a_method():
    class Scaler:
        factor = 3

        @functools.partial(ipusim.jit, static_argnums=0)
        def apply(self, x):
            return x * self.factor

    np.testing.assert_allclose(Scaler().apply(X), X * 3)


def test_effects_run_once(capsys):
    def noisy(x):
        jax.debug.print("sum {}", x.sum())
        return x

    jax.block_until_ready(checked(noisy)(jnp.ones(3)))
    jax.effects_barrier()
    assert capsys.readouterr().out == "sum 3.0\n"


def test_what_runs_is_the_ir():
    def sine_to_cosine(program):
        for op in program.ops():
            op.kind = "cos" if op.kind == "sin" else op.kind

    options = ipusim.Options(passes={"forward": sine_to_cosine})
    np.testing.assert_allclose(ipusim.jit(jnp.sin, options=options)(X), np.cos(X), 1e-5)


def test_ops_remember_their_line_and_module():
    def layer(x):
        with jax.named_scope("encoder"):
            return jax.nn.relu(x)

    jax.jit(jax.nn.relu)(X)  # JAX now holds a trace that was made from another line
    line = layer.__code__.co_firstlineno + 2
    assert f"test_values.py:{line} (encoder)" in ipusim.jit(layer).ir(X)


@pytest.mark.parametrize(
    "options", [{"replicas": 2}, {"accumulation": 2, "device_iterations": 2, "replicas": 8}]
)
def test_a_split_batch_gives_the_same_rows(options):
    def forward(w, x):
        return jax.nn.relu(x @ w)

    split, x = ipusim.jit(forward, options=ipusim.Options(**options)), normal(32, 4)
    assert_trees_close(split(X, x), forward(X, x))
    gradients = (jax.grad(lambda w, f=f: f(w, x).sum())(X) for f in (split, forward))
    assert_trees_close(*gradients, 1e-4)
    with pytest.raises(ipusim.Error, match="no row for each sample"):
        ipusim.jit(lambda x: x.sum(), options=ipusim.Options(**options))(x)
