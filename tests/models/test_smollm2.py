"""A trained model: its conversion against transformers, and its text on an emulated Wormhole."""

import json

import numpy as np
import pytest

import tiletwin as tw

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def converted(llama_prefix):
    try:
        return tw.ggml.gguf_file(NAME)
    except tw.InputError as error:
        if "Hugging Face did not give it" not in str(error):
            raise
        pytest.skip(str(error))


def test_on_an_a100_no_arithmetic_stays_on_the_cpu_and_nothing_is_approximate():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
    except OSError as error:
        pytest.skip(str(error))
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokens = tokenizer("The capital of France is", return_tensors="pt")
    with tw.torch.emulate("a100") as run:
        text = tokenizer.decode(model.generate(**tokens, max_new_tokens=2, do_sample=False)[0])
    report = run.report()
    assert text.startswith("The capital of France is Paris")
    assert (report.rejected, report.approximate, report.calls["approximate"]) == ({}, [], 0)
    assert {"mm", "attention", "mean", "rsqrt", "silu", "cos", "mul", "add"} <= report.ops["device"].keys()
    assert report.ops["device"].keys().isdisjoint(report.ops["cpu"])
    assert "cuBLAS takes K in order, with no split, for bf16 5x576x1536" in report.assumed


def test_the_conversion_gives_the_logits_of_transformers(converted):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = "In 1905, Einstein published 4 papers; naïve readers  weren't amused.\n"
    tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt")
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)(**tokens).logits[0].numpy()
    with tw.ggml.Model(converted, "h100", layers=0) as model:
        assert np.abs(model.logits(text) - expected).max() < 0.1  # fp16 in llama.cpp; the logits reach 30
    written = converted.stat().st_mtime_ns
    assert tw.ggml.gguf_file(NAME).stat().st_mtime_ns == written


def test_it_answers_with_every_layer_on_wormhole(converted, cli):
    data = cli(
        "generate", NAME, "-d", "wormhole", "--chat", "-p", "What is the capital of France?", "-n", 7, "--json"
    ).json
    assert data["text"] == "The capital of France is Paris."
    counts = {"MUL_MAT": 271, "RMS_NORM": 61, "ROPE": 60, "SOFT_MAX": 30}
    assert {op: data["ops"]["device"][op] / 7 for op in counts} == counts
    assert data["ops"]["cpu"].keys() == {"GET_ROWS"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "Only the architectures llama"),
        ({"model_type": "llama"}, "holds no model"),
        (7, "Only"),
    ],
)
def test_folders_that_are_not_converted(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(tw.TiletwinError, match=message):
        tw.ggml.gguf_file(tmp_path)
