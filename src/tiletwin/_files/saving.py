"""Writes a result in the kind of file that its name asks for."""

from typing import IO

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import InputError
from tiletwin._extras import import_extra
from tiletwin._files.atomic import replacing
from tiletwin._files.numpy_files import write_npz
from tiletwin._files.raw import raw_bytes
from tiletwin._files.safetensors_files import write_safetensors
from tiletwin._files.spec import ARCHIVES, Spec
from tiletwin._files.torch_files import write_torch

_SELF_DESCRIBING = (".npy", *ARCHIVES, ".csv")


def require_savable(spec: Spec) -> None:
    if spec.extension in _SELF_DESCRIBING:
        if spec.options:
            raise InputError(f"{spec.name} takes no options. To round the result, set the device's out_dtype.")
    elif "format" not in spec.options:
        raise InputError(
            f"Cannot tell how to write {spec.name}. Use {', '.join(_SELF_DESCRIBING)}, "
            f"or raw binary as in {spec.name}:format=bf16"
        )
    if spec.key is not None and spec.extension not in ARCHIVES:
        raise InputError(f"{spec.name} holds one array, so it takes no key. These hold several: {', '.join(ARCHIVES)}.")
    if spec.extension in (".pt", ".pth"):
        import_extra("torch", "torch", "Writing a PyTorch file")


def _write_archive(stream: IO[bytes], spec: Spec, values: Array) -> None:
    others = spec.path if spec.key and spec.path.exists() and spec.path.stat().st_size else None
    try:
        if spec.extension == ".npz":
            write_npz(stream, spec.key or "result", values, others)
        elif spec.extension == ".safetensors":
            write_safetensors(stream, spec.key or "result", values, others)
        else:
            write_torch(stream, spec.key, values, others)
    except InputError as error:
        raise InputError(f"Cannot add {spec.key!r} to {spec.name}, so it was left alone. {error}") from None


def save(spec: Spec, values: Array) -> None:
    """With a key, whatever else the file holds is kept."""
    require_savable(spec)
    with replacing(spec.path) as stream:
        if spec.extension in ARCHIVES:
            _write_archive(stream, spec, values)
        elif spec.extension == ".npy":
            np.save(stream, values)
        elif spec.extension == ".csv":
            if values.ndim > 2:
                raise InputError(f"CSV holds one matrix, but the result has shape {values.shape}.")
            digits = 9 if values.dtype == np.float32 else 17
            np.savetxt(stream, np.atleast_2d(values), f"%.{digits - 1}e", ",")
        else:
            stream.write(raw_bytes(spec, values))
