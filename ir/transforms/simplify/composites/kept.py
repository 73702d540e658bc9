"""What the backward pass of a library op reads."""

from collections.abc import Callable

from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Graph, Tensor, constant
from ipusim.ir.transforms.simplify.prune import prune


def _positive_part(e: Emitter, y: Tensor) -> Tensor:
    is_positive = e.op("gt", y, constant(0, y.dtype))
    return e.op("select", is_positive, e.full(y.spec, -1), y)


def _logit(e: Emitter, y: Tensor) -> Tensor:
    return e.op("sub", e.op("log", y), e.op("log1p", e.op("neg", y)))


# These ops keep their result, which the next layer keeps anyway, and the rest their operand. Each
# has a way back from its result to an operand that would give it.
_WAYS_BACK: dict[str, Callable[[Emitter, Tensor], Tensor]] = {
    "relu": _positive_part,
    "sigmoid": _logit,
    "tanh": lambda e, y: e.op("atanh", y),
    "softmax": lambda e, y: e.op("log", y),
    "log_softmax": lambda e, y: y,
}


def keeps_result(name: str) -> bool:
    return name in _WAYS_BACK


def reading_result(name: str, body: Graph, position: int, result: Tensor) -> Graph:
    """A gradient's body, with the op's result in the place of its operand among the inputs."""
    e = Emitter(Graph(body.name))
    inputs = [*body.inputs[:position], result, *body.inputs[position + 1 :]]
    arguments = [e.parameter(x.spec) for x in inputs]
    x = body.inputs[position]
    operand = _WAYS_BACK[name](e, arguments[position])
    arguments[position] = e.reshape(e.cast(operand, x.dtype), x.shape)
    e.graph.outputs = e.inline(body, arguments)
    prune(e.graph)
    return e.graph
