"""Loads a transformers model and gives it a text, for the command line."""

from typing import Any

import torch

from tiletwin._errors import InputError, unknown
from tiletwin._extras import import_extra
from tiletwin.torch._layers import Module
from tiletwin.torch._unit import Tensor

LONGEST_SAMPLE = 512
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def pretrained(name: str, dtype: str | None) -> tuple[Module, Any]:
    """The model and its tokenizer, by name or folder. None keeps the checkpoint's dtype. No code of its own is run."""
    if dtype is not None and dtype not in _DTYPES:
        raise InputError(unknown("format for a model", dtype, list(_DTYPES)))
    transformers = import_extra("transformers", "transformers", "Loading a model by name")
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
        if config.is_encoder_decoder:
            raise InputError(f"{name} needs a decoder's input too. Call tiletwin.torch.compare with both.")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        return kind.from_pretrained(name, dtype=_DTYPES.get(dtype or "", "auto"), trust_remote_code=False), tokenizer
    except InputError:
        raise
    except Exception as error:  # each of the hub, the tokenizers and the weights' readers has errors of its own
        raise InputError(f"Cannot load {name}: {str(error).strip().partition(chr(10))[0]}") from None


def samples(model: Module, tokenizer: Any, text: str, batch: int) -> tuple[Tensor, bool]:
    """The text in so many parts, cut to one length so that none is padded. Also whether that left any of it out."""
    longest = min(LONGEST_SAMPLE, getattr(model.config, "max_position_embeddings", LONGEST_SAMPLE))
    parts = [text[len(text) * index // batch : len(text) * (index + 1) // batch] for index in range(batch)]
    whole = [len(tokenizer(part, truncation=True, max_length=longest + 1)["input_ids"]) for part in parts]
    if (length := min(longest, *whole)) < 2:
        raise InputError(f"The text is too short: each of its {batch} samples needs at least 2 tokens.")
    return torch.tensor(tokenizer(parts, truncation=True, max_length=length)["input_ids"]), max(whole) > length
