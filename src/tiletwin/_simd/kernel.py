"""Compiles kernel records with Numba, and keeps the machine code on disk."""

from __future__ import annotations

import functools
import hashlib
import operator
import re
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, Self

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from tiletwin._arrays import Array
from tiletwin._errors import TiletwinError
from tiletwin._recording import recorder, traced
from tiletwin._simd.cache import cached_on_disk
from tiletwin._simd.emitter import Buffer, Emitter
from tiletwin._simd.entry import KernelEntry, Layout, define_entry
from tiletwin._simd.values import Value

LANES = 16
_SHARED_SOURCES = ("_simd/*.py", "_formats/*.py", "_units/*.py")
_UNIT = re.compile(r"tiletwin\._units\.(\w+)")
_LAYOUT_OF = operator.attrgetter("dtype", "ndim")
_LEAST_NORMAL = sys.float_info.min
_FLUSHING = (
    "This thread's processor state flushes subnormal numbers to zero, which would change the predicted bits. "
    "The usual causes are torch.set_flush_denormal(True) and a library built with -ffast-math."
)

_compiled: dict[CompiledKernel, dict[Layout, Any]] = {}
_by_key: dict[str, CompiledKernel] = {}
_compiling = threading.Lock()


def require_subnormals() -> None:
    if _LEAST_NORMAL / 2 == 0:
        raise TiletwinError(_FLUSHING)


class CompiledKernel:
    """Base of frozen dataclasses that describe compiled code. Their `repr` names it in the disk cache."""

    emit: Callable[..., None]
    """Write the kernel, given an `Emitter` and one `Buffer` for each array that it is called with."""

    @classmethod
    @functools.cache
    def of(cls, *fields: Hashable) -> Self:
        """The same record each time. Making a new one and finding its code takes longer than a small call."""
        return cls(*fields)

    @functools.cached_property
    def _code(self) -> dict[Layout, Any]:
        return _compiled.setdefault(self, {})

    def __call__(self, *arrays: Array) -> None:
        require_subnormals()
        if listener := recorder.get():
            listener.kernel(self, arrays)
        else:
            self._function(arrays)(arrays)

    def _function(self, arrays: Sequence[Array]) -> Any:
        layout = tuple(map(_LAYOUT_OF, arrays))
        if (function := self._code.get(layout)) is None:
            with _compiling:
                function = self._code[layout] = self._code.get(layout) or _compile(self, layout)
        return function

    def entry(self, arrays: Sequence[Array]) -> KernelEntry:
        """How compiled code calls the kernel on arrays of these types."""
        found: KernelEntry = self._function(arrays).entry
        return found


class LaneKernel(CompiledKernel):
    """A kernel that computes each element of its result from the same element of its operands."""

    compute: Callable[..., Value]

    def emit(self, program: Emitter, target: Buffer, *sources: Buffer) -> None:
        length = target.shape[0]
        tail = length % LANES
        whole = length - tail
        # The last, partial vector goes through scratch memory, so that the arithmetic is compiled only once.
        spare, *spares = (program.scratch(buffer.start.dtype, LANES) for buffer in (target, *sources))
        for source, copy in zip(sources, spares, strict=True):
            copy.store(program.constant(0, copy.dtype, LANES))
            with program.loop(0, tail) as lane:
                (copy + lane).store((source.start + whole + lane).load())
        with program.loop(0, length, LANES) as index:
            is_whole = index < whole
            pairs = zip(sources, spares, strict=True)
            result = self.compute(*((x.start + index).or_else(is_whole, copy).load(LANES) for x, copy in pairs))
            (target.start + index).or_else(is_whole, spare).store(result.astype(spare.dtype))
        with program.loop(0, tail) as lane:
            (target.start + whole + lane).store((spare + lane).load())

    def apply(self, dtype: DTypeLike, *operands: Array) -> Array:
        """A new array of `dtype`. The operands are broadcast."""
        shape, like = operands[0].shape, traced(*operands)
        for other in operands[1:]:
            if other.shape != shape:
                shape = np.broadcast_shapes(*[x.shape for x in operands])
                operands = tuple(x if x.shape == shape else np.full(shape, x, like=traced(x)) for x in operands)
        result = np.empty(shape, dtype, like=like)
        self(result.ravel(), *[x.ravel() for x in operands])
        return result


@functools.cache
def _source_digest(module: str) -> str:
    """Numba only watches this file for changes, but a kernel is written by its own unit and those that it imports."""
    root = Path(__file__).parents[1]
    paths = [path for pattern in _SHARED_SOURCES for path in root.glob(pattern)]
    units = set(_UNIT.findall(module))
    if not units and not module.startswith("tiletwin._formats"):
        paths += root.parent.joinpath(*module.split(".")[:-1]).glob("*.py")  # its own package
        units = {path.name for path in (root / "_units").iterdir()}
    waiting = list(units)
    while waiting:
        for path in (root / "_units" / waiting.pop()).rglob("*.py"):
            paths.append(path)
            imported = set(_UNIT.findall(path.read_text("utf-8"))) - units
            units |= imported
            waiting += imported
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()


def _compile(kernel: CompiledKernel, layout: Layout) -> Any:
    name = f"{type(kernel).__name__}_{hashlib.sha256(repr((kernel, layout)).encode()).hexdigest()[:20]}"
    key = f"{name}_{_source_digest(type(kernel).__module__)}"
    _by_key[key] = kernel

    def run(arrays: tuple[Array, ...]) -> None:
        _kernel_body(key, arrays)

    # A name of its own gives each kernel its own cache index, which concurrent processes cannot mix up.
    run.__name__ = run.__qualname__ = name
    # Every array converts to a read-only, strided one, so there is one signature to compile.
    arrays = [types.Array(numba.from_dtype(dtype), ndim, "A", readonly=True) for dtype, ndim in layout]
    signature = types.void(types.Tuple(arrays))
    function = cached_on_disk(numba.njit(nogil=True, no_cfunc_wrapper=True)(run))
    function.compile(signature)
    function.disable_compile()
    (result,) = function.overloads.values()
    function.entry = KernelEntry.find(result.library, key)
    return function


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _kernel_body(typing_context: Any, key: Any, arrays: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name, words = key.literal_value, []
        for array_type, node in zip(arrays, cgutils.unpack_tuple(builder, arguments[1]), strict=True):
            array = context.make_array(array_type)(context, builder, node)
            words.append(builder.ptrtoint(array.data, cgutils.intp_t))
            words += cgutils.unpack_tuple(builder, array.shape) + cgutils.unpack_tuple(builder, array.strides)
        layout = tuple((np.dtype(x.dtype.name), x.ndim) for x in arrays)
        entry = define_entry(builder.module, name, layout, _by_key[name].emit)
        table = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, words))
        builder.call(entry, [builder.bitcast(table, entry.args[0].type)])
        return context.get_dummy_value()

    return types.void(key, arrays), generate
