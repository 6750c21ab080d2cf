"""Describes a Hugging Face tokenizer in GGUF's terms, so that llama.cpp gives the same tokens."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tiletwin._errors import InputError, NotModelledError
from tiletwin._extras import import_extra

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_SPLITS = {
    "llama-bpe": r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|",
    "qwen2": r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|",
}
"""llama.cpp's names for patterns, each with the part that tells it from the others."""
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_NEVER_MERGED = -1e30
_SAMPLE = "It  was the \N{LATIN SMALL LIGATURE FI}rst\nline."

_Entries = dict[int, tuple[str, int]]
"""Each token's text and type."""


def _steps(part: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if part and part["type"] == "Sequence":
        for step in part.get("pretokenizers") or part.get("normalizers") or ():
            yield from _steps(step)
    elif part:
        yield part


def _byte_level_splitting(tokenizer: dict[str, Any]) -> str:
    steps = list(_steps(tokenizer.get("pre_tokenizer")))
    kinds, model = [step["type"] for step in steps], tokenizer["model"]["type"]
    splits = {("Digits", "ByteLevel"): "smollm", ("ByteLevel",): "gpt-2"}.get(tuple(kinds))
    if splits and not (steps[-1].get("use_regex", True) and steps[0].get("individual_digits", True)):
        splits = None
    if kinds == ["Split", "ByteLevel"]:
        splits = next((name for name, part in _SPLITS.items() if part in steps[0]["pattern"].get("Regex", "")), None)
    if model != "BPE" or splits is None:
        raise NotModelledError(f"A {model} tokenizer that splits by {kinds} is not converted.")
    if steps[-1].get("add_prefix_space"):
        raise NotModelledError("A byte-level tokenizer with add_prefix_space is not converted.")
    if tokenizer.get("normalizer"):
        _warn_of_normalising()
    return splits


def _warn_of_normalising() -> None:
    message = "The model's tokenizer normalises text and llama.cpp does not, so unusual text may get other tokens."
    warnings.warn(message, stacklevel=2)


def _from_sentencepiece(path: Path) -> tuple[_Entries, dict[int, float], bool]:
    """The entries, their scores, and whether a space goes before the text."""
    sentencepiece = import_extra("sentencepiece", "ggml", "Reading tokenizer.model")
    try:
        model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    except RuntimeError as error:
        raise InputError(f"{path} is not a SentencePiece model: {error}") from None
    if model.normalize(_SAMPLE).replace(_SPACE, " ").lstrip(" ") != _SAMPLE:
        _warn_of_normalising()
    try:
        model.nbest_encode_as_ids("a", 2)
    except (RuntimeError, ValueError):
        pass  # only a unigram model has a second best
    else:
        raise NotModelledError("A unigram tokenizer is not converted, since llama.cpp would merge its pieces as BPE.")
    tests = {_UNKNOWN: model.is_unknown, _CONTROL: model.is_control, _UNUSED: model.is_unused, _BYTE: model.is_byte}
    entries, scores = {}, {number: model.get_score(number) for number in range(len(model))}
    for number, score in scores.items():
        text = model.id_to_piece(number)
        # The user's symbols are matched whole. They have the score 0, which one merged pair has too.
        plain = _USER_DEFINED if score == 0 and len(text) > 2 else _NORMAL
        entries[number] = text, next((kind for kind, test in tests.items() if test(number)), plain)
    return entries, scores, model.normalize("a").startswith(_SPACE)


def _from_merges(model: dict[str, Any]) -> tuple[_Entries, dict[int, float]]:
    """llama.cpp merges the pair whose piece has the best score. Numbers are no guide: Llama 2's spaces merge last."""
    scores: dict[int, float] = {}
    for rank, merge in enumerate(model["merges"]):
        scores.setdefault(model["vocab"]["".join(merge.split(" ") if isinstance(merge, str) else merge)], -rank)
    kinds = {text: _BYTE if re.fullmatch("<0x..>", text) else _NORMAL for text in model["vocab"]}
    return {number: (text, kinds[text]) for text, number in model["vocab"].items()}, scores


def _adds_space(tokenizer: dict[str, Any]) -> bool:
    return any(
        step["type"] == "Prepend"
        or (step["type"] == "Metaspace" and step.get("add_prefix_space", step.get("prepend_scheme") != "never"))
        for step in (*_steps(tokenizer.get("normalizer")), *_steps(tokenizer.get("pre_tokenizer")))
    )


def _add_pieces(writer: Any, path: Path, tokenizer: dict[str, Any], settings: dict[str, Any], size: int) -> _Entries:
    adds_space = _adds_space(tokenizer)
    if path.is_file():
        entries, scores, has_dummy_prefix = _from_sentencepiece(path)
        adds_space = adds_space if tokenizer else has_dummy_prefix
    else:
        entries, scores = _from_merges(tokenizer["model"])
    if sum(kind == _BYTE for _, kind in entries.values()) < 256:
        raise NotModelledError("A SentencePiece tokenizer without byte fallback is not converted.")
    stated = settings.get("add_prefix_space")
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(bool(adds_space if stated is None else stated))
    writer.add_token_scores([float(scores.get(number, _NEVER_MERGED)) for number in range(size)])
    return entries


def add_tokenizer(writer: Any, folder: Path, tokenizer: dict[str, Any], settings: dict[str, Any], size: int) -> None:
    """`tokenizer` is tokenizer.json, which a folder with tokenizer.model may lack, and `settings` its config."""
    if not tokenizer or (tokenizer["model"]["type"] == "BPE" and tokenizer["model"].get("byte_fallback")):
        entries = _add_pieces(writer, folder / "tokenizer.model", tokenizer, settings, size)
    else:
        writer.add_tokenizer_pre(_byte_level_splitting(tokenizer))
        writer.add_tokenizer_model("gpt2")
        entries = {number: (text, _NORMAL) for text, number in tokenizer["model"]["vocab"].items()}
    added = {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    for number, token in (added | {token["id"]: token for token in tokenizer.get("added_tokens", ())}).items():
        entries[number] = token["content"], _CONTROL if token.get("special") else _USER_DEFINED
    texts, types = zip(*(entries.get(number, (f"[PAD{number}]", _UNUSED)) for number in range(size)), strict=True)
    writer.add_token_list(texts)
    writer.add_token_types(types)
