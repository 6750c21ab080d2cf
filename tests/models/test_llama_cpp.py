"""Random-weight models in llama.cpp, against its CPU backend. Every run asserts what was on the device."""

import json
import os
import shlex
import subprocess
from itertools import pairwise

import gguf
import numpy as np
import pytest

import tiletwin as tw
from tiletwin.ggml import _library, _ops

from support import assert_same_bits, missing

TEXT = "Whole models, on a card that is not there; more than one tile of them."
LLAMA_OPS = {"MUL_MAT": 19, "RMS_NORM": 5, "MUL": 5, "ADD": 4, "ROPE": 4, "SOFT_MAX": 2, "SWIGLU": 2}
RWKV_OPS = {"MUL_MAT": 25, "NORM": 8, "RWKV_WKV6": 2, "CONCAT": 6, "SUB": 4, "TANH": 4, "EXP": 4}


def compared(path, device, against=None, **options):
    with tw.ggml.Model(path, device, context=256, **options) as model:
        return model.compare(TEXT, against=against)


def assert_on_device(report, counts):
    assert {op: report.ops["device"].get(op) for op in counts} == counts
    assert report.ops["cpu"].keys() == {"GET_ROWS"}  # llama.cpp always looks the tokens up on the CPU


@pytest.mark.parametrize("device", ["wormhole:exact=all", "blackhole:exact=all", "h100:exact=all"])
@pytest.mark.parametrize(("kind", "counts", "limit"), [("F32", LLAMA_OPS, 1e-3), ("rwkv6", RWKV_OPS, 1e-5)])
def test_with_exact_arithmetic_the_cpu_is_matched(files, device, kind, counts, limit):
    """The device's cache is in fp16, which sets llama's limit."""
    result = compared(files[kind], device)
    assert_on_device(result.report, counts)
    assert [layer.name for layer in result.layers] == ["blk.0", "blk.1", "output"]
    assert max(layer.accumulated for layer in result.layers) < limit
    assert (result.predictions.top1_agreement, result.predictions.tokens) == (1, len(TEXT) - 1)


@pytest.mark.parametrize(("kind", "counts"), [("F32", LLAMA_OPS), ("rwkv6", RWKV_OPS)])
def test_the_cache_and_the_state_carry_the_text_on(files, kind, counts):
    with tw.ggml.Model(files[kind], "wormhole:exact=all", context=256) as model:
        made = model.generate(TEXT[:30], 12)
        assert model.first_difference(TEXT[:30], made.tokens, 12) is None
        assert model.first_difference(TEXT[:30], [*made.tokens[:3], made.tokens[3] ^ 1], 12).index == 3
    assert len(set(made.tokens)) > 2
    assert_on_device(made.report, {"MUL_MAT": 12 * counts["MUL_MAT"]})


@pytest.mark.parametrize(
    "device",
    ["n150", "p150:preset=ttnn", "v100", "h100:dtype=bf16", "b200:dtype=mxfp8", "mi300x", "rdna3", "tpu-v5e", "x86"],
)
@pytest.mark.parametrize(("kind", "counts"), [("F16", LLAMA_OPS), ("Q8_0", LLAMA_OPS), ("rwkv6", RWKV_OPS)])
def test_every_family_runs_every_layer(files, device, kind, counts):
    result = compared(files[kind], device)
    assert_on_device(result.report, counts)
    assert 0 < result.predictions.kl_divergence < (0.1 if "fp8" in device else 0.02)
    assert (result.report.copies.count > 0) == (device[0] in "np")


def test_lower_fidelities_and_formats_cost_accuracy(files):
    settings = "dtype=fp32", "math_fidelity=HiFi4", "math_fidelity=LoFi", "math_fidelity=LoFi,dtype=bf16/bfp4_b"
    divergences = [compared(files["F32"], f"n150:{text}").predictions.kl_divergence for text in settings]
    assert all(2 * better < worse for better, worse in pairwise(divergences))


