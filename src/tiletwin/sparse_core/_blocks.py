"""Runs a lowered kernel on the warps of one thread block."""

import functools

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import InputError
from tiletwin.sparse_core._assembly import EVENT, Traces, assemble
from tiletwin.sparse_core._config import Config
from tiletwin.sparse_core._data_path import ENDLESS, multiply_strips, run_warp
from tiletwin.sparse_core._isa import Kernel
from tiletwin.sparse_core._lowering import lower
from tiletwin.sparse_core._shapes import LANES
from tiletwin.sparse_core._workload import ThreadBlock, Workload, warps_of

MOST_EVENTS = 2**22
"""For one warp, which bounds the memory that a block's trace takes."""
_FLOAT32 = np.finfo(np.float32)
_NO_SUMS = np.zeros((0, 0), np.float32)
_FEW_OUTPUTS = 256


def _translated(kernel: Kernel | str, config: Config) -> tuple[Kernel, Array]:
    lowered = lower(kernel, config)
    return lowered, assemble(lowered, config)


_built_in = functools.lru_cache(maxsize=64)(_translated)


class Launch:
    """A kernel, bound to a machine and a workload."""

    def __init__(self, kernel: Kernel | str, config: Config, workload: Workload, *, is_built_in: bool = False) -> None:
        self.config, self.workload = config, workload
        self.kernel, self.table = (_built_in if is_built_in else _translated)(kernel, config)
        self._most_events = len(self.table) * (workload.a.live.shape[1] + 1)
        if self._most_events > MOST_EVENTS:
            raise InputError(
                f"A warp could run {self._most_events} instructions, which is past the limit of {MOST_EVENTS}. "
                "Shorten the kernel or K."
            )

    def run(self, block: ThreadBlock, sums: Array | None = None) -> Traces:
        """What each warp issues. The kernel's sums are put in `sums`, if that is given."""
        work, config, warps = self.workload, self.config, warps_of(block)
        (first_a, first_b), shape = work.first_strips(block), (config.omma_rows, config.omma_columns)
        events, spans, start = np.empty(self._most_events * len(warps), EVENT), [], 0
        for i, j in warps:
            tile = _NO_SUMS if sums is None else np.zeros((LANES, LANES), np.float32)
            strips = first_a + i, first_b + j
            count = run_warp(self.table, work.a, work.b, strips, shape, config.skipped_issue, tile, events[start:])
            if count == ENDLESS:
                line = max(item.line for item in self.kernel.instructions if item.name == "loop")
                raise InputError(f"Line {line}: The loop outlasts the tiles of K. It needs a `next` and an `exit`.")
            if sums is not None:
                sums[i * LANES : (i + 1) * LANES, j * LANES : (j + 1) * LANES] = tile
            spans.append((start, start + count))
            start += count
        return Traces(events[:start], np.array(spans))

    def run_with_sums(self, block: ThreadBlock) -> tuple[Traces, Array]:
        """Also the sums that the kernel's OHMMAs make."""
        sums = _blank_sums(block)
        return self.run(block, sums), _trimmed(sums, self.workload, block)


def multiply_block(workload: Workload, block: ThreadBlock) -> Array:
    """The sums that the built-in kernel gives, several times faster than its OHMMAs one by one."""
    sums, (a, b) = _blank_sums(block), workload.first_strips(block)
    multiply_strips(workload.a, workload.b, (a, a + len(block.a_strips)), (b, b + len(block.b_strips)), sums)
    return _trimmed(sums, workload, block)


def _blank_sums(block: ThreadBlock) -> Array:
    return np.zeros((len(block.a_strips) * LANES, len(block.b_strips) * LANES), np.float32)


def _trimmed(sums: Array, workload: Workload, block: ThreadBlock) -> Array:
    """Without what lies past the product's edges."""
    _, rows, columns = block.outputs
    return sums[: workload.m - rows.start, : workload.n - columns.start]


def check(workload: Workload, block: ThreadBlock, sums: Array) -> tuple[float, bool]:
    """The largest error against a dense float64 product, and whether float32 rounding explains every error."""
    a, b = (x.astype(np.float64) for x in workload.factors(block))
    exact = a @ b
    error = np.abs(sums - exact)

    def bound(magnitudes: Array) -> Array:
        return workload.k * (float(_FLOAT32.eps) * magnitudes + float(_FLOAT32.smallest_subnormal))

    # A sum is no larger than its terms' magnitudes, so those are needed only where it cancels.
    rows, columns = np.nonzero(~(error <= bound(np.abs(exact))))
    if len(rows) <= _FEW_OUTPUTS:
        magnitudes = np.abs(a[rows] * b.T[columns]).sum(1)
    else:
        magnitudes = (np.abs(a) @ np.abs(b))[rows, columns]
    return float(error.max()), bool((error[rows, columns] <= bound(magnitudes)).all())
