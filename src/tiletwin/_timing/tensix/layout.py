"""The Tenstorrent cards that have been timed, and how a call becomes a layout on their cores."""

from typing import NamedTuple

from tiletwin._devices.settings import one_of, split_pair
from tiletwin._errors import DeviceError, InputError, NotModelledError
from tiletwin._families.tensix.device import FIDELITIES, TensixDevice
from tiletwin._timing import vector
from tiletwin._timing.keywords import Keywords, extent, listed
from tiletwin._timing.model import Job, ceil_div
from tiletwin._timing.tensix.matmul import MATMUL, TILE, Blocks, TensixShape

TIMER = "trace"
Memory = tuple[str, str, str]

_TILE_BYTES = {"fp32": 4096, "tf32": 4096, "bf16": 2048, "fp16": 2048, "bfp8_b": 1088, "bfp4_b": 576}
_USUAL_DEPTH = 4
_LARGEST_USUAL_BLOCK = 255
# TT-NN's own choice counts the output in blocks of 16 tiles. One row or column of them gets its 1D kernel.
_AUTO_BLOCK = 16


class TensixCard(NamedTuple):
    name: str
    hertz: float
    l1_bytes: int
    dram_bytes: int
    dram_bytes_per_second: float


_N150 = TensixCard("n150", 1e9, 1_499_136, 12 * 2**30, 288e9)
_P150 = TensixCard("p150", 1.35e9, 1_572_864, 32 * 2**30, 512e9)
_CARDS = {"wormhole": _N150, "blackhole": _P150}

_place, _plan, _fidelity = one_of("L1", "DRAM"), one_of("auto", "tuned"), one_of(*FIDELITIES)


def read_pair(value: object) -> tuple[int, int]:
    if len(parts := listed(value)) != 2:
        raise DeviceError(f"Expected two numbers, such as 8x8, not {value!r}.")
    return extent(parts[0]), extent(parts[1])


