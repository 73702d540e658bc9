import jax
import numpy as np

import ipusim

src = np.float32([[1, 2], [3, 4], [5, 6]])
result = ipusim.scatter_reduce(src, [2, 0, 2], size=4, reduction="max")
assert result.tolist() == [[3, 4], [0, 0], [5, 6], [0, 0]]


gradient = jax.grad(lambda x: ipusim.scatter_reduce(x, [0, 0, 0], reduction="max")[0])
assert gradient(np.float32([7, 7, 1])).tolist() == [1, 1, 0]
