import json
import math
import statistics

import numpy as np
import pytest

import tiletwin as tw


def test_figures_against_the_standard_library():
    expected, actual = [[1.0, 2.0, -4.0], [8.0, 0.5, 3.0]], [[1.0, 2.5, -4.0], [7.25, 0.5, 3.0]]
    score = tw.compare(expected, actual, dtype="bf16")
    flat = [[x for row in side for x in row] for side in (expected, actual)]
    assert score.pcc == pytest.approx(statistics.correlation(*flat), rel=1e-14)
    assert score.relative_l2 == pytest.approx(math.dist(*flat) / math.hypot(*flat[0]))
    assert (score.max_abs, score.mean_error, score.mismatches) == (0.75, -0.25 / 6, 2)
    assert (score.worst_row_error, score.worst_row) == (0.125, (0,))
    assert (score.ulp_p50, score.ulp_max) == (0, 32)
    assert [element.index for element in score.worst] == [(1, 0), (0, 1)]


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_extreme_magnitudes(scale):
    x, y = np.array([1.0, 2, 4]), np.array([1.0, 3, 4])
    score = tw.compare(x * scale, y * scale)
    assert score.pcc == pytest.approx(statistics.correlation(x, y))
    assert score.relative_l2 == pytest.approx(1 / math.hypot(*x))


def test_non_finite_values_are_counted_and_leave_pcc_undefined():
    score = tw.compare([np.inf, 2, 3, 4], [np.inf, 2.5, np.nan, 4])
    assert (score.pcc, score.max_abs, score.max_abs_finite) == (None, math.inf, 0.5)
    assert (score.nonfinite_expected, score.nonfinite_actual, score.first_nonfinite.index) == (1, 2, (2,))
    assert score.tt_metal_pcc == pytest.approx(statistics.correlation([0, 2, 3, 4], [0, 2.5, 0, 4]))
    assert not score.passes("pcc>=-1")
    assert json.loads(json.dumps(score.as_dict(), allow_nan=False))["max_abs"] == "inf"


@pytest.mark.parametrize(("expected", "actual"), [([0.1] * 3, [1, 2, 3]), ([1, 2], [5, 5]), ([], []), (1.0, 1.0)])
def test_constant_side_has_no_pcc(expected, actual):
    assert tw.compare(expected, actual).pcc is None


def test_mismatches_count_bit_patterns():
    assert tw.compare([0.0, np.nan, 1.0], np.array([-0.0, -np.nan, 1.0], np.float16)).mismatches == 1


@pytest.mark.parametrize(
    ("gate", "passes"),
    [("pcc>=0.9", True), ("PCC > 0.9 and max-abs <= 1e-1", False), ("mismatches=1; max_abs<=.5", True)],
)
def test_gates(gate, passes):
    assert tw.compare([1, 2, 3], [1, 2, 3.5]).passes(gate) == passes


@pytest.mark.parametrize("gate", ["", "pcc", "pc>=1", "pcc>=0,99", "pcc>=nan"])
def test_bad_gate(gate):
    with pytest.raises(tw.InputError):
        tw.compare([1, 2], [1, 2]).passes(gate)


def test_assert_matches():
    x = tw.testing.random((4, 5))
    y = x.copy()
    y[2, 3] = np.nextafter(y[2, 3], np.float32(9))
    tw.testing.assert_matches(x, y, "ulp_max<=1")
    with pytest.raises(AssertionError, match=r"(?s)mismatches==0.*\[2, 3\].*0x"):
        tw.testing.assert_matches(x, y)
    with pytest.raises(AssertionError, match="shape"):
        tw.testing.assert_matches(x, x.T)


def test_random_data_is_seeded_and_uses_every_fraction_bit():
    words = tw.testing.random(4000, "bf16", seed=5).view(np.uint32)
    assert np.array_equal(words, tw.testing.random(4000, "bf16", seed=5).view(np.uint32))
    assert not np.array_equal(words, tw.testing.random(4000, "bf16", seed=6).view(np.uint32))
    assert not (words & 0xFFFF).any()
    assert len(set(words >> 16 & 0x7F)) == 128


@pytest.mark.parametrize(
    "metric",
    "max_abs max_abs_finite mean_error gain relative_l2 worst_row_error ulp_p50 ulp_p90 ulp_p99 ulp_max".split(),  # noqa: SIM905
)
@pytest.mark.parametrize(("expected", "actual"), [(1, np.nan), (1, np.inf), (np.nan, 1), (np.inf, -np.inf)])
def test_an_unexpected_non_finite_value_fails_every_gate_on_an_error(metric, expected, actual):
    assert not tw.compare([2, 3, expected], [2, 3, actual]).passes(f"{metric}<1e30")
    assert tw.compare([2, 3, actual], [2, 3, actual]).passes(f"{metric}<1e-30")
    with pytest.raises(AssertionError, match=f"{metric}<1 .a non-finite value"):
        tw.testing.assert_matches([2, expected], [2, actual], f"{metric}<1")


@pytest.mark.parametrize("scale", [1e-300, 1, 1e300])
def test_gain_sees_a_shrinking_that_cancels_in_the_mean(scale):
    x, y = np.array([4.0, -4, 1, -1]), np.array([3.5, -3.5, 1, -1])
    score = tw.compare(x * scale, y * scale)
    assert score.mean_error == 0
    assert score.gain == pytest.approx(statistics.linear_regression(x, y, proportional=True).slope - 1)
    assert (score.passes("gain<0.1"), score.passes("abs(gain)<0.1"), score.passes("abs(gain)<0.2")) == (1, 0, 1)
    assert tw.compare([0, 0], [1, 2]).gain is None
