"""The IPU21 kernels that compute. A parameter is in cycles, unless its name says bundles."""

from collections.abc import Callable

from tiletwin._timing.ipu.tile import TURN, WORKERS, TileShape, waves, word_bytes
from tiletwin._timing.model import CostModel, Parameters, Parts, ceil_div

PANEL_COLUMNS = 16
PANEL_ROW_BYTES = 32
_CYCLES_PER_STREAMED_ROW = 4
_PACKED_ROWS = 16
_SOFTMAX_SEGMENTS = 3


def _packed_crossings(rows: int) -> int:
    """The most 16-row boundaries that fall inside one worker's rows."""
    share = waves(rows)
    return max(
        (min(first + share, rows) - 1) // _PACKED_ROWS - first // _PACKED_ROWS for first in range(0, rows, share)
    )


def gemm_bytes(s: TileShape) -> int:
    """Both operands and an FP16 result."""
    return s.k * (s.rows + s.cols) * s.item_bytes + 2 * s.rows * s.cols


def _gemm(s: TileShape, p: Parameters) -> Parts:
    depth = PANEL_ROW_BYTES // s.item_bytes
    groups = ceil_div(s.cols, PANEL_COLUMNS)
    panels = groups * ceil_div(s.k, depth)
    load = p["panel"] + p["fp8_panel"] * (s.item_bytes == 1) + p["standard_panel"] * ("standard" in s.variant)
    filled = s.k * s.cols / (depth * PANEL_COLUMNS)
    parts = {
        "set-up": p["call"] + groups * p["column_group"],
        "panel loads": panels * load,
        "streaming": filled * s.rows * _CYCLES_PER_STREAMED_ROW,
        "padding": (panels - filled) * s.rows * _CYCLES_PER_STREAMED_ROW,
    }
    if "packed" in s.variant:
        parts["packed output"] = panels * (p["packed_panel"] + _packed_crossings(s.rows) * p["packed_crossing"])
    return parts


