"""What the graphs modelled on PopART's test models share."""

import numpy as np

import ipusim

COUNTING = np.arange(1, 17, dtype=np.float32).reshape(4, 4)
MODES = ("just_in_time", "inner_loop", "all_loops")


def prepare(builder, **options):
    chosen = ipusim.Options(verify_passes=True, when_out_of_memory="ignore", **options)
    return ipusim.compile(builder, options=chosen)


def ops_of(executable, kind):
    return [op for op in executable.inspect().program.ops() if op.kind == kind]


def close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=1e-6)


def halve_and_descend(b, weight, gradient):
    """A plain SGD update in place, with a weight decay factor and a learning rate of a half."""
    return b.write(weight, b.sub(b.mul(weight, 0.5), b.mul(gradient, 0.5)))


def l1(b, x, scale):
    return b.mul(b.reduce(b.op("abs", x)), scale / x.size, name="loss")
