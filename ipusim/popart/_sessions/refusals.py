"""The combinations of settings for which PopART makes no session."""

from collections.abc import Iterator

from ipusim._graphcore.session_options import (
    BatchSerializationMethod,
    BatchSerializationTransformContext,
    SessionOptions,
    VirtualGraphMode,
)
from ipusim.popart import _names
from ipusim.popart._sessions.model import Model

_RESERVED = (_names.GRADIENT, _names.UPDATED, _names.RESTORED, *_names.OPTIMIZER_STATE)


def problems(given: SessionOptions, model: Model, overlaps: bool, trains: bool) -> Iterator[str]:
    is_explicit = given.enableExplicitMainLoops and given.useHostCopyOps
    is_implicit_pipeline = given.enablePipelining and not is_explicit
    if given.enableExplicitMainLoops and not given.useHostCopyOps:
        yield "Explicit main loops work only with host copy ops: call enableExplicitIR(True)."
    if given.aliasZeroCopy and (is_implicit_pipeline or not given.explicitRecomputation):
        yield "aliasZeroCopy works only with the explicit IR: call enableExplicitIR(True)."
    if given.createImplicitPipeliningFwdOnlyProgram and not (
        is_implicit_pipeline and given.enableGradientAccumulation
    ):
        yield "A forward-only program is made only of an implicit pipeline that accumulates."
    if overlaps and not (is_explicit and given.virtualGraphMode is not VirtualGraphMode.Off):
        yield "Transfers overlap only with enableExplicitIR(True) and some virtualGraphMode."
    serial = given.batchSerializationSettings
    is_early = serial.transformContext is BatchSerializationTransformContext.Forward
    if trains and is_early and serial.method is BatchSerializationMethod.Loop:
        yield "In training, a batch is serialised as a loop only in the Backward context."
    if given.enableDistributedReplicatedGraphs:
        yield from _of_distribution(given)
    for id in (*model.streams, *model.weights):
        if prefix := next((each for each in _RESERVED if each in id), None):
            yield f"The id {id!r} holds {prefix!r}, which is reserved: rename the tensor."


def _of_distribution(given: SessionOptions) -> Iterator[str]:
    total, local = given.globalReplicationFactor, given.replicatedGraphCount
    if total < 1:
        yield f"globalReplicationFactor is {total}: make it 1 or more."
    if not 0 <= given.globalReplicaOffset <= total:
        yield f"globalReplicaOffset is {given.globalReplicaOffset}: keep it from 0 to {total}."
    if given.enableReplicatedGraphs and not 1 < local <= total:
        yield f"replicatedGraphCount is {local}: it must exceed 1, within the global {total}."
