"""Ops that move data: to and from the host, streaming memory, other IPUs and the IO tiles."""

from collections.abc import Callable, Iterable
from typing import Any

import ipusim.ir as ir
from ipusim._graphcore.errors import BadType, BadValue, Unsupported, popart_exception
from ipusim._graphcore.internals import ExecutionContext
from ipusim.popxl import dtypes
from ipusim.popxl._checks import check_operands, one_of
from ipusim.popxl._kernels import add_node
from ipusim.popxl._nodes import GradientRule, Leaf, Transfer, emitted
from ipusim.popxl._tensor import Constant, Place, Tensor, TensorSpec, as_tensor
from ipusim.popxl._variables import Variable
from ipusim.popxl.context import get_current_context, get_current_graph, get_ir, op_settings
from ipusim.popxl.graph import Graph
from ipusim.popxl.remote_buffer import RemoteBuffer
from ipusim.popxl.streams import DeviceToHostStream, HostToDeviceStream


def init(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    init_type: str = "zero",
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """A new tensor of zeros. "undef" promises nothing of its values."""
    one_of("init_type", init_type, ("zero", "undef"))
    spec = TensorSpec(shape, dtype, meta_shape)
    node: Leaf = Leaf(
        "Init", [], emitted("Init", [], lambda e: e.full(node.outputs[0]._device_spec))
    )
    return add_node(node, [spec], name)[0]


def host_load(h2d_stream: HostToDeviceStream, name: str | None = None) -> Tensor:
    """The stream's next slot."""
    _check_stream(h2d_stream, HostToDeviceStream)
    name = name or f"{h2d_stream.tensor_id}_host_load"
    space = init(h2d_stream.shape, h2d_stream.dtype, f"{name}_init", "undef")
    get_ir()._h2d_streams[h2d_stream] = None
    node = _transfer("HostLoad", "host_load", h2d_stream, [space], lambda e, _: [])
    return add_node(node, [h2d_stream.spec], name)[0]


def host_store(d2h_stream: DeviceToHostStream, t: Tensor) -> None:
    """Write the stream's next slot."""
    _check_stream(d2h_stream, DeviceToHostStream)
    check_operands("HostStore", [t])
    for key in ("dtype", "shape"):
        if getattr(t, key) != getattr(d2h_stream, key):
            raise BadValue(f"The {key} of {t} does not match that of {d2h_stream}.")
    get_ir()._d2h_streams[d2h_stream] = None
    _transfer("HostStore", "host_store", d2h_stream, [t], lambda e, x: [x]).add_to_graph()


def remote_load(
    remote_buffer: RemoteBuffer, offset: int | Tensor, name: str | None = None
) -> Tensor:
    """The slot at `offset`."""
    if get_current_context().execution is ExecutionContext.WeightsFromHostFragment:
        return _variable_at(remote_buffer, offset)._keep_on_chip(name)
    name = name or f"id_{remote_buffer.remote_buffer_id}_remote_load"
    space = init(remote_buffer.tensor_shape, remote_buffer.tensor_dtype, f"{name}_init", "undef")
    return _remote_load("RemoteLoad", remote_buffer, offset, space, name)


def remote_load_(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> Tensor:
    """Overwrite `t` with the slot at `offset`."""
    return _remote_load("RemoteLoadInplace", remote_buffer, offset, t, "remote_load_inplace_out")


def _remote_load(type: str, buffer: RemoteBuffer, offset: Any, t: Tensor, name: str) -> Tensor:
    node = _remote(type, "remote_load", buffer, offset, t)
    node.writes = {0: 0} if type.endswith("Inplace") else {}
    return add_node(node, [TensorSpec(t.shape, t.dtype, buffer.meta_shape)], name)[0]


def remote_store(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> None:
    """Write `t` to the slot at `offset`."""
    is_leaving = get_current_context().execution is ExecutionContext.WeightsToHostFragment
    if not (is_leaving and _variable_at(remote_buffer, offset)._resident_shard is t):
        _remote("RemoteStore", "remote_store", remote_buffer, offset, t).add_to_graph()


def _variable_at(buffer: RemoteBuffer, offset: int | Tensor) -> Variable:
    for variable in get_ir().main_graph.variables:
        if variable._remote == (buffer, offset):
            return variable
    raise Unsupported(f"Only a remote variable moves with the weights, and none is in {buffer}.")


def _remote(type: str, kind: str, buffer: RemoteBuffer, offset: Any, t: Tensor) -> Transfer:
    if not isinstance(offset, Tensor) and offset < 0:
        raise BadValue(f"The offset in a remote buffer cannot be negative, as {offset} is.")
    slot = as_tensor(offset, dtypes.uint32)
    for operand in (t, slot):
        check_operands(type, [operand])
    if buffer._ir is not get_ir():
        raise BadValue(f"{buffer} belongs to another Ir.")
    buffer.validate_tensor_matches_buffer(t)

    def operands(e: ir.Emitter, x: ir.Tensor, index: ir.Tensor) -> list[ir.Tensor]:
        if isinstance(slot, Constant) and not 0 <= slot._data.item() < buffer.entries:
            raise popart_exception(f"{node} uses the offset {slot._data}, outside {buffer}.")
        index = e.cast(e.reshape(index, ()), "int32")
        return [index, x] if kind == "remote_store" else [index]

    node = _transfer(type, kind, buffer, [t, slot], operands)
    return node


def _transfer(
    type: str,
    kind: str,
    source: Any,
    inputs: list[Tensor],
    operands: Callable[..., list[ir.Tensor]],
) -> Transfer:
    def emit(e: ir.Emitter, *xs: ir.Tensor) -> list[ir.Tensor]:
        return e.emit(kind, operands(e, *xs), buffer=source._buffer(), merged=node.merged).outputs

    node = Transfer(type, inputs, emitted(type, inputs, emit))
    return node


def _check_stream(stream: Any, kind: type[HostToDeviceStream | DeviceToHostStream]) -> None:
    if not isinstance(stream, kind):
        raise BadType(f"Expected a {kind.__name__}, not {stream!r}.")
    if stream._stream_tensor.ir is not get_ir():
        raise BadValue(f"{stream} belongs to another Ir.")


def remote_code_load(graph: Graph, destination: str) -> None:
    """Fetch a graph's code from streaming memory. Here code is always on the chip."""
    if graph is get_current_graph():
        raise BadValue(f"Graph {graph.name} cannot load its own code. Load it in its caller.")
    if destination != "executable":
        raise Unsupported(f'The only destination of code is "executable", not {destination!r}.')
    Leaf("RemoteCodeLoad", [], emitted("RemoteCodeLoad", [], lambda e: [])).add_to_graph()


def ipu_copy(t: Tensor, destination: int, source: int | None = None) -> Tensor:
    """`t`, on another IPU."""
    check_operands("IpuCopy", [t])
    if source is None and t._place is None:
        raise BadValue(f"The IPU of {t} cannot be inferred. Name it as `source`.")
    start = t.ipu if source is None else source
    tile_set = t._place.tile_set if t._place else "compute"

    def emit(e: ir.Emitter, x: ir.Tensor) -> ir.Tensor:
        same = start == destination
        return x if same else e.op("ipu_copy", x, source=start, destination=destination)

    def gradient(request: Any) -> list[Tensor]:
        return [ipu_copy(request.given[0], start, destination)]

    with op_settings(ipu=start, tile_set=tile_set):
        return _copy("IpuCopy", t, emit, gradient, Place(destination, tile_set), f"_c{destination}")


def io_tile_copy(t: Tensor) -> Tensor:
    """`t`, on the other tile set. One with no place yet comes to the current tile set."""
    check_operands("IoTileCopy", [t])
    context = get_current_context()
    start = t._place or Place(context.ipu_id, _OTHER[context.settings.tile_set])
    end = Place(start.ipu, _OTHER[start.tile_set])
    t._place = start

    def emit(e: ir.Emitter, x: ir.Tensor) -> ir.Tensor:
        return e.op("tile_copy", x, destination=end.tile_set)

    def gradient(request: Any) -> list[Tensor]:
        return [io_tile_copy(request.given[0])]

    with op_settings(ipu=end.ipu, tile_set=end.tile_set):
        return _copy("IoTileCopy", t, emit, gradient, end, "_iotilecopy")


_OTHER = {"compute": "io", "io": "compute"}


def _copy(
    type: str, t: Tensor, emit: Any, gradient: GradientRule, end: Place, suffix: str
) -> Tensor:
    node = Leaf(type, [t], emitted(type, [t], emit), gradient)
    result = node.add_result(t.spec, t.name.rpartition("/")[2] + suffix, end)
    node.add_to_graph()
    return result
