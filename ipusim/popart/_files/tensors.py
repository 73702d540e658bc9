"""An array as a tensor of a model, in the field where PopART's programs look for its values."""

import numpy as np
import onnx
from onnx import numpy_helper

from ipusim._graphcore import strictness

_FLOAT_DATA = bytes([8 * onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER + 2])  # its tag, when packed


def typed_tensor(array: np.ndarray, id: str) -> onnx.TensorProto:
    """With the values in `float_data`, `int32_data` or `int64_data`, or else in `raw_data`.

    PopART puts two halves into each `int32_data`. ONNX's own tools cannot read that, so it is
    written only under `compat.install(strict=True)`.
    """
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.TensorProto(name=id, dims=array.shape, data_type=kind)
    if array.dtype == np.float32:
        # A hundred times faster than `extend`, which makes a Python object of each number.
        tensor.MergeFromString(_FLOAT_DATA + _varint(array.nbytes) + array.tobytes())
    elif array.dtype == np.int32:
        tensor.int32_data.extend(array.ravel().tolist())
    elif array.dtype == np.int64:
        tensor.int64_data.extend(array.ravel().tolist())
    elif array.dtype == np.float16 and strictness.is_strict:
        pairs = np.pad(array.ravel(), (0, array.size % 2))
        tensor.int32_data.extend(pairs.view(np.int32).tolist())
    else:
        return numpy_helper.from_array(array, id)
    return tensor


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number >= 0x80:
        number, digit = divmod(number, 0x80)
        digits.append(digit | 0x80)
    return bytes([*digits, number])
