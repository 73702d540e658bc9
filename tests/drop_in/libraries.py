"""Ordinary uses of three libraries. The argument names one, whose results are printed."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np


def with_diffrax():
    import diffrax

    def end_of_swing(damping):
        term = diffrax.ODETerm(lambda t, y, _: jnp.stack([y[1], -jnp.sin(y[0]) - damping * y[1]]))
        steps = diffrax.PIDController(1e-5, 1e-6)
        start = jnp.array([1.0, 0.0])
        solved = diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 3, 0.1, start, stepsize_controller=steps
        )
        return solved.ys[-1, 0]

    return [end_of_swing(0.3), *jax.jit(jax.value_and_grad(end_of_swing))(0.3)]


def with_jraph():
    import jraph

    rng = np.random.default_rng(0)
    senders, receivers = rng.integers(0, 10, (2, 30))
    graph = jraph.GraphsTuple(
        rng.normal(size=(10, 4)), None, receivers, senders, None, np.array([10]), np.array([30])
    )

    def loss(w, graph):
        return jraph.GraphConvolution(lambda x: jnp.tanh(x @ w), add_self_edges=True)(
            graph
        ).nodes.var()

    return jax.jit(jax.grad(loss))(rng.normal(size=(4, 4)), graph)


def with_numpyro():
    import numpyro
    from numpyro import distributions, infer

    def model(data):
        centre = numpyro.sample("centre", distributions.Normal(0, 5))
        numpyro.sample("data", distributions.Normal(centre, 1), obs=data)

    data, guide = np.random.default_rng(0).normal(2, 1, 50), infer.autoguide.AutoNormal(model)
    svi = infer.SVI(model, guide, numpyro.optim.Adam(0.05), infer.Trace_ELBO())
    fitted = svi.run(jax.random.key(0), 100, data, progress_bar=False)
    chain = infer.MCMC(infer.NUTS(model), num_warmup=5, num_samples=5, progress_bar=False)
    chain.run(jax.random.key(0), data)
    return [*jax.tree.leaves(fitted.params), *chain.get_samples()["centre"]]


if __name__ == "__main__":
    uses = {"diffrax": with_diffrax, "jraph": with_jraph, "numpyro": with_numpyro}
    print(json.dumps(np.asarray(uses[sys.argv[1]]()).tolist()))
