"""What a model says beyond ONNX: attributes of nodes, and metadata on inputs and weights."""

import enum
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import onnx

from ipusim._graphcore.errors import popart_exception
from ipusim._graphcore.placement import (
    CommGroup,
    CommGroupType,
    ExchangeStrategy,
    InputSettings,
    ReplicatedStreamMode,
    TensorLocation,
    TensorStorage,
    TileSet,
    VariableRetrievalMode,
    VariableSettings,
)
from ipusim._graphcore.session_options import partials_type

RecomputeType = enum.Enum("RecomputeType", "Undefined Checkpoint Recompute Recomputed", start=0)

IPU = "__ipu_number"
STAGE = "__pipeline_stage"
PHASE = "__execution_phase"
RECOMPUTE = "__recompute_output_in_backward_pass"
PRIORITY = "__schedule_priority"
PARTIALS = "__partials_type"
MEMORY_PROPORTION = "__available_memory_proportion"
SERIALIZE_MODE = "__serialize_matmul_mode"
SERIALIZE_FACTOR = "__serialize_matmul_factor"
SERIALIZE_PRECISION = "__serialize_matmul_precision"
IN_PLACE_NAMES = "__inplace_op_names"
IN_PLACE_PRIORITIES = "__inplace_op_priorities"
EXCLUDED_PATTERNS = "__exclude_patterns"
OUTPUT_LOCATION = "__output_tensor_location"
DITHERING = "__enable_conv_dithering"
MULTI_CONV = "__multi_conv_options"
OUTLINE = "__outline"
COMM_GROUP = "__collectiveCommGroup"
WITHOUT_EFFECT = {
    OUTLINE: "outlineAttributes",
    DITHERING: "setEnableConvDithering",
    MULTI_CONV: "the planning arguments of multiconv",
}

# The IR's rewrites that do the work of one of PopART's patterns.
COUNTERPARTS = {
    "OpToIdentity": ("neutral_operands", "double_negation"),
    "ViewSimplify": ("merge_broadcasts", "merge_slices"),
    "DecomposeBinaryConstScalar": ("scalar_operands",),
}


def hints_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: attribute_value(each) for each in node.attribute if each.name[:2] == "__"}


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRINGS:
        return [text.decode() for text in value]
    return value.decode() if isinstance(value, bytes) else value


def local_settings(hints: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of the IR's `Settings` that do not depend on the session's options."""
    settings = {}
    if PRIORITY in hints:
        settings["priority"] = hints[PRIORITY]
    if MEMORY_PROPORTION in hints:
        settings["available_memory_proportion"] = hints[MEMORY_PROPORTION]
    if mark := {1: "keep", 2: "marked"}.get(hints.get(RECOMPUTE, 0)):
        settings["recompute"] = mark
    if PARTIALS in hints:
        settings["partials"] = partials_type(hints[PARTIALS])
    if hints.get(SERIALIZE_MODE, "none") != "none" and hints.get(SERIALIZE_FACTOR, 0) > 1:
        settings["serialize_matmul"] = hints[SERIALIZE_MODE], hints[SERIALIZE_FACTOR]
    if hints.get(IN_PLACE_PRIORITIES):
        settings["in_place_priority"] = max(hints[IN_PLACE_PRIORITIES])
    if excluded := hints.get(EXCLUDED_PATTERNS):
        settings["excluded_patterns"] = [own for p in excluded for own in COUNTERPARTS.get(p, ())]
        if "InPlace" in excluded:
            settings["in_place_priority"] = -1.0
    return settings


def location_numbers(location: TensorLocation) -> list[int]:
    """As the SDK stores one in a node."""
    *fields, domain = vars(location).values()
    return [*(each.value for each in fields), domain.type.value, domain.replicaGroupSize]


def marked_locations(nodes: Iterable[onnx.NodeProto]) -> dict[str, TensorLocation]:
    """By the id of each result. Models of the first release hold a description, and no numbers."""
    found: dict[str, TensorLocation] = {}
    for node in nodes:
        if isinstance(stored := hints_of(node).get(OUTPUT_LOCATION), str):
            stored = ["OffChip" in stored]
        if stored:
            found |= dict.fromkeys(node.output, TensorLocation(TensorStorage(stored[0])))
    return found


_INPUT, _VARIABLE = "popart.input_settings", "popart.variable_settings"
_SDK_FIELDS = {
    _INPUT: ("__tile_set", "__exchange_strategy", "__replicated_stream_mode"),
    _VARIABLE: ("__comm_group_type", "__comm_group_size", "__variable_settings"),
}


def store_settings(info: onnx.ValueInfoProto, given: InputSettings | VariableSettings) -> None:
    if given == type(given)():
        return
    if isinstance(given, InputSettings):
        fields = given.tileSet(), given.exchangeStrategy(), given.replicatedStreamMode()
        key, numbers = _INPUT, [each.value for each in fields]
    else:
        domain = given.sharedVariableDomain
        key = _VARIABLE
        numbers = [domain.type.value, domain.replicaGroupSize, given.retrievalMode.value]
    info.metadata_props.add(key=key, value=json.dumps(numbers))


def add_sdk_metadata(model: onnx.ModelProto) -> None:
    """Repeat the settings of the inputs under the keys that the SDK reads."""
    known = {entry.key for entry in model.metadata_props}
    for info in model.graph.input:
        for entry in (each for each in info.metadata_props if each.key in _SDK_FIELDS):
            for field, number in zip(_SDK_FIELDS[entry.key], json.loads(entry.value), strict=True):
                if (key := f"{field}/{info.name}") not in known:
                    model.metadata_props.add(key=key, value=str(number))


def _from_the_sdk(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.StringStringEntryProto]]:
    """Its builder writes each number into the model's metadata, under a key and a tensor's id."""
    values = {entry.key: entry.value for entry in model.metadata_props}
    for key, fields in _SDK_FIELDS.items():
        ids = (name.partition("/")[2] for name in values if name.partition("/")[0] in fields)
        for id in dict.fromkeys(ids):
            numbers = ", ".join(values.get(f"{field}/{id}", "0") for field in fields)
            yield id, onnx.StringStringEntryProto(key=key, value=f"[{numbers}]")


def stored_settings(
    model: onnx.ModelProto,
) -> tuple[dict[str, InputSettings], dict[str, VariableSettings]]:
    inputs, variables = {}, {}
    own = ((info.name, each) for info in model.graph.input for each in info.metadata_props)
    for id, entry in (*_from_the_sdk(model), *own):
        try:
            if entry.key == _INPUT:
                tiles, strategy, mode = json.loads(entry.value)
                inputs[id] = InputSettings(
                    TileSet(tiles), ExchangeStrategy(strategy), ReplicatedStreamMode(mode)
                )
            elif entry.key == _VARIABLE:
                kind, size, mode = json.loads(entry.value)
                variables[id] = VariableSettings(
                    CommGroup(CommGroupType(kind), int(size)), VariableRetrievalMode(mode)
                )
        except (TypeError, ValueError):
            raise popart_exception(f"The metadata {entry.key} of {id!r} is malformed.") from None
    return inputs, variables
