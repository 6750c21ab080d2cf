"""`preset=llama.cpp` in whole models, and what it refuses."""

import numpy as np
import pytest
from models import random_models
from models.test_ggml_graphs import TEXT, error_and_report
from models.test_ggml_replay import assert_as_op_by_op

import tiletwin as tw

from support import assert_same_words

PRESET = "a100:preset=llama.cpp"


@pytest.mark.parametrize(("kind", "limit"), [("F16", 0.01), ("Q8_0", 0.02), ("Q8_0 experts", 0.02)])
def test_a_model_is_near_the_cpus_and_says_what_it_rests_on(files, kind, limit):
    error, report = error_and_report(files[kind], PRESET)
    assert 0 < error < limit
    assert report.ops["cpu"].keys() == {"GET_ROWS"}
    assert {"MUL_MAT", "MUL_MAT_ID"}.isdisjoint(report.approximate)
    assert {"SOFT_MAX", "RMS_NORM", "ROPE", "SWIGLU"} <= set(report.approximate)
    assert any("not been compared with a card" in line for line in report.assumed)


def test_f16_is_accumulated_in_fp16(files):
    with tw.ggml.Model(files["F16"], PRESET, context=256) as model:
        logits = model.logits(TEXT)
    assert_same_words(logits, logits.astype(np.float16).astype(np.float32))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("F16", {}), ("Q8_0", {}), ("Q8_0 experts", {"threads": 1}), ("Q8_0", {"cache_type": "q8_0/f16"})],
)
def test_replay_keeps_the_logits_and_the_report(files, kind, options):
    assert_as_op_by_op(files[kind], PRESET, **options)


@pytest.mark.parametrize("experts", [0, 4])
@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
def test_weights_that_stay_in_their_file(llama_prefix, tmp_path, monkeypatch, kind, experts):
    path = random_models.llama(tmp_path / "model.gguf", kind, blocks=1, experts=experts)
    outcomes = []
    for least in (1, 2**40):
        monkeypatch.setattr("tiletwin.ggml._backend._LEAST_MAPPED", least)
        with tw.ggml.Model(path, PRESET, context=256) as model:
            outcomes.append(np.concatenate([model.logits(TEXT), *(model._llama.decode([x]) for x in range(5, 9))]))
    assert_same_words(*outcomes)


def test_an_override_is_a_what_if(files):
    _, report = error_and_report(files["F16"], PRESET, overrides={"ffn_up": "dtype=bf16"})
    assert "what-if" in report.why_approximate["MUL_MAT"][0]


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("mi300x:preset=llama.cpp", "NVIDIA's cards"),
        ("v100:preset=llama.cpp", "compute capability"),
        (f"{PRESET},dtype=bf16", "takes no dtype"),
    ],
)
def test_what_is_not_modelled_is_refused(files, device, message):
    with pytest.raises(tw.NotModelledError, match=message):
        tw.ggml.Model(files["F16"], device)


def test_a_single_op_is_refused():
    with pytest.raises(tw.NotModelledError, match="GGML graph"):
        tw.matmul(np.ones((2, 2)), np.ones((2, 2)), device=PRESET)
