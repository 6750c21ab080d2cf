"""Which kernel llama.cpp gives a product, and how that kernel shares out K. Only shapes and the card decide."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

from tiletwin._parallel import ceil_div
from tiletwin.ggml._cuda.floats import MOST_WARPS
from tiletwin.ggml._cuda.quantised import block_length
from tiletwin.ggml._cuda.steps import WARP
from tiletwin.ggml._tensors import FLOATS

Fusion = Literal["gate", "gate and bias", "bias"]
Chains = tuple[tuple[int, ...], ...]
"""The blocks that each accumulator takes, in the order in which the accumulators are added."""

TILE_ROWS = 128
_UNIT = 256
"""The length along K that MMQ loads at a time."""
_MOST_VECTORS, _MOST_FEW, _FEW_WARPS = 8, 24, 4
_MOST_FOR_MMVQ = {(8, 9): {"Q3_K": 6}, (12, 0): {"Q3_K": 5, "Q4_K": 5, "Q5_K": 6, "Q6_K": 7}}
_MOST_FOR_AMPERE_EXPERTS = {"Q3_K": 5, "MXFP4": 7}
_LEAST_FOR_FEW = {"Q3_K": 3, "Q5_K": 3, "Q4_K": 4, "IQ4_NL": 4, "Q6_K": 4, "Q8_0": 5}
_FUSED_IN_MMQ = ("Q4_K", "Q5_K", "Q6_K", "Q8_0")
_WIDTHS, _WIDTHS_IF_RAGGED = (8, 16, 24, 32, 40, 48, 64, 80, 96, 112, 128), (8, 16, 32, 64, 128)


class ProductCall(NamedTuple):
    kind: str
    """The weights' type."""
    rows: int
    """Of one matrix of weights."""
    depth: int
    tokens: int
    capability: tuple[int, int]
    sms: int
    matrices: int = 1
    channels: int = 1
    """Sets of tokens, such as attention's heads."""
    used: int = 0
    """The experts that a token chooses, or 0 for a plain product."""
    precision: str | None = None
    """The least that the graph asks for."""
    fusion: Fusion | None = None
    """What follows that the kernel could do too."""
    is_aligned: bool = True
    """Whether the weights can be loaded in pairs."""


class KernelLaunch(NamedTuple):
    kernel: Literal["mmvq", "mmq_few", "mmq", "mmvf", "mmf", "cublas", "by expert"]
    warps: int = 1
    in_halves: bool = False
    """MMVF's accumulators."""
    stage: int = 1
    """The units that a warp of the few-row MMQ takes at a time."""
    is_whole: bool = False
    """Whether MMQ does without stream-K."""


def _warps_for(length: int) -> int:
    """The fewest that give the fewest turns of the loop."""
    return min(range(1, MOST_WARPS + 1), key=lambda warps: ceil_div(length, 2 * WARP * warps))


def _fits_mmf(call: ProductCall) -> bool:
    most = 16 if not call.used else 512 if call.rows <= 1024 else 128
    step = WARP if call.kind == "F32" else 2 * WARP
    return call.is_aligned and call.depth % step == call.rows % 32 == 0 and call.tokens <= most


def _prefers_mmvf(call: ProductCall) -> bool:
    if call.depth % 2 or not call.is_aligned:
        return False
    if call.kind == "F32":
        return call.tokens <= 3
    if call.rows > 512 and call.matrices > 1:
        return False
    if not _fits_mmf(call._replace(used=0)):
        return call.tokens <= _MOST_VECTORS
    most, longest = (_MOST_VECTORS, 6144) if call.capability >= (12, 0) else (5, 4096)
    is_thin = call.tokens <= most and call.rows * call.tokens * 256 <= call.sms * min(call.depth, longest)
    return call.tokens == 1 or (call.kind == "BF16" and call.depth >= 1024 and is_thin)


