"""The ONNX front end.

`reading` turns a file into a graph and its weights, `validation` checks the graph, `inference`
keeps what a run needs, `tracing` makes that a JAX function of the shared operators, `programs`
prepares the function for each signature, and `model` stands at the boundary with NumPy.
"""

from ipusim._frontends.onnx.model import Model, load
from ipusim._operators import graphcore, microsoft  # noqa: F401

__all__ = ["Model", "load"]