@pytest.mark.parametrize(("kind", "dtype"), [("F16", "bf16"), ("Q8_0", "bf16/bfp8_b"), ("Q4_0", "bf16/bfp8_b")])
def test_the_logits_are_the_matmul_of_the_saved_inputs(files, tmp_path, kind, dtype):
    device = "n150:math_fidelity=HiFi2"
    with tw.ggml.Model(files[kind], device, save="MUL_MAT@output", save_to=tmp_path) as model:
        logits = model.logits(TEXT)
    with tw.ggml.Model(files[kind], device) as model:
        assert_same_bits(model.logits(TEXT), logits)
    (saved,) = (np.load(path) for path in tmp_path.iterdir())
    weight = next(tensor for tensor in gguf.GGUFReader(files[kind]).tensors if tensor.name == "output.weight")
    assert_same_bits(saved["b"].T, gguf.dequantize(weight.data, weight.tensor_type))
    assert_same_bits(logits, tw.matmul(saved["a"], saved["b"], device=device, dtype=dtype))


def test_weights_are_converted_once(files, monkeypatch):
    from tiletwin._models import weights

    shapes, lay_out = [], weights.lay_out
    monkeypatch.setattr(weights, "lay_out", lambda b, *more: shapes.append(b.values.shape) or lay_out(b, *more))
    with tw.ggml.Model(files["Q8_0"], "n150") as model:
        model.generate("One", 3)
        model.generate("And another", 3)
    assert len(shapes) == 2 * 7 + 1


def test_an_override_shows_in_its_own_layer(files):
    result = compared(files["F32"], "h100:dtype=fp16", overrides={"MUL_MAT@blk.0": "dtype=e5m2", "SOFT_MAX": "cpu"})
    first, second, _ = result.layers
    assert second.isolated < 0.002 < 0.05 < min(first.isolated, second.accumulated)
    assert result.report.ops["cpu"]["SOFT_MAX"] == 2
    assert result.report.rejected["SOFT_MAX"] == ["an override leaves it to the CPU"]


@pytest.mark.parametrize(("layers", "matmuls"), [(0, None), (1, 10), (2, 19), (99, 19)])
def test_only_some_layers(files, layers, matmuls):
    result = compared(files["F32"], "n150", "cpu", layers=layers)
    assert result.report.ops["device"].get("MUL_MAT") == matmuls
    assert (result.layers[0].isolated > 0) == (layers >= 2)
    assert result.report.ops["device"].get("ADD", 0) == 2 * min(layers, 2)
    assert not result.report.rejected


def test_the_last_block_of_a_recurrent_model(files):
    result = compared(files["rwkv6"], "n150", "cpu", layers=1)
    assert result.layers[0].isolated == 0 < result.layers[1].isolated
    on_device, on_cpu = result.report.ops["device"], result.report.ops["cpu"]
    assert [(on_device[op], on_cpu[op]) for op in ("RWKV_WKV6", "SUB", "CONCAT")] == [(1, 1), (2, 2), (3, 3)]


