"""Runs a function on arrays without values, and writes down the kernels that it calls."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tiletwin import _recording
from tiletwin._arrays import Array
from tiletwin._parallel import Task, ceil_div
from tiletwin._replay import copying, runner
from tiletwin._replay.replay import ABSOLUTE, ALIGNMENT, FIRST_ARGUMENT, SCRATCH, Pause, PythonStep, Replay, Spot
from tiletwin._replay.traced import Traced, UnrecordableError
from tiletwin._simd import CompiledKernel

MOST_SCRATCH_BYTES = 2**27
_MOST_COPIED_BYTES = 2**14
"""A larger constant, such as a weight, is not copied."""
_MOST_FOLDED_BYTES = 2**19


@contextmanager
def _listening(listener: Any) -> Iterator[None]:
    token = _recording.recorder.set(listener)
    try:
        yield
    finally:
        _recording.recorder.reset(token)


@functools.cache
def _copy_entry(kernel: CompiledKernel, *sizes: int) -> int:
    return kernel.entry([np.empty((0,) * copying.AXES, f"u{size}") for size in sizes]).address


def _converted(x: Array, dtype: np.dtype[Any], errors: Any) -> Array:
    with np.errstate(**errors):
        return x.astype(dtype)


class Recorder:
    def __init__(self) -> None:
        self._words: list[int] = []
        self._regions: list[int] = []
        self._pauses: list[Pause] = []
        self._constants: list[Array] = []
        self._scratch_bytes = self._touched_bytes = self._folded_bytes = 0
        self._threads, self._is_in_task = 1, False
        self.refusal: str | None = None
        """It is kept, in case the function catches the error."""

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise UnrecordableError(reason)

    def traced(self, values: Sequence[object]) -> Any:
        return next((x for x in values if type(x) is Traced), None)

    def argument(self, number: int, example: Array) -> Traced:
        return Traced(self, example, FIRST_ARGUMENT + number, example.ctypes.data)

    def placed(self, blank: Array) -> Traced:
        """A new array in the scratch memory."""
        start = self._scratch_bytes
        self._scratch_bytes += ceil_div(blank.nbytes, ALIGNMENT) * ALIGNMENT
        if self._scratch_bytes > MOST_SCRATCH_BYTES:
            self.refuse("its arrays are so large that a replay would gain nothing")
        return Traced(self, blank, SCRATCH, blank.ctypes.data - start)

    def _address(self, x: Any, is_written: bool) -> tuple[int, int]:
        """A region, and a place in it."""
        if type(x) is Traced:
            if x.recorder is not self or (is_written and not x.flags.writeable):
                self.refuse("an array is read-only, or belongs to another recording")
            return x.region, x.offset
        if is_written:
            self.refuse("a result goes to an array that was made without like=")
        low, high = byte_bounds(x)
        if not 0 < high - low <= _MOST_COPIED_BYTES:
            self._constants.append(x)
            return ABSOLUTE, x.ctypes.data
        self._constants.append(np.frombuffer(ctypes.string_at(low, high - low), np.uint8))
        return ABSOLUTE, self._constants[-1].ctypes.data + x.ctypes.data - low

    def _add_call(self, entry: int, arrays: Sequence[Any], written: int, layouts: Sequence[Sequence[int]]) -> None:
        count = sum(1 + len(layout) for layout in layouts)
        if count > runner.MOST_WORDS:
            self.refuse("a kernel has too many arguments")
        self._words += entry, count
        self._regions += ABSOLUTE, ABSOLUTE
        for number, (x, layout) in enumerate(zip(arrays, layouts, strict=True)):
            region, place = self._address(x, bool(written >> number & 1))
            self._words += place, *layout
            self._regions += region, *[ABSOLUTE] * len(layout)
            self._touched_bytes += x.nbytes

    def kernel(self, kernel: CompiledKernel, arrays: Sequence[Any]) -> None:
        entry = kernel.entry(arrays)
        if self.traced(arrays) is not None:
            self._add_call(entry.address, arrays, entry.written, [(*x.shape, *x.strides) for x in arrays])
            return
        self._folded_bytes += sum(x.nbytes for number, x in enumerate(arrays) if entry.written >> number & 1)
        if self._folded_bytes > _MOST_FOLDED_BYTES:
            self.refuse("it converts a large constant, which a replay would have to keep")
        with _listening(None):  # its result is a constant
            kernel(*arrays)

    def assign(self, target: Traced, values: Any) -> None:
        """`target[...] = values`."""
        if type(values) is not Traced:
            values = np.asarray(values, target.dtype)
        elif not copying.can_copy(values.dtype, target.dtype):
            values = self.call(_converted, (values, target.dtype, np.geterr()), {})
        elif np.may_share_memory(values.blank, target.blank):
            values = values.copy()
        if values.shape != target.shape:
            extra = max(values.ndim - target.ndim, 0)
            values = np.broadcast_to(values, (1,) * extra + target.shape)[(0,) * extra + (...,)]
        axes = copying.merged_axes(list(zip(target.shape, target.strides, values.strides, strict=True)))
        if len(axes) > copying.AXES or not copying.can_copy(values.dtype, target.dtype):
            self.refuse("a copy has too many axes, or an unusual type")
        if target.size:
            sizes, (shape, *strides) = (target.itemsize, values.itemsize), zip(*axes, strict=True)
            entry = _copy_entry(copying.copier(axes[-1], *sizes), *sizes)
            self._add_call(entry, (target, values), 1, [shape + x for x in strides])

    def tasks(self, tasks: Sequence[Task], threads: int) -> None:
        if threads == 1 or self._is_in_task or not 1 < len(tasks) < runner.MOST_TASKS:
            for task in tasks:
                task()
            return
        start, header = len(self._words), [runner.STAGE, len(tasks), *[0] * (len(tasks) + 1)]
        self._words += header
        self._regions += [ABSOLUTE] * len(header)
        self._threads, self._is_in_task = max(self._threads, threads), True
        for number, task in enumerate(tasks):
            self._words[start + 2 + number] = len(self._words) - start
            task()
        self._words[start + 2 + len(tasks)] = len(self._words) - start
        self._is_in_task = False

    def call(self, function: Callable[..., Array], arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        def spot(x: Traced) -> Spot:
            return Spot(x.shape, x.dtype, x.offset)

        if self.traced(arguments) is None:
            return function(*arguments, **keywords)
        if self._is_in_task:
            self.refuse(f"{function.__name__} needs Python within a task that threads share")
        with _listening(None), np.errstate(all="ignore"):
            example = function(*(np.zeros(x.shape, x.dtype) if type(x) is Traced else x for x in arguments), **keywords)
        given = [
            spot(x.copy()) if type(x) is Traced else x.copy() if isinstance(x, np.ndarray) else x for x in arguments
        ]
        result = self.placed(np.empty(example.shape, example.dtype))
        self._pauses.append((len(self._words), PythonStep(function, given, keywords, spot(result))))
        return result

    def finish(self, result: Array | None) -> Replay:
        return Replay(
            np.array(self._words, np.int64),
            np.array(self._regions, np.int32),
            self._pauses,
            self._scratch_bytes,
            self._touched_bytes,
            self._threads,
            self._constants,
            None if result is None else (result.shape, result.dtype),
        )


def record(function: Callable[..., Array | None], examples: Sequence[Array]) -> Replay:
    """The replay of `function(*examples)`, which is not computed. It may write to those that are writeable.

    Whatever else it reads must not change, and whatever else it does is not repeated. Raises `UnrecordableError`.
    """
    recorder, blank = Recorder(), None
    try:
        with _listening(recorder):
            result = function(*(recorder.argument(number, x) for number, x in enumerate(examples)))
            if result is not None:
                blank = np.empty(result.shape, result.dtype)
                recorder.assign(recorder.argument(len(examples), blank), result)
    except UnrecordableError:
        raise
    except Exception as error:  # if the fault is not the recording's, the function will raise it again when it is run
        raise UnrecordableError(recorder.refusal or repr(error)) from error
    if recorder.refusal:
        raise UnrecordableError(recorder.refusal)
    return recorder.finish(blank)
