"""The 17 probes, against the expectations of Fasi, Higham, Mikaitis and Pranesh's programs."""

from functools import cache

import numpy as np
import pytest
from probing.boxes import Box

import tiletwin as tw
from tiletwin._families.matrix.device import mode_of
from tiletwin._probing.dots import BlackBox, Formats
from tiletwin._probing.suite import run_probes
from tiletwin._probing.targets.devices import gpu_device

u = 2.0**-24
x, x_bf16 = 1 - 2.0**-11, 1 - 2.0**-8
CARRIES = [4 + 8 * u] * 4 + [8, 5, -5]
# Each list is the published results. A probe may add sums of its own after them.
V100 = {
    **{"A1": [2.0**-22], "A2": [2.0**-22], "A3": [2.0**-149], "A4": [2.0**-15] * 2, "A5": [2.0**-15] * 2},
    **{"B1": [4 * x * x], "B2": [x], "B3": [1], "B4": [1] * 4},
    **{"C1": [2], "C2": [-2], "C3": [u]},
    **{"D1": [2 * u], "D2": [1 + 2 * u], "D3": [2 * u], "D4": CARRIES, "D5": [1 + 2 * u, 1]},
}
T4 = V100 | {"D1": [u], "D3": [0]}
WITHOUT_FP16 = {"A1": [], "A4": [], "B2": [], "C3": []}
TF32 = T4 | WITHOUT_FP16 | {"A2": [2.0**-126], "A5": [2.0**-127] * 2}
FP64 = WITHOUT_FP16 | {
    **{"A2": [2.0**-1022], "A5": [2.0**-1023] * 2, "B1": [], "B3": [1]},
    **{"C1": [2 + 2.0**-51, 2], "C2": [-2 - 2.0**-51, -2], "C3": [2, 2 + 2.0**-50]},
    **{"D1": [2.0**-53], "D2": [1], "D3": [0], "D4": [2 + 2.0**-50] * 2, "D5": [1 + 2.0**-52] * 2},
}
TABLE = {
    "v100:dtype=fp16": V100,
    "t4:dtype=fp16": T4,
    "a100:dtype=fp16": T4,
    "a100:dtype=bf16": TF32 | {"B1": [4 * x_bf16 * x_bf16]},
    "a100:dtype=tf32": TF32,
    "a100:dtype=fp64": FP64,
}


@cache
def findings(target):
    return {finding.probe: finding for finding in tw.probe(target).probes}


@pytest.mark.parametrize("target", TABLE)
def test_the_published_table(target):
    assert list(findings(target)) == list(V100)
    for probe, expected in TABLE[target].items():
        finding = findings(target)[probe]
        assert (list(finding.results[: len(expected) or None]), finding.scale) == (expected, 1), probe


@pytest.mark.parametrize(
    "target", ["h100:dtype=fp16", "b200:dtype=bf16", "b200:dtype=e4m3", "h100:dtype=e4m3", "l40s:dtype=e5m2"]
)
def test_inputs_follow_the_alignment_of_later_chips(target):
    """With the inputs of the T4 program, Hopper would seem to lack the first three."""
    found = findings(target)
    assert "vanish beside 1" in found["B3"].finding
    assert "vanish wherever" in found["B4"].finding
    assert "not monotonic" in found["D5"].finding
    assert "not normalised" in found["D2"].finding
    assert found["B1"].finding == "exact"
    assert found["C1"].finding == found["C2"].finding == "toward zero"


def test_amd():
    assert "add up" in findings("mi100:dtype=fp16")["B3"].finding
    assert findings("mi100:dtype=fp16")["C1"].finding == "to nearest"
    assert findings("mi250:dtype=bf16")["A2"].finding == "lost"
    assert "whole sum to nearest" in findings("mi300x:dtype=fp16")["C1"].finding


def v100(**changes):
    return Box(**{"align_bits": 23} | changes)


def narrow(**changes):
    return v100(**{"accumulate": "fp16", "rounding": "nearest"} | changes)


def rounds_products(box):
    def multiply(a, b, c):
        return box(np.ones_like(a), (a.T * b).astype(np.float16), c)

    return multiply


def loses_the_top_carry(a, b, c):
    return np.fmod(v100()(a, b, c), 8)


@pytest.mark.parametrize(
    ("probe", "wide", "half", "expected"),
    [
        ("A1", v100(), narrow(flush_inputs=True), "lost"),
        ("A2", v100(flush_inputs=True), narrow(), "lost"),
        ("A3", v100(flush_c=True), narrow(), "lost"),
        ("A4", v100(), narrow(flush_results=True), "lost"),
        ("A5", lambda a, b, c: narrow(flush_results=True)(a, b, c), narrow(), "lost"),
        ("B1", rounds_products(v100()), narrow(), "not exact"),
        ("B2", v100(), rounds_products(narrow()), "rounded"),
        ("B3", v100(align_bits=None), narrow(), "add up"),
        ("B3", narrow(), narrow(), "2^-23 vanishes"),
        ("B4", v100(block=1, rounding="nearest", align_bits=None), narrow(), "depends on where"),
        ("C1", v100(align_bits=None, rounding="up"), narrow(), "away from zero"),
        ("C1", v100(rounding="nearest"), narrow(), "a whole sum to nearest"),
        ("C2", v100(align_bits=None, rounding="down"), narrow(), "away from zero"),
        ("C3", v100(), narrow(rounding="truncate"), "toward zero"),
        ("D1", v100(align_bits=24), narrow(), "is kept"),
        ("D2", v100(block=1), narrow(), "small terms are lost"),
        ("D3", v100(align_bits=None), narrow(), "exact"),
        ("D4", v100(block=1), narrow(), "costs low bits"),
        ("D4", loses_the_top_carry, narrow(), "at least 2"),
        ("D5", v100(align_bits=None), narrow(), "does not fall"),
    ],
)
def test_a_unit_without_the_feature_gives_the_other_answer(probe, wide, half, expected):
    formats = Formats.named("fp16")
    unit = mode_of(gpu_device("v100")).unit((formats.a, formats.b))

    def finding(wide, half):
        boxes = BlackBox(wide, formats), BlackBox(half, Formats.named("fp16", "fp16"))
        return next(found.finding for found in run_probes(*boxes, unit) if found.probe == probe)

    assert expected in finding(wide, half)
    assert expected not in finding(v100(), narrow())