def _float_launch(call: ProductCall) -> KernelLaunch:
    fusion = call.fusion if call.tokens == 1 else None
    if (fusion or not call.used) and _prefers_mmvf(call):
        # A fused kernel reads the precision from its last node: none after a bias, and fp32 with a gate.
        in_halves = call.kind == "F16" and (fusion == "bias" or not (fusion or call.precision))
        return KernelLaunch("mmvf", _warps_for(call.depth), in_halves)
    is_one_row = call.rows == call.matrices == call.channels == 1 and call.tokens > _MOST_VECTORS
    if is_one_row and call.kind == "F32" and not call.used and call.depth % 2 == 0:
        return KernelLaunch("mmvf", _warps_for(call.depth))
    if _fits_mmf(call):
        return KernelLaunch("mmf", _warps_for(call.depth if call.kind == "F32" else call.depth // 2))
    return KernelLaunch("by expert" if call.used else "cublas")


def _fills(tiles: int, sms: int) -> bool:
    return 100 * tiles // (sms * ceil_div(tiles, sms)) >= 90


def _tile_width(tokens: int, rows: int) -> int:
    return min(_WIDTHS_IF_RAGGED if rows % TILE_ROWS else _WIDTHS, key=lambda width: ceil_div(tokens, width))


def _few(call: ProductCall, most_for_mmvq: int) -> KernelLaunch | None:
    if call.kind not in _LEAST_FOR_FEW or (not call.used and call.depth < 8 * _UNIT):
        return None
    if not (most_for_mmvq + 1 if call.used else _LEAST_FOR_FEW[call.kind]) <= call.tokens <= _MOST_FEW:
        return None
    groups = 1 if call.used else ceil_div(call.tokens, 8)
    is_tall = groups == 2 and call.kind != "Q8_0" and call.rows >= 32 * call.sms
    stage = 1 if call.kind == "Q6_K" or groups > 2 or is_tall else 2
    warps = _FEW_WARPS if call.depth >= 8 * _UNIT else 1
    return None if call.depth % (stage * _UNIT) else KernelLaunch("mmq_few", warps, stage=stage)


def _quantised_launch(call: ProductCall) -> KernelLaunch:
    limits = _MOST_FOR_MMVQ.get(call.capability, {})
    if call.used:
        limits = _MOST_FOR_AMPERE_EXPERTS if call.capability < (8, 9) else {}
    most = limits.get(call.kind, _MOST_VECTORS)
    few = _few(call, most)
    if call.tokens <= most and not few:
        return KernelLaunch("mmvq", 1 if call.used and call.tokens > 1 else 4 if call.tokens <= 4 else 2)
    if call.fusion == "gate" and call.kind in _FUSED_IN_MMQ and call.rows % TILE_ROWS == 0 and (call.used or not few):
        tiles = ceil_div(call.tokens, _tile_width(call.tokens, call.rows)) * (2 * call.rows // TILE_ROWS)
        if _fills(tiles * (call.matrices if call.used else call.channels), call.sms):
            return KernelLaunch("mmq", is_whole=True)
    return few or KernelLaunch("mmq")


def launch_for(call: ProductCall) -> KernelLaunch:
    return (_float_launch if call.kind in FLOATS else _quantised_launch)(call)


def plain_chains(call: ProductCall, launch: KernelLaunch) -> Chains:
    """Where every output has the same ones."""
    length = block_length(call.kind)
    blocks, run = range(call.depth // length), launch.stage * _UNIT // length
    return tuple(tuple(x for x in blocks if x // run % launch.warps == warp) for warp in range(launch.warps))


class StreamK:
    """MMQ lays all its tiles' K end to end, and gives each SM an equal stretch. So the order differs by tile."""

    def __init__(self, call: ProductCall) -> None:
        self._call, self._pairs = call, call.tokens * call.used
        self._width = _tile_width(ceil_div(self._pairs, call.matrices) if call.used else call.tokens, call.rows)
        if call.used:
            self._across = ceil_div(self._pairs, self._width) + call.matrices
        else:
            self._across = ceil_div(call.tokens, self._width) * call.channels
        self._blocks, unit = (x // block_length(call.kind) for x in (call.depth, _UNIT))
        tiles = self._across * ceil_div(call.rows, TILE_ROWS)
        workers = tiles if _fills(tiles, call.sms) else min(call.sms, tiles * ceil_div(call.depth, _UNIT))
        self._cuts: dict[int, set[int]] = {}
        for worker in range(workers):
            tile, block = divmod(worker * tiles * self._blocks // workers, self._blocks)
            self._cuts.setdefault(tile, set()).add(block - block % unit)

    def columns(self, matrix: int, start: int, count: int) -> Iterator[tuple[slice, int]]:
        """The tiles of a matrix's tokens, and each one's place. `start` counts the tokens of the matrices before."""
        width, tokens = self._width, self._call.tokens
        if not self._call.used:
            for channel in range(0, count, tokens):
                for place, first in enumerate(
                    range(0, tokens, width), (start + channel) // tokens * ceil_div(tokens, width)
                ):
                    yield slice(channel + first, channel + min(first + width, tokens)), place
            return
        for first in range(0, count, width):  # a tile that holds no multiple of the width goes to the end
            stop, seam = min(first + width, count), ceil_div(start + first, width)
            yield slice(first, stop), seam if start + stop > seam * width else ceil_div(self._pairs, width) + matrix

    def chains(self, place: int, row_tile: int) -> Chains:
        """The earlier stretches are summed from last to first, and then added to the one that ends the tile."""
        cuts = sorted(self._cuts.get(row_tile * self._across + place, set()) | {0, self._blocks})
        *earlier, last = (tuple(range(*pair)) for pair in pairwise(cuts))
        return *earlier[::-1], last
