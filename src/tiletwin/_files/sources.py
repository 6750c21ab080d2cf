"""`tiletwin.load`: one array from any file or recipe that the commands accept."""

import math
import os
import re
from collections.abc import Callable

from tiletwin._arrays import Array, as_array
from tiletwin._devices.base import Device
from tiletwin._errors import DeviceError, InputError, unknown
from tiletwin._files.gguf_files import read_gguf
from tiletwin._files.numpy_files import read_npy, read_npz
from tiletwin._files.raw import RAW_OPTIONS, read_raw, typed
from tiletwin._files.recipes import RECIPES, Recipes
from tiletwin._files.safetensors_files import read_safetensors
from tiletwin._files.spec import Spec, parse_spec
from tiletwin._files.text import TEXT_OPTIONS, read_text
from tiletwin._files.torch_files import read_torch

TEXT_EXTENSIONS = (".csv", ".tsv", ".txt")

_Reader = Callable[[Spec], Array]
_BY_EXTENSION: dict[str, _Reader] = {
    **{".npy": read_npy, ".npz": read_npz, ".safetensors": read_safetensors, ".gguf": read_gguf},
    **dict.fromkeys((".pt", ".pth"), read_torch),
    **dict.fromkeys(TEXT_EXTENSIONS, read_text),
}
_BY_SIGNATURE: dict[bytes, _Reader] = {
    rb"\x93NUMPY": read_npy,
    rb"PK\x03\x04.{26}[^\0]*?/data\.pkl": read_torch,
    rb"PK\x03\x04": read_npz,
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c": read_torch,
    rb"GGUF[\0-\x03]": read_gguf,
    rb'.{4}\0{4}\{\s*"': read_safetensors,
}


def _reader(spec: Spec) -> _Reader:
    """Checkpoints go by many extensions, so a file's first bytes come before its name. Raw words may be anything."""
    named = _BY_EXTENSION.get(spec.extension, read_raw)
    if named is read_raw and spec.key is None and spec.options.keys() >= {"shape", "format"}:
        return read_raw
    with spec.path.open("rb") as stream:
        start = stream.read(512)
    return next((reader for pattern, reader in _BY_SIGNATURE.items() if re.match(pattern, start, re.DOTALL)), named)


def _read(spec: Spec) -> Array:
    if not spec.path.is_file():
        if spec.options.keys() >= {"seed"}:
            raise InputError(unknown("recipe", spec.name, RECIPES))
        raise InputError("It is not a regular file." if spec.path.exists() else "There is no such file.")
    if spec.path.stat().st_size == 0:
        raise InputError("The file is empty.")
    reader = _reader(spec)
    if spec.key is not None and reader in (read_npy, read_text):
        raise InputError(f"It holds one array, so it has no key {spec.key!r}.")
    if reader in (read_text, read_raw):
        spec.allow(*(TEXT_OPTIONS if reader is read_text else RAW_OPTIONS))
        return reader(spec)
    spec.allow("format", "shape", "packed")
    return typed(reader(spec), spec)


def load_all(*sources: str | os.PathLike[str], device: Device | None = None) -> list[Array]:
    """Load in order, so that recipes can share one random stream. `device` is what they mean by cuda."""
    recipes = Recipes(device)
    arrays = []
    for spec in map(parse_spec, sources):
        try:
            array = as_array(recipes.make(spec) if spec.name.lower() in RECIPES else _read(spec), "It")
            if spec.shape is not None and math.prod(spec.shape) != array.size:
                raise InputError(f"It has shape {array.shape}, which cannot become {spec.shape}.")
        except OSError as error:
            raise InputError(f"{spec.name}: {error.strerror or error}.") from None
        except (InputError, DeviceError) as error:
            raise InputError(f"{spec.name}: {error}") from None
        arrays.append(array.reshape(spec.shape or array.shape))
    return arrays


def load(source: str | os.PathLike[str]) -> Array:
    """Read one array, in its own number format, as the commands do.

    `source` is a NumPy, PyTorch, safetensors, GGUF or CSV file, `file:key`, raw binary such as
    `dump.bin:shape=64x128,format=bf16`, or a recipe such as `torch.randn:shape=64x128,seed=0`. Text with one column
    is a vector. A file that can be read in two ways raises `InputError`, which names the option that decides.
    """
    return load_all(source)[0]
