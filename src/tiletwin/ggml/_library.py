"""Finds llama.cpp's libraries, checks their version, and declares what is used of libggml."""

import ctypes
import functools
import importlib.util
import os
import shutil
import sys
from collections.abc import Iterator
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from tiletwin._errors import NotModelledError, TiletwinError

TESTED = {(2, "0.12.0"): "conda-forge's llama.cpp 9222", (3, "1.0.0"): "llama-cpp-python 0.3.38"}
"""By backend API and ggml version. The API's tables of functions have changed without a change of its number."""
_HOW_TO_GET = (
    "Run `pip install llama-cpp-python==0.3.38`, or install conda-forge's llama.cpp=9222 and set TILETWIN_LLAMA "
    "to its prefix."
)


class TensorStruct(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_size_t * 10),
        ("view_src", c_size_t),
        ("view_offs", c_size_t),
        ("data", c_size_t),
        ("name", c_char * 64),
    )


class _Traits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block", c_int64),
        ("interleave", c_int64),
        ("size", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
        ("from_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


class ElementType(NamedTuple):
    name: str
    block: int
    """Values that are coded together."""
    size: int
    """Bytes of a block."""
    to_float: Any
    from_float: Any = None


class Library:
    """Every symbol is looked up through one handle, since a wheel holds two copies of libggml with a registry each."""

    def __init__(self, path: Path | None) -> None:
        """With no path, the libraries are those that this process was linked with."""
        self.path = path
        try:
            self.handle = ctypes.CDLL(str(path) if path else None)
            self.version = self.function("ggml_version", c_char_p)().decode()
        except (OSError, AttributeError) as error:
            raise TiletwinError(f"Cannot use {path} as llama.cpp's library: {error}. {_HOW_TO_GET}") from None
        by_name = self.function("ggml_backend_reg_by_name", c_void_p, c_char_p)
        if path and not by_name(b"CPU"):
            self.function("ggml_backend_load_all_from_path", None, c_char_p)(bytes(path.parent))
        self.api = c_int.from_address(cpu).value if (cpu := by_name(b"CPU")) else 0
        require_tested(self.api, self.version)
        self.op_name = self.function("ggml_op_desc", c_char_p, c_void_p)
        self.node_count = self.function("ggml_graph_n_nodes", c_int, c_void_p)
        self.nodes = self.function("ggml_graph_nodes", POINTER(c_size_t), c_void_p)
        self.buffer_usage = self.function("ggml_backend_buffer_get_usage", c_int, c_void_p)
        self.element_type = functools.cache(self._element_type)

    def function(self, name: str, result: Any, *arguments: Any) -> Any:
        return ctypes.CFUNCTYPE(result, *arguments)((name, self.handle))

    def _element_type(self, number: int) -> ElementType:
        traits = self.function("ggml_get_type_traits", POINTER(_Traits), c_int)(number).contents
        return ElementType(traits.name.decode().upper(), traits.block, traits.size, traits.to_float, traits.from_float)


def require_tested(api: int, version: str) -> None:
    if (api, version) not in TESTED:
        known = "; ".join(f"API {number} in ggml {release} ({name})" for (number, release), name in TESTED.items())
        raise NotModelledError(
            f"This is ggml {version} with backend API {api}, whose layout is not known. Known: {known}. {_HOW_TO_GET}"
        )


def _prefixes() -> Iterator[Path]:
    if chosen := os.environ.get("TILETWIN_LLAMA"):
        yield Path(chosen)
        return
    yield Path(sys.prefix, "llama")
    if (package := importlib.util.find_spec("llama_cpp")) and package.origin:
        yield Path(package.origin).parent
    yield Path(sys.prefix)
    if program := shutil.which("llama-completion"):
        yield Path(program).resolve().parents[1]


def find_llama() -> Path:
    """The path of libllama."""
    prefixes = list(_prefixes())
    for prefix in prefixes:
        for name in ("lib/libllama.so", "lib/libllama.dylib", "libllama.so", "libllama.dylib"):
            if (prefix / name).is_file():
                return prefix / name
    raise TiletwinError(f"llama.cpp's library was not found in {', '.join(map(str, prefixes))}. {_HOW_TO_GET}")


@functools.cache
def load_library() -> Library:
    return Library(find_llama())
