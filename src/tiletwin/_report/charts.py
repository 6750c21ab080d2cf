"""The report's pictures, as inline SVG."""

from collections.abc import Sequence
from html import escape

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.catalogue import Format
from tiletwin._formats.tile_formats import TILE
from tiletwin._scoring.compare import differing, ulp_errors

MOST_CELLS = 256
_SHADES = ("#e3edf8", "#bcd5ee", "#8db8e0", "#5b96cf", "#3173b8", "#18529a", "#0a2f6b")
_NON_FINITE = "#d6246e"
COLOURS = (*_SHADES, _NON_FINITE)
_WIDTH, _HEIGHT = 860, 420


def shades(errors: Array, ratio: float = 4) -> tuple[Array, Array]:
    """Each error's place in `COLOURS`, or -1 for none, and the largest error of each shade."""
    peak = float(errors[np.isfinite(errors)].max(initial=0))
    bounds = peak / float(ratio) ** np.arange(len(_SHADES))[::-1]
    return np.where(errors == 0, -1, np.searchsorted(bounds, errors)), bounds


def legend(bounds: Array) -> str:
    keys = [(colour, f"≤ {bound:.2g}") for colour, bound in zip(_SHADES, bounds, strict=True) if bound]
    swatches = (
        f'<span><i style="background:{colour}"></i>{label}</span>'
        for colour, label in [("#fff", "0"), *keys, (_NON_FINITE, "non-finite")]
    )
    return f'<p class="legend">{"".join(swatches)}</p>'


def _errors(expected: Array, actual: Array) -> Array:
    """As a matrix, with a batch's matrices one below another. A non-finite disagreement is infinite."""
    with np.errstate(all="ignore"):
        gaps = np.abs(actual.astype(np.float64) - expected.astype(np.float64))
        gaps = np.where(differing(expected, actual), np.where(np.isfinite(gaps), gaps, np.inf), 0)
    return gaps.reshape(-1, gaps.shape[-1] if gaps.ndim else 1)


def _cell_size(length: int) -> int:
    """A power of two, so that cells line up with tiles."""
    return 1 << ((length - 1) // MOST_CELLS).bit_length()


def _grid_lines(length: int, pixels: float) -> range:
    step = TILE
    while step * pixels / length < 12:
        step *= 2
    return range(0, length, step)


def heat_map(expected: Array, actual: Array) -> str:
    """Each cell shows the largest error in it, so that one wrong element cannot hide."""
    cells = errors = _errors(expected, actual)
    (rows, columns), sizes = errors.shape, [_cell_size(length) for length in errors.shape]
    for axis, size in enumerate(sizes):
        cells = np.maximum.reduceat(cells, np.arange(0, errors.shape[axis], size), axis)
    levels, bounds = shades(cells)
    zoom = min(_WIDTH / columns, _HEIGHT / rows, 24)
    width, height = max(columns * zoom, 160), max(rows * zoom, 24)

    paths = []
    for level, colour in enumerate(COLOURS):
        outline = "".join(f"M{column} {row}h1v1h-1z" for row, column in np.argwhere(levels == level))
        paths.append(f'<path fill="{colour}" d="{outline}"/>')
    across, down = _grid_lines(columns, width), _grid_lines(rows, height)
    grid = "".join(f"M{x * width / columns:.1f} 0v{height:.1f}" for x in across)
    grid += "".join(f"M0 {y * height / rows:.1f}h{width:.1f}" for y in down)
    labels = [f'<text x="{x * width / columns:.1f}" y="-6">{x}</text>' for x in across[:: len(across) // 12 + 1]]
    labels += (
        f'<text x="-6" y="{y * height / rows + 10:.1f}" text-anchor="end">{y}</text>'
        for y in down[:: len(down) // 12 + 1]
    )
    return (
        f'<svg role="img" aria-label="Error heat map" '
        f'viewBox="-52 -22 {width + 62:.0f} {height + 26:.0f}" width="{width + 62:.0f}">'
        f'<svg width="{width:.1f}" height="{height:.1f}" viewBox="0 0 {columns / sizes[1]} {rows / sizes[0]}" '
        f'preserveAspectRatio="none" shape-rendering="crispEdges">{"".join(paths)}</svg>'
        f'<path class="grid" d="{grid}M{width:.1f} 0v{height:.1f}H0"/>{"".join(labels)}</svg>'
        f'{legend(bounds)}<p class="note">Each cell is the largest absolute error in '
        f"{sizes[0]} x {sizes[1]} elements. Lines are {down.step} rows and {across.step} columns apart; "
        f"a tile is {TILE} x {TILE}.</p>"
    )


def bars(rows: Sequence[tuple[str, float, str]]) -> str:
    """Each row has a label, a length and the text that follows its bar."""
    longest = max((length for _, length, _ in rows if np.isfinite(length)), default=0) or 1
    lines = (
        f"<tr><th>{escape(label)}</th>"
        f'<td><div style="width:{min(1, length / longest):.1%}"></div></td><td>{escape(text)}</td></tr>'
        for label, length, text in rows
    )
    return f'<table class="bars">{"".join(lines)}</table>'


def ulp_histogram(expected: Array, actual: Array, fmt: Format) -> str:
    errors = _errors(expected, actual).reshape(-1)
    finite = np.isfinite(errors)
    reference = np.nan_to_num(expected.astype(np.float64).reshape(-1)[finite])
    ulps = ulp_errors(errors[finite], reference, fmt)
    base = 2 if ulps.max(initial=0) <= 2**10 else 8
    bounds = [0, 0.5, *(base**power for power in range(11))]
    counts = np.bincount(np.searchsorted(bounds, ulps), minlength=1)
    labels = ["0", *(f"≤ {bound:,}" for bound in bounds[1:]), "more"]
    rows = [
        *zip(labels, counts.tolist(), strict=False),
        *([] if finite.all() else [("non-finite", int((~finite).sum()))]),
    ]
    return bars([(label, count, f"{count:,}") for label, count in rows])
