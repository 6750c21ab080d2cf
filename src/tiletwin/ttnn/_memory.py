"""Records of cores, shards and memories. No memory is allocated, so they matter only where they choose a kernel."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from tiletwin.ttnn._refusals import require

__all__ = [
    *("DRAM_MEMORY_CONFIG", "L1_BLOCK_SHARDED_MEMORY_CONFIG", "L1_HEIGHT_SHARDED_MEMORY_CONFIG", "L1_MEMORY_CONFIG"),
    *("L1_WIDTH_SHARDED_MEMORY_CONFIG", "BufferType", "CoreCoord", "CoreGrid", "CoreRange", "CoreRangeSet"),
    *("MemoryConfig", "NdShardSpec", "ShardOrientation", "ShardSpec", "ShardStrategy", "TensorMemoryLayout"),
    *("create_sharded_memory_config", "num_cores_to_corerangeset"),
]

BufferType = Enum("BufferType", "DRAM L1 L1_SMALL TRACE")
TensorMemoryLayout = Enum("TensorMemoryLayout", "INTERLEAVED HEIGHT_SHARDED WIDTH_SHARDED BLOCK_SHARDED ND_SHARDED")
ShardOrientation = Enum("ShardOrientation", "ROW_MAJOR COL_MAJOR")
ShardStrategy = Enum("ShardStrategy", "HEIGHT WIDTH BLOCK")


class CoreCoord(NamedTuple):
    """A column and a row."""

    x: int
    y: int


@dataclass(frozen=True, kw_only=True)
class CoreGrid:
    """`x` columns by `y` rows."""

    x: int
    y: int

    @property
    def num_cores(self) -> int:
        return self.x * self.y


@dataclass(frozen=True)
class CoreRange:
    """A rectangle of cores, with both corners."""

    start: CoreCoord
    end: CoreCoord

    def grid_size(self) -> CoreCoord:
        return CoreCoord(self.end[0] - self.start[0] + 1, self.end[1] - self.start[1] + 1)


@dataclass(frozen=True, init=False)
class CoreRangeSet:
    """Rectangles that do not overlap."""

    _ranges: tuple[CoreRange, ...]

    def __init__(self, core_ranges: Iterable[CoreRange]) -> None:
        object.__setattr__(self, "_ranges", tuple(sorted(core_ranges, key=lambda cores: cores.start[::-1])))

    def ranges(self) -> list[CoreRange]:
        return list(self._ranges)

    def num_cores(self) -> int:
        return sum(math.prod(cores.grid_size()) for cores in self._ranges)

    def bounding_box(self) -> CoreRange:
        columns, rows = zip(*(corner for cores in self._ranges for corner in (cores.start, cores.end)), strict=True)
        return CoreRange(CoreCoord(min(columns), min(rows)), CoreCoord(max(columns), max(rows)))


def num_cores_to_corerangeset(target_num_cores: int, grid_size: CoreCoord, row_wise: bool = False) -> CoreRangeSet:
    """The first cores of a grid, by whole rows or whole columns and then a part of one."""
    step = 1 if row_wise else -1
    length = grid_size[::step][0]
    lines, rest = divmod(target_num_cores, length)
    corners = [((0, 0), (length - 1, lines - 1))] * bool(lines) + [((0, lines), (rest - 1, lines))] * bool(rest)
    return CoreRangeSet(CoreRange(CoreCoord(*start[::step]), CoreCoord(*end[::step])) for start, end in corners)


@dataclass
class ShardSpec:
    """The cores that hold a tensor, and the rows and columns on each."""

    grid: CoreRangeSet
    shard_shape: Sequence[int]
    shard_orientation: ShardOrientation = ShardOrientation.ROW_MAJOR

    def __post_init__(self) -> None:
        self.shape = self.shard_shape = list(self.shard_shape)
        self.orientation = self.shard_orientation

    def num_cores(self) -> int:
        return self.grid.num_cores()


@dataclass
class NdShardSpec:
    """Shards of any rank."""

    shard_shape: Sequence[int]
    grid: CoreRangeSet
    orientation: ShardOrientation = ShardOrientation.ROW_MAJOR
    shard_distribution_strategy: Any = None


@dataclass
class MemoryConfig:
    """Where a tensor lies. `MemoryConfig(buffer_type, nd_shard_spec)` is read too."""

    memory_layout: Any = TensorMemoryLayout.INTERLEAVED
    buffer_type: Any = BufferType.DRAM
    shard_spec: ShardSpec | None = None
    nd_shard_spec: NdShardSpec | None = None

    def __post_init__(self) -> None:
        if isinstance(self.buffer_type, NdShardSpec):
            self.buffer_type, self.nd_shard_spec = self.memory_layout, self.buffer_type
        if self.nd_shard_spec:
            self.memory_layout = TensorMemoryLayout.ND_SHARDED

    def __hash__(self) -> int:
        return hash((self.memory_layout, self.buffer_type))

    def is_sharded(self) -> bool:
        return self.memory_layout is not TensorMemoryLayout.INTERLEAVED

    @property
    def interleaved(self) -> bool:
        return not self.is_sharded()


DRAM_MEMORY_CONFIG = MemoryConfig()
L1_MEMORY_CONFIG = MemoryConfig(buffer_type=BufferType.L1)
L1_HEIGHT_SHARDED_MEMORY_CONFIG = MemoryConfig(TensorMemoryLayout.HEIGHT_SHARDED, BufferType.L1)
L1_WIDTH_SHARDED_MEMORY_CONFIG = MemoryConfig(TensorMemoryLayout.WIDTH_SHARDED, BufferType.L1)
L1_BLOCK_SHARDED_MEMORY_CONFIG = MemoryConfig(TensorMemoryLayout.BLOCK_SHARDED, BufferType.L1)


def create_sharded_memory_config(
    shape: Sequence[int],
    core_grid: CoreGrid | CoreRangeSet,
    strategy: ShardStrategy,
    orientation: ShardOrientation | None = None,
    use_height_and_width_as_shard_shape: bool = False,
) -> MemoryConfig:
    """Shards in L1, of a tensor with this shape or else each with this shape."""
    orientation = orientation or ShardOrientation.ROW_MAJOR
    step = 1 if orientation is ShardOrientation.ROW_MAJOR else -1
    cores = core_grid
    if isinstance(cores, CoreGrid):
        cores = CoreRangeSet([CoreRange(CoreCoord(0, 0), CoreCoord(cores.x - 1, cores.y - 1))])
    if use_height_and_width_as_shard_shape:
        shard = list(shape)[-2:][::step]
    else:
        require(isinstance(core_grid, CoreGrid), "With a CoreRangeSet, the shape must be that of one shard.")
        sides, count = (math.prod(shape[:-1]), shape[-1]), cores.num_cores()
        cuts = {"HEIGHT": (count, 1), "WIDTH": (1, count), "BLOCK": cores.bounding_box().grid_size()[::-step]}
        shard, left = map(list, zip(*map(divmod, sides, cuts[strategy.name]), strict=True))
        require(not any(left), f"{sides[0]} by {sides[1]} cannot be cut evenly among {core_grid}.")
    layout = TensorMemoryLayout[f"{strategy.name}_SHARDED"]
    return MemoryConfig(layout, BufferType.L1, ShardSpec(cores, shard, orientation))
