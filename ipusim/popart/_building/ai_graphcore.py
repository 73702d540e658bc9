"""`builder.aiGraphcore`: the operators of the domain "ai.graphcore"."""

# mypy: disable-error-code="empty-body"

import enum
from collections.abc import Callable
from typing import Any

from ipusim._graphcore.errors import popart_exception
from ipusim._graphcore.placement import CommGroup
from ipusim.popart._building.ai_onnx import subgraph_of
from ipusim.popart._building.graphcore_layers import MANY, Ids, Layers, Sizes, node, plain, spelling
from ipusim.popart._building.writer import as_ids
from ipusim.popart._tensor_info import data_type as as_data_type

InitType = enum.Enum("InitType", "NoInit Zero", start=0)
TensorRemapType = enum.Enum("TensorRemapType", "FwdBwdReverse FwdBwd Fwd", start=0)
ScatterReduction = enum.Enum("ScatterReduction", "Sum Max Min Mul NoReduction", start=0)
CollectiveOperator = enum.Enum(
    "CollectiveOperator", "Add Mean Mul Min Max LogicalAnd LogicalOr SquareAdd Local", start=0
)


def _scatter_spelling(reduction: ScatterReduction) -> str:
    return spelling(reduction, ScatterReduction).lower()


def _collective(op_type: str) -> Callable[..., str]:
    def method(
        self: Layers,
        args: Ids,
        collectiveOperator: Any = None,
        commGroup: Any = None,
        debugContext: Any = "",
    ) -> str:
        if isinstance(collectiveOperator, CommGroup):
            collectiveOperator, commGroup = None, collectiveOperator
        operator = CollectiveOperator(collectiveOperator or CollectiveOperator.Add).value
        group = commGroup and [commGroup.type.value, commGroup.replicaGroupSize]
        return self._one(
            op_type, args, 1, debugContext, collectiveOperator=operator, commGroup=group
        )

    return method


