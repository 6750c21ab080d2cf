"""One tensor of a file from `torch.save`.

`torch.load` either runs the file's pickle or, with `weights_only`, refuses the newer protocols and any checkpoint that
holds a setting of some other class. Here no name in the pickle is ever looked up: a tensor becomes a note of where its
bytes are, and every other object an inert stand-in.
"""

import pickle
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from tiletwin._arrays import MOST_ELEMENTS, Array, require_size
from tiletwin._errors import InputError
from tiletwin._extras import import_extra
from tiletwin._files.raw import unpacked_fp4
from tiletwin._files.spec import Spec

_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C
_PACKED_FP4 = "float4_e2m1fn_x2"
_DEEPEST = 16
_STORAGES = {
    **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Untyped": "uint8"},
    **{"ComplexFloat": "complex64", "ComplexDouble": "complex128"},
    **{"QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32", "QUInt4x2": "uint8", "QUInt2x4": "uint8"},
}
_NEVER_LOADED = "Pickled objects are never loaded, so save a dense tensor or a dict of them."


class _Storage(NamedTuple):
    key: str
    dtype: str
    length: int


class _SavedTensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    is_negated: bool


class _StandIn(dict[Any, Any]):
    """For an object of any other class. It keeps only items, since many such classes are dicts."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def _ignore(self, *arguments: object, **keywords: object) -> None:
        pass

    __init__ = __call__ = __setstate__ = append = extend = add = _ignore


def _tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> _SavedTensor:
    """`rest` holds the gradient's flag and hooks, the type where the storage lacks it, and the lazy signs."""
    dtype = next((x.__name__.removeprefix("torch.") for x in rest if isinstance(x, type)), storage.dtype)
    is_negated = any(isinstance(x, dict) and x.get("neg") for x in rest)
    return _SavedTensor(storage, offset, tuple(shape), tuple(strides), dtype, is_negated)


_WRAPPERS = ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor")
_BUILDERS: dict[str, Callable[..., object]] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": tuple,
    "torch._tensor._rebuild_from_type_v2": lambda build, kind, arguments, state: build(*arguments),
    **{f"torch._utils._rebuild_tensor{version}": _tensor for version in ("", "_v2", "_v3")},
    **{f"torch._utils._rebuild_{name}": lambda tensor, *_: tensor for name in _WRAPPERS},
}


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], storages: dict[str, _Storage]) -> None:
        super().__init__(stream, encoding="utf-8")
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        if build := _BUILDERS.get(f"{module}.{name}"):
            return lambda *arguments: build(*arguments)  # a fresh one, since a pickle can set its attributes
        return type(f"{module}.{name}", (_StandIn,), {})

    def persistent_load(self, identity: Any) -> object:
        if identity[0] != "storage":
            return identity[1]  # the old format's note of a module's source
        _, kind, key, _, length, *view = identity
        if any(view):
            raise InputError("It holds a view of a storage, from before PyTorch 0.4. Save it again.")
        dtype = _STORAGES[kind.__name__.rpartition(".")[2].removesuffix("Storage")]
        self._storages[key] = _Storage(key, dtype, length)
        return self._storages[key]


_Opener = Callable[[str], tuple[IO[bytes], bool]]
"""Gives a stream at a storage's first byte, and whether it is little-endian."""


def _zipped(archive: zipfile.ZipFile, files: ExitStack) -> tuple[object, _Opener]:
    names = archive.namelist()
    folder = names[0].partition("/")[0]
    is_little = f"{folder}/byteorder" not in names or archive.read(f"{folder}/byteorder") == b"little"
    saved = _InertUnpickler(files.enter_context(archive.open(f"{folder}/data.pkl")), {}).load()
    return saved, lambda key: (files.enter_context(archive.open(f"{folder}/data/{key}")), is_little)


def _unzipped(stream: IO[bytes]) -> tuple[object, _Opener]:
    """The format before PyTorch 1.6: five pickles, and then each storage after its length."""
    storages: dict[str, _Storage] = {}
    if _InertUnpickler(stream, storages).load() != _OLD_FORMAT_MAGIC:
        raise InputError(f"It is a pickle that torch.save did not write. {_NEVER_LOADED}")
    _, _, saved, keys = (_InertUnpickler(stream, storages).load() for _ in range(4))

    def at(wanted: str) -> tuple[IO[bytes], bool]:
        before = (storages[key] for key in keys[: keys.index(wanted)])
        stream.seek(8 + sum(8 + x.length * np.dtype(x.dtype).itemsize for x in before), 1)
        return stream, True

    return saved, at


