"""Draws a model's layers, in the order in which they ran."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tiletwin._parallel import ceil_div
from tiletwin._plots import plotting
from tiletwin._tables import printable
from tiletwin.sparse_core._simulate import Report

_MOST_NAMED, _LONGEST_NAME = 64, 48
_GAIN, _LOSS, _NEUTRAL = "#2166ac", "#b2182b", "#c8c8c8"


def draw_layers(path: Path, names: Sequence[str], layers: Sequence[Report], title: str) -> None:
    """Three panels with a row for each layer: what it was given, the time that it takes, and its gain."""
    rows, every = np.arange(len(layers)), ceil_div(len(layers), _MOST_NAMED)
    speedups = np.array([layer.speedup_dense for layer in layers])
    with plotting(path, (12, 2.2 + 0.2 * min(len(layers), _MOST_NAMED))) as figure:
        given, time, gain = figure.subplots(1, 3, sharey=True, width_ratios=(2, 3, 3))
        size = 5 if every == 1 else 2.5
        given.plot([100 * x.a_density for x in layers], rows, "o", ms=size, color="#e08214", label="A", clip_on=False)
        given.plot([100 * x.b_density for x in layers], rows, "x", ms=size, color="black", label="B", clip_on=False)
        given.set(xlabel="Non-zeros, %", xlim=(0, 100), ylim=(len(layers) - 0.5, -0.5))
        labels = [name if len(name) <= _LONGEST_NAME else f"...{name[-_LONGEST_NAME:]}" for name in names[::every]]
        given.set_yticks(rows[::every], map(printable, labels), fontsize=8)

        time.barh(rows, [x.dense_cycles / 1000 for x in layers], 0.85, color=_NEUTRAL, label="dense core")
        time.barh(rows, [x.cycles / 1000 for x in layers], 0.45, color="#333333", label="sparse core")
        time.set(xlabel="Thousands of cycles")

        gain.barh(rows, speedups - 1, 0.7, 1, color=np.where(speedups >= 1, _GAIN, _LOSS))
        gain.plot(
            [x.dense_cycles / x.two_four_cycles for x in layers],
            rows,
            "|",
            color="black",
            ms=2 * size,
            label="2:4 core",
        )
        gain.axvline(1, color="black", linewidth=0.8)
        gain.set(xlabel="Speedup over the dense core", xlim=(0, None))
        if every == 1:
            beside = gain.secondary_yaxis("right")
            beside.set_yticks(rows, [f"{speedup:.2f}" for speedup in speedups], fontsize=8)
        for axes in (given, time, gain):
            axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
            axes.grid(axis="x", color="#eeeeee")
            axes.set_axisbelow(True)
        figure.suptitle(title)
