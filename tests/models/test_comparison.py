"""Which layer is to blame, and why two runs differ. Each fault is planted, so the right answer is known."""

import copy
import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from models import random_models
from torch import nn

import tiletwin as tw
from tiletwin._models.trace import row_hashes

TEXT = "Whole models, on a card that is not there."
H100 = "h100:dtype=bf16"
SHAPE = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 3}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def llama(dtype=torch.bfloat16):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(initializer_range=0.1, **SHAPE)).to(dtype)


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.Linear(64, 8))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        return x + self.linear(nn.functional.normalize(x, dim=-1) * 8)


class Sink(nn.Module):
    """Like a real model's first token, which grows thousands of times larger than the others."""

    def forward(self, x):
        return torch.cat([x[:1] * 4096, x[1:]])


def test_a_planted_layer_comes_first_beside_a_huge_token():
    model = nn.Sequential(Residual(), Sink(), Residual(), Residual()).bfloat16()
    result = tw.torch.compare(model, torch.randn(16, 64).bfloat16(), device=H100, overrides={"2": "dtype=e5m2"})
    first, _, planted, *_ = result.layers
    assert planted.isolated < first.isolated  # the whole output's norm hides it
    assert result.ranking[0] == "2"
    assert planted.token_isolated == pytest.approx(np.mean(planted.by_token))
    assert planted.by_token[0] < 1e-3 < 0.01 < min(planted.by_token[1:])


@pytest.mark.parametrize("planted", range(3))
def test_a_planted_block_of_a_language_model_comes_first(planted):
    overrides = {f"layers.{planted}.mlp": "dtype=e4m3"}
    result = tw.torch.compare(llama(), torch.randint(99, (1, 9)), device=H100, overrides=overrides)
    assert result.ranking[0] == f"model.layers.{planted}"


def test_an_overflow_is_blamed_on_its_own_layer():
    model = mlp()
    model[0].bias.data[0], model[2].weight.data[0, 0] = -100, 1000  # the weight meets only zeros
    result = tw.torch.compare(model, torch.randn(4, 64), device="h100:dtype=e4m3")
    assert result.ranking[0] == "2"
    assert np.isfinite(result.layers[3].token_isolated)
    assert np.isnan(result.layers[3].token_accumulated)


def test_the_baseline_is_the_model_in_float64():
    model, x = mlp().bfloat16(), torch.randn(5, 64).bfloat16()
    result = tw.torch.compare(model, x, device=H100)
    with tw.torch.emulate(H100):
        actual = model(x)
    expected = copy.deepcopy(model).double()(x.double())
    by_token = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert result.layers[-1].token_accumulated == pytest.approx(by_token.mean().item(), 1e-9)
    assert result.layers[1].token_isolated == 0  # a relu is not blamed for the rounding of its input
    assert model[0].weight.dtype == torch.bfloat16


def test_exact_arithmetic_scores_far_below_a_card():
    model, tokens = llama(), torch.randint(99, (1, 9))
    card, exact = (tw.torch.compare(model, tokens, device=x).layers[-1] for x in (H100, f"{H100},exact=all"))
    assert exact.token_accumulated < 1e-5 < 1e-3 < card.token_accumulated


def test_layers_that_check_dtypes_and_models_that_refuse_float64():
    class Picky(nn.Linear):
        def forward(self, x):
            if x.dtype != torch.float32:
                raise TypeError("float32 only")
            return super().forward(x)

    for model in nn.LSTM(8, 8), nn.Conv1d(2, 4, 3):
        assert tw.torch.compare(model, torch.randn(3, 2, 8), device=H100).baseline == "the same weights in float64"
    assert "float32 only" in tw.torch.compare(Picky(8, 8), torch.randn(3, 8), device=H100).baseline


def test_a_table_made_for_the_baseline_is_not_kept():
    class Tabled(nn.Linear):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(8, dtype=x.dtype).cos()
            return super().forward(x * self.table)

    model = Tabled(8, 8)
    assert tw.torch.compare(model, torch.randn(3, 8), device=H100).baseline.endswith("float64")
    assert model.table.dtype == torch.float32


def test_a_decoding_step_leaves_its_cache_alone():
    model = llama()
    cache = model(torch.randint(99, (3, 5))).past_key_values
    step = torch.randint(99, (3, 1)), None, None, cache  # by position, since transformers has renamed the keyword
    result = tw.torch.compare(model, *step, device=H100)
    assert 0 < result.layers[-1].token_accumulated < 0.05
    assert (result.predictions.tokens, result.predictions.perplexity) == (3, None)
    assert tw.torch.compare(model, *step, device=H100, against_batch=1).divergence.verdict == "assumed"
    assert cache.get_seq_length() == 5


