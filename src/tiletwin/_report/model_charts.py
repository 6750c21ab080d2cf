"""The pictures of a model's errors. A token's text is a user's, and stays text."""

from collections.abc import Sequence
from html import escape

import numpy as np

from tiletwin._arrays import Array
from tiletwin._report.charts import COLOURS, MOST_CELLS, legend, shades
from tiletwin._tables import printable

MOST_TOKENS = 4096
_LABELS, _WIDTH, _ROW = 190, 730, 13
_LONGEST_LABEL = 30
_DARK = 4
"""From this shade on, text is white."""


def _sizes(errors: Sequence[float] | Sequence[Sequence[float]]) -> Array:
    return np.asarray(np.nan_to_num(np.maximum(np.array(errors, float), 0), nan=np.inf, posinf=np.inf))


def layer_map(lines: Sequence[tuple[str, Sequence[float]]], texts: Sequence[str]) -> str:
    """A row for each layer. Where tokens share a cell, it shows the largest of their errors."""
    errors = _sizes([values for _, values in lines])
    count = errors.shape[1]
    step = -(-count // MOST_CELLS)
    levels, bounds = shades(np.maximum.reduceat(errors, np.arange(0, count, step), 1), ratio=2)
    cell, height = min(_WIDTH / levels.shape[1], 40), len(lines) * _ROW
    paths = (
        f'<path fill="{colour}" d="{"".join(f"M{x} {y}h1v1h-1z" for y, x in np.argwhere(levels == level))}"/>'
        for level, colour in enumerate(COLOURS)
    )
    names = (name if len(name) <= _LONGEST_LABEL else f"…{name[1 - _LONGEST_LABEL :]}" for name, _ in lines)
    labels = [
        f'<text x="-6" y="{(row + 1) * _ROW - 3}" text-anchor="end">{escape(printable(name))}</text>'
        for row, name in enumerate(names)
    ]
    labels += (f'<text x="{x * cell / step:.1f}" y="-6">{x}</text>' for x in range(0, count, count // 12 + 1))
    tips = (  # they tell which token a column is
        f'<rect x="{x * cell:.1f}" width="{cell:.1f}" height="{height}" fill="transparent">'
        f"<title>{x * step}: {escape(repr(''.join(texts[x * step : (x + 1) * step])))}</title></rect>"
        for x in range(levels.shape[1] * bool(texts))
    )
    return (
        f'<svg role="img" aria-label="Error by layer and token" width="{_LABELS + _WIDTH + 20}" '
        f'viewBox="-{_LABELS} -22 {_LABELS + _WIDTH + 20} {height + 26}">'
        f'<g transform="scale({cell:.4f} {_ROW})" shape-rendering="crispEdges">{"".join(paths)}</g>'
        f'{"".join(labels)}{"".join(tips)}</svg>{legend(bounds)}<p class="note">Each cell is a layer\'s own relative '
        f"error on {'one token' if step == 1 else f'the worst of {step} tokens'}.</p>"
    )


def shaded_text(tokens: Sequence[tuple[str, float, bool]]) -> str:
    """Each token has its text, its KL divergence, and whether the top predictions after it agree."""
    shown = tokens[:MOST_TOKENS]
    levels, bounds = shades(_sizes([error for _, error, _ in shown]), ratio=2)
    spans = []
    for index, ((text, error, agrees), level) in enumerate(zip(shown, levels.tolist(), strict=True)):
        style = f"background:{COLOURS[level]}{';color:#fff' * (level >= _DARK)}" if level >= 0 else ""
        visible = escape(printable(text).replace("\n", "↵")) or "·"
        changed = "" if agrees else ' class="changed"'
        spans.append(f'<bdi{changed} style="{style}" title="{index}: KL {error:.3g}">{visible}</bdi>')
    cut = f" These are the first {len(shown):,} of {len(tokens):,} tokens." * (len(shown) < len(tokens))
    return (
        f'<p class="tokens">{"".join(spans)}</p>{legend(bounds)}<p class="note">The shade is the KL divergence of the '
        f"prediction at each token, in nats. An orange line marks another top token.{cut}</p>"
    )
