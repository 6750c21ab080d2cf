"""Converted Qwen models, with random weights, against transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import tiletwin as tw

pytestmark = pytest.mark.filterwarnings("ignore:The model's tokenizer normalises")

PROSE = (Path(__file__).parents[2] / "benchmarks/prose.txt").read_text("utf-8").splitlines()
TEXT = "<|im_start|>It's 1905, and THEY'LL say:\n\n  naïve \N{SNOWMAN} (the other)   end<|im_end|>"
SHAPE = {
    **{"vocab_size": 448, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 1e6, "bos_token_id": None},
}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True}
MODELS = {
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"head_dim": 32, **EXPERTS},
}


@pytest.fixture(scope="module")
def tokenizer():
    lines = [*PROSE, *["in 1905 or 190519"] * 50]
    markers = ["<|im_start|>", "<|im_end|>"]
    return transformers.Qwen2Tokenizer().train_new_from_iterator(lines, 420, new_special_tokens=markers)


@pytest.fixture
def saved(llama_prefix, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def save(kind):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SHAPE, **MODELS[kind])
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for parameter in model.parameters():  # biases start at 0 and gains at 1, which would hide a mix-up
            parameter.data = (parameter + 0.2 * torch.randn_like(parameter)).half().float()
        model.save_pretrained(tmp_path, max_shard_size="300KB")
        tokenizer.save_pretrained(tmp_path)
        return model

    return save


@pytest.mark.parametrize("kind", MODELS)
def test_tokens_and_logits_are_those_of_transformers(saved, tokenizer, tmp_path, kind):
    tokens = tokenizer(TEXT)["input_ids"]
    expected = saved(kind)(torch.tensor([tokens])).logits[0].detach().numpy()
    with tw.ggml.Model(tmp_path, "h100:exact=all", cache_type="f32", context=256) as model:
        assert model._prompt(TEXT, chat=False) == tokens
        assert np.abs(model.logits(TEXT) - expected).max() < 1e-4 * np.abs(expected).max()
        assert model.generate(TEXT, 1).report.ops["cpu"].keys() == {"GET_ROWS"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "qwen2", "use_sliding_window": True}, "sliding window"),
        ({"model_type": "qwen3", "rope_scaling": {"type": "yarn"}}, "scaled RoPE"),
        ({"model_type": "qwen3_moe"}, "norm_topk_prob"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "dense layers"),
    ],
)
def test_variants_that_would_be_computed_otherwise_are_refused(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(tw.NotModelledError, match=message):
        tw.ggml.gguf_file(tmp_path)


def test_a_layers_unknown_tensor_is_not_dropped(saved, tmp_path):
    saved("qwen2")
    safetensors.torch.save_file({"model.layers.0.adapter.weight": torch.ones(2)}, tmp_path / "model-more.safetensors")
    with pytest.raises(tw.NotModelledError, match="adapter"):
        tw.ggml.gguf_file(tmp_path)