def test_a_masked_model_has_no_perplexity():
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SHAPE))
    scores = tw.torch.compare(model, torch.randint(99, (2, 9)), device=H100).predictions
    assert (scores.perplexity, scores.cpu_perplexity, scores.tokens) == (None, None, 18)
    assert scores.kl_divergence > 0


def test_padding_is_not_scored():
    model, tokens, mask = llama(torch.float32), torch.randint(99, (2, 9)), torch.ones(2, 9, dtype=torch.int64)
    mask[1, 5:] = 0
    result = tw.torch.compare(model, tokens, mask, device=H100)
    loss = model(tokens, mask, labels=tokens.masked_fill(mask == 0, -100)).loss
    assert result.predictions.cpu_perplexity == pytest.approx(loss.exp().item(), 1e-5)
    assert (result.predictions.tokens, len(result.tokens), len(result.layers[-1].by_token)) == (12, 14, 14)


def test_two_cards_part_at_their_first_product():
    result = tw.torch.compare(mlp(), torch.randn(8, 64), device=H100, against="a100:dtype=bf16")
    first = result.divergence.first_op
    assert (result.divergence.verdict, first.op, first.name, first.same_inputs) == ("differ", "addmm", "0", True)
    assert (first.settings["block"], first.settings["align_bits"]) == (("16", "8"), ("25", "24"))


def test_a_difference_in_an_approximate_op_is_not_put_down_to_the_cards():
    class Turning(nn.Module):
        def forward(self, x):
            return x.cos()

    found = tw.torch.compare(Turning(), torch.randn(8, 64), device="h100", against="mi300x").divergence
    assert found.first_op.why.endswith("differently. The op is approximate on mi300x, so a card need not differ here.")
    assert found.caveats == ["cos is approximate on mi300x"]


def test_against_the_cpu_both_sides_keep_the_models_formats():
    model, x = nn.Linear(64, 8).bfloat16(), torch.randn(5, 64).bfloat16()
    with tw.torch.emulate(f"{H100},exact=all"):
        actual = model(x).double()
    expected = model(x).double()
    result = tw.torch.compare(model, x, device=f"{H100},exact=all", against="cpu")
    assert result.layers[-1].accumulated == pytest.approx(((actual - expected).norm() / expected.norm()).item())


def test_the_first_op_and_token_of_a_planted_difference():
    model, tokens = llama(), torch.randint(99, (1, 24))
    overrides = {"layers.1.mlp.up_proj": "dtype=e5m2"}
    result = tw.torch.compare(model, tokens, device=H100, against=H100, overrides=overrides)
    assert result.divergence.first_op.name == "model.layers.1.mlp.up_proj"
    assert result.divergence.first_op.settings["dtype"] == ("e5m2", "bf16")
    assert [layer.name for layer in result.layers if layer.isolated] == ["model.layers.1"]
    with tw.torch.emulate(H100, overrides=overrides):
        ours = model(tokens).logits[0].double()
    with tw.torch.emulate(H100):
        theirs = model(tokens).logits[0].double()
    index, first = (ours.argmax(1) != theirs.argmax(1)).nonzero()[0].item(), result.predictions.first_token
    assert (first.index, first.device) == (index, f"<{ours[index].argmax()}>")
    assert [first.device_margin, first.baseline_margin] == [-x[index].topk(2)[0].diff().item() for x in (ours, theirs)]


@pytest.mark.parametrize(("device", "caveat"), [("a100", "cuBLAS takes K in order"), (H100, "no preset")])
def test_batches_that_agree_by_an_assumption_are_not_called_invariant(device, caveat):
    result = tw.torch.compare(mlp().bfloat16(), torch.randn(8, 64).bfloat16(), device=device, against_batch=1)
    assert (result.divergence.verdict, result.divergence.first_op) == ("assumed", None)
    assert any(caveat in text for text in result.divergence.caveats)
    assert "invariant" not in str(result)


def test_a_known_schedule_makes_batches_differ_or_agree(tmp_path):
    model, x = nn.Sequential(nn.Linear(512, 512, bias=False)).half(), torch.randn(8, 512).half()

    def divergence(settings):
        path = tmp_path / f"{len(settings)}.toml"
        tw.keep_schedule(path, "linear", x, model[0].weight, device="a100")
        tw.keep_schedule(path, "linear", x[:2], model[0].weight, device=f"a100:{settings}")
        return tw.torch.compare(model, x, device="a100", against_batch=2, schedules=path).divergence

    assert divergence("split_k=4,partial_dtype=fp16").first_op.settings["split_k"] == ("unset", "4")
    assert (divergence("dtype=fp16").verdict, divergence("dtype=fp16").caveats) == ("agree", [])


