"""`Patterns`: PopART's switches for its rewrites.

Most name a way to take an operator apart, which ipusim does as it imports it. The ones with a
counterpart here are read in `_sessions.configuration`.
"""

import enum
from collections.abc import Iterable
from typing import Any, Self

from ipusim._graphcore.errors import popart_exception
from ipusim.ir.errors import suggest

PatternsLevel = enum.Enum("PatternsLevel", "NoPatterns Minimal Default All", start=0)

_GRADIENTS = """Atan2Arg0 Atan2Arg1 ConvFlipWeights Cos DivArg0 DivArg1 Exp Expm1 FmodArg0 Log Log1p
    MatMulLhs MatMulRhs MulArg PowArg0 Reciprocal Sqrt SubtractArg1"""
_MANDATORY = frozenset(
    [
        "AllReduceToIdentity",
        "ConvDataGrad",
        "ConvTranspose",
        "CoshOp",
        "LoopScanOut",
        "ScanToLoop",
        "MatMulOp",
    ]
    + [f"{name}GradOp" for name in _GRADIENTS.split()]
)
_DEFAULT = _MANDATORY.union(
    [
        "AbsGradOp",
        "AdamDecompose",
        "AdaptiveDecompose",
        "ContiguateIpuCopyIndices",
        "ConvBias",
        "ConvFlipWeightsDoubleFlip",
        "DecomposeBinaryConstScalar",
        "DepthToSpaceOp",
        "ExpandCast",
        "GemmDecomposition",
        "InPlace",
        "InitAccumulate",
        "LambSerialisedWeight",
        "LogSoftmaxOp",
        "NegativeOneScale",
        "NlllWithSoftmaxGradDirect",
        "OpToIdentity",
        "OpToReshape",
        "PackedDataBlock",
        "PadSum",
        "PostNRepl",
        "PowArg1GradOp",
        "PreUniRepl",
        "RandomNormalLikeOp",
        "RandomUniformLikeOp",
        "RemoveUnnecessaryLossGradCast",
        "SGD0Decompose",
        "SGD1Decompose",
        "SGD2Decompose",
        "SequenceExpander",
        "SinGradOp",
        "SoftmaxGradDirect",
        "SpaceToDepthOp",
        "SparseAccumulate",
        "SplitGradOpToConcat",
        "SplitOp",
        "SumToAdd",
        "TanToSinOverCos",
        "TransposeToIdentityOrReshape",
        "UpsampleToResize",
        "ViewSimplify",
        "ZerosLikeOp",
    ]
)
_ALL = _DEFAULT.union(
    [
        "LSTMOp",
        "Slice2SliceSubsample",
        "SplitGather",
        "TiedGather",
        "TiedGatherAccumulate",
        "UpdateInplacePrioritiesForIpu",
    ]
)
_LEVELS = dict(zip(PatternsLevel, (frozenset[str](), _MANDATORY, _DEFAULT, _ALL), strict=True))
_BY_LOWER_CASE = {name.lower(): name for name in _ALL}


def pattern_name(spelling: str) -> str:
    name = _BY_LOWER_CASE.get(str(spelling).removesuffix("Pattern").lower())
    if name is None:
        raise popart_exception(f"Unknown pattern {spelling!r}. {suggest(spelling, sorted(_ALL))}")
    return name


class Patterns:
    """From a level, or from the names of the patterns to enable. Each is a property too."""

    _enabled: set[str]
    _asserts: bool

    def __init__(
        self,
        level: PatternsLevel | Iterable[str] = PatternsLevel.Default,
        patterns: Iterable[str] | None = None,
    ) -> None:
        chosen = level if patterns is None else patterns
        names = _LEVELS[chosen] if isinstance(chosen, PatternsLevel) else map(pattern_name, chosen)
        vars(self).update(_enabled=set(names), _asserts=True)

    def enablePattern(self, name: str, on: bool) -> Self:
        (self._enabled.add if on else self._enabled.discard)(pattern_name(name))
        return self

    def isPatternEnabled(self, name: str) -> bool:
        return pattern_name(name) in self._enabled

    def enableRuntimeAsserts(self, on: bool) -> Self:
        vars(self)["_asserts"] = bool(on)
        return self

    @staticmethod
    def isMandatory(name: str) -> bool:
        return pattern_name(name) in _MANDATORY

    @staticmethod
    def getAllPreAliasPatternNames() -> list[str]:
        return sorted(_ALL - {"InPlace", "UpdateInplacePrioritiesForIpu"})

    def _require_mandatory(self) -> None:
        if self._asserts and (missing := _MANDATORY - self._enabled):
            raise popart_exception(
                f"Pattern {min(missing)} is mandatory and must be enabled. Enable it, or call "
                "enableRuntimeAsserts(False) on the patterns."
            )

    def __getattr__(self, name: str) -> bool:
        if name.lower() not in _BY_LOWER_CASE:
            raise AttributeError(f"Patterns has no attribute {name!r}")
        return self.isPatternEnabled(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self.__getattr__(name)
        self.enablePattern(name, value)

    def __repr__(self) -> str:
        return " ".join(sorted(self._enabled))
