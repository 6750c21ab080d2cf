import json
from pathlib import Path

import pytest

import tiletwin as tw

LLAMA = {
    **{"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256},
    **{"num_attention_heads": 32, "num_key_value_heads": 8},
}
MIXTRAL = LLAMA | {"vocab_size": 32000, "num_local_experts": 8, "num_experts_per_tok": 2}
GIB = 2**30


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"num_key_value_heads": 4}),
        ("gemma2", {}),
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("falcon", {}),
        ("mixtral", {}),
        ("qwen2_moe", {"mlp_only_layers": [0, 5]}),
        ("qwen3_moe", {"decoder_sparse_step": 2}),
        ("gpt_oss", {}),
    ],
)
def test_parameters_are_those_of_transformers_own_model(kind, changes):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **changes))
    counted = sum(x.numel() for name, x in model.named_parameters() if "bias" not in name and "wpe" not in name)
    found = tw.estimate_model(model, device="h200")
    assert found.parameters == pytest.approx(counted, rel=1e-3)  # the norms are left out
    assert tw.estimate_model(json.loads(model.config.to_json_string()), device="h200") == found


@pytest.mark.parametrize(("device", "tflops", "bandwidth"), [("h100", 989, 3350), ("l40s", 362, 864), ("t4", 65, 320)])
def test_times_stay_near_and_above_the_roofline(device, tflops, bandwidth):
    found = tw.estimate_model(LLAMA, batch=4, prompt=2048, generate=512, device=device)
    read = 2 * 7.5e9 + 4 * (2048 + 256) * 2 * 32 * 8 * 128 * 2
    assert 1 < found.token_seconds / (read / (bandwidth * 1e9)) < 1.6
    assert 1 < found.prefill_seconds / (2 * 6.98e9 * 4 * 2048 / (tflops * 1e12)) < 3
    assert sum(op.seconds for op in found.token) == pytest.approx(found.token_seconds)
    assert [(ops[0].op, ops[0].calls, ops[0].limit) for ops in (found.prefill, found.token)] == [
        ("mlp up", 32, "multiply"),
        ("mlp up", 32, "dram"),
    ]


def test_weights_and_cache_must_fit():
    found = tw.estimate_model(LLAMA, batch=64, prompt=8000, generate=192, device="h100")
    assert (found.cache_bytes, round(found.weight_bytes / 1e8), found.fits) == (64 * GIB, 161, True)
    assert "DO NOT FIT" in str(tw.estimate_model(LLAMA, batch=66, prompt=8000, generate=192, device="h100"))
    windowed = tw.estimate_model(LLAMA | {"sliding_window": 4096}, batch=64, prompt=8000, generate=192, device="h100")
    assert windowed.cache_bytes == 32 * GIB
    assert [tw.estimate_model(MIXTRAL, dtype=dtype, device="h100").fits for dtype in ("bf16", "fp8")] == [False, True]


def test_narrow_linear_layers_are_quicker():
    times = [tw.estimate_model(LLAMA, dtype=dtype, device="b200").token_seconds for dtype in ("nvfp4", "fp8", "bf16")]
    assert times[0] < times[2] > times[1]
    assert tw.estimate_model(LLAMA, device="b200:dtype=e4m3").token_seconds == times[1]


def test_only_the_chosen_experts_are_read():
    one, many = (tw.estimate_model(MIXTRAL, batch=batch, prompt=16, device="h200") for batch in (1, 32))
    assert 1 < one.token_seconds / (2 * 12.75e9 / 4800e9) < 1.6
    assert 1 < many.token_seconds / (2 * 46.5e9 / 4800e9) < 1.6


def test_the_command_reads_a_file_or_its_folder(cli):
    Path("m").mkdir()
    Path("m/config.json").write_text("\ufeff" + json.dumps({"text_config": LLAMA}), "utf-8")
    expected = tw.estimate_model(LLAMA, batch=8, dtype="fp8", device="h100")
    assert cli("estimate", "model", "m/config.json", "batch=8", "dtype=fp8", "-d", "h100").out == f"{expected}\n"
    assert (
        cli("estimate", "model", "batch=8", "config=m", "dtype=fp8", "-d", "h100", "--json").json == expected.as_dict()
    )
    assert "Did you mean batch" in cli("estimate", "model", "m", "bach=8", "-d", "h100").err
    assert "No such file" in cli("estimate", "model", "absent.json", "-d", "h100").err


@pytest.mark.parametrize(
    ("changes", "keywords", "message"),
    [
        ({"hidden_size": None}, {}, "no hidden_size"),
        ({"hidden_size": "wide"}, {}, "hidden_size: "),
        ({"kv_lora_rank": 512}, {}, "latent attention"),
        ({"layer_types": ["linear_attention"] * 32}, {}, "linear_attention"),
        ({"model_type": "roberta"}, {}, "an encoder"),
        ({"num_hidden_layers": 10**9}, {}, "at most"),
        ({}, {"batch": 0}, "batch: "),
        ({}, {"dtype": "fp32"}, "16 bits or fewer"),
        ({}, {"device": "n150"}, "no cost model on n150"),
    ],
)
def test_refusals_name_the_cause(changes, keywords, message):
    with pytest.raises(tw.TiletwinError, match=message):
        tw.estimate_model(LLAMA | changes, **{"device": "h100"} | keywords)


def test_a_model_on_the_meta_device_is_priced():
    torch = pytest.importorskip("torch")
    with torch.device("meta"):
        layer = torch.nn.Linear(8192, 65536, bias=False, dtype=torch.bfloat16)
        x, a, b = (torch.empty(x, dtype=torch.bfloat16) for x in ((8, 8192, 8192), (64, 1, 1024), (64, 1024, 1024)))
    with tw.torch.emulate("h100:dtype=bf16,out_dtype=bf16") as run:
        assert layer(x).is_meta
        torch.bmm(a, b)
    shapes = {"m": 65536, "k": 8192, "n": 65536}, {"batch": 64, "m": 1, "k": 1024, "n": 1024}
    expected = sum(tw.estimate("matmul", **shape, device="h100:dtype=bf16").seconds for shape in shapes)
    assert (run.report().matmul_time.calls, run.report().matmul_time.seconds) == (2, pytest.approx(expected))