def test_a_batch_that_lies_between_the_positions_is_lined_up():
    """nn.MultiheadAttention flattens (position, sample), so a sample's rows are not the first ones."""
    model = nn.TransformerEncoderLayer(64, 4, 96, batch_first=True).bfloat16()
    overrides = {"linear2": "scaling=tensor,dtype=e4m3"}
    x = torch.randn(3, 5, 64).bfloat16()
    first = tw.torch.compare(model, x, device=H100, against_batch=1, overrides=overrides).divergence.first_op
    assert (first.name, first.rows, first.same_inputs) == ("linear2", 5, True)
    assert "one scale serves the whole batch" in first.why


def test_a_mixture_of_experts_and_its_loss():
    """The experts' counts and the loss are of the whole batch, and so they are no difference between two batches."""
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_key_value_heads=2, **SHAPE))
    tokens = torch.randint(99, (2, 6))
    result = tw.torch.compare(model, tokens, labels=tokens, device=H100)
    assert result.baseline == "the same weights in float64"
    assert result.predictions.cpu_perplexity == pytest.approx(model(tokens, labels=tokens).loss.exp().item(), 1e-5)
    found = tw.torch.compare(model.bfloat16(), tokens, labels=tokens, device="a100", against_batch=1).divergence
    assert (found.verdict, found.first_op) == ("assumed", None)


def test_a_model_that_mixes_its_samples():
    class Centred(nn.Module):
        def forward(self, x):
            return x - x.mean(0)

    first = tw.torch.compare(Centred(), torch.randn(8, 64), device="a100", against_batch=2).divergence.first_op
    assert (first.op, first.same_inputs) == ("sub", False)
    assert "mean in the model, which takes in the whole batch" in first.why


@pytest.mark.parametrize("batch", [0, 8, 1.5])
def test_a_batch_that_is_no_part_of_the_input(batch):
    with pytest.raises(tw.InputError, match="against_batch"):
        tw.torch.compare(mlp(), torch.randn(8, 64), device=H100, against_batch=batch)


def test_a_fingerprint_sees_every_bit():
    row = np.random.default_rng(0).standard_normal(33).astype(np.float32)
    flipped = np.tile(row.view(np.uint32), (33, 32, 1))
    flipped[np.arange(33), :, np.arange(33)] ^= np.uint32(1) << np.arange(32, dtype=np.uint32)
    others = [row, -row, row[::-1], *flipped.view(np.float32).reshape(-1, 33)]
    others = np.array([x for x in others if not np.isnan(x).any()])
    assert len(set(row_hashes(others))) == len(others)
    assert row_hashes(row) == row_hashes(np.pad(row, (0, 1 << 17)).astype(np.float64))


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}

    def handle_data(self, data):
        self.text += data


def test_the_report_keeps_tokens_as_text(tmp_path):
    class Tokenizer:
        def decode(self, tokens):
            return "".join(f'"><script onload="{token}">\x1b' for token in tokens)

    done, path = [], tmp_path / "report.html"
    options = {"device": "h100:dtype=e5m2", "tokenizer": Tokenizer(), "report": path, "progress": done.append}
    result = tw.torch.compare(llama(), torch.arange(9)[None], **options)
    page = Parsed(path)
    assert page.tags.isdisjoint({"script", "onload", "src", "href"})
    assert all(part in page.text for part in ('<script onload="8">', "model.layers.2", "Error by layer and token"))
    assert "\x1b" not in page.text + str(result)
    assert done == sorted(done)
    assert (len(done) > 20, done[-1]) == (True, 1)
    json.dumps(result.as_dict(), allow_nan=False)


def test_tokens_keep_their_spaces_and_whole_characters():
    pieces = [b" one", b" two", b"\xe4\xbd", b"\xa0\xe5", b"\xa5\xbd", b"!", b"\xe4"]

    class Tokenizer:
        def decode(self, tokens):  # as SentencePiece does
            return b"".join(pieces[token] for token in tokens).decode(errors="replace").removeprefix(" ")

    result = tw.torch.compare(llama(), torch.arange(7)[None], device=H100, tokenizer=Tokenizer())
    assert [token.text for token in result.tokens] == ["one", " two", "", "", "你好", "!", "\ufffd"]


