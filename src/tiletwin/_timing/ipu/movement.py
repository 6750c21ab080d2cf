"""The IPU21 kernels that move or convert data. A parameter is in cycles, unless its name says bundles."""

from tiletwin._timing.ipu.arithmetic import PANEL_ROW_BYTES, model
from tiletwin._timing.ipu.tile import TURN, TileShape, waves, word_bytes
from tiletwin._timing.model import Parameters, Parts, ceil_div

_ROWS_TO_PIPELINE = 16


def _fill(s: TileShape, p: Parameters) -> Parts:
    return {"set-up": p["call"], "waves": waves(s.rows * s.cols * s.item_bytes, 8) * TURN * p["store_bundles"]}


def copy_word(s: TileShape) -> int:
    run = s.cols if "strided" in s.variant else s.rows * s.cols
    return word_bytes(run * s.item_bytes, s.alignment)


def _copy(s: TileShape, p: Parameters) -> Parts:
    word = copy_word(s)
    if "strided" in s.variant:
        row = p["row_bundles"] + s.cols * s.item_bytes // word * p["word_bundles"]
        return {"set-up": p["call"], "waves": waves(s.rows) * TURN * row}
    words = s.rows * s.cols * s.item_bytes // word
    if word == 8:
        return {"set-up": p["call"], "waves": waves(words) * TURN * p["word_bundles"]}
    return {"set-up": p["call"], "supervisor loop": words * p["element_32" if word == 4 else "element_16"]}


def _cast(s: TileShape, p: Parameters) -> Parts:
    shared, launches = "shared" in s.variant, s.chunks * p["launch"]
    if "amp_left" not in s.variant:
        step = p["shared_bundles" if shared else "linear_bundles"]
        return {"set-up": p["call"] + launches, "waves": waves(s.rows * s.cols, 8) * TURN * step}
    panels, rows = ceil_div(s.cols, PANEL_ROW_BYTES), waves(s.rows)
    step = p["slow_panel_bundles" if shared or rows < _ROWS_TO_PIPELINE else "panel_bundles"]
    return {"set-up": p["panel_call"] + launches + panels * p["panel"], "waves": panels * rows * TURN * step}


def _pack(s: TileShape, p: Parameters) -> Parts:
    size = s.cols * s.item_bytes
    full, tail = divmod(size, PANEL_ROW_BYTES)
    panels = ceil_div(max(s.cols, s.padded_cols) * s.item_bytes, PANEL_ROW_BYTES)
    # Weights are packed two rows at a time, and transposed unless they are zeros.
    together = 2 if "coefficient" in s.variant else 1
    transposing = p["transpose_bundles"] * (together - 1)
    rows, all_rows = (waves(count, together) * together for count in (s.rows, max(s.rows, s.padded_rows)))
    # The two timings differ threefold a panel. In the quick one a row is a single panel, so nothing is gathered.
    addressing = p["single_panel_bundles" if size == PANEL_ROW_BYTES else "panel_bundles"]
    word = word_bytes(size, s.alignment)
    loaded = addressing + PANEL_ROW_BYTES // word * p["load_bundles"] + transposing
    masked = addressing + tail // word * p["load_bundles"] + transposing + p["tail_bundles"]
    zeros = all_rows * panels - rows * (full + bool(tail))
    return {
        "set-up": s.matrices * p["call"],
        "waves": s.matrices * rows * full * TURN * loaded,
        "tail": s.matrices * rows * bool(tail) * TURN * masked,
        "padding": s.matrices * zeros * TURN * p["zero_bundles"],
    }


def is_guarded(s: TileShape) -> bool:
    return s.padded_rows > s.rows or s.padded_cols > s.cols or bool(s.rows % 2 or s.cols % 2)


def _unpack(s: TileShape, p: Parameters) -> Parts:
    pairs = s.matrices * waves(max(s.rows, s.padded_rows), 2)
    turns = pairs * ceil_div(max(s.cols, s.padded_cols), 2) * TURN
    return {
        "set-up": p["call"],
        "waves": turns * p["step_bundles"],
        "guards": turns * p["guard_bundles"] * is_guarded(s),
    }


FILL = model("fill", _fill, {"call": 234, "store_bundles": 1})
COPY = model("copy", _copy, {"word_bundles": 2, "row_bundles": 6, "element_32": 23, "element_16": 129}, call=234)
CAST = model(
    "cast",
    _cast,
    {"linear_bundles": 2, "shared_bundles": 4, "panel_bundles": 8, "slow_panel_bundles": 12},
    **{"call": 100, "launch": 500, "panel_call": 500, "panel": 400},
)
PACK = model(
    "pack",
    _pack,
    {},
    **{"call": 300, "single_panel_bundles": 40, "panel_bundles": 40, "load_bundles": 2},
    **{"transpose_bundles": 8, "tail_bundles": 16, "zero_bundles": 6},
)
UNPACK = model("unpack", _unpack, {"step_bundles": 15}, call=300, guard_bundles=13)
