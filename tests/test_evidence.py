"""A result is as certain as the weakest of its unit, its kernel and its preset."""

import numpy as np
import pytest

import tiletwin as tw

from support import assert_same_bits, floats

A, B = tw.testing.random((8, 256), seed=1), tw.testing.random((256, 8), seed=2)


@pytest.mark.parametrize(
    ("device", "basis", "weak_link"),
    [
        ("h100:dtype=e4m3", "silicon", "unit"),
        ("h100:dtype=e4m3/e5m2", "simulator", "unit"),
        ("h100:dtype=e4m3,split_k=2", "document", "kernel"),
        ("h100:dtype=e4m3,promote_every=128", "document", "kernel"),
        ("h100:dtype=e4m3,preset=triton", "document", "preset"),
        ("blackhole", "simulator", "unit"),
    ],
)
def test_the_weakest_layer_is_named(device, basis, weak_link):
    for evidence in (tw.device(device).evidence, tw.resolve("matmul", A, B, device=device).evidence):
        assert (evidence.basis, evidence.weak_link) == (basis, weak_link)
        assert (f"weak link is the {weak_link}" in str(evidence)) == (weak_link != "unit")


@pytest.mark.parametrize("device", ["blackhole:renormalisation_fault=true", "n150:renormalisation_fault=false"])
def test_another_chips_erratum_is_a_counterfactual(device):
    assert "counterfactual" in tw.resolve("matmul", A, B, device=device).evidence.source


def test_a_function_that_the_chip_lacks_is_labelled():
    assert tw.resolve("exp2", A, device="n150").evidence.approximate
    assert not tw.resolve("exp", A, device="n150").evidence.approximate


def test_tuned_code_is_labelled_where_it_is_not_what_was_scored():
    assert tw.tune("rms_norm", A, device="n150:preset=herrera", gate="pcc>0.99").code.startswith("# Approximate.")
    assert "Approximate" not in tw.tune("matmul", A, B, device="n150", gate="pcc>0.99").code


def test_presets_choose_by_format_and_leave_the_users_settings():
    tie, one = floats(0x44801000).reshape(1, 1), np.ones((1, 1), np.float32)  # 1024.5
    results = [tw.matmul(tie, one, device=f"a100:preset={name}") for name in ("triton", "cutlass")]
    results.append(tw.matmul(tie, one, device="a100:preset=cutlass,input_rounding=nearest"))
    assert_same_bits(np.ravel(results), [1024, 1025, 1024])


@pytest.mark.parametrize("name", ["bfp8_b", "bfp4_b"])
def test_cast_takes_tensix_block_formats(name):
    stored = tw.matmul(np.eye(8, dtype=np.float32), A, device=f"p150:dtype=bf16/{name},fp32_dest_acc_en=true")
    assert np.array_equal(tw.cast(A, name), stored)
    with pytest.raises(tw.NotModelledError):
        tw.cast(A, name, rounding="up")


def test_results_print_as_tables():
    found = tw.explain("matmul", A, B, device="h100:dtype=bf16")
    assert repr(found) == str(found)
    assert "\ninput.a " in str(found)
    assert "<td" in found._repr_html_()
    assert str(found.score).startswith("PCC ")
