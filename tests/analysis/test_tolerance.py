import numpy as np
import pytest

import tiletwin as tw

A, B = (tw.cast(np.random.default_rng(0).standard_normal(shape), "bf16") for shape in ((32, 1024), (1024, 48)))
EXACT = A.astype(np.float64) @ B
CARDS = ["a100:dtype=bf16", "mi300x:dtype=bf16"]


@pytest.fixture(scope="module")
def found():
    return tw.tolerance("matmul", A, B, devices=CARDS)


def test_sound_results_pass_and_the_pair_is_tight(found):
    results = [A @ B, A[:, ::-1] @ B[::-1], tw.matmul(A, B, device=CARDS[0], split_k=5)]
    for result in [*results, *(tw.matmul(A, B, device=card) for card in CARDS)]:
        np.testing.assert_allclose(result, EXACT, rtol=found.rtol, atol=found.atol)
    worst = tw.matmul(A, B, device=CARDS[0])
    assert not np.allclose(worst, EXACT, rtol=found.rtol / 4, atol=found.atol / 4)
    assert found.set_by.device.name == "a100"
    assert found.set_by.name in found.summary


def test_lossy_schedules_are_left_out_unless_asked_for(found):
    narrow = tw.matmul(A, B, device=CARDS[0], split_k=2, partial_dtype="bf16")
    assert not tw.compare(EXACT, narrow).passes(found.gate)
    assert any(x.device.partial_dtype == "bf16" and x.atol > 100 * found.atol for x in found.left_out)
    wide = tw.tolerance("matmul", A, B, devices=CARDS[0], lossy=True)
    assert tw.compare(EXACT, narrow).passes(wide.gate)
    assert "output scaled by 0.1%" in set(found.caught) & set(wide.missed)


def test_what_it_says_of_bugs_is_so():
    found = tw.tolerance("matmul", A, B, devices="n150:dtype=bf16")
    result = tw.matmul(A, B, device="n150:dtype=bf16")
    assert "output scaled by 0.1%" in found.missed
    assert np.allclose(result * 1.001, EXACT, rtol=found.rtol, atol=found.atol)
    assert "K block lost (k 992 to 1023)" in found.caught
    assert not np.allclose(A[:, :992] @ B[:992], EXACT, rtol=found.rtol, atol=found.atol)


def test_a_rounded_result_needs_rtol_and_little_atol():
    found = tw.tolerance("exp", A, devices="h100:dtype=bf16", margin=1)
    assert (found.rtol, found.atol) == (0.004, 0)
    assert "only approximated" in found.summary


def test_bad_input():
    with pytest.raises(tw.InputError, match="at least one device"):
        tw.tolerance("matmul", A, B, devices=[])
    with pytest.raises(tw.InputError, match="at least 1"):
        tw.tolerance("matmul", A, B, devices=CARDS, margin=0.5)
    with pytest.raises(tw.InputError, match="No tolerance passes"):
        tw.tolerance("matmul", A * 1e5, B, devices="a100:dtype=fp16")


def test_the_command(cli, found):
    np.savez("in.npz", a=A, b=B)
    call = ("tolerance", "matmul", "in.npz:a", "in.npz:b", "-d", CARDS[0], "-d", CARDS[1])
    assert cli(*call, "--json").json == found.as_dict()
    assert "left out as too lossy" in cli(*call).out


@pytest.mark.parametrize("seed", range(20))
def test_a_gate_on_atol_and_rtol_is_allclose(seed):
    rng = np.random.default_rng(seed)
    expected = rng.standard_normal(500) * np.exp(rng.standard_normal(500)) * (rng.random(500) > 0.1 * (seed % 2))
    actual = expected * (1 + rng.standard_normal(500) / 300) + rng.standard_normal(500) / 3000
    score, outcomes = tw.compare(expected, actual), set()
    for atol, rtol in 10.0 ** rng.uniform((-4, -3), (-1, -1), (50, 2)):
        outcomes.add(passes := np.allclose(actual, expected, rtol=rtol, atol=atol))
        assert score.passes(f"atol={atol},rtol={rtol}") == passes
    assert outcomes == {False, True}


def test_closeness_beside_other_conditions():
    assert tw.compare([1.0, 100], [1.0, 101]).passes("rtol<=0.01, pcc>0.9")
    with pytest.raises(AssertionError, match=r"needs atol=0\.5"):
        tw.testing.assert_matches([1.0, 100], [1.0, 101], "atol=0.1,rtol=0.005")
    assert not tw.compare([1.0, 2], [1.0, np.nan]).passes("atol=9")
    with pytest.raises(tw.InputError, match="each given once"):
        tw.compare([1.0], [1.0]).passes("atol>1")
