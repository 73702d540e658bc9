"""Rewrites for inference: work done once on the weights, and a cheaper order for attention."""

from collections import Counter
from collections.abc import Callable, Collection

import numpy as np
import onnx

from ipusim._operators import protos
from ipusim._operators.errors import describe_node
from ipusim._operators.functions import function_key
from ipusim._operators.standard.attention import PRIVATE_DOMAIN
from ipusim._operators.values import along, is_float
from ipusim._frontends.onnx.weights import Weight
from ipusim.ir.errors import Error


def prepare_for_inference(
    model: onnx.ModelProto, weights: dict[str, Weight], overridable: Collection[str]
) -> None:
    """Rewrites a validated model and its weights in place; `overridable` ones stay as they are."""
    _prune(model.graph, weights, overridable)
    graph = _Rewriter(model, weights, overridable)
    graph.rewrite("Constant", _hoist_constant)
    graph.rewrite("Identity", _alias_weight)
    graph.rewrite("Transpose", _transpose_weight)
    graph.rewrite("BatchNormalization", _fold_batch_norm)
    graph.rewrite("Gemm", _transpose_gemm_weight)
    graph.rewrite("Conv", _store_kernel_last)
    graph.rewrite("Softmax", _scale_queries)
    graph.rewrite("MatMul", _normalize_after_product)
    protos.replace_nodes(model.graph, graph.nodes)
    _prune(model.graph, weights, overridable)


def _prune(graph: onnx.GraphProto, weights: dict[str, Weight], kept: Collection[str]) -> None:
    needed, live = {*kept, *(info.name for info in graph.output)}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(protos.names_read(node))
            live.append(node)
    if len(live) < len(graph.node):
        protos.replace_nodes(graph, reversed(live))
    for name in weights.keys() - needed:
        del weights[name]


class _Rewriter:
    def __init__(
        self, model: onnx.ModelProto, weights: dict[str, Weight], overridable: Collection[str]
    ) -> None:
        self.nodes = list(model.graph.node)
        self.opset = protos.opsets_of(model).get("", 1)
        self.weights = weights
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.uses = Counter(name for node in self.nodes for name in protos.names_read(node))
        self.uses.update(info.name for info in model.graph.output)
        self._overridable = overridable
        self._local_functions = set(map(function_key, model.functions))
        self._names = {*weights, *protos.given_names(model.graph)}
        self._names.update(name for node in protos.all_nodes(self.nodes) for name in node.output)

    def rewrite(self, op_type: str, rule: Callable[["_Rewriter", onnx.NodeProto], bool]) -> None:
        """Offers `rule` each node of a type. It returns whether the node is no longer needed."""
        kept = []
        for node in self.nodes:
            try:
                if not (self.is_standard(node, op_type) and rule(self, node)):
                    kept.append(node)
            except Error as error:
                raise Error(f"{describe_node(node)}: {error}") from None
        self.nodes = kept

    def is_standard(self, node: onnx.NodeProto, op_type: str) -> bool:
        key = function_key(node)
        return key[:2] == ("", op_type) and key not in self._local_functions

    def sole_source(self, name: str, *op_types: str) -> onnx.NodeProto | None:
        """The node that makes `name`, if it has one of these types and one node alone reads it."""
        node = self.producers.get(name)
        if node and self.uses[name] == 1 and any(self.is_standard(node, t) for t in op_types):
            return node
        return None

    def weight(self, name: str) -> Weight | None:
        return None if name in self._overridable else self.weights.get(name)

    def own_weight(self, name: str) -> Weight | None:
        """A weight that one node alone reads, so that changing it stores nothing twice."""
        return self.weight(name) if self.uses[name] == 1 else None

    def add_weight(self, name: str, weight: Weight) -> str:
        name = self.fresh_name(name)
        self.weights[name] = weight
        return name

    def fresh_name(self, name: str) -> str:
        while name in self._names:
            name += "'"
        self._names.add(name)
        self.uses[name] = 1
        return name


def _hoist_constant(graph: _Rewriter, node: onnx.NodeProto) -> bool:
    """Some exporters write weights as Constant nodes."""
    if [attribute.name for attribute in node.attribute] != ["value"]:
        return False
    graph.weights[node.output[0]] = Weight.of(protos.to_array(node.attribute[0].t))
    return True


def _alias_weight(graph: _Rewriter, node: onnx.NodeProto) -> bool:
    """PyTorch stores equal parameters once and copies them with Identity."""
    weight = graph.weight(node.input[0])
    if weight is None or len(weight.shape) > 1:
        return False
    graph.weights[node.output[0]] = weight
    return True


