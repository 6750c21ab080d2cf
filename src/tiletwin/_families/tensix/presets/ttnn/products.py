"""The host's choices for matmul, linear and attention."""

import math
from dataclasses import replace

from tiletwin._devices.presets import Choice
from tiletwin._families.tensix.device import grid_sides
from tiletwin._families.tensix.kernels.steps import TTNN
from tiletwin._families.tensix.presets.ttnn.call import HostCall, buffer_format, tile_size, unlike_ttnn
from tiletwin._formats.catalogue import FP16
from tiletwin._formats.tile_formats import TILE
from tiletwin._ops.matmul.shapes import matmul_shapes
from tiletwin._parallel import ceil_div


def _divisors(number: int) -> list[int]:
    """Largest first."""
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)}, reverse=True)


class _Matmul:
    """Finds `in0_block_w`. Extents are in tiles."""

    def __init__(self, call: HostCall, fp32_dst: bool) -> None:
        request, self.free = call.request, call.memory.free
        if call.op == "linear":
            a, b = request.shape("x"), request.shape("w")[::-1]
        else:
            a, b = request.shape("a"), request.shape("b")
        shapes = matmul_shapes(a, b)
        self.m, self.k, self.n = (max(ceil_div(length, TILE), 1) for length in (shapes.m, shapes.k, shapes.n))
        self.a_batches, self.b_batches = max(math.prod(a[:-2]), 1), math.prod(b[:-2])
        self.a_tile, self.b_tile = tile_size(call.first), tile_size(call.second)
        self.partial_tile = max(tile_size(buffer_format(fp32_dst)), tile_size(call.out))
        self.bias_tile = tile_size(call.weight) * call.has("bias")

    def _fits(self, m: int, n: int, depth: int) -> bool:
        inputs = 2 * depth * (m * self.a_tile + n * self.b_tile) + n * self.bias_tile
        return inputs + m * n * (self.a_tile + self.partial_tile) < self.free

    def on_whole_grid(self, columns: int, rows: int) -> int:
        m, k, n = self.m, self.k, self.n
        only_b_is_batched = self.a_batches == 1 and self.b_batches > 1
        if only_b_is_batched or min(m, n) == 1 or max(m, n) // min(m, n) > 8:
            return 2 - k % 2
        # The largest block of outputs that fits, the squarest of its size, and then the longest stretch of K.
        sides = [(down, across) for down in _divisors(ceil_div(m, rows)) for across in _divisors(ceil_div(n, columns))]
        squarest = {math.prod(block): block for block in sorted(sides, key=lambda block: (-max(block), -block[0]))}
        depths = _divisors(k // columns if k % columns == 0 else 1)
        blocks = (squarest[size] for size in sorted(squarest, reverse=True))
        return next(depth for block in blocks for depth in depths if self._fits(*block, depth))

    def on_users_grid(self, columns: int, rows: int) -> int:
        m, k, n = self.m * self.a_batches, self.k, self.n
        if self.b_batches > 1:
            return 1 if self._fits(self.m, n, 1) else self.on_whole_grid(columns, rows)
        is_narrow = max(m, n) // min(m, n) > 8 or 1 in (self.m, k, n)
        return next(depth for depth in _divisors(k) if depth <= (ceil_div(k, columns * rows) if is_narrow else 4))


def matmul(call: HostCall) -> Choice:
    device, inputs = call.device, (call.first, call.second)
    fidelity = "LoFi" if device.core_grid or all(name.startswith("bfp") for name in inputs) else "HiFi2"
    fp32_dst = call.given("fp32_dest_acc_en", call.out == "fp32")
    problem = _Matmul(call, fp32_dst)
    if device.core_grid is None:
        depth = problem.on_whole_grid(*device._cores)
    else:  # a grid that is too large is ignored
        asked = grid_sides(device.core_grid)
        depth = problem.on_users_grid(*(asked if min(map(int.__sub__, device._cores, asked)) >= 0 else device._cores))
    # A lone block has nothing to be added to, so it waits for its bias in the result's format.
    is_alone = call.has("bias") and problem.k <= call.given("in0_block_w", depth)
    adds_in_memory = call.given("packer_l1_acc", call.out != "fp32") and not is_alone
    settings = {
        "math_fidelity": call.best_fidelity() if set(inputs) == {"fp32"} else fidelity,
        "fp32_dest_acc_en": fp32_dst,
        "packer_l1_acc": call.out != "fp32",
        "in0_block_w": depth,
        "partial_dtype": buffer_format(fp32_dst) if fp32_dst or adds_in_memory else call.out,
        "out_dtype": call.out,
    }
    if call.has("bias"):
        settings |= {"kernel": "ttnn", "weight_dtype": call.weight}
    if call.has("activation"):
        settings |= {"kernel": "ttnn", "fuse_activation": device.core_grid is not None}
    return Choice(settings)


def attention(call: HostCall) -> Choice:
    request = call.request
    (*_, queries, size), (keys, value_size) = request.shape("q"), request.shape("v")[-2:]
    settings = {"kernel": "ttnn", "math_fidelity": "HiFi2", "math_approx_mode": True, "fp32_dest_acc_en": False}
    settings |= {"q_chunk_size": TILE, "k_chunk_size": TILE, "exp_approx_mode": True}
    evidence = TTNN
    if mask := request.get("mask"):
        settings["weight_dtype"] = call.weight
        if keys % TILE:
            # Boolean and fp16 masks are not ttnn's, so whoever converts one is taken to pad it properly.
            settings["mask_padding"] = "hidden" if mask.format == FP16 else "zero"
            if call.device.mask_padding is None:
                evidence = replace(TTNN, assumed=(f"the mask's last tile has {settings['mask_padding']} padding",))
    if request.get("causal") and (mask or queries != keys):
        evidence = unlike_ttnn("is causal only with as many queries as keys, and no mask")
    elif size % TILE or value_size % TILE:
        evidence = unlike_ttnn("takes only heads whose size is a multiple of 32")
    elif "fp32" in (call.first, call.second):
        evidence = unlike_ttnn("has no attention for Float32")
    return Choice(settings, evidence)
