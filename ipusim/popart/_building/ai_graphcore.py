"""`builder.aiGraphcore`: the operators of the domain "ai.graphcore"."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

from ipusim._onnx.graphcore.domain import DOMAIN
from ipusim.popart import _hints
from ipusim.popart._building.ai_onnx import subgraph_of
from ipusim.popart._building.writer import GraphWriter, as_ids, make_attribute
from ipusim.popart._exceptions import BadType, popart_exception
from ipusim.popart._placement import CommGroup
from ipusim.popart._session_options import ReductionType
from ipusim.popart._tensor_info import data_type as as_data_type

InitType = enum.Enum("InitType", "NoInit Zero", start=0)
ScatterReduction = enum.Enum("ScatterReduction", "Sum Max Min Mul NoReduction", start=0)
CollectiveOperator = enum.Enum(
    "CollectiveOperator", "Add Mean Mul Min Max LogicalAnd LogicalOr SquareAdd Local", start=0
)

Ids = Sequence[str]
Sizes = Sequence[int]
_MANY = 2**31


def _plain(op_type: str, inputs: int = 1) -> Callable[..., str]:
    def method(self: "AiGraphcore", args: Ids, debugContext: Any = "") -> str:
        return self._one(op_type, args, inputs, debugContext)

    return method


def _spelling(reduction: Any, kind: type[enum.Enum]) -> str:
    if not isinstance(reduction, kind):
        raise BadType(f"reduction takes a {kind.__name__}, not {reduction!r}.")
    return "None" if reduction.name == "NoReduction" else reduction.name


class AiGraphcore:
    version = 1

    def __init__(self, writer: GraphWriter) -> None:
        self._writer = writer

    def _add(
        self, op_type: str, args: Any, inputs: Any, outputs: int, name: Any, /, **attributes: Any
    ) -> list[str]:
        """`inputs` is their number, or the least and the most."""
        ids = as_ids(op_type, args, *(inputs if isinstance(inputs, tuple) else (inputs, inputs)))
        stored = [make_attribute(k, v) for k, v in attributes.items() if v is not None]
        return self._writer.add_node(op_type, DOMAIN, ids, outputs, stored, name)

    def _one(self, op_type: str, args: Any, inputs: Any, name: Any, /, **attributes: Any) -> str:
        return self._add(op_type, args, inputs, 1, name, **attributes)[0]

    # Elementwise

    atan2 = _plain("Atan2", 2)
    bitwiseand = _plain("BitwiseAnd", 2)
    bitwisenot = _plain("BitwiseNot")
    bitwiseor = _plain("BitwiseOr", 2)
    bitwisexnor = _plain("BitwiseXnor", 2)
    bitwisexor = _plain("BitwiseXor", 2)
    copyvarupdate = _plain("CopyVarUpdate", 2)
    detach = _plain("Detach")
    expm1 = _plain("Expm1")
    fmod = _plain("Fmod", 2)
    gelu = _plain("Gelu")
    geluerf = _plain("GeluErf")
    log1p = _plain("Log1p")
    nearbyint = _plain("NearbyInt")
    nop = _plain("Nop")
    remainder = _plain("Remainder", 2)
    round = _plain("Round")
    swish = _plain("Swish")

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

    # Losses

    def l1loss(
        self,
        args: Ids,
        factor: Any = None,
        reduction: ReductionType = ReductionType.Mean,
        debugContext: Any = "",
        **keyword: float,
    ) -> str:
        """The factor's keyword is `lambda`."""
        factor = keyword.pop("lambda", factor)
        if keyword or factor is None:
            raise BadType("l1loss takes args, lambda, reduction and debugContext.")
        attributes = {"lambda": float(factor), "reduction": _spelling(reduction, ReductionType)}
        return self._one("L1", args, 1, debugContext, **attributes)

    def identityloss(
        self, args: Ids, reduction: ReductionType = ReductionType.Mean, debugContext: Any = ""
    ) -> str:
        return self._one(
            "IdentityLoss", args, 1, debugContext, reduction=_spelling(reduction, ReductionType)
        )

    def nllloss(
        self,
        args: Ids,
        reduction: ReductionType = ReductionType.Mean,
        ignoreIndex: int | None = None,
        inputIsLogProbability: bool = False,
        debugContext: Any = "",
    ) -> str:
        return self._one(
            "Nll",
            args,
            2,
            debugContext,
            reduction=_spelling(reduction, ReductionType),
            ignoreIndex=ignoreIndex,
            inputIsLogProbability=inputIsLogProbability,
        )

    def ctcloss(
        self,
        args: Ids,
        reduction: ReductionType = ReductionType.Mean,
        blank: int = 0,
        outDataType: Any = "UNDEFINED",
        zeroInfinity: bool = False,
        debugContext: Any = "",
    ) -> str:
        return self._one(
            "Ctc",
            args,
            4,
            debugContext,
            reduction=_spelling(reduction, ReductionType),
            blank=blank,
            outDataType=as_data_type(outDataType).value,
            zeroInfinity=zeroInfinity,
        )

    def ctcbeamsearchdecoder(
        self,
        args: Ids,
        blank: int = 0,
        beam_width: int = 100,
        top_paths: int = 1,
        debugContext: Any = "",
    ) -> list[str]:
        return self._add(
            "CtcBeamSearchDecoder",
            args,
            2,
            3,
            debugContext,
            blank=blank,
            beam_width=beam_width,
            top_paths=top_paths,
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
            reduction=_spelling(reduction, ScatterReduction).lower(),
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

    # Layers

    def groupnormalization(
        self, args: Ids, num_groups: int, epsilon: float = 1e-5, debugContext: Any = ""
    ) -> list[str]:
        return self._add(
            "GroupNormalization",
            args,
            3,
            3,
            debugContext,
            num_groups=num_groups,
            epsilon=float(epsilon),
        )

    def batchnormalization(
        self,
        args: Ids,
        num_outputs: int,
        epsilon: float = 1e-5,
        momentum: float = 0.9,
        debugContext: Any = "",
    ) -> list[str]:
        return self._add(
            "BatchNormalization",
            args,
            5,
            num_outputs,
            debugContext,
            epsilon=float(epsilon),
            momentum=float(momentum),
        )

    def shapeddropout(
        self, args: Ids, shape: Sizes, ratio: float = 0.5, debugContext: Any = ""
    ) -> str:
        return self._one("ShapedDropout", args, 1, debugContext, shape=shape, ratio=float(ratio))

    def lstm(self, args: Ids, outputFullSequence: int = 1, debugContext: Any = "") -> list[str]:
        return self._add(
            "LSTM", args, (2, 5), 2, debugContext, outputFullSequence=outputFullSequence
        )

    def normalize_image(self, args: Ids, scale: float, debugContext: Any = "") -> str:
        return self._one("NormalizeImage", args, 3, debugContext, scale=float(scale))

    def splinebasis(self, args: Ids, degree: int = 1, debugContext: Any = "") -> list[str]:
        return self._add("SplineBasis", args, 3, 2, debugContext, degree=degree)

    splineweighting = _plain("SplineWeighting", 4)

    def multiconv(
        self,
        args: Sequence[Ids],
        dilations: Sequence[Sizes] = (),
        inDilations: Sequence[Sizes] = (),
        pads: Sequence[Sizes] = (),
        outPads: Sequence[Sizes] = (),
        strides: Sequence[Sizes] = (),
        availableMemoryProportions: Sequence[float] = (),
        partialsTypes: Sequence[str] = (),
        enableConvDithering: Sequence[int] = (),
        planType: str | None = None,
        perConvReservedTiles: int | None = None,
        cycleBackOff: float | None = None,
        debugContext: Any = "",
    ) -> list[str]:
        """Every list has an entry for each convolution, or is empty."""
        ids = [id for own in args for id in (*as_ids("MultiConv", own, 2, 3), "")[:3]]
        geometry = {
            "dilations": dilations,
            "inDilations": inDilations,
            "pads": pads,
            "outPads": outPads,
            "strides": strides,
        }
        attributes: dict[str, Any] = {}
        for name, lists in geometry.items():
            if len(lists) not in (0, len(args)):
                raise popart_exception(
                    f"multiconv has {len(args)} convolutions, but {len(lists)} {name}."
                )
            attributes[name] = [size for own in lists for size in own] or None
        planning = (
            availableMemoryProportions,
            partialsTypes,
            enableConvDithering,
            planType,
            perConvReservedTiles,
            cycleBackOff,
        )
        attributes[_hints.MULTI_CONV] = repr(planning) if any(planning) else None
        return self._add(
            "MultiConv", ids, (3, _MANY), len(args), debugContext, numConvs=len(args), **attributes
        )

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
            "Call", args, (0, _MANY), num_outputs, debugName or debugContext, callee=graph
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
            (5, _MANY),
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
