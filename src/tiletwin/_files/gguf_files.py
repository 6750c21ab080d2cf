"""One tensor of a GGUF file."""

import numpy as np

from tiletwin._arrays import Array, require_size
from tiletwin._errors import InputError
from tiletwin._extras import import_extra
from tiletwin._files.spec import Spec
from tiletwin._formats.catalogue import BF16


def read_gguf(spec: Spec) -> Array:
    """The axes are in PyTorch's order, the reverse of ggml's. A quantised tensor gives its values in float32."""
    gguf = import_extra("gguf", "ggml", "Reading a GGUF file")
    try:
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(spec.path).tensors}
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise InputError(f"It is truncated, or is not a GGUF file ({error}).") from None
    tensor = tensors[spec.pick(tensors)]
    require_size(tuple(map(int, tensor.shape[::-1])), "Its tensor")
    data = np.array(tensor.data)
    if data.dtype != np.uint8:
        return data
    if tensor.tensor_type.name == "BF16":
        return data.view(BF16.storage)
    try:
        return np.asarray(gguf.dequantize(data, tensor.tensor_type))
    except NotImplementedError:
        raise InputError(f"Its tensor is quantised as {tensor.tensor_type.name}, which gguf cannot unpack.") from None
