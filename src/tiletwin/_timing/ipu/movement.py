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
    """Each worker takes a row at a time, copies its words, and steps to the next panel after every 32 bytes."""
    size = s.cols * s.item_bytes
    used = ceil_div(size, PANEL_ROW_BYTES)
    panels = ceil_div(max(s.cols, s.padded_cols) * s.item_bytes, PANEL_ROW_BYTES)
    # Weights are packed two rows at a time, and transposed unless they are zeros.
    together = 2 if "coefficient" in s.variant else 1
    rows, all_rows = (waves(count, together) * together for count in (s.rows, max(s.rows, s.padded_rows)))
    # FP8's loop is not in the published source. It is taken to move 32 bits a word, and its step is fitted.
    word = min(word_bytes(size, s.alignment), 4 * s.item_bytes)
    steps = (used - 1) * p["fp8_step_bundles"] if s.item_bytes == 1 else used * p["step_bundles"]
    loaded = size // word * p["word_bundles"] + steps + used * p["transpose_bundles"] * (together - 1)
    zeros = all_rows * panels - rows * size / PANEL_ROW_BYTES
    return {
        "set-up": s.matrices * (p["call"] + all_rows * TURN * p["row_bundles"]),
        "waves": s.matrices * rows * TURN * loaded,
        "padding": s.matrices * zeros * TURN * p["zero_bundles"],
    }


def guards(s: TileShape) -> int:
    """The tests that every step of unpack makes: one for each extent that is padded, and for each that is odd."""
    return (s.padded_rows > s.rows) + (s.padded_cols > s.cols) + s.rows % 2 + s.cols % 2


def _unpack(s: TileShape, p: Parameters) -> Parts:
    pairs = s.matrices * waves(max(s.rows, s.padded_rows), 2)
    turns = pairs * ceil_div(max(s.cols, s.padded_cols), 2) * TURN
    return {
        "set-up": p["call"] + pairs * TURN * p["row_bundles"],
        "waves": turns * p["step_bundles"],
        "guards": turns * p["guard_bundles"] * guards(s),
    }


FILL = model("fill", _fill, {"call": 234, "store_bundles": 1})
COPY = model("copy", _copy, {"word_bundles": 2, "row_bundles": 6, "element_32": 23, "element_16": 129}, call=234)
CAST = model(
    "cast",
    _cast,
    {"linear_bundles": 2, "shared_bundles": 4, "panel_bundles": 8, "slow_panel_bundles": 12},
    **{"call": 100, "launch": 500, "panel_call": 500, "panel": 400},
)
# These counts are those of ipu-stack's rearrange_amp_left_f16.S and unpack_transposed_amp_f16.S. The audit's FP16
# timing shows that a word has since become a stepping load and store of 64 bits.
PACK = model(
    "pack",
    _pack,
    {"row_bundles": 15, "word_bundles": 2, "step_bundles": 3},
    **{"call": 300, "fp8_step_bundles": 72, "transpose_bundles": 8, "zero_bundles": 6},
)
UNPACK = model("unpack", _unpack, {"step_bundles": 15, "guard_bundles": 3, "row_bundles": 17}, call=300)
