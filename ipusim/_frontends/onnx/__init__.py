"""The ONNX front end.

`reading` turns a file into a graph and its weights, `validation` checks the graph, `rewrites`
prepares it for inference, `evaluator` runs it as a traceable JAX function of the `operators`,
and `model` compiles that function and stands at the boundary with NumPy. `graphcore` holds the
operators of PopART's own domain.
"""

from ipusim._operators import graphcore# noqa: F401
from ipusim._frontends.onnx.model import Model, load

__all__ = ["Model", "load"]
