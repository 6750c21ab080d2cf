"""One report. Everything that it is given is escaped, so names from users' files stay text."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._devices.settings import word
from tiletwin._files.atomic import replacing
from tiletwin._formats.catalogue import find_format
from tiletwin._report import charts, model_charts
from tiletwin._scoring.score import Score
from tiletwin._scoring.wording import score_rows

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 940px; margin: 28px auto;
       padding: 0 18px; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 0 0 10px } h2 { font-size: 17px; margin: 26px 0 8px }
.verdict { display: inline-block; padding: 3px 12px; border-radius: 5px; font-weight: 600; color: #fff;
           background: #1d7044 }
.verdict.bad { background: #b3261e } .verdict.doubtful { background: #8a5a00 }
.tokens { white-space: pre-wrap; line-height: 1.9 } .tokens bdi { padding: 2px 0; margin-right: 1px }
.tokens .changed { border-bottom: 3px solid #e8710a }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: 2px 16px 2px 0 }
th { font-weight: 500; color: #55606e; white-space: nowrap }
.bars { width: 100% } .bars th { width: 1% } .bars td:nth-child(2) { width: 32% }
.bars div { height: 14px; margin-top: 4px; background: #3173b8 }
svg { max-width: 100% } svg text { font-size: 11px; fill: #55606e }
.grid { fill: none; stroke: #1c2430; stroke-opacity: .45 }
.legend, .note { font-size: 13px; color: #55606e; margin: 4px 0 }
.legend span { display: inline-block; margin-right: 12px }
.legend i { display: inline-block; width: 11px; height: 11px; margin-right: 4px; border: 1px solid #aab2bd }
"""


class Page:
    def __init__(self, title: str, summary: str) -> None:
        self._title = title
        self._parts = [f"<p>{escape(summary)}</p>"]

    def verdict(self, text: str, *, is_bad: bool, is_doubtful: bool = False) -> None:
        kind = " bad" if is_bad else " doubtful" if is_doubtful else ""
        self._parts.insert(0, f'<div class="verdict{kind}">{escape(text)}</div>')

    def _section(self, heading: str, html: str) -> None:
        self._parts.append(f"<h2>{escape(heading)}</h2>{html}")

    def fields(self, heading: str, rows: Iterable[tuple[str, object]]) -> None:
        lines = (f"<tr><th>{escape(name)}</th><td>{escape(str(value))}</td></tr>" for name, value in rows)
        self._section(heading, f"<table>{''.join(lines)}</table>")

    def bars(self, heading: str, rows: Sequence[tuple[str, float, str]], note: str = "") -> None:
        self._section(heading, charts.bars(rows) + f'<p class="note">{escape(note)}</p>' * bool(note))

    def layer_map(self, heading: str, lines: Sequence[tuple[str, Sequence[float]]], texts: Sequence[str]) -> None:
        if lines:
            self._section(heading, model_charts.layer_map(lines, texts))

    def tokens(self, heading: str, tokens: Sequence[tuple[str, float, bool]]) -> None:
        self._section(heading, model_charts.shaded_text(tokens))

    def errors(self, score: Score, expected: Array, actual: Array) -> None:
        if score.elements:
            self._section("Where the errors are", charts.heat_map(expected, actual))
        self.fields("Scores", score_rows(score))
        if score.elements:
            histogram = charts.ulp_histogram(expected, actual, find_format(score.ulp_format))
            self._section(f"Errors in last places of {score.ulp_format}", histogram)

    def device(self, device: Device) -> None:
        settings = [(key, word(value) if isinstance(value, bool) else value) for key, value in device.settings.items()]
        self.fields("Resolved settings", [("device", device.name), *settings, ("evidence", device.evidence)])

    def save(self, path: Path) -> None:
        title = escape(self._title)
        html = (
            '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
            f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>\n" + "\n".join(self._parts) + "</html>\n"
        )
        with replacing(path) as stream:
            stream.write(html.encode(errors="replace"))