def _contents(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, object]]:
    if isinstance(value, _SavedTensor) or (isinstance(value, _StandIn) and not value):
        yield ".".join(path), value
    elif isinstance(value, dict | list | tuple) and len(path) < _DEEPEST:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _contents(item, (*path, str(key)))


def _pick(spec: Spec, saved: object) -> _SavedTensor:
    contents = dict(_contents(saved))
    tensors = {key: value for key, value in contents.items() if isinstance(value, _SavedTensor)}
    others = [key for key in contents if key not in tensors]
    if others and (not tensors or spec.key in others):
        kind = type(contents[spec.key if spec.key in others else others[0]]).__name__
        raise InputError(f"It holds an object from {kind}. {_NEVER_LOADED}")
    if others and spec.key is None:
        raise InputError(f"It holds more than tensors. Pick one, as in {spec.name}:{next(iter(tensors))}")
    return tensors[spec.pick(tensors)]


def _values(tensor: _SavedTensor, opener: _Opener) -> Array:
    require_size(tensor.shape, "Its tensor")
    stream, is_little = opener(tensor.storage.key)
    dtype = np.dtype("uint8" if tensor.dtype == _PACKED_FP4 else tensor.dtype)
    if dtype.hasobject or min((tensor.offset, *tensor.shape, *tensor.strides)) < 0:
        raise ValueError("its tensor's layout is impossible")
    ends = ((length - 1) * stride for length, stride in zip(tensor.shape, tensor.strides, strict=True))
    size = (1 + sum(ends)) * dtype.itemsize if all(tensor.shape) else 0
    if size > 8 * MOST_ELEMENTS:
        raise InputError("It claims a tensor past the limit of 2^31 elements.")
    stream.seek(tensor.offset * dtype.itemsize, 1)
    if len(data := stream.read(size)) < size:
        raise EOFError("its tensor's bytes end early")
    values = np.ndarray(tensor.shape, dtype, data, strides=[x * dtype.itemsize for x in tensor.strides]).copy()
    values = values if is_little else values.byteswap()
    return unpacked_fp4(values) if tensor.dtype == _PACKED_FP4 else -values if tensor.is_negated else values


def read_torch(spec: Spec) -> Array:
    with ExitStack() as files:
        stream = files.enter_context(spec.path.open("rb"))
        is_zipped = stream.peek(2).startswith(b"PK")
        try:
            saved, opener = _zipped(zipfile.ZipFile(stream), files) if is_zipped else _unzipped(stream)
            return _values(_pick(spec, saved), opener)
        except InputError:
            raise
        except Exception as error:  # a damaged file can fail anywhere in the unpickler
            raise InputError(f"It is truncated, or is not a PyTorch file ({error!r}).") from None


def _with_item(saved: Any, key: str, tensor: object) -> None:
    """A key with dots follows the dicts and lists that are there, as it does in reading."""
    places = {str(place): place for place in (saved if isinstance(saved, dict) else range(len(saved)))}
    for name, place in places.items():
        if key not in places and key.startswith(f"{name}.") and isinstance(saved[place], dict | list | tuple):
            return _with_item(saved[place], key.removeprefix(f"{name}."), tensor)
    if isinstance(saved, tuple) or (isinstance(saved, list) and key not in places):
        raise InputError("That key leads into a tuple, or past the end of a list.")
    if key in places and isinstance(saved[places[key]], dict | list | tuple):
        raise InputError("That key names a whole dict or list.")
    saved[places.get(key, key)] = tensor
    return None


def write_torch(stream: IO[bytes], key: str | None, values: Array, others: Path | None) -> None:
    """`others` is a file whose other items are kept."""
    torch = import_extra("torch", "torch", "Writing a PyTorch file")
    try:
        with warnings.catch_warnings(action="ignore"):
            saved = torch.load(others, map_location="cpu", weights_only=True) if others else {}
    except Exception:
        raise InputError("PyTorch cannot load all of it with weights_only=True, so it cannot be rewritten.") from None
    if not isinstance(saved, dict | list):
        raise InputError("It holds no dict.")
    if key:
        _with_item(saved, key, torch.from_numpy(values))
    try:
        torch.save(saved if key else torch.from_numpy(values), stream)
    except RuntimeError as error:  # how its writer reports a full disk
        raise OSError(error.__context__ or error) from None
