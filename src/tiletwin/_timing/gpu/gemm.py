"""A library GEMM on a GPU: output tiles run in waves over the SMs while DRAM streams the operands.

The library's choice of tile and K split is hidden, so the model takes whichever would be quickest.
The search is compiled, since a fit repeats it millions of times.
"""

import itertools
import math
from typing import Any, NamedTuple

import numba
import numpy as np

from tiletwin._arrays import Array
from tiletwin._simd import cached_on_disk
from tiletwin._timing.model import CostModel, Parameters, Parts

_SIDES = (16, 32, 64, 128, 192, 256)
_TILES = np.array(
    [(a, b) for a in _SIDES for b in _SIDES if 512 <= a * b <= 2**15 and (192 not in (a, b) or a + b == 320)], float
)
_K_STEP = 32
_MOST_SPLITS = 64
_PARTS = ("launch", "multiply", "padding", "last wave", "tile set-up", "promotion", "split k", "dram", "quantise")
_MOST_WEIGHT_COPIES = 5
_BEST_SUSTAINED_SHARE = 0.9
_INTERPRETED_SEARCHES = 400
_searches = itertools.count()


class GemmShape(NamedTuple):
    """All floats, so that one compiled signature serves a single shape and a row of a table."""

    m: float
    k: float
    n: float
    in_bytes: float
    out_bytes: float
    sms: float
    fma_per_sm: float
    dram_per_cycle: float
    split_k: float
    """0 leaves the choice to the library."""
    promotion: float
    """Cycles for each product, spent on adding the accumulator into an fp32 sum."""
    quantises: float
    transposed_a: float
    batch: float
    """Products, each with operands of its own."""
    l2_bytes: float
    least_dram: float
    """1 keeps the time from beating the rated bandwidth, and 0 lets L2 beat it."""
    power: float
    """Watts for each rated product, relative to the card whose parameters are used."""


@cached_on_disk
@numba.njit  # type: ignore[untyped-decorator]
def _search(shape: Any, parameters: Any) -> tuple[float, ...]:
    """The cycles of each of `_PARTS`, and then the tile, the split and the waves."""
    m, k, n, in_bytes, out_bytes, sms, fma, dram_rate, forced_split, promotion, quantises, transposed_a = shape[:12]
    batch, l2_bytes, least_dram, power = shape[12:]
    launch, sustained, feed, latency, setup, store, last_wave, split_launch = parameters[:8]
    dram_share, sharpness, l2_rate, quantise_share, transposed, unaligned = parameters[8:]
    sustained = min(sustained * power, max(sustained, _BEST_SUSTAINED_SHARE))

    best = np.inf
    chosen = (0.0,) * 10
    for index in range(len(_TILES)):
        height, width = _TILES[index]
        tiles = batch * np.ceil(m / height) * np.ceil(n / width)
        mma = height * width / fma
        step = math.sqrt(mma**2 + ((height + width) * in_bytes / feed) ** 2 + latency**2)
        ends = setup + min(height, m) * min(width, n) * out_bytes / store
        split = max(1.0, min(forced_split, np.ceil(k / _K_STEP)))
        while True:
            depth = np.ceil(k / split / _K_STEP) * _K_STEP
            load = tiles * split / sms
            # Libraries differ in how well they spread a last, partial wave over the idle SMs.
            waves = 1.0 if load <= 1 else load + (np.ceil(load) - load) * last_wave / (1 + last_wave)
            # With every SM busy, the power limit sets the pace.
            busy = max(waves * (depth * step + ends), load * depth * mma / sustained)
            promoted = waves * depth * height * width * promotion
            merged = split_launch + split * batch * m * n * 4 / dram_rate if split > 1 else 0.0
            if busy + promoted + merged < best:
                best = busy + promoted + merged
                inner = busy - waves * ends
                full = inner * load / waves
                useful = full * batch * m * n * k / (tiles * height * width * depth * split)
                chosen = (
                    useful,
                    full - useful,
                    inner - full,
                    waves * ends,
                    promoted,
                    merged,
                    height,
                    width,
                    split,
                    load,
                )
            if forced_split or load > 2 or depth <= 2 * _K_STEP or split == _MOST_SPLITS:
                break
            split *= 2

    a, b, out = batch * m * k * in_bytes, batch * k * n * in_bytes, batch * m * n * out_bytes
    unquantised = quantises * batch * m * k * 2
    # The timer repeats the call, on a few copies of b in turn. L2 helps if it holds them all.
    copies = min(_MOST_WEIGHT_COPIES, np.ceil(l2_bytes / b))
    cached = a + unquantised + copies * b + out <= 1.05 * l2_bytes
    rate = dram_rate + cached * sms * l2_rate
    ragged = (k * in_bytes) % 16 or (n * out_bytes) % 16
    moved = a * (transposed if transposed_a else 1.0) + b + out
    dram = moved / (rate * dram_share) * (unaligned if ragged else 1.0)
    longer = max(best, dram)
    whole = longer * (1 + (min(best, dram) / longer) ** sharpness) ** (1 / sharpness)
    quantise = quantises * (unquantised + a) / (rate * quantise_share)
    rated = least_dram * (a + b + out) / dram_rate - launch - quantise
    # The slower of the SMs and DRAM counts in full, and the other for what it fails to hide.
    shown = 1.0 if best >= dram else (whole - dram) / best
    whole = max(whole, rated)
    useful, padding, idle, ends, promoted, merged, height, width, split, load = chosen
    on_sms = (useful * shown, padding * shown, idle * shown, ends * shown, promoted * shown, merged * shown)
    return (launch, *on_sms, whole - best * shown, quantise, height, width, split, load)