class AiGraphcore(Layers):
    # Elementwise

    atan2 = plain("Atan2", 2)
    bitwiseand = plain("BitwiseAnd", 2)
    bitwisenot = plain("BitwiseNot")
    bitwiseor = plain("BitwiseOr", 2)
    bitwisexnor = plain("BitwiseXnor", 2)
    bitwisexor = plain("BitwiseXor", 2)
    copyvarupdate = plain("CopyVarUpdate", 2)
    detach = plain("Detach")
    expm1 = plain("Expm1")
    fmod = plain("Fmod", 2)
    gelu = plain("Gelu")
    geluerf = plain("GeluErf")
    log1p = plain("Log1p")
    nearbyint = plain("NearbyInt")
    nop = plain("Nop")
    remainder = plain("Remainder", 2)
    round = plain("Round")
    swish = plain("Swish")

    @node("Scale", scale=float)
    def scale(self, args: Ids, scale: float, debugContext: Any = "") -> str: ...

    def scaledadd(
        self, args: Ids, scale0: float = 1.0, scale1: float = 1.0, debugContext: Any = ""
    ) -> str:
        """A third and a fourth input replace the two factors."""
        ids = as_ids("ScaledAdd", args, 2, 4)
        factors = [("scale0", float(scale0)), ("scale1", float(scale1))][len(ids) - 2 :]
        return self._one("ScaledAdd", ids, len(ids), debugContext, **dict(factors))

    @node("IncrementMod", increment=float, modulus=float)
    def incrementmod(
        self, args: Ids, increment: float, modulus: float, debugContext: Any = ""
    ) -> str: ...

    @node("TensorRemap", inputs=(1, 2), remap_type=lambda given: getattr(given, "value", given))
    def tensorremap(self, args: Ids, remap_type: Any = 0, debugContext: Any = "") -> str: ...

    def init(
        self,
        shape: Sizes,
        data_type: Any,
        init_type: Any,
        batch_axis: Any = -1,
        debugContext: Any = "",
    ) -> str:
        if isinstance(batch_axis, str):
            batch_axis, debugContext = -1, batch_axis
        return self._one(
            "Init",
            [],
            0,
            debugContext,
            shape=shape,
            data_type=as_data_type(data_type).value,
            init_type=InitType(init_type).value,
            batch_axis=batch_axis,
        )

    # Moving and picking

    def reshape(
        self, args: Any = None, shape: Sizes = (), debugContext: Any = "", *, arg: Any = None
    ) -> str:
        given = arg or args
        return self._one(
            "Reshape", [given] if isinstance(given, str) else given, 1, debugContext, shape=shape
        )

    @node("Slice", axes=lambda axes: list(axes) or None)
    def slice(
        self, args: Ids, ends: Sizes, starts: Sizes, axes: Sizes = (), debugContext: Any = ""
    ) -> str: ...

    @node("Subsample")
    def subsample(self, args: Ids, strides: Sizes, debugContext: Any = "") -> str: ...

    @node("Reverse")
    def reverse(self, args: Ids, dimensions: Sizes, debugContext: Any = "") -> str: ...

    @node("DepthToSpace")
    def depthtospace(
        self, args: Ids, blocksize: int, mode: str = "DCR", debugContext: Any = ""
    ) -> str: ...

    @node("DynamicSlice", inputs=(2, 3))
    def dynamicslice(
        self, args: Ids, axes: Sizes, sizes: Sizes, noOverlap: int = 0, debugContext: Any = ""
    ) -> str: ...

    @node("DynamicUpdate", inputs=3)
    def dynamicupdate(
        self, args: Ids, axes: Sizes, sizes: Sizes, noOverlap: int = 0, debugContext: Any = ""
    ) -> str: ...

    @node("DynamicAdd", inputs=3)
    def dynamicadd(self, args: Ids, axes: Sizes, sizes: Sizes, debugContext: Any = "") -> str: ...

    @node("DynamicZero", inputs=2)
    def dynamiczero(self, args: Ids, axes: Sizes, sizes: Sizes, debugContext: Any = "") -> str: ...

    @node("SequenceSlice", inputs=5)
    def sequenceslice(self, args: Ids, zeroUnused: int = 0, debugContext: Any = "") -> str: ...

    @node("GroupedGather", inputs=2)
    def groupedgather(
        self, args: Ids, axis: int = 0, group_size: int = 1, debugContext: Any = ""
    ) -> str: ...

    def scatterreduce(
        self,
        args: Ids,
        axis_size: int,
        axis: int = -1,
        reduction: ScatterReduction = ScatterReduction.Sum,
        enable_index_broadcast: int = 1,
        debugContext: Any = "",
    ) -> str:
        return self.groupedscatterreduce(
            args, axis_size, axis, reduction, 1, enable_index_broadcast, debugContext
        )

    @node("ScatterReduce", inputs=(2, 3), reduction=_scatter_spelling)
    def groupedscatterreduce(
        self,
        args: Ids,
        axis_size: int,
        axis: int = -1,
        reduction: ScatterReduction = ScatterReduction.Sum,
        group_size: int = 1,
        enable_index_broadcast: int = 1,
        debugContext: Any = "",
    ) -> str: ...

    @node("Sort", outputs=2)
    def sort(
        self,
        args: Ids,
        axis: int = -1,
        descending: int = 0,
        stable: int = 0,
        debugContext: Any = "",
    ) -> list[str]: ...

    @node("ReduceMedian", outputs=2)
    def reducemedian(
        self, args: Ids, axes: Sizes | None = None, keepdims: int = 1, debugContext: Any = ""
    ) -> list[str]: ...

    @node("Bucketize", inputs=2)
    def bucketize(self, args: Ids, right: int = 0, debugContext: Any = "") -> str: ...

    # Subgraphs, replicas and the host

    def call(
        self,
        args: Ids,
        num_outputs: int,
        callee: Any,
        debugName: Any = "",
        *,
        debugContext: Any = "",
    ) -> list[str]:
        graph = subgraph_of(callee, len(args))
        if (len(args), num_outputs) != (len(graph.input), len(graph.output)):
            raise popart_exception(
                f"The callee has {len(graph.input)} inputs and {len(graph.output)} outputs, "
                f"but the call has {len(args)} and {num_outputs}."
            )
        return self._add(
            "Call", args, (0, MANY), num_outputs, debugName or debugContext, callee=graph
        )

    def packedDataBlock(
        self,
        args: Ids,
        maxSequenceLengths: Sizes,
        resultSize: int,
        callbackBatchSize: int,
        callback: Any,
        debugContext: Any = "",
    ) -> str:
        return self._one(
            "PackedDataBlock",
            args,
            (5, MANY),
            debugContext,
            maxSequenceLengths=maxSequenceLengths,
            resultSize=resultSize,
            callbackBatchSize=callbackBatchSize,
            callback=subgraph_of(callback, len(maxSequenceLengths)),
        )

    replicatedallreduce = _collective("ReplicatedAllReduce")
    replicatedreducescatter = _collective("ReplicatedReduceScatter")

    def abort(self, args: Ids = (), debugContext: Any = "") -> None:
        self._add("Abort", args, (0, 1), 0, debugContext)

    @node("PrintTensor", separator=ord, openBracket=ord, closeBracket=ord)
    def printtensor(
        self,
        args: Ids,
        print_gradient: int = 1,
        debugContext: Any = "",
        title: str = "",
        summariseThreshold: int = 1000,
        edgeItems: int = 3,
        maxLineWidth: int = 75,
        digits: int = 8,
        floatFormat: int = 0,
        separator: str = " ",
        openBracket: str = "[",
        closeBracket: str = "]",
    ) -> str: ...
