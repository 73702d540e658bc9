"""Scatter-reduce of a million rows into 100,000 slots, beside PyTorch's fastest way."""

import sys
import warnings

import jax
import numpy as np
import torch

import ipusim
from benchmarks import harness

OPTIONS = ipusim.Options(when_out_of_memory="ignore")  # this measures the host, not the fit
TORCH_NAMES = {"sum": "sum", "max": "amax", "mul": "prod"}


class Problem:
    def __init__(self, rows, features):
        rng = np.random.default_rng(0)
        self.size, self.label = rows // 10, f"{rows:,} x {features}"
        self.index = rng.integers(self.size, size=rows, dtype=np.int32)
        src = rng.random((rows, features), np.float32) + 0.5
        dy = rng.random((self.size, features), np.float32)
        self.src, self.dy, self.device_index = jax.device_put((src, dy, self.index))
        self.torch_src, self.torch_dy = torch.from_numpy(src), torch.from_numpy(dy)
        self.torch_index = torch.from_numpy(self.index).long()

    def scatter(self, src, index, reduction):
        return ipusim.scatter_reduce(src, index, size=self.size, reduction=reduction)

    def torch_ways(self, src, reduction):
        """Each starts from the value that an untouched slot has; the data is all positive."""
        index, name = self.torch_index, TORCH_NAMES[reduction]

        def start():
            return torch.full(self.torch_dy.shape, float(reduction == "mul"))

        def by_row():
            if reduction == "sum":
                return start().index_add_(0, index, src)
            return start().index_reduce_(0, index, src, name)

        return by_row, lambda: start().scatter_reduce_(0, index[:, None].expand_as(src), src, name)


def compare(name, ours, peers, limit):
    peer = min(peers, key=lambda work: min(harness.seconds(work) for _ in range(2)))
    # Both return the gradient or the result last.
    np.testing.assert_allclose(ours()[-1][:999], peer()[-1][:999], rtol=1e-4)
    harness.compare(name, ours, "PyTorch", peer, limit, rounds=5)


def forward(problem, reduction, limit, constant=False):
    def scatter(src, index):
        return [problem.scatter(src, problem.index if constant else index, reduction)]

    run = ipusim.jit(scatter, options=OPTIONS)
    peers = [lambda way=way: [way()] for way in problem.torch_ways(problem.torch_src, reduction)]
    name = f"scatter {reduction}, {problem.label}{', constant indices' if constant else ''}"
    compare(name, lambda: run(problem.src, problem.device_index), peers, limit)


def with_gradient(problem, reduction, limit):
    @ipusim.jit(options=OPTIONS)
    def run(src, index, dy):
        result, back = jax.vjp(lambda src: problem.scatter(src, index, reduction), src)
        return result, *back(dy)

    src = problem.torch_src.detach().requires_grad_()
    peers = [
        lambda way=way: torch.autograd.grad(way(), src, problem.torch_dy)
        for way in problem.torch_ways(src, reduction)
    ]
    name = f"scatter {reduction} with its gradient, {problem.label}"
    compare(name, lambda: run(problem.src, problem.device_index, problem.dy), peers, limit)


def broadcast_index(problem):
    def scatter(src, index):
        return problem.scatter(src, jax.numpy.broadcast_to(index[:, None], src.shape), "sum")

    ours, plain = ipusim.jit(scatter, options=OPTIONS), jax.jit(scatter)
    operands = problem.src, problem.device_index
    name = f"scatter sum, {problem.label}, broadcast index"
    harness.compare(name, lambda: ours(*operands), "jax.jit", lambda: plain(*operands), 0.17, 3)


def main(rows=1_000_000):
    warnings.filterwarnings("ignore", "index_reduce")
    for features in (16, 64, 128):
        problem = Problem(rows, features)
        forward(problem, "sum", 1.0)
        forward(problem, "mul", 1.0)
        forward(problem, "max", 1.2)
        forward(problem, "max", 1.0, constant=True)
        if features == 16:
            broadcast_index(problem)
        if features <= 64:
            with_gradient(problem, "sum", 0.9 if features == 16 else 1.0)
            with_gradient(problem, "max", 0.5)
            with_gradient(problem, "mul", 0.3)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
