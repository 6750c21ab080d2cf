"""A matmul on a grid of Tensix cores: m over the rows, n over the columns, and blocks multicast along both."""

import functools
from typing import NamedTuple

from tiletwin._timing.model import CostModel, Parameters, Parts, ceil_div, overlapped

TILE = 32
_CYCLES_PER_PASS = 16
_CYCLES_TO_HALF_DROOP = 50e6


class Blocks(NamedTuple):
    """In tiles: the output block that a core works on, and the depth of K that it takes at a time."""

    height: int
    width: int
    depth: int


class TensixShape(NamedTuple):
    m_tiles: int
    k_tiles: int
    n_tiles: int
    core_height: int
    core_width: int
    blocks: Blocks
    tile_bytes: tuple[int, int, int]
    """Of in0, in1 and the output."""
    in_dram: tuple[bool, bool, bool]
    passes: int
    fp32_dest: bool
    one_reader: int | None
    """The operand, 0 or 1, that a single core fetches for all the others."""
    batch: int = 1
    """Products with operands of their own, which the whole grid takes in turn."""

    @property
    def partial_bytes(self) -> int:
        return 4 * TILE * TILE if self.fp32_dest else self.tile_bytes[2]

    @property
    def l1_bytes(self) -> int:
        """Double buffers for the inputs, the block of partial sums, and any shards that live in L1."""
        height, width, depth = self.blocks
        in0, in1, out = self.tile_bytes
        # The partial sums share the output's buffer when they have its format.
        held = 2 * depth * (height * in0 + width * in1) + height * width * self.partial_bytes * self.fp32_dest
        if not self.in_dram[0]:
            held += (
                self.batch * self.core_height * ceil_div(self.k_tiles, ceil_div(self.n_tiles, self.core_width)) * in0
            )
        if not self.in_dram[1]:
            held += (
                self.batch * self.core_width * ceil_div(self.k_tiles, ceil_div(self.m_tiles, self.core_height)) * in1
            )
        return held + out * (height * width if self.in_dram[2] else self.batch * self.core_height * self.core_width)


@functools.lru_cache(maxsize=4096)
def sub_block(height: int, width: int, fp32_dest: bool, sharded: bool) -> tuple[int, int]:
    """The tiles that Dst holds at once. A sharded output is packed row by row, so it takes whole rows or one."""
    room = 4 if fp32_dest else 8
    fitting = [
        (rows, columns)
        for rows in range(1, room + 1)
        for columns in range(1, room // rows + 1)
        if height % rows == width % columns == 0 and (not sharded or rows == 1 or columns == width)
    ]
    return min(fitting, key=lambda size: 1 / size[0] + 1 / size[1])


def _price(shape: TensixShape, p: Parameters) -> Parts:
    height, width, depth = shape.blocks
    in0, in1, out = shape.tile_bytes
    down, across = ceil_div(shape.core_height, height), ceil_div(shape.core_width, width)
    steps = down * across * ceil_div(shape.k_tiles, depth)
    products = steps * height * width * depth

    rows, columns = sub_block(height, width, shape.fp32_dest, not shape.in_dram[2])
    unpacked = in0 / columns + in1 / rows
    fetched = (shape.m_tiles * shape.k_tiles * across * in0, shape.n_tiles * shape.k_tiles * down * in1)
    from_dram = fetched[0] * shape.in_dram[0] + fetched[1] * shape.in_dram[1]
    dram = from_dram / p["dram_bytes_per_cycle"]
    send = [p["tile_request"] + size / p["noc_bytes_per_cycle"] for size in (in0, in1)]
    if (lone := shape.one_reader) is not None:
        send[lone] = max(p["lone_tile_request"], shape.tile_bytes[lone] / p["lone_bytes_per_cycle"])
    multicast = steps * depth * max(height * send[0], width * send[1])
    parts = overlapped(
        {
            "matrix unit": products * (shape.passes * _CYCLES_PER_PASS + p["product_issue"]),
            "unpacker": products * unpacked / p["unpack_bytes_per_cycle"],
            "dram read": dram,
            "multicast": multicast,
        },
        p["overlap"],
    )
    parts["first block"] = max(dram, multicast) / steps
    parts["spill"] = steps * height * width * shape.partial_bytes / p["pack_bytes_per_cycle"]
    parts["dram write"] = shape.in_dram[2] * shape.m_tiles * shape.n_tiles * out / p["write_bytes_per_cycle"]
    parts = {name: cycles * shape.batch for name, cycles in parts.items()}
    busy = sum(parts.values())
    parts["clock droop"] = busy * p["droop"] * busy / (busy + _CYCLES_TO_HALF_DROOP)
    return {"launch": p["launch"], **parts}


MATMUL = CostModel(
    "matmul",
    _price,
    {
        "launch": 7000,
        "product_issue": 3,
        "unpack_bytes_per_cycle": 64,
        "pack_bytes_per_cycle": 128,
        "noc_bytes_per_cycle": 30,
        "tile_request": 30,
        "dram_bytes_per_cycle": 270,
        "write_bytes_per_cycle": 150,
        "overlap": 4,
        "droop": 0.1,
        "lone_tile_request": 100,
        "lone_bytes_per_cycle": 10,
    },
    noise=0.02,
)
