"""From the cycles of thread blocks to those of the chip."""

import heapq
import math

from tiletwin._arrays import Array
from tiletwin._parallel import ceil_div
from tiletwin.sparse_core._config import Config
from tiletwin.sparse_core._jit import compiled
from tiletwin.sparse_core._shapes import SUM_BYTES
from tiletwin.sparse_core._workload import Workload


@compiled
def makespan(block_cycles: Array, sms: int) -> float:
    """Each block in turn goes to the SM that is free first."""
    free_at = [0.0] * sms
    for cycles in block_cycles:
        heapq.heapreplace(free_at, free_at[0] + cycles)
    return max(free_at)


def memory_cycles(
    workload: Workload, config: Config, streamed: tuple[float, float], stored: tuple[float, float]
) -> dict[str, int]:
    """The time that L2 and DRAM need for their bytes alone.

    A and B have `streamed` bytes as blocks read them from L2, and `stored` bytes in DRAM. If either fits in L2, a batch
    at a time, both leave DRAM once. Otherwise the blocks that run together form a square, and each square reads
    its panels anew.
    """
    rows, columns = workload.grid
    side = math.sqrt(config.sms)
    fits = min(stored) <= config.l2_bytes * workload.batches
    reads = (1.0, 1.0) if fits else (max(1, columns / side), max(1, rows / side))
    result = workload.batches * workload.m * workload.n * SUM_BYTES
    l2 = streamed[0] * columns + streamed[1] * rows + result
    dram = stored[0] * reads[0] + stored[1] * reads[1] + result
    return {"l2": ceil_div(round(l2), config.l2_bandwidth), "dram": ceil_div(round(dram), config.dram_bandwidth)}