def _transpose_weight(graph: _Rewriter, node: onnx.NodeProto) -> bool:
    weight = graph.own_weight(node.input[0])
    if weight is None:
        return False
    axes = range(len(weight.shape))
    order = tuple(protos.attributes_of(node).get("perm", reversed(axes)))
    if sorted(order) != list(axes):
        return False
    graph.weights[node.output[0]] = weight.transposed(order)
    return True


def _fold_batch_norm(graph: _Rewriter, node: onnx.NodeProto) -> bool:
    """Scales the kernel and shifts the bias of the convolution before an inference batch norm."""
    conv, attributes = graph.sole_source(node.input[0], "Conv"), protos.attributes_of(node)
    if conv is None:
        return False
    kernel = graph.own_weight(conv.input[1])
    if kernel is None or len(node.output) > 1 or attributes.get("training_mode"):
        return False
    names = [*node.input[1:], *filter(None, conv.input[2:])]
    vectors = [weight for weight in map(graph.weight, names) if weight]
    if len(vectors) < len(names) or not is_float(kernel.dtype):
        return False
    if any((each.shape, each.dtype) != (kernel.shape[:1], kernel.dtype) for each in vectors):
        return False
    scale, shift, mean, variance, *bias = (each.read().astype(float) for each in vectors)
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + attributes.get("epsilon", 1e-5))
        new_bias = ((sum(bias) - mean) * factor + shift).astype(kernel.dtype)
        factor = along(factor, 0, len(kernel.shape)).astype(np.result_type(kernel.dtype, "f4"))

    def scaled() -> np.ndarray:
        with np.errstate(all="ignore"):
            return (kernel.read() * factor).astype(kernel.dtype, copy=False)

    graph.weights[conv.input[1]] = Weight(kernel.shape, kernel.dtype, scaled)
    conv.input[2:] = [graph.add_weight(f"{node.input[2]} (folded)", Weight.of(new_bias))]
    conv.output[0] = node.output[0]
    graph.producers[node.output[0]] = conv
    return True


def _transpose_gemm_weight(graph: _Rewriter, node: onnx.NodeProto) -> bool:
    weight = graph.own_weight(node.input[1])
    for attribute in node.attribute:
        if attribute.name == "transB" and attribute.i and weight and len(weight.shape) == 2:
            graph.weights[node.input[1]] = weight.transposed((1, 0))
            attribute.i = 0
            break
    return False


def _store_kernel_last(graph: _Rewriter, node: onnx.NodeProto) -> bool:
    """XLA wants kernels as (*spatial, in, out), and would transpose them in every run."""
    weight = graph.own_weight(node.input[1])
    if weight and len(weight.shape) > 2:
        graph.weights[node.input[1]] = weight.transposed((*range(2, len(weight.shape)), 1, 0))
        node.attribute.append(onnx.helper.make_attribute("kernel_last", 1))
    return False


def _scale_queries(graph: _Rewriter, softmax: onnx.NodeProto) -> bool:
    """(q @ k) / c becomes (q / c) @ k: the scores are several times larger than the queries."""
    masking = graph.sole_source(softmax.input[0], "Add")
    scaling = graph.sole_source((masking or softmax).input[0], "Div", "Mul")
    product = scaling and graph.sole_source(scaling.input[0], "MatMul")
    factor = scaling and graph.weight(scaling.input[1])
    if scaling and product and factor and (factor.shape, factor.dtype) == ((), np.float32):
        product.domain, product.op_type = PRIVATE_DOMAIN, "ScaledMatMul"
        product.attribute.append(onnx.helper.make_attribute("divides", scaling.op_type == "Div"))
        product.input.append(scaling.input.pop())
        scaling.op_type = "Identity"
    return False


def _normalize_after_product(graph: _Rewriter, product: onnx.NodeProto) -> bool:
    """softmax(s) @ v divides the result by the row sums, and not every weight."""
    if softmax := graph.sole_source(product.input[0], "Softmax"):
        sums = graph.fresh_name(f"{softmax.output[0]} (sums)")
        softmax.domain, softmax.op_type = PRIVATE_DOMAIN, "UnnormalizedSoftmax"
        softmax.attribute.append(onnx.helper.make_attribute("opset", graph.opset))
        softmax.output.append(sums)
        product.domain, product.op_type = PRIVATE_DOMAIN, "NormalizedMatMul"
        product.input.append(sums)
    return False
