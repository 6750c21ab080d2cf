"""Mixtures of experts, flash attention, quantised caches and memory in llama.cpp, against its CPU backend."""

import numpy as np
import pytest
from models import random_models
from models.ggml_products import Case, on_device, permuted_copy

import tiletwin as tw

TEXT = "Whole models, on a card that is not there; more than one tile of them."
EXACT = ["wormhole:exact=all", "h100:exact=all"]


def error_and_report(path, device, **options):
    with tw.ggml.Model(path, device, context=256, **options) as model:
        actual, report = model.logits(TEXT), model.generate(TEXT, 2).report
    with tw.ggml.Model(path, device, context=256, **options | {"layers": 0, "overrides": None}) as model:
        expected = model.logits(TEXT)
    return np.median(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)), report


@pytest.mark.parametrize("device", EXACT)
def test_a_mixture_of_experts_runs_on_the_device(files, device):
    error, report = error_and_report(files["F32 experts"], device)
    assert error < 1e-3
    assert (report.ops["device"]["MUL_MAT_ID"], *report.ops["cpu"]) == (12, "GET_ROWS")


@pytest.mark.parametrize("device", EXACT)
@pytest.mark.parametrize("op", ["ARGSORT", "MUL_MAT_ID", "ADD", "MUL", "MUL_MAT", "SOFT_MAX", "CONT"])
def test_strided_views_cross_between_the_cpu_and_the_device(files, device, op):
    """The experts' numbers are a view with gaps of ARGSORT's result, as are the experts' outputs of MUL's."""
    error, report = error_and_report(files["F32 experts"], device, overrides={op: "cpu"})
    assert error < 1e-3
    assert op in report.ops["cpu"]


@pytest.mark.parametrize("device", ["n150", "h100"])
def test_a_skipped_choice_gives_zeros_and_takes_no_bias(llama_prefix, device):
    whole, skipping = (on_device(device, Case("Q8_0", 8, 64, 5, f"experts bias {x}"))[0] for x in ("", "skipping"))
    assert whole.all()
    whole[::2, 1] = 0
    assert np.array_equal(skipping, whole)


@pytest.mark.parametrize("device", ["n150", "a100"])
def test_quantised_experts(files, device):
    assert 0 < error_and_report(files["Q8_0 experts"], device)[0] < 0.06


@pytest.mark.parametrize(("device", "limit"), [*((x, 3e-3) for x in EXACT), ("h100", 5e-3), ("p150:preset=ttnn", 0.08)])
def test_flash_attention(files, device, limit):
    error, report = error_and_report(files["F16"], device, flash_attention=True)
    assert error < limit
    assert (report.ops["device"]["FLASH_ATTN_EXT"], *report.ops["cpu"]) == (4, "GET_ROWS")
    assert "SOFT_MAX" not in report.ops["device"]
    assert "FLASH_ATTN_EXT" in report.approximate


@pytest.mark.parametrize("device", EXACT)
@pytest.mark.parametrize("cache", ["q8_0/f16", "q8_0", "q4_0", "q5_1/q4_1", "iq4_nl", "bf16"])
def test_a_quantised_cache(files, device, cache):
    """The CPU also rounds the queries to 8 bits, and a rounding that then goes the other way is a coarse one."""
    options = {"flash_attention": "/f16" not in cache, "cache_type": cache}
    error, report = error_and_report(files["F32"], device, **options)
    assert error < (0.04 if "q4" in cache else 0.01)
    assert (report.ops["device"]["SET_ROWS"], *report.ops["cpu"]) == (8, "GET_ROWS")
    assert ("SET_ROWS" in report.approximate) == ("q" in cache)


@pytest.mark.parametrize("device", ["n150", "h100"])
@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1", "Q8_0", "Q4_K"])
def test_a_copy_of_quantised_blocks_keeps_their_bytes(llama_prefix, device, kind):
    (given, copied), report = on_device(device, Case(kind, 3, 512, 1, "experts"), permuted_copy)
    assert len(given) > 1
    assert np.array_equal(copied, given.swapaxes(0, 1))
    assert report.ops["device"] == {"CONT": 1}


@pytest.mark.parametrize(("cache", "message"), [("q8_0", "only with flash attention"), ("q4_k", "q4_0")])
def test_a_cache_that_llama_cpp_cannot_hold(files, cli, cache, message):
    outcome = cli("generate", files["F16"], "-d", "h100", "--cache-type", cache)
    assert outcome.status == 2
    assert message in outcome.err


def test_a_gpu_without_the_preset_is_a_what_if(files):
    _, report = error_and_report(files["F16"], "h100")
    assert "what-if" in report.why_approximate["MUL_MAT"][0]
    assert "MUL_MAT" not in error_and_report(files["F16"], "n150")[1].approximate


def test_the_report_says_whether_the_model_fits(files, cli, tmp_path):
    (tmp_path / "small.toml").write_text('format_version = 1\nextends = "a100"\n[sheet]\nmemory_gb = 0.001\n')
    sizes = {"n150": 12 * 2**30, "rtx4090": 24 * 2**30, "small.toml": round(0.001 * 2**30), "x86": None}
    for (device, size), fits in zip(sizes.items(), (True, True, False, None), strict=True):
        memory = cli("generate", files["F32"], "-d", device, "-n", 1, "--json").json["memory"]
        assert (memory["card_bytes"], memory["fits"]) == (size, fits)
        assert memory["needed_bytes"] > files["F32"].stat().st_size
    assert "DOES NOT FIT" in cli("generate", files["F32"], "-d", "small.toml", "-n", 1).out


def test_a_model_with_rejected_weights_is_not_said_to_fit(llama_prefix, cli, tmp_path):
    path = random_models.llama(tmp_path / "ternary.gguf", "TQ2_0", blocks=1, width=256, hidden=256)
    assert cli("generate", path, "-d", "rtx4090", "-n", 0, "--json").json["memory"]["fits"] is None
    assert "may not fit" in cli("generate", path, "-d", "rtx4090", "-n", 0).out


def test_a_cache_whose_blocks_are_longer_than_a_head(llama_prefix, tmp_path):
    path = random_models.llama(tmp_path / "narrow.gguf", blocks=1, heads=8)
    with pytest.raises(tw.InputError, match="block size"):
        tw.ggml.Model(path, "h100", cache_type="q8_0", flash_attention=True)
