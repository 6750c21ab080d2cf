"""The choices that ttnn makes when it is given no configuration, for interleaved tensors in DRAM.

They were read in tt-metal's source: the kernels of release 0.81.1, and the host code of commits 001cea9 (matmul)
and 001a9c0 (softmax).
"""

from typing import NamedTuple

from tiletwin._devices.settings import Setting
from tiletwin._formats.tile_formats import TILE, find_tile_format, tile_bytes

RELEASE = "ttnn 0.81.1"
FREE_L1 = 1_360 * 1024
"""Roughly what a core has for its buffers. The exact figure depends on what else is allocated."""


class MatmulShape(NamedTuple):
    """Extents in tiles."""

    m: int
    k: int
    n: int
    only_b_is_batched: bool


def _in0_block_w(shape: MatmulShape, grid: tuple[int, int], sizes: tuple[int, int, int]) -> int:
    a_tile, b_tile, partial_tile = sizes

    def fits(side: int, depth: int) -> bool:
        return 2 * side * depth * (a_tile + b_tile) + side**2 * (a_tile + partial_tile) < FREE_L1

    short, long = sorted((max(shape.m, 1), max(shape.n, 1)))
    side = next(side for side in (16, 8, 4, 2, 1) if fits(side, 2))
    columns, rows = -(-shape.n // side), -(-shape.m // side)
    one_line_of_cores = (rows == 1) != (columns == 1) and columns <= grid[0] and rows <= grid[1]
    if shape.only_b_is_batched or short == 1 or long // short > 8 or one_line_of_cores:
        return 2 if shape.k % 2 == 0 else 1
    share = shape.k // grid[0] if shape.k and shape.k % grid[0] == 0 else 1
    return next(depth for depth in range(min(share, 4096), 0, -1) if share % depth == 0 and fits(1, depth))


def matmul_defaults(
    given: dict[str, Setting], inputs: tuple[str, str], shape: MatmulShape, grid: tuple[int, int], wormhole: bool
) -> dict[str, Setting]:
    out_dtype = given.get("out_dtype", inputs[0].replace("tf32", "fp32"))
    fidelity = "LoFi" if all(name.startswith("bfp") for name in inputs) else "HiFi2"
    if all(name.endswith("32") for name in inputs):
        fidelity = "HiFi3" if wormhole else "HiFi4"  # ttnn steers round Wormhole's erratum
    fp32_dst = given.get("fp32_dest_acc_en", out_dtype == "fp32")
    a_tile, b_tile, out_tile = (tile_bytes(find_tile_format(name)) for name in (*inputs, out_dtype))
    partial_tile = TILE * TILE * 4 if fp32_dst else max(out_tile, TILE * TILE * 2)
    return {
        "math_fidelity": fidelity,
        "fp32_dest_acc_en": fp32_dst,
        "packer_l1_acc": out_dtype != "fp32",
        "in0_block_w": _in0_block_w(shape, grid, (a_tile, b_tile, partial_tile)),
        "out_dtype": out_dtype,
    }


def vector_defaults(op: str, float32: bool) -> dict[str, Setting]:
    return {
        "math_approx_mode": op in ("softmax", "rms_norm"),
        "fp32_dest_acc_en": op == "layer_norm" or (float32 and op != "rms_norm"),
    }
