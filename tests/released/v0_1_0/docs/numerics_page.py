import jax.numpy as jnp
import numpy as np

import ipusim

square = ipusim.jit(lambda x: x * x, options=ipusim.Options(numerics="ipu"))
assert square(np.float16(300)) == 65504


a, b = np.random.default_rng(0).normal(size=(2, 16, 4096)).astype(np.float16)


def error(partials):
    options = ipusim.Options(numerics="ipu", partials=partials)
    product = ipusim.jit(lambda a, b: a @ b.T, options=options)(a, b)
    return np.abs(product - a.astype(np.float32) @ b.T.astype(np.float32)).mean()


assert error("float32") < error("float16") < 0.1


options = ipusim.Options(numerics="ipu", stochastic_rounding=True, seed=1)
nudged = ipusim.jit(lambda x: x + 0.0001, options=options)(np.ones(10_000, np.float16))
assert abs(np.mean(np.asarray(nudged), dtype=np.float64) - 1.0001) < 0.00002


from ipusim import fp8


@ipusim.jit(target="c600", options=ipusim.Options(numerics="ipu"))
def product(a, b, scale):
    return fp8.matmul(fp8.cast_to(a, "143", scale), fp8.cast_to(b, "152", scale), -2 * scale)


tiny = jnp.full((4, 4), 2.0**-11)
assert product(tiny, tiny, 10)[0, 0] == 2.0**-20


options = ipusim.Options(numerics="ipu", floating_point_checks=True)
try:
    ipusim.jit(lambda x: jnp.exp(x) - 1, options=options)(np.float16(12))
except ipusim.Error as failure:
    print(failure)  # Floating-point check: exp at <file>:<line> overflowed float16 ...
