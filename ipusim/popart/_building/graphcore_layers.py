"""The losses and layers of `builder.aiGraphcore`, and how any of its methods adds a node."""

# mypy: disable-error-code="empty-body"

import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from ipusim._graphcore.errors import BadType, popart_exception
from ipusim._graphcore.session_options import ReductionType
from ipusim._operators.graphcore.domain import DOMAIN
from ipusim.popart import _hints
from ipusim.popart._building.writer import GraphWriter, as_ids, make_attribute
from ipusim.popart._tensor_info import data_type as as_data_type

Ids = Sequence[str]
Sizes = Sequence[int]
MANY = 2**31
Method = TypeVar("Method", bound=Callable[..., Any])


def plain(op_type: str, inputs: int = 1) -> Callable[..., str]:
    def method(self: "Operators", args: Ids, debugContext: Any = "") -> str:
        return self._one(op_type, args, inputs, debugContext)

    return method


def node(
    op_type: str, inputs: Any = 1, outputs: int | None = 1, **conversions: Callable[[Any], Any]
) -> Callable[[Method], Method]:
    """Make a signature the method that adds such a node.

    Each parameter but `args` and `debugContext` is an attribute, stored as `conversions` says.
    If `outputs` is None, the parameter `num_outputs` gives their number.
    """

    def define(declared: Method) -> Method:
        signature = inspect.signature(declared)

        @functools.wraps(declared)
        def method(*given: Any, **keywords: Any) -> str | list[str]:
            for other in keywords.keys() & {"debugPrefix", "debug_context"}:
                keywords["debugContext"] = keywords.pop(other)
            bound = signature.bind(*given, **keywords)
            bound.apply_defaults()
            attributes = bound.arguments
            self, args, name = map(attributes.pop, ("self", "args", "debugContext"))
            for key, convert in conversions.items():
                attributes[key] = convert(attributes[key])
            count = outputs or attributes.pop("num_outputs")
            ids = self._add(op_type, args, inputs, count, name, **attributes)
            return ids[0] if outputs == 1 else ids

        return cast(Method, method)

    return define


def spelling(reduction: Any, kind: type[enum.Enum] = ReductionType) -> str:
    if not isinstance(reduction, kind):
        raise BadType(f"reduction takes a {kind.__name__}, not {reduction!r}.")
    return "None" if reduction.name == "NoReduction" else reduction.name


class Operators:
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


class Layers(Operators):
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
        attributes = {"lambda": float(factor), "reduction": spelling(reduction)}
        return self._one("L1", args, 1, debugContext, **attributes)

    @node("IdentityLoss", reduction=spelling)
    def identityloss(
        self, args: Ids, reduction: ReductionType = ReductionType.Mean, debugContext: Any = ""
    ) -> str: ...

    @node("Nll", inputs=2, reduction=spelling)
    def nllloss(
        self,
        args: Ids,
        reduction: ReductionType = ReductionType.Mean,
        ignoreIndex: int | None = None,
        inputIsLogProbability: bool = False,
        debugContext: Any = "",
    ) -> str: ...

    @node("Ctc", inputs=4, reduction=spelling, outDataType=lambda given: as_data_type(given).value)
    def ctcloss(
        self,
        args: Ids,
        reduction: ReductionType = ReductionType.Mean,
        blank: int = 0,
        outDataType: Any = "UNDEFINED",
        zeroInfinity: bool = False,
        debugContext: Any = "",
    ) -> str: ...

    @node("CtcBeamSearchDecoder", inputs=2, outputs=3)
    def ctcbeamsearchdecoder(
        self,
        args: Ids,
        blank: int = 0,
        beam_width: int = 100,
        top_paths: int = 1,
        debugContext: Any = "",
    ) -> list[str]: ...

    # Layers

    @node("GroupNormalization", inputs=3, outputs=3, epsilon=float)
    def groupnormalization(
        self, args: Ids, num_groups: int, epsilon: float = 1e-5, debugContext: Any = ""
    ) -> list[str]: ...

    @node("BatchNormalization", inputs=5, outputs=None, epsilon=float, momentum=float)
    def batchnormalization(
        self,
        args: Ids,
        num_outputs: int,
        epsilon: float = 1e-5,
        momentum: float = 0.9,
        debugContext: Any = "",
    ) -> list[str]: ...

    @node("ShapedDropout", ratio=float)
    def shapeddropout(
        self, args: Ids, shape: Sizes, ratio: float = 0.5, debugContext: Any = ""
    ) -> str: ...

    @node("LSTM", inputs=(2, 5), outputs=2)
    def lstm(self, args: Ids, outputFullSequence: int = 1, debugContext: Any = "") -> list[str]: ...

    @node("NormalizeImage", inputs=3, scale=float)
    def normalize_image(self, args: Ids, scale: float = 1.0, debugContext: Any = "") -> str: ...

    @node("SplineBasis", inputs=3, outputs=2)
    def splinebasis(self, args: Ids, degree: int = 1, debugContext: Any = "") -> list[str]: ...

    splineweighting = plain("SplineWeighting", 4)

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
            "MultiConv", ids, (3, MANY), len(args), debugContext, numConvs=len(args), **attributes
        )
