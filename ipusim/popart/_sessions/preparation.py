"""Takes a model through tracing, differentiation and the passes."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from ipusim._core.limits import check_replicas
from ipusim._core.options import Options, overridden, own_fields
from ipusim._core.prepared import Prepared
from ipusim._core.runner import RUN_COUNT
from ipusim._graphcore.devices import DeviceInfo
from ipusim._graphcore.errors import popart_exception
from ipusim._graphcore.session_options import SessionOptions
from ipusim._graphcore.strictness import object_to
from ipusim._operators.graphcore.domain import Surroundings
from ipusim._operators.values import device_dtype
from ipusim._tracing.importer import distinguish_names
from ipusim.ir.errors import suggest
from ipusim.ir.graph import Spec
from ipusim.ir.ports import Anchor, Port, Role
from ipusim.popart import _names
from ipusim.popart._data_flow import DataFlow
from ipusim.popart._optimizers import SGD, Optimizer
from ipusim.popart._patterns import Patterns
from ipusim.popart._sessions import configuration, loss_scaling, refusals
from ipusim.popart._sessions.forward import Forward, with_fused_softmax
from ipusim.popart._sessions.locations import ModelLocations
from ipusim.popart._sessions.model import Model
from ipusim.popart._sessions.training import Training


class Preparation(NamedTuple):
    prepared: Prepared
    specs: dict[str, Spec]  # of every id, with 64-bit types as the model has them
    draws: bool
    training: Training | None


def prepare(
    model: Model,
    flow: DataFlow,
    device: DeviceInfo,
    patterns: Patterns,
    given: SessionOptions,
    objective: tuple[str, Optimizer] | None,
    own: Options | Mapping[str, Any] | None,
    drops: bool = False,
) -> Preparation:
    """If it `drops`, dropout acts even without an objective."""
    trains = objective is not None
    for id, spec in model.streams.items():
        if not given.enableSupportedDataTypeCasting and spec.dtype != device_dtype(spec.dtype):
            raise popart_exception(
                f"The input {id!r} is {spec.dtype}, which an IPU does not have. Turn on "
                "enableSupportedDataTypeCasting."
            )
    nodes = list(model.proto.graph.node)
    placement = configuration.Placement(nodes, given, device)
    if trains and placement.pipeline:
        accumulates = given.getAccumulationFactor() > 1
        placement.check_depth(given.accumulationFactor if accumulates else flow.batchesPerStep())
        if not accumulates:
            placement.train_without_overlap(flow.batchesPerStep())
    for problem in refusals.of_training(given, isinstance(objective[1], SGD)) if objective else ():
        object_to(problem)
    fields = configuration.option_fields(given, patterns, flow, device, model, placement, trains)
    locations = ModelLocations(given, model)
    fields |= locations.fields(
        {id: x.size for id, x in model.weights.items()}, trains, placement.phases > 1
    )
    # Unless it names another type, PopART's accumulator has that of its weight.
    has_halves = any(spec.dtype == np.float16 for spec in model.weight_specs.values())
    if objective and has_halves and objective[1]._accumulator_type != np.float32:
        fields["accumulator_dtype"] = "float16"
    options = overridden(fields, own, ("replicas", "accumulation", "device_iterations"))
    check_replicas(options.replicas)

    anchors = flow.anchors()
    asked = [id.removeprefix(_names.GRADIENT) for id in anchors if id.startswith(_names.GRADIENT)]
    scaling, watched = given.automaticLossScalingSettings, []
    if trains and patterns.SoftmaxGradDirect:
        nodes = with_fused_softmax(nodes, [*asked, *(scaling.toTrackTensors or ())])
    if scaling.enabled:
        for problem in loss_scaling.problems(given, objective[1] if objective else None):
            object_to(problem)
        watched = loss_scaling.candidates(scaling, nodes)
    surroundings = Surroundings(options.replicas, given.groupNormStridedChannelGrouping)
    # What a pipeline restores for the backward pass is what it stashed in the forward pass.
    restored = {
        id: id.removeprefix(_names.RESTORED)
        for id in anchors
        if id.startswith(_names.RESTORED) and trains and given.enablePipelining
    }
    wanted = [*anchors, *asked, *restored.values(), *(objective or ())[:1]]
    is_constant = bool(given.constantWeights) and not trains
    forward = Forward(
        model,
        nodes,
        wanted,
        placement.settings_of,
        surroundings,
        trains or drops,
        is_constant,
        watched,
    )
    forward.find_recurrent_batch(options.batch_serialization)
    placement.require_all_or_none(forward.needed(wanted))

    tensors, specs, training = forward.tensors, forward.specs, None
    if objective:
        training = Training(forward, model, *objective, given, options, anchors)
        tensors = tensors | training.tensors
        # A gradient has the type of its tensor, however wide.
        specs = specs | {
            id: specs.get(id.removeprefix(_names.GRADIENT), x.spec)
            for id, x in training.tensors.items()
        }
    locations.declare_in(forward, options, own_fields(own))
    if options.stochastic_rounding:
        forward.program.ports[RUN_COUNT] = Port(Role.SEED)
    for id, stashed in restored.items():
        if stashed in forward.tensors:
            tensors[id], specs[id] = forward.tensors[stashed], specs[stashed]
    for id in anchors:
        if id not in tensors:
            raise popart_exception(
                f"Anchor tensor `{id}' not in Ir Tensors. {_why_missing(id, specs, trains)}"
            )
        anchor = flow.art(id)._anchor()
        if anchor.period > 1 and options.accumulation > 1:
            anchor = Anchor("all")  # PopART's period counts micro-batches, so the session picks
        forward.program.add_output(tensors[id], _names.OUTPUT + id, anchor)
    distinguish_names(forward.program.main)
    return Preparation(
        Prepared(forward.program, device.target, options), specs, forward.draws, training
    )


def _why_missing(id: str, known: Collection[str], trains: bool) -> str:
    if id.removeprefix(_names.GRADIENT) not in known:
        return suggest(id, known)
    if not trains:
        return "Only a training session computes gradients."
    return "The tensor exists, but the loss does not depend on it differentiably."
