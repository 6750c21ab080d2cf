"""What a function gets in place of an array while it is recorded: a shape, strides and a place, but no values.

It is no subclass of ndarray, so NumPy cannot read it unasked. Views and copies are followed. All else is refused, and
that is what keeps a decision on one call's values out of the replay of another.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from tiletwin._arrays import Array

if TYPE_CHECKING:
    from tiletwin._replay.recorder import Recorder

_BASIC_INDICES = int, np.integer, slice, type(None), type(...)


class UnrecordableError(Exception):
    """The function has to stay in Python. Nothing has been computed or written."""


def _layout(name: str) -> Any:
    return property(operator.attrgetter(f"blank.{name}"))


def _viewing(name: str) -> Callable[..., Traced]:
    return lambda self, *arguments: self.viewed(getattr(self.blank, name)(*arguments))


class Traced(NDArrayOperatorsMixin):
    __slots__ = "blank", "origin", "recorder", "region"

    def __init__(self, recorder: Recorder, blank: Array, region: int, origin: int) -> None:
        """`blank` is an array with the same layout, in which the region starts at the address `origin`."""
        self.recorder, self.blank, self.region, self.origin = recorder, blank, region, origin

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` sends it down an array's path."""
        return np.ndarray

    shape, strides, dtype, flags = map(_layout, ("shape", "strides", "dtype", "flags"))
    ndim, size, itemsize, nbytes = map(_layout, ("ndim", "size", "itemsize", "nbytes"))
    swapaxes, transpose, squeeze, view = map(_viewing, ("swapaxes", "transpose", "squeeze", "view"))
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))

    @property
    def offset(self) -> int:
        return self.blank.ctypes.data - self.origin

    def viewed(self, blank: Array) -> Traced:
        return Traced(self.recorder, blank, self.region, self.origin)

    def __len__(self) -> int:
        return len(self.blank)

    def __iter__(self) -> Iterator[Traced]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Traced:
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, _BASIC_INDICES) and type(part) is not bool for part in parts):
            self.recorder.refuse("an array is indexed by another")
        if type(blank := self.blank[index]) is not np.ndarray:
            self._refuse_values()
        return self.viewed(blank)

    def __setitem__(self, index: Any, values: Any) -> None:
        self.recorder.assign(self[index], values)

    def reshape(self, *shape: Any) -> Traced:
        blank = self.blank.reshape(*shape)
        is_view = self.blank.flags.c_contiguous or np.may_share_memory(blank, self.blank)
        return self.viewed(blank) if is_view else self.copy().reshape(*shape)

    def ravel(self) -> Traced:
        return _contiguous(self).reshape(-1)

    def copy(self, order: Any = "C") -> Traced:
        return self.astype(self.dtype, order)

    def astype(self, dtype: DTypeLike, order: Any = "K", *, copy: bool = True) -> Traced:
        if not copy and self.dtype == dtype and (order == "K" or self.flags[order]):
            return self
        result = self.recorder.placed(np.empty_like(self.blank, dtype, order))
        self.recorder.assign(result, self)
        return result

    def __array_function__(self, function: Any, _: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if function in _OF_LAYOUTS:
            return function(*(x.blank if type(x) is Traced else x for x in arguments), **keywords)
        if function in _VIEWS and type(arguments[0]) is Traced:
            return arguments[0].viewed(function(arguments[0].blank, *arguments[1:], **keywords))
        if function not in _FOLLOWED:
            self.recorder.refuse(f"numpy.{function.__name__} is given an array's values")
        return _FOLLOWED[function](self.recorder, *arguments, **keywords)

    def __array_ufunc__(self, function: np.ufunc, *_: Any, **__: Any) -> NoReturn:
        self.recorder.refuse(f"numpy.{function.__name__} is given an array's values")

    def _refuse_values(self, *_: Any, **__: Any) -> NoReturn:
        self.recorder.refuse("Python reads an array's values")

    __array__ = __bool__ = __int__ = __float__ = __index__ = __reduce_ex__ = __repr__ = _refuse_values

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(np.ndarray, name):
            self.recorder.refuse(f"an array's {name} is used")
        raise AttributeError(name)


def _contiguous(x: Traced, dtype: DTypeLike | None = None) -> Traced:
    return (x if x.ndim else x[None]).astype(x.dtype if dtype is None else dtype, "C", copy=False)


def _full(
    recorder: Recorder,
    shape: Any,
    fill_value: Any,
    dtype: DTypeLike | None = None,
    order: Any = "C",
    device: Any = None,
) -> Traced:
    values = fill_value if type(fill_value) is Traced else np.asarray(fill_value, dtype)
    result = recorder.placed(np.empty(shape, values.dtype if dtype is None else dtype, order))
    recorder.assign(result, values)
    return result


def _concatenate(recorder: Recorder, arrays: Sequence[Any], axis: int = 0) -> Traced:
    result = recorder.placed(np.concatenate([np.zeros(x.shape, x.dtype) for x in arrays], axis))
    start = 0
    for x in arrays:
        result.swapaxes(0, axis)[start : start + x.shape[axis]] = x.swapaxes(0, axis)
        start += x.shape[axis]
    return result


_OF_LAYOUTS = frozenset({np.result_type, np.may_share_memory, np.shape, np.ndim, np.size})
_VIEWS = frozenset({np.broadcast_to, np.moveaxis, np.swapaxes, np.transpose, np.expand_dims, np.atleast_1d})
_FOLLOWED: dict[Any, Callable[..., Traced]] = {
    np.empty: lambda recorder, *given, **named: recorder.placed(np.empty(*given, **named)),
    np.empty_like: lambda recorder, x, *given, **named: recorder.placed(np.empty_like(x.blank, *given, **named)),
    np.zeros: lambda recorder, shape, dtype=float: _full(recorder, shape, 0, dtype),
    np.zeros_like: lambda recorder, x: _full(recorder, x.shape, 0, x.dtype),
    np.full: _full,
    np.ascontiguousarray: lambda _, x, dtype=None: _contiguous(x, dtype),
    np.concatenate: _concatenate,
    np.stack: lambda recorder, arrays, axis=0: _concatenate(recorder, [np.expand_dims(x, axis) for x in arrays], axis),
}
