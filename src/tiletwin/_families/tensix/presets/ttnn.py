"""The choices that ttnn makes when it is given no configuration, for interleaved tensors in DRAM.

They were read in tt-metal's source: the kernels of release 0.81.1, and the host code of commits 001cea9 (matmul)
and 001a9c0 (softmax).
"""

import math
from typing import NamedTuple

from tiletwin._devices.evidence import Evidence
from tiletwin._devices.presets import Choice, Preset
from tiletwin._devices.request import Request
from tiletwin._devices.settings import Setting, split_pair
from tiletwin._families.tensix.defaults import dtype_of, stored_as
from tiletwin._families.tensix.device import TensixDevice
from tiletwin._formats.tile_formats import TILE, find_tile_format, tile_bytes
from tiletwin._ops.matmul.shapes import matmul_shapes
from tiletwin._parallel import ceil_div

RELEASE = "0.81.1"
_OTHER_STEPS = Evidence("document", f"the settings of ttnn {RELEASE}, whose kernel's steps differ", approximate=True)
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


def _matmul(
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


def _shape_in_tiles(request: Request) -> MatmulShape:
    if request.op == "linear":
        a, b = request.shape("x"), request.shape("w")[::-1]
    else:
        a, b = request.shape("a"), request.shape("b")
    shapes = matmul_shapes(a, b)
    m, k, n = (ceil_div(length, TILE) for length in (shapes.m, shapes.k, shapes.n))
    return MatmulShape(m, k, n, only_b_is_batched=shapes.batches > 1 and math.prod(a[:-2]) == 1)


def _choose(device: TensixDevice, request: Request) -> Choice:
    op, dtype = request.op, dtype_of(device, request)
    if op in ("matmul", "linear"):
        shape, wormhole = _shape_in_tiles(request), device.architecture == "wormhole"
        settings = _matmul(device.settings, split_pair(dtype), shape, device._cores, wormhole)
        return Choice(settings, _OTHER_STEPS if request.get("bias") else None)
    fp32_dst = op == "layer_norm" or (stored_as(dtype) == "fp32" and op != "rms_norm")
    settings = {"math_approx_mode": op in ("softmax", "rms_norm"), "fp32_dest_acc_en": fp32_dst}
    is_wide = device.settings.get("fp32_dest_acc_en", fp32_dst)
    if request.steps == {"function"}:
        return Choice(settings | ({"unpack_to_dest": True} if is_wide else {}))
    if "buffer" in request.steps:
        settings["buffer_dtype"] = "fp32" if is_wide else "bf16"
    return Choice(settings, _OTHER_STEPS)


PRESET = Preset("ttnn", RELEASE, Evidence("document", f"the defaults of ttnn {RELEASE}"), _choose)
