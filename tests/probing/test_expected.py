"""The 17 probes as expected against observed."""

import re

import pytest
from probing.boxes import Box

import tiletwin as tw
from tiletwin._probing.published import PUBLISHED


def verdicts(found, verdict):
    return [finding.probe for finding in found.probes if finding.matches is verdict]


@pytest.mark.parametrize(("chip", "dtype"), PUBLISHED)
def test_a_published_card_is_held_against_the_published_results(chip, dtype):
    found = tw.probe(chip, dtype)
    published = {x.probe for x in found.probes if x.expected_from == "published" and x.matches}
    assert (published, found.as_expected) == (PUBLISHED[chip, dtype].keys(), True)


def test_a_function_against_two_cards():
    """One more bit of alignment is what the suite's authors found between V100 and T4."""
    volta = Box(align_bits=23)
    found = tw.probe(volta, device="v100")
    assert (found.as_expected, verdicts(found, None)) == (True, ["A1", "A4", "B2", "C3"])
    found = tw.probe(volta, device="t4")
    assert (found.as_expected, verdicts(found, False)) == (False, ["D1", "D3", "D5"])
    assert found.features["align_bits"] == 23
    assert re.search(r"D1 guard digits +2\^-24 +published +2\^-23 +DIFFERS +none\n", str(found))


def test_only_the_usual_mode_claims_published_results():
    found = tw.probe("v100", device="t4:instruction=mma.sync.k4")
    assert {x.expected_from for x in found.probes} == {"model"}
    assert found.as_expected


def test_random_sums_show_what_the_probes_miss(cli):
    outcome = cli("probe", "-t", "n150:math_fidelity=LoFi", "-d", "n150:math_fidelity=HiFi4,out_dtype=bf16")
    assert (outcome.status, " 0 different" in outcome.out) == (1, True)
    assert re.search(r"(?m)^[1-9]\d* of \d+ further", outcome.out)


def test_an_emulation_is_not_held_against_itself():
    assert tw.probe("h100").expected_of is None


def test_the_command(cli):
    assert "17 the same, 0 different, 0 not run" in cli("probe", "--device", "v100").out
    outcome = cli("probe", "--target", "v100", "--device", "a100", "--hex")
    assert outcome.status == 1
    assert "c bf7fffff gives target 34000000, model 33800000" in outcome.out
    found = cli("probe", "-t", "a100:dtype=bf16", "-d", "a100", "--json")
    assert (found.status, found.json["as_expected"], found.json["probes"][12]["expected"]) == (0, True, [2.0**-24])