def _blocks_and_tail(count: int, block: float, pair: float) -> tuple[float, float]:
    """Workers take 16-value blocks in turn, and the next in line takes the leftover pairs.

    Gives the cycles of the blocks, and those by which the tail outlasts them.
    """
    blocks, left = divmod(count, 16)
    longest = waves(blocks) * block
    return longest, max(0.0, blocks // WORKERS * block + ceil_div(left, 2) * pair - longest)


def _gelu(s: TileShape, p: Parameters) -> Parts:
    blocks, tail = _blocks_and_tail(s.rows * s.cols, TURN * p["block_bundles"], TURN * p["pair_bundles"])
    return {"set-up": p["call"], "waves": blocks, "tail": tail}


def in_quads(s: TileShape) -> bool:
    return word_bytes(2 * s.cols, s.alignment) == 8


def _bias_gelu(s: TileShape, p: Parameters) -> Parts:
    if in_quads(s):
        body, tail = waves(s.cols, 4) * TURN * p["quad_bundles"], 0.0
    else:
        body, tail = _blocks_and_tail(s.cols, TURN * p["block_bundles"], TURN * p["pair_bundles"])
    return {"set-up": p["call"] + s.rows * p["row"], "waves": s.rows * body, "tail": s.rows * tail}


def _gelu_to_fp8(s: TileShape, p: Parameters) -> Parts:
    return {
        "set-up": p["call"] + s.rows * p["row"],
        "waves": s.rows * waves(s.cols, 32) * TURN * p["panel_bundles"],
        "padding": s.rows * waves(max(0, s.padded_cols - s.cols), 8) * TURN * p["store_bundles"],
    }


def _reduce(s: TileShape, p: Parameters) -> Parts:
    step = p["step_bundles"] + (s.parts - 1) * p["partial_bundles"]
    return {"set-up": p["call"] + s.rows * p["launch"], "waves": s.rows * waves(s.cols, 8) * TURN * step}


def add_path(s: TileShape) -> tuple[str, int]:
    """The loop, and the values that a step of it takes."""
    run = s.cols if "repeated" in s.variant else s.rows * s.cols
    values = word_bytes(2 * run, s.alignment) // 2
    return {4: "quad", 2: "pair", 1: "halfword"}[values], values


def _add(s: TileShape, p: Parameters) -> Parts:
    path, values = add_path(s)
    step = TURN * p[f"{path}_bundles"]
    if "repeated" in s.variant:
        return {"set-up": p["call"] + s.rows * p["row"], "waves": s.rows * waves(s.cols, values) * step}
    return {"set-up": p["call"], "waves": waves(s.rows * s.cols, values) * step}


def _layernorm(s: TileShape, p: Parameters) -> Parts:
    """Whichever passes the kernel has parameters for."""
    merging = (s.parts - 1) * TURN * p.get("merge_bundles", 0)
    parts = {"set-up": p["call"] + s.rows * (p["row"] + merging)}
    for name, grain in (("sum", 8), ("variance", 4), ("apply", 4), ("residual", 4), ("cast", 8)):
        if bundles := p.get(f"{name}_bundles"):
            parts[name] = s.rows * waves(s.cols, grain) * TURN * bundles
    return parts


def _softmax(s: TileShape, p: Parameters) -> Parts:
    segments = _SOFTMAX_SEGMENTS if "split" in s.variant else 1
    block = TURN * p["block_bundles"]
    longest = ceil_div(ceil_div(s.cols, 16), segments)
    whole, masked = divmod(s.cols, 16)
    blocks = min(longest, whole) * block
    last_segment = whole % longest * block + masked * TURN * p["masked_key_bundles"] if masked else 0
    turns = waves(s.rows * segments)
    return {
        "set-up": p["call"] + segments * p["launch"] + turns * p["row"],
        "waves": turns * blocks,
        "tail": turns * max(0.0, last_segment - blocks),
        "padding": turns * (max(0, s.padded_cols - s.cols) // 16) * TURN * p["zero_block_bundles"],
    }


def model(
    name: str, price: Callable[[TileShape, Parameters], Parts], counted: Parameters, **guessed: float
) -> CostModel:
    """`counted` holds the published counts. The rest start from a round figure, and are left to the fit."""
    return CostModel(
        name, price, {key: float(value) for key, value in (guessed | dict(counted)).items()}, tuple(counted)
    )


GEMM = model(
    "gemm",
    _gemm,
    {"standard_panel": 32},
    **{"call": 300, "column_group": 30, "panel": 150, "fp8_panel": 10, "packed_panel": 200, "packed_crossing": 200},
)
GELU = model("gelu", _gelu, {"block_bundles": 80, "pair_bundles": 20}, call=300)
BIAS_GELU = model("bias_gelu", _bias_gelu, {"quad_bundles": 15}, call=200, row=200, block_bundles=90, pair_bundles=24)
# A panel is two GeLU blocks and a cast. A bias adds a load and an add for every four values.
GELU_TO_FP8 = model("gelu_to_fp8", _gelu_to_fp8, {"panel_bundles": 168}, call=200, row=300, store_bundles=1)
BIAS_GELU_TO_FP8 = model("bias_gelu_to_fp8", _gelu_to_fp8, {"panel_bundles": 184}, call=200, row=300, store_bundles=1)
REDUCE = model("reduce_add", _reduce, {"partial_bundles": 2}, call=150, launch=150, step_bundles=10)
ADD = model("add", _add, {"quad_bundles": 3, "pair_bundles": 4, "halfword_bundles": 10}, call=400, row=100)
SOFTMAX = model(
    "softmax",
    _softmax,
    {"block_bundles": 42},
    call=150,
    launch=100,
    row=200,
    masked_key_bundles=20,
    zero_block_bundles=4,
)

_MOMENTS, _APPLY = {"sum_bundles": 2, "variance_bundles": 5}, {"apply_bundles": 12}
LAYERNORM = model("layernorm", _layernorm, _MOMENTS | _APPLY, call=150, row=1400)
ADD_LAYERNORM = model("add_layernorm", _layernorm, _MOMENTS | _APPLY, call=150, row=1400, residual_bundles=5)
LAYERNORM_TO_FP8 = model("layernorm_to_fp8", _layernorm, _MOMENTS | _APPLY, call=150, row=1400, cast_bundles=4)
MOMENTS = model("moments", _layernorm, _MOMENTS, call=150, row=1000)
ADD_MOMENTS = model("add_moments", _layernorm, _MOMENTS, call=150, row=1000, residual_bundles=3)
APPLY = model("apply", _layernorm, _APPLY, call=500, row=500, merge_bundles=10)
