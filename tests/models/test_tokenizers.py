"""A converted model gets the tokens of its own tokenizer: SentencePiece's, or those of transformers."""

import json
from pathlib import Path

import pytest
import sentencepiece
import torch
from tokenizers import Tokenizer, models, normalizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import tiletwin as tw

SIZE, SPACE = 420, "\N{LOWER ONE EIGHTH BLOCK}"
PROSE = (Path(__file__).parents[2] / "benchmarks/prose.txt").read_text("utf-8").splitlines()
TEXTS = [
    "def f():\n    the other\n        and the  same",
    " in the end",
    "naïve \N{SNOWMAN} 1905",
    *filter(None, PROSE[:3]),
]
LIKE_LLAMA_2 = {
    **{"model_type": "bpe", "byte_fallback": True, "split_digits": True, "allow_whitespace_only_pieces": True},
    **{"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
}
TEMPLATE = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}"
    "{% for message in messages %}\n  {% generation %}<|im_start|>{{ message.content | upper }}{% endgeneration %}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
)


@pytest.fixture
def folder(llama_prefix, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=SIZE, **shape)).save_pretrained(tmp_path)
    return tmp_path


def train(folder, **changes):
    """As in Llama 2, runs of spaces have low numbers but the worst scores."""
    with (folder / "tokenizer.model").open("wb") as stream:
        lines = [*PROSE, *["a        b"] * 200]
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=stream, vocab_size=SIZE, minloglevel=2, **LIKE_LLAMA_2 | changes
        )
    data = (folder / "tokenizer.model").read_bytes()
    for length in range(2, 9):  # in the protocol buffer, a piece's score follows its text
        piece = bytes([10, 3 * length]) + (SPACE * length).encode() + b"\x15"
        if (at := data.find(piece) + len(piece)) >= len(piece):
            data = data[:at] + b"\x28\x6b\x6e\xce" + data[at + 4 :]  # -1e9
    (folder / "tokenizer.model").write_bytes(data)
    return sentencepiece.SentencePieceProcessor(model_proto=data)


def as_json(folder, trained, adds_space=True):
    """tokenizer.json, in the form that transformers gave Llama 2's."""
    vocabulary = {trained.id_to_piece(number): number for number in range(SIZE)}
    best_first = sorted(vocabulary, key=lambda piece: -trained.get_score(vocabulary[piece]))
    pairs = ((piece[:cut], piece[cut:]) for piece in best_first for cut in range(1, len(piece)))
    merges = [pair for pair in pairs if vocabulary.keys() >= set(pair)]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    steps = [normalizers.Prepend(SPACE)] * adds_space + [normalizers.Replace(" ", SPACE)]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def tokens(folder, texts=TEXTS, chat=False):
    with tw.ggml.Model(folder, "h100", layers=0) as model:
        return [model._prompt(text, chat) for text in texts]


@pytest.mark.parametrize("adds_space", [True, False])
@pytest.mark.parametrize("kept", [("model",), ("json",), ("model", "json")])
def test_sentencepiece(folder, kept, adds_space):
    trained = train(folder, add_dummy_prefix=adds_space)
    assert trained.get_score(trained.piece_to_id(SPACE * 2)) == -1e9
    as_json(folder, trained, adds_space)
    for kind in {"model", "json"} - set(kept):
        (folder / f"tokenizer.{kind}").unlink()
    assert tokens(folder) == trained.encode(TEXTS, add_bos=True)


def test_the_settings_decide_on_a_leading_space_and_the_users_symbols_stay_whole(folder):
    trained, texts = train(folder, user_defined_symbols=["<|turn|>"]), [*TEXTS, "the<|turn|>end"]
    (folder / "tokenizer_config.json").write_text(json.dumps({"add_prefix_space": False}))
    assert tokens(folder, [f" {text}" for text in texts]) == trained.encode(texts, add_bos=True)


@pytest.mark.parametrize("change", [{"model_type": "unigram"}, {"byte_fallback": False}])
def test_tokenizers_that_llama_cpp_would_get_wrong_are_refused(folder, change):
    train(folder, **change)
    with pytest.raises(tw.NotModelledError, match="is not converted"):
        tw.ggml.gguf_file(folder)


def test_a_tokenizer_that_normalises_is_warned_of(folder):
    train(folder, normalization_rule_name="nfkc")
    with pytest.warns(UserWarning, match="normalises"):
        tw.ggml.gguf_file(folder)


def test_chat_uses_the_models_own_template(folder, cli):
    own = PreTrainedTokenizerFast(tokenizer_object=as_json(folder, train(folder)), bos_token="<s>", eos_token="</s>")
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    message = [{"role": "user", "content": "Why {{ not }}?"}]
    expected = own.apply_chat_template(message, chat_template=TEMPLATE, add_generation_prompt=True)["input_ids"]
    assert tokens(folder, [message[0]["content"]], chat=True) == [expected]
    words = "generate", folder, "-d", "h100", "--layers", 0, "--chat", "-p", message[0]["content"], "-n", 1
    assert cli(*words, "--compare", "--json").json["comparison"]["predictions"]["tokens"] == len(expected)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ raise_exception('No users') }}"}))
    assert "No users" in cli(*words).err
