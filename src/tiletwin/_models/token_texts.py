"""Each token's share of a text."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]
_MOST_WAITING = 8


def numbered(tokens: list[int]) -> str:
    """For a model without a tokenizer."""
    return "".join(f"<{token}>" for token in tokens)


def token_texts(decode: Decode, tokens: Sequence[int]) -> list[str]:
    """Decoded alone, a token may lose its space or be half a character. A character goes to the token that ends it."""
    texts, context, done = [], 0, 0
    for end in range(1, len(tokens) + 1):
        text = decode(list(tokens[context:end]))
        if text.endswith("\ufffd") and end < min(done + _MOST_WAITING, len(tokens)):
            texts.append("")
            continue
        before = decode(list(tokens[context:done]))
        texts.append(text.removeprefix(before) if text.startswith(before) else decode(list(tokens[done:end])))
        context, done = done, end
    return texts
