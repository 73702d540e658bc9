"""ipusim behind the interface of `onnx.backend.base.Backend`.

`prepare`, `run_model` and `run_node` pass `shapes`, `target` and `options` on to `ipusim.load`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from ipusim._frontends.onnx.model import Model, load
from ipusim._frontends.onnx.reading import Source
from ipusim.ir.errors import Error, suggest

__all__ = ["PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_LOAD_ARGUMENTS = ("shapes", "batch_axes", "target", "options")
_TOLERANCES = ("rtol", "atol")
"""ONNX's test runner hands a case's tolerances to `prepare` too."""


class PreparedModel(BackendRep):
    """What `prepare` returns. `model` is the loaded model, for its report."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = namedtupledict("Outputs", [port.name for port in model.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes inputs in order or by name. The outputs can be indexed either way."""
        if kwargs:
            raise Error(f"run takes no argument {next(iter(kwargs))!r}")
        if not isinstance(inputs, Mapping):
            ordered = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [port.name for port in self.model.inputs]
            if len(ordered) > len(names):
                raise Error(f"The model takes the inputs {names}, and {len(ordered)} were given")
            inputs = dict(zip(names, ordered, strict=False))
        results = self.model.run(inputs)
        return self._outputs(*(results[port.name] for port in self.model.outputs))


def supports_device(device: str) -> bool:
    """True for "CPU", which is what ONNX's tools ask for, and for "IPU"."""
    return str(device).split(":")[0].upper() in ("CPU", "IPU")


def is_compatible(model: Source, device: str = "CPU", **kwargs: Any) -> bool:
    try:
        prepare(model, device, **kwargs)
    except Error:
        return False
    return True


def prepare(model: Source, device: str = "CPU", **kwargs: Any) -> PreparedModel:
    if not supports_device(device):
        raise Error(f"There is no device {device!r}. {suggest(device, ['CPU', 'IPU'])}")
    for name in kwargs.keys() - {*_LOAD_ARGUMENTS, *_TOLERANCES}:
        raise Error(f"There is no argument {name!r}. {suggest(name, _LOAD_ARGUMENTS)}")
    arguments = {name: kwargs[name] for name in _LOAD_ARGUMENTS if name in kwargs}
    return PreparedModel(load(model, **arguments))


def run_model(model: Source, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
    *,
    opset_version: int | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Runs one node, by default in the newest opset. Outputs are inferred, not read from
    `outputs_info`."""
    names = [name for name in node.input if name]
    if not isinstance(inputs, Mapping):
        if len(inputs) == len(node.input):
            names = list(node.input)
        elif len(inputs) != len(names):
            raise Error(f"The node takes the inputs {names}, and {len(inputs)} were given")
        inputs = {name: value for name, value in zip(names, inputs, strict=True) if name}
    graph = onnx.helper.make_graph(
        [node],
        node.op_type,
        [_input_info(name, inputs.get(name)) for name in dict.fromkeys(filter(None, names))],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
    )
    version = opset_version or (1 if node.domain else onnx.defs.onnx_opset_version())
    model = onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid(node.domain, version)]
    )
    return run_model(model, inputs, device, **kwargs)


def _input_info(name: str, value: Any) -> onnx.ValueInfoProto:
    info = onnx.ValueInfoProto(name=name)
    if isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value):
        info.type.sequence_type.SetInParent()
    elif getattr(value, "dtype", None) == np.float64:
        info.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    return info
