"""What a run returns: `DataFlow` and its anchors."""

import enum
from collections.abc import Iterable, Mapping
from typing import Any

from ipusim._graphcore.errors import BadType, popart_exception
from ipusim._graphcore.placement import ExchangeStrategy, TileSet
from ipusim.ir.errors import suggest
from ipusim.ir.ports import Anchor

AnchorReturnTypeId = enum.Enum("AnchorReturnTypeId", "Final EveryN All Sum", start=0)
_BY_LOWER_CASE = {kind.name.lower(): kind for kind in AnchorReturnTypeId}


class AnchorReturnType:
    def __init__(
        self,
        anchorReturnTypeString: str = "All",
        returnPeriod: Any = None,
        tileSet: Any = TileSet.Compute,
        exchangeStrategy: ExchangeStrategy = ExchangeStrategy.JustInTime,
    ) -> None:
        if isinstance(returnPeriod, TileSet):  # the form without a period
            if isinstance(tileSet, ExchangeStrategy):
                exchangeStrategy = tileSet
            returnPeriod, tileSet = None, returnPeriod
        spelling = str(anchorReturnTypeString)
        if spelling.lower() not in _BY_LOWER_CASE:
            advice = suggest(spelling, AnchorReturnTypeId.__members__)
            raise popart_exception(f"Invalid anchor return type {spelling!r}. {advice}")
        self._id = _BY_LOWER_CASE[spelling.lower()]
        if self._id is not AnchorReturnTypeId.EveryN:
            if returnPeriod is not None:
                raise popart_exception(f"Only 'EveryN' has a return period, and not {spelling!r}.")
        elif returnPeriod is None or returnPeriod < 1:
            raise popart_exception("'EveryN' needs a return period of 1 or more.")
        self._period, self._tile_set, self._strategy = returnPeriod, tileSet, exchangeStrategy

    def id(self) -> AnchorReturnTypeId:
        return self._id

    def rp(self) -> int:
        if self._period is None:
            raise popart_exception(f"Only 'EveryN' has a return period, and not {self._id.name!r}.")
        return int(self._period)

    def tileSet(self) -> TileSet:
        return self._tile_set

    def exchangeStrategy(self) -> ExchangeStrategy:
        return self._strategy

    def _anchor(self) -> Anchor:
        return Anchor(self._id.name, int(self._period or 1))

    def __repr__(self) -> str:
        return f"AnchorReturnType({self._id.name!r}{f', {self._period}' if self._period else ''})"


class DataFlow:
    """The steps of one run, and its anchors: `{id: AnchorReturnType}`, or a list of ids."""

    def __init__(
        self,
        batchesPerStep: int = 1,
        anchorTensors: Mapping[str, AnchorReturnType] | Iterable[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
        *,
        anchorIds: Iterable[str] = (),
    ) -> None:
        if not isinstance(anchorTensors, Mapping):
            ids = [anchorTensors] if isinstance(anchorTensors, str) else anchorTensors
            anchorTensors = dict.fromkeys(
                [*ids, *anchorIds], anchorReturnType or AnchorReturnType()
            )
        self._anchors = dict(anchorTensors)
        for id, kind in self._anchors.items():
            if not isinstance(id, str) or not isinstance(kind, AnchorReturnType):
                raise BadType(f"An anchor is an id and an AnchorReturnType, not {id!r}: {kind!r}.")
        self.setBatchesPerStep(batchesPerStep)

    def setBatchesPerStep(self, steps: int) -> None:
        if steps < 1:
            raise popart_exception(f"Batches per step must be 1 or more, not {steps}.")
        for id, kind in self._anchors.items():
            if steps % (period := kind._anchor().period):
                raise popart_exception(
                    f"The return period of {id!r}, {period}, must divide the {steps} batches "
                    "per step."
                )
        self._steps = int(steps)

    def batchesPerStep(self) -> int:
        return self._steps

    def anchors(self) -> list[str]:
        return list(self._anchors)

    def nAnchors(self) -> int:
        return len(self._anchors)

    def isAnchored(self, id: str) -> bool:
        return id in self._anchors

    def art(self, id: str) -> AnchorReturnType:
        if id not in self._anchors:
            raise popart_exception(f"{id!r} is not an anchor. {suggest(id, self._anchors)}")
        return self._anchors[id]
