"""The decompositions, by what defines them."""

import dataclasses
import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ipusim
from ipusim.tessellate_ipu.linalg import ipu_eigh, ipu_hessenberg, ipu_qr


def random(size):
    return np.random.default_rng(size).normal(size=(size, size)).astype(np.float32)


def close(actual, expected):
    assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("size", [1, 9])
def test_qr(size):
    qr, signs = ipusim.jit(ipu_qr), np.resize(np.float32([1, -1, -1]), size)
    nearly_done = np.diag(signs) + 1e-4 * random(size)
    for x in (random(size), nearly_done, np.ones((size, size), np.float32)):
        for scale in (1, 1e-25, 1e25):
            q, rt = map(np.asarray, qr(x * scale, signs))
            r = rt.T / scale
            close(q @ r, x)
            close(q.T @ q, np.eye(size))
            close(np.tril(r, -1), 0)
            assert (np.diag(r) * signs > -1e-6)[:-1].all()


@pytest.mark.parametrize("size", [1, 2, 9])
def test_hessenberg(size):
    q, h = map(np.asarray, ipusim.jit(ipu_hessenberg)(random(size)))
    close(q @ h @ q.T, random(size))
    close(q.T @ q, np.eye(size))
    close(np.tril(h, -2), 0)


@pytest.mark.parametrize(("size", "lower"), [(1, True), (7, True), (12, False)])
def test_eigh_reads_one_triangle(size, lower):
    x = random(size)
    vectors, values = ipusim.jit(functools.partial(ipu_eigh, lower=lower, num_iters=7))(x)
    expected, expected_vectors = np.linalg.eigh(x, "L" if lower else "U")
    close(values, expected)
    close(abs(vectors.T @ expected_vectors), np.eye(size))


def test_eigh_of_the_mean_unsorted():
    x = np.float32([[5, 1, 0], [-1, 2, 0], [0, 0, 3]])
    _, values = ipu_eigh(x, symmetrize_input=True, sort_eigenvalues=False)
    close(values, [5, 2, 3])


def test_rows_share_the_tiles_of_a_small_chip():
    with ipusim.emulate(target=dataclasses.replace(ipusim.target("gc200"), tiles=4)):
        q, rt = ipu_qr(random(6), np.ones(6))
    assert set(q.tiles) == set(rt.tiles) == {0, 1, 2, 3}
    close(q.array @ rt.array.T, random(6))


def test_other_shapes_are_refused():
    with pytest.raises(ipusim.Error, match="square matrix"):
        ipu_eigh(np.ones((2, 3)))
    with pytest.raises(ipusim.Error, match="needs 3 signs"):
        ipu_qr(random(3), np.ones(2))