def test_the_command_loads_a_folder(cli):
    llama().save_pretrained("model")
    letters = {"[UNK]": 0} | {chr(32 + index): index + 1 for index in range(95)}
    tokenizers = pytest.importorskip("tokenizers")
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="[UNK]"))
    inner.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained("model")
    words = "compare", "model", "-d", H100, "-p", TEXT
    data = cli(*words, "--batch", 2, "--against-batch", 1, "--report", "page.html", "--json").json
    assert "".join(token["text"] for token in data["tokens"]) == TEXT[:21]
    assert data["divergence"]["ops_compared"] > 20
    assert "Error by token" in Parsed("page.html").text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("model",), "two arrays, or a model"),
        (("a.npy", "b.npy", "-d", "h100"), "Two arrays take only"),
        (("model", "-d", "h100"), "--text or --prompt"),
        (("model", "-d", "h100", "-p", "x", "--against", "h1000"), "Unknown device"),
        (("model", "-d", "h100", "-p", "x", "--against-batch", 1), "larger --batch"),
        (("model", "-d", "h100", "-p", "x", "--report", "absent/page.html"), "no folder"),
        ((".", "-d", "h100", "-p", "x"), "Cannot load"),
    ],
)
def test_the_command_refuses(cli, words, message):
    outcome = cli("compare", *words)
    assert (outcome.status, message in outcome.err) == (2, True)


def in_ggml(path, device, text=TEXT, overrides=None, flash_attention=False, **options):
    with tw.ggml.Model(path, device, context=512, overrides=overrides, flash_attention=flash_attention) as model:
        return model.compare(text, **options)


def test_ggmls_baseline_does_not_quantise_activations(files):
    """The text is short, since some builds give 32 tokens or more to BLAS, in float32."""
    precise, plain = (in_ggml(files["Q8_0"], "h100:exact=all", TEXT[:20], against=x).layers[0] for x in (None, "cpu"))
    assert precise.token_isolated < 1e-3 < 3e-3 < plain.token_isolated


def test_a_planted_layer_in_ggml(files):
    overrides = {"blk.1.ffn_up": "dtype=e5m2"}
    assert in_ggml(files["F16"], "h100", overrides=overrides).ranking[0] == "blk.1"
    first = in_ggml(files["F16"], "h100", overrides=overrides, against="h100").divergence.first_op
    assert (first.op, first.name, first.settings["dtype"]) == ("MUL_MAT", "blk.1.ffn_up", ("e5m2", "fp16"))


@pytest.mark.parametrize(("kind", "flash"), [("F16", False), ("F16", True), ("rwkv6", False), ("experts", False)])
def test_ggmls_batches_agree_only_by_assumption(files, tmp_path, kind, flash):
    path = files.get(kind) or random_models.llama(tmp_path / "experts.gguf", "F16", experts=4)
    found = in_ggml(path, "h100", TEXT[:14], flash_attention=flash, against_batch=4).divergence
    assert (found.verdict, found.first_op) == ("assumed", None)
    assert not any("lined up" in caveat for caveat in found.caveats)


def test_ggmls_batches_differ_where_a_scale_spans_them(files):
    result = in_ggml(files["F16"], "h100", overrides={"blk.1.ffn_up": "dtype=e4m3,scaling=tensor"}, against_batch=16)
    assert (result.divergence.first_op.name, result.divergence.first_op.same_inputs) == ("blk.1.ffn_up", True)
    assert result.ranking[0] == "blk.1"


@pytest.mark.parametrize(("batch", "kernel"), [(12, "mmf"), (1, "mmvf")])
def test_llama_cpps_batches_part_where_its_kernel_changes(files, batch, kernel):
    found = in_ggml(files["F16"], "h100:preset=llama.cpp", TEXT[:25], against_batch=batch).divergence
    assert (found.first_op.name, found.first_op.settings["kernel"]) == ("blk.0.attn_q", ("cublas", kernel))
    assert any("cuBLAS takes K in order" in caveat for caveat in found.caveats)
    assert not any("no preset" in caveat for caveat in found.caveats)


def test_ggmls_tokens_spell_the_text(files):
    assert "你好 <b>" in "".join(token.text for token in in_ggml(files["F16"], "h100", "你好 <b>.").tokens)


def test_the_first_generated_token_that_differs(files, cli):
    devices = "h100:dtype=e5m2", "h100"
    words = "generate", files["F16"], "-p", "Hello", "-n", 12, "--json", "-d"
    data = cli(*words, devices[0], "--against", devices[1], "--report", "page.html").json
    theirs, found = cli(*words, devices[1]).json["tokens"], data["comparison"]["first_difference"]
    assert found["index"] == np.flatnonzero(np.subtract(data["tokens"], theirs))[0]
    assert min(found["device_margin"], found["cpu_margin"]) > 0
    assert "The bits first differ at MUL_MAT in blk.0.attn_q" in Parsed("page.html").text


def test_a_models_own_keyword_is_not_taken_from_it():
    class Scheduled(nn.Linear):
        def forward(self, x, *, progress):
            seen.append(progress)
            return super().forward(x)

    seen = []
    tw.torch.compare(Scheduled(8, 8), torch.randn(2, 8), device=H100, progress=0.25)
    assert set(seen) == {0.25}