@cached_on_disk
@numba.njit  # type: ignore[untyped-decorator]
def _totals(table: Array, parameters: Any) -> Array:
    totals = np.zeros(len(table))
    for row in range(len(table)):
        found = _search(table[row], parameters)
        for part in range(len(_PARTS)):
            totals[row] += found[part]
    return totals


def _numbers(parameters: Parameters) -> tuple[float, ...]:
    return tuple([parameters.get(name, 1.0) for name in _NAMES])


def _searched(shape: GemmShape, parameters: Parameters) -> tuple[float, ...]:
    """Compiling takes seconds, which one command or one whole model would never repay. Both give the same bits."""
    search = _search.py_func if next(_searches) < _INTERPRETED_SEARCHES else _search
    return tuple(search(tuple(shape), _numbers(parameters)))


def _price(shape: GemmShape, parameters: Parameters) -> Parts:
    return dict(zip(_PARTS, _searched(shape, parameters), strict=False))


def _schedule(shape: GemmShape, parameters: Parameters) -> dict[str, object]:
    height, width, split, load = _searched(shape, parameters)[len(_PARTS) :]
    return {"tile": f"{height:.0f}x{width:.0f}", "split_k": int(split), "waves": math.ceil(load)}


_START = {
    "launch": 5000.0,
    "sustained_share": 0.7,
    "feed_bytes_per_cycle": 50.0,
    "k_latency": 3.0,
    "tile_setup": 500.0,
    "store_bytes_per_cycle": 25.0,
    "last_wave_odds": 1.0,
    "split_launch": 5000.0,
    "dram_share": 0.85,
    "overlap": 4.0,
    "l2_bytes_per_sm": 1.0,
}
_QUANTISING = {"quantise_dram_share": 0.5}
_LAYOUTS = {"transposed_traffic": 1.2, "unaligned_traffic": 1.5}
_NAMES = (*_START, *_QUANTISING, *_LAYOUTS)


def _model(name: str, more: Parameters) -> CostModel:
    return CostModel(
        name,
        _price,
        {**_START, **more},
        noise=0.03,
        schedule=_schedule,
        price_many=lambda table, parameters: _totals(table, _numbers(parameters)),
    )


GEMM_16, GEMM_32 = _model("matmul_16bit", _LAYOUTS), _model("matmul_fp32", _LAYOUTS)
GEMM_8, GEMM_4 = _model("matmul_fp8", _QUANTISING), _model("matmul_fp4", _QUANTISING)
