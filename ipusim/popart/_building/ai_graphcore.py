"""`builder.aiGraphcore`: the operators of the domain "ai.graphcore"."""

import enum
from typing import Any

from ipusim._graphcore.errors import popart_exception
from ipusim._graphcore.placement import CommGroup
from ipusim.popart._building.ai_onnx import subgraph_of
from ipusim.popart._building.graphcore_layers import MANY, Ids, Layers, Sizes, plain, spelling
from ipusim.popart._building.writer import as_ids
from ipusim.popart._tensor_info import data_type as as_data_type

InitType = enum.Enum("InitType", "NoInit Zero", start=0)
ScatterReduction = enum.Enum("ScatterReduction", "Sum Max Min Mul NoReduction", start=0)
CollectiveOperator = enum.Enum(
    "CollectiveOperator", "Add Mean Mul Min Max LogicalAnd LogicalOr SquareAdd Local", start=0
)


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

    def scale(self, args: Ids, scale: float, debugContext: Any = "") -> str:
        return self._one("Scale", args, 1, debugContext, scale=float(scale))

    def scaledadd(
        self, args: Ids, scale0: float = 1.0, scale1: float = 1.0, debugContext: Any = ""
    ) -> str:
        """A third and a fourth input replace the two factors."""
        ids = as_ids("ScaledAdd", args, 2, 4)
        factors = [("scale0", float(scale0)), ("scale1", float(scale1))][len(ids) - 2 :]
        return self._one("ScaledAdd", ids, len(ids), debugContext, **dict(factors))

    def incrementmod(
        self, args: Ids, increment: float, modulus: float, debugContext: Any = ""
    ) -> str:
        return self._one(
            "IncrementMod",
            args,
            1,
            debugContext,
            increment=float(increment),
            modulus=float(modulus),
        )

    def tensorremap(self, args: Ids, remap_type: int = 0, debugContext: Any = "") -> str:
        return self._one("TensorRemap", args, (1, 2), debugContext, remap_type=remap_type)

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

    def slice(
        self, args: Ids, ends: Sizes, starts: Sizes, axes: Sizes = (), debugContext: Any = ""
    ) -> str:
        return self._one(
            "Slice", args, 1, debugContext, ends=ends, starts=starts, axes=list(axes) or None
        )

    def subsample(self, args: Ids, strides: Sizes, debugContext: Any = "") -> str:
        return self._one("Subsample", args, 1, debugContext, strides=strides)

    def reverse(self, args: Ids, dimensions: Sizes, debugContext: Any = "") -> str:
        return self._one("Reverse", args, 1, debugContext, dimensions=dimensions)

    def depthtospace(
        self, args: Ids, blocksize: int, mode: str = "DCR", debugContext: Any = ""
    ) -> str:
        return self._one("DepthToSpace", args, 1, debugContext, blocksize=blocksize, mode=mode)

    def dynamicslice(
        self, args: Ids, axes: Sizes, sizes: Sizes, noOverlap: int = 0, debugContext: Any = ""
    ) -> str:
        return self._one(
            "DynamicSlice", args, (2, 3), debugContext, axes=axes, sizes=sizes, noOverlap=noOverlap
        )

    def dynamicupdate(
        self, args: Ids, axes: Sizes, sizes: Sizes, noOverlap: int = 0, debugContext: Any = ""
    ) -> str:
        return self._one(
            "DynamicUpdate", args, 3, debugContext, axes=axes, sizes=sizes, noOverlap=noOverlap
        )

    def dynamicadd(self, args: Ids, axes: Sizes, sizes: Sizes, debugContext: Any = "") -> str:
        return self._one("DynamicAdd", args, 3, debugContext, axes=axes, sizes=sizes)

    def dynamiczero(self, args: Ids, axes: Sizes, sizes: Sizes, debugContext: Any = "") -> str:
        return self._one("DynamicZero", args, 2, debugContext, axes=axes, sizes=sizes)

    def sequenceslice(self, args: Ids, zeroUnused: int = 0, debugContext: Any = "") -> str:
        return self._one("SequenceSlice", args, 5, debugContext, zeroUnused=zeroUnused)

    def groupedgather(
        self, args: Ids, axis: int = 0, group_size: int = 1, debugContext: Any = ""
    ) -> str:
        return self._one("GroupedGather", args, 2, debugContext, axis=axis, group_size=group_size)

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

    def groupedscatterreduce(
        self,
        args: Ids,
        axis_size: int,
        axis: int = -1,
        reduction: ScatterReduction = ScatterReduction.Sum,
        group_size: int = 1,
        enable_index_broadcast: int = 1,
        debugContext: Any = "",
    ) -> str:
        return self._one(
            "ScatterReduce",
            args,
            (2, 3),
            debugContext,
            axis_size=axis_size,
            axis=axis,
            reduction=spelling(reduction, ScatterReduction).lower(),
            group_size=group_size,
            enable_index_broadcast=enable_index_broadcast,
        )

    def sort(
        self,
        args: Ids,
        axis: int = -1,
        descending: int = 0,
        stable: int = 0,
        debugContext: Any = "",
    ) -> list[str]:
        return self._add(
            "Sort", args, 1, 2, debugContext, axis=axis, descending=descending, stable=stable
        )

    def reducemedian(
        self, args: Ids, axes: Sizes | None = None, keepdims: int = 1, debugContext: Any = ""
    ) -> list[str]:
        return self._add("ReduceMedian", args, 1, 2, debugContext, axes=axes, keepdims=keepdims)

    def bucketize(self, args: Ids, right: int = 0, debugContext: Any = "") -> str:
        return self._one("Bucketize", args, 2, debugContext, right=right)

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

    def replicatedallreduce(
        self,
        args: Ids,
        collectiveOperator: Any = None,
        commGroup: Any = None,
        debugContext: Any = "",
    ) -> str:
        return self._one(
            "ReplicatedAllReduce",
            args,
            1,
            debugContext,
            **_collective(collectiveOperator, commGroup),
        )

    def replicatedreducescatter(
        self,
        args: Ids,
        collectiveOperator: Any = None,
        commGroup: Any = None,
        debugContext: Any = "",
    ) -> str:
        return self._one(
            "ReplicatedReduceScatter",
            args,
            1,
            debugContext,
            **_collective(collectiveOperator, commGroup),
        )

    def abort(self, args: Ids, debugContext: Any = "") -> None:
        self._add("Abort", args, (0, 1), 0, debugContext)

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
    ) -> str:
        return self._one(
            "PrintTensor",
            args,
            1,
            debugContext,
            print_gradient=print_gradient,
            title=title,
            summariseThreshold=summariseThreshold,
            edgeItems=edgeItems,
            maxLineWidth=maxLineWidth,
            digits=digits,
            floatFormat=floatFormat,
            separator=ord(separator),
            openBracket=ord(openBracket),
            closeBracket=ord(closeBracket),
        )


def _collective(operator: Any, group: CommGroup | None) -> dict[str, Any]:
    if isinstance(operator, CommGroup):
        operator, group = None, operator
    return {
        "collectiveOperator": CollectiveOperator(operator or CollectiveOperator.Add).value,
        "commGroup": group and [group.type.value, group.replicaGroupSize],
    }