def test_the_command(files, cli, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8-sig")
    words = "generate", files["F16"], "--device", "n150", "--prompt", "Hello", "-n", 3
    data = cli(*words, "--text", "text.txt", "--save", "RMS_NORM@blk.1", "--json").json
    assert (len(data["tokens"]), data["ops"]["device"]["MUL_MAT"], *data["ops"]["cpu"]) == (3, 57, "GET_ROWS")
    assert data["comparison"]["predictions"]["tokens"] == len(TEXT) - 1
    assert data["comparison"]["report"]["matmul_time"]["seconds"] > 0
    assert data["copies"]["bytes"] >= 2048 * data["copies"]["count"] > 0 < data["copies"]["skipped"]
    assert cli(*shlex.split(data["saved"][0]["command"])[1:]).status == 0
    printed = cli(*words, "--compare", "--override", "blk.7:cpu").out
    assert all(part in printed for part in ("MUL_MAT", "copies", "KL divergence", "blk.1 ", "blk.7 matched no op"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[: len(data) // 2], "not within the file bounds"),
        (lambda data: data[:300], "cannot load"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"\x93NUMPY" + data, "not a GGUF file"),
        (lambda data: data.replace(b"llama", b"alpac"), "unknown model architecture"),
    ],
)
def test_a_truncated_or_foreign_file(files, cli, tmp_path, change, message):
    (tmp_path / "bad.gguf").write_bytes(change(files["F16"].read_bytes()))
    outcome = cli("generate", "bad.gguf", "--device", "n150")
    assert outcome.status == 2
    assert message in outcome.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("-d", "ipu21"), "Only the timing"),
        (("-d", "n150", "--override", "MUL_MAT"), "SELECTOR:SETTINGS"),
        (("-d", "n150", "--override", "ADD:fidelity=LoFi"), "math_fidelity"),
        (("-d", "n150", "--layers", -1), "must not be negative"),
        (("-d", "n150", "--context", 4), "The prompt has"),
        (("-d", "n150", "--chat"), "no chat template"),
        (("-d", "n150", "--text", "absent.txt"), "Cannot read"),
    ],
)
def test_bad_options(files, cli, words, message):
    outcome = cli("generate", files["F16"], *words)
    assert outcome.status == 2
    assert message in outcome.err


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_in_a_callback_reaches_the_caller(files, monkeypatch, error):
    def failing(*_):
        raise error

    with tw.ggml.Model(files["F16"], "n150") as model:
        expected = model.generate("Hello", 2).tokens
    monkeypatch.setitem(_ops.OPS, "ROPE", failing)
    with tw.ggml.Model(files["F16"], "n150") as model, pytest.raises(error):
        model.generate("Hello", 2)
    monkeypatch.undo()
    with tw.ggml.Model(files["F16"], "n150") as model:
        assert model.generate("Hello", 2).tokens == expected


def test_an_unknown_or_absent_build_is_refused(llama_prefix, monkeypatch, tmp_path):
    monkeypatch.setattr(_library, "TESTED", {(1, "0.0.1"): "an old one"})
    with pytest.raises(tw.NotModelledError, match="layout is not known"):
        _library.Library(_library.find_llama())
    monkeypatch.setenv("TILETWIN_LLAMA", str(tmp_path))
    with pytest.raises(tw.TiletwinError, match="pip install llama-cpp-python"):
        _library.find_llama()


def test_stock_programs_use_the_device_through_the_shim(files, llama_prefix, cli, tmp_path):
    if not (llama_prefix / "bin/llama-completion").exists():
        missing("conda-forge's llama.cpp, for its programs")
    built = cli("shim", "--json")
    if built.status:
        missing(built.err)
    (tmp_path / "text.txt").write_text(TEXT * 8)

    def run(program, *words, device="n150:dtype=fp32"):  # in bf16 logits tie, and llama.cpp breaks ties its own way
        variables = os.environ | {"GGML_BACKEND_PATH": built.json["path"], "TILETWIN_DEVICE": device}
        command = [llama_prefix / "bin" / program, "-m", files["F16"], "-dev", "TILETWIN", "-ngl", "99", "-fa", "off"]
        done = subprocess.run([*command, "--no-warmup", *words], env=variables, capture_output=True, errors="replace")
        return done, done.stderr.rpartition("tiletwin: ")[2].partition("\n")[0]

    with tw.ggml.Model(files["F16"], "n150:dtype=fp32") as model:
        expected = model.generate("Hello", 4)
    done, report = run("llama-completion", "-p", "Hello", "-n", "4", "--temp", "0", "-no-cnv")
    assert "Hello" + expected.text.replace("\0", "") in done.stdout
    assert json.loads(report)["ops"]["device"]["MUL_MAT"] == 4 * 19
    done, report = run("llama-perplexity", "-f", "text.txt", "-c", "64", "-b", "64", "--chunks", "2")
    assert "Final estimate: PPL" in done.stdout + done.stderr
    assert json.loads(report)["ops"]["device"]["MUL_MAT"] == 2 * 19
    done, report = run("llama-completion", device="n151")
    assert (done.returncode, report[:14]) == (2, "Unknown device")