def read_memory(value: object) -> Memory:
    parts = listed(value)
    if len(parts) not in (1, 3):
        raise DeviceError(f"Expected one place, or those of in0, in1 and out, such as L1/DRAM/L1, not {value!r}.")
    in0, in1, out = map(_place, parts * (3 // len(parts)))
    return in0, in1, out


def card_of(device: TensixDevice) -> TensixCard:
    card = _CARDS[device.architecture]
    if not device.name.startswith((card.name, device.architecture)):
        raise NotModelledError(f"No timings of {device.name} are known. Tenstorrent choices: n150, p150.")
    return card


def with_grid(device: TensixDevice, keywords: Keywords) -> TensixDevice:
    """Tables give a grid as a column for each side."""
    grid = keywords.take(read_pair, "grid")
    _refuse_both(keywords, grid, "grid_x", "grid_y")
    columns, rows = grid or device._cores
    grid = keywords.take(extent, "grid_x") or columns, keywords.take(extent, "grid_y") or rows
    most = (8, 8) if device.name == _N150.name and grid != device._cores else device._chip.largest_grid
    if grid[0] > most[0] or grid[1] > most[1]:
        raise InputError(f"{device.name} has at most {most[0]}x{most[1]} cores, not {grid[0]}x{grid[1]}.")
    if grid != device._cores:
        keywords.left["grid"] = grid
    return keywords.applied_to(device)


def _formats(device: TensixDevice) -> tuple[str, str, str]:
    in0, in1 = split_pair(device.dtype or "bf16")
    for name in (in0, in1):
        if name not in _TILE_BYTES:
            raise NotModelledError(f"No cost is known for {name}. Choices: {', '.join(_TILE_BYTES)}.")
    return in0, in1, device.out_dtype or in0


def layout(device: TensixDevice, m: int, k: int, n: int, memory: Memory, plan: str = "tuned") -> TensixShape:
    """Each core's share of the matmul, as one block."""
    m, k, n = ceil_div(m, TILE), ceil_div(k, TILE), ceil_div(n, TILE)
    columns, rows = grid = device._cores
    one_reader = None
    if plan == "auto" and min(m, n) <= _AUTO_BLOCK < max(m, n):
        one_reader = int(n < m)
        columns, rows = (1, columns * rows) if one_reader else (columns * rows, 1)
    height, width = ceil_div(m, rows), ceil_div(n, columns)
    depth = min(device.in0_block_w, k) if device.in0_block_w else min(_USUAL_DEPTH, ceil_div(k, grid[0]))
    in0, in1, out = _formats(device)
    return TensixShape(
        *(m, k, n, height, width, Blocks(height, width, depth)),
        tile_bytes=(_TILE_BYTES[in0], _TILE_BYTES[in1], _TILE_BYTES[out]),
        in_dram=(memory[0] == "DRAM", memory[1] == "DRAM", memory[2] == "DRAM"),
        passes=FIDELITIES.index(device.math_fidelity or "HiFi4") + 1,
        fp32_dest="fp32" in (in0, in1) if device.fp32_dest_acc_en is None else device.fp32_dest_acc_en,
        one_reader=one_reader,
    )


def _cut_to_fit(shape: TensixShape, l1_bytes: int) -> TensixShape:
    """Halve the block both ways, as the timed benchmark does, until it fits. A sharded output is one block."""
    if not shape.in_dram[2]:
        return shape
    height, width, depth = shape.blocks
    while True:
        if height * width <= _LARGEST_USUAL_BLOCK:
            shape = shape._replace(blocks=Blocks(height, width, depth))
            if height * width == 1 or shape.l1_bytes <= l1_bytes:
                return shape
        height, width = ceil_div(height, 2), ceil_div(width, 2)


def _refuse_both(keywords: Keywords, whole: tuple[object, ...] | None, *names: str) -> None:
    """Tables give a grid or a placement as one column for each part, so only one form may be used."""
    if whole is not None and (given := [name for name in names if name in keywords.left]):
        raise InputError(f"{given[0]} is given twice: alone, and as a part of {whole}.")


def matmul_job(device: TensixDevice, keywords: Keywords) -> Job:
    card = card_of(device)
    if fidelity := keywords.take(_fidelity, "fidelity", "math_fidelity"):
        keywords.left["math_fidelity"] = fidelity
    device = with_grid(device, keywords)
    m, k, n = keywords.need("m"), keywords.need("k"), keywords.need("n")
    batch, grid = keywords.take(extent, "batch") or 1, device._cores

    memory = keywords.take(read_memory, "memory")
    _refuse_both(keywords, memory, "in0", "in1", "out")
    in0, in1, out = (keywords.take(_place, name) or "DRAM" for name in ("in0", "in1", "out"))
    memory = memory or (in0, in1, out)
    block = keywords.take(read_pair, "block")
    plan = keywords.take(_plan, "plan", "config") or ("tuned" if block else "auto")

    shape = layout(device, m, k, n, memory, plan)._replace(batch=batch)
    if block:
        height, width, depth = shape.blocks
        shape = shape._replace(blocks=Blocks(min(block[0], height), min(block[1], width), depth))
    else:
        shape = _cut_to_fit(shape, card.l1_bytes)
    if shape.l1_bytes > card.l1_bytes:
        raise NotModelledError(
            f"This needs {shape.l1_bytes:,} bytes of L1 a core, and {card.name} has {card.l1_bytes:,}. "
            "Keep more in DRAM, or use a smaller block or in0_block_w."
        )

    formats, fidelity = _formats(device), FIDELITIES[shape.passes - 1]
    settings: dict[str, object] = {
        "dtype": device.dtype or "bf16",
        "math_fidelity": fidelity,
        "grid": f"{grid[0]}x{grid[1]}",
        "memory": "/".join(memory),
        "plan": plan,
        "block": f"{shape.blocks.height}x{shape.blocks.width}",
        "in0_block_w": shape.blocks.depth,
    }
    traits = (
        f"{settings['dtype']} at {fidelity}",
        f"grid {settings['grid']}",
        f"{plan} plan in {settings['memory']}",
        *[f"1D multicast of in{shape.one_reader}"] * (shape.one_reader is not None),
        *["fp32_dest_acc_en"] * shape.fp32_dest,
        *[f"{formats[2]} output"] * (formats[2] != formats[0]),
        *["chosen blocks"] * bool(block or device.in0_block_w),
    )
    extents = {"m": m, "k": k, "n": n, **({"batch": batch} if batch > 1 else {})}
    return Job(card.name, MATMUL, TIMER, shape, card.hertz, extents, traits, settings)


def vector_job(device: TensixDevice, keywords: Keywords) -> Job:
    """Operands and result are in DRAM, as whole tiles."""
    card, call = card_of(device), vector.read_call(keywords)
    device = keywords.applied_to(device)
    in0, _, out = _formats(device)

    def tiles(rows: int, cols: int) -> int:
        return ceil_div(rows, TILE) * ceil_div(cols, TILE)

    moved = call.operands * tiles(*call.extents.values()) * _TILE_BYTES[in0] + tiles(*call.result) * _TILE_BYTES[out]
    shape = vector.StreamShape(moved, card.dram_bytes_per_second / card.hertz)
    notes = ("Only the traffic is priced. A function that the SFPU computes slowly can take longer.",)
    return Job(card.name, vector.POINTWISE, TIMER, shape, card.hertz, call.extents, (), {"dtype": in0}, notes)
