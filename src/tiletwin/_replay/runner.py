"""The compiled loop of a replay, and that of the threads which wait to share its tasks.

A replay is a row of words, each relative to the start of some region of memory. It holds two kinds of item:

    a call:   the kernel's entry, the number of words that it is given, and those words
    a stage:  0, the number of tasks, where each task starts and where the last ends, and then the tasks' calls

Places within a stage count from its start, so replays can be joined end to end.
"""

import ctypes
import platform
import sys
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tiletwin._arrays import Array
from tiletwin._simd import cached_on_disk

STAGE = 0
MOST_WORDS = 256
"""That one kernel is given."""
MOST_TASKS = 2**20

# The words of the board through which threads meet. Those that change lie in separate cache lines.
_OFFER = 0
"""The place of the current stage times `MOST_TASKS`, plus its unclaimed tasks. Negative once the replay is over."""
_DONE, _YIELD = 16, 32
_SPINS = 500
"""Turns of waiting, some tens of microseconds, before a thread offers its core to others."""

if sys.platform == "win32":
    _yield_core = ctypes.windll.kernel32.SwitchToThread
else:
    _yield_core = ctypes.CDLL(None).sched_yield
_BLANK_BOARD = np.zeros(_YIELD + 1, np.int64)
_BLANK_BOARD[_YIELD] = ctypes.cast(_yield_core, ctypes.c_void_p).value or 0


def new_board() -> Array:
    return _BLANK_BOARD.copy()


def _word(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])


@intrinsic  # type: ignore[untyped-decorator]
def _load(_: Any, board: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.load_atomic(_word(context, builder, board, *given), "acquire", 8)

    return types.int64(board, types.intp), generate


@intrinsic  # type: ignore[untyped-decorator]
def _replace(_: Any, board: Any, index: Any, old: Any, new: Any) -> Any:
    """Whether the word was `old`, and so has become `new`."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        outcome = builder.cmpxchg(_word(context, builder, board, *given[:2]), *given[2:], "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(board, types.intp, types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _add(_: Any, board: Any, index: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.atomic_rmw("add", _word(context, builder, board, *given[:2]), given[2], "acq_rel")

    return types.int64(board, types.intp, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _call(_: Any, address: Any, words: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        first = _word(context, builder, words, given[1], cgutils.intp_t(0))
        builder.call(builder.inttoptr(given[0], ir.FunctionType(ir.VoidType(), [first.type]).as_pointer()), [first])
        return context.get_dummy_value()

    return types.void(types.int64, words), generate


@intrinsic  # type: ignore[untyped-decorator]
def _relax(_: Any) -> Any:
    """Leaves the core to its other hardware thread for a moment."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        if platform.machine().lower() in ("x86_64", "amd64"):
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause"), [])
        return context.get_dummy_value()

    return types.void(), generate


@numba.njit  # type: ignore[untyped-decorator]
def _wait(board: Array, turn: int) -> None:
    _relax()
    if turn % _SPINS == _SPINS - 1:
        _call(board[_YIELD], board)


@numba.njit  # type: ignore[untyped-decorator]
def _call_kernel(words: Array, regions: Array, bases: Array, given: Array, at: int) -> int:
    """Returns the place of the next item."""
    count: int = words[at + 1]
    for i in range(count):
        given[i] = words[at + 2 + i] + bases[regions[at + 2 + i]]
    _call(words[at], given)
    return at + 2 + count


@numba.njit  # type: ignore[untyped-decorator]
def _take_task(words: Array, regions: Array, bases: Array, given: Array, board: Array) -> bool:
    """Whether any was on offer. One word tells both the stage and the task, so a late thread cannot mix them up."""
    offer = _load(board, _OFFER)
    stage, left = divmod(offer, MOST_TASKS)
    if offer < 0 or not left:
        return False
    if _replace(board, _OFFER, offer, offer - 1):
        task = stage + 2 + words[stage + 1] - left
        at = stage + words[task]
        while at < stage + words[task + 1]:
            at = _call_kernel(words, regions, bases, given, at)
        _add(board, _DONE, 1)
    return True


@cached_on_disk
@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def lead(words: Array, regions: Array, bases: Array, board: Array, at: int, stop: int) -> None:
    """Run the items from `at` to `stop`. It waits only for tasks that others have begun, so it needs no helper."""
    given = np.empty(MOST_WORDS, np.int64)
    while at < stop:
        if words[at] != STAGE:
            at = _call_kernel(words, regions, bases, given, at)
            continue
        count, turn = words[at + 1], 0
        goal = _load(board, _DONE) + count
        _add(board, _OFFER, at * MOST_TASKS + count - _load(board, _OFFER))  # nobody changes an empty offer
        while _load(board, _DONE) < goal:
            if not _take_task(words, regions, bases, given, board):
                _wait(board, turn)
                turn += 1
        at += words[at + 2 + count]


@cached_on_disk
@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def assist(words: Array, regions: Array, bases: Array, board: Array) -> None:
    """Take tasks until `dismiss`. Waking a thread that sleeps would take as long as a short matmul."""
    given, turn = np.empty(MOST_WORDS, np.int64), 0
    while _load(board, _OFFER) >= 0:
        if not _take_task(words, regions, bases, given, board):
            _wait(board, turn)
            turn += 1


def dismiss(board: Array) -> None:
    """For when `lead` has returned, so that no task is under way."""
    board[_OFFER] = -1
