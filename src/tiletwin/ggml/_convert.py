"""Finds a model's GGUF file, and converts a model in Hugging Face's layout once."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from tiletwin._arrays import Array
from tiletwin._errors import InputError, NotModelledError, TiletwinError
from tiletwin._extras import import_extra
from tiletwin._files.atomic import replacing
from tiletwin.ggml._tokenizer import add_tokenizer

_VERSION = 2
"""Of the conversion. It is part of a cached file's name."""
_FILES = ["*.json", "*.jinja", "tokenizer.model", "model*.safetensors"]
_ARCHITECTURES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe"}
"""Hugging Face's names, and GGUF's."""
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)(\..*)")
_OTHERWISE = "Convert it with llama.cpp's convert_hf_to_gguf.py, and pass the GGUF file."


def gguf_file(model: str | os.PathLike[str]) -> Path:
    """The path of a GGUF file for a file, a folder in Hugging Face's layout, or a name on Hugging Face."""
    path = Path(model)
    if os.path.isdir(path):
        return _converted(path)
    if not os.path.exists(path) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(model)) and path.suffix.lower() != ".gguf":
        return _converted(_downloaded(str(model)))
    try:
        with path.open("rb") as stream:
            magic = stream.read(4)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. A model is a GGUF file, a folder or a name such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct."
        ) from None
    if magic != b"GGUF":
        raise InputError(f"{path} is not a GGUF file: it starts with {magic!r}.")
    return path


def _downloaded(name: str) -> Path:
    hub = import_extra("huggingface_hub", "ggml", "Fetching a model")
    try:
        _read_config(Path(hub.hf_hub_download(name, "config.json")).parent)  # before gigabytes are fetched
        return Path(hub.snapshot_download(name, allow_patterns=_FILES))
    except TiletwinError:
        raise
    except Exception as error:  # the hub's errors and its HTTP client's have no common base
        raise InputError(f"{name} is not a file, and Hugging Face did not give it: {error}") from None


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None


def _unsupported(config: dict[str, Any]) -> Iterator[str]:
    kind = config["model_type"]
    if kind != "llama" and config.get("use_sliding_window"):
        yield "a sliding window"
    if kind.startswith("qwen3") and config.get("attention_bias"):
        yield "biases in attention"
    if kind == "qwen3_moe":
        if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
            yield "dense layers among its experts"
        if not config.get("norm_topk_prob"):
            yield "norm_topk_prob off"


def _read_config(folder: Path) -> dict[str, Any]:
    config = _read_json(folder / "config.json")
    kind = config.get("model_type") if isinstance(config, dict) else None
    if str(kind) not in _ARCHITECTURES or config.get("hidden_act", "silu") != "silu":
        known = ", ".join(_ARCHITECTURES)
        raise NotModelledError(f"Only the architectures {known} with SiLU are converted, not {kind}. {_OTHERWISE}")
    for feature in _unsupported(config):
        raise NotModelledError(f"A {kind} model with {feature} is not converted: llama.cpp would compute another.")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default" or config.get("quantization_config"):
        raise NotModelledError(f"A model with scaled RoPE or quantised weights is not converted. {_OTHERWISE}")
    return dict(config, rope_theta=rope.get("rope_theta", config.get("rope_theta", 10000.0)))


def _converted(folder: Path) -> Path:
    sources = sorted(path for pattern in _FILES for path in folder.glob(pattern))
    stamps = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in sources]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tiletwin")
    target = cache / f"llama-v{_VERSION}-{hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]}.gguf"
    if target.is_file():
        return target
    config, weights = _read_config(folder), [path for path in sources if path.suffix == ".safetensors"]
    if not weights:
        raise InputError(f"{folder} holds no model*.safetensors. {_OTHERWISE}")
    gguf = import_extra("gguf", "ggml", "Converting a model")
    try:
        architecture = _ARCHITECTURES[config["model_type"]]
        writer = gguf.GGUFWriter(None, architecture)
        _add_shape(writer, config)
        _add_tokenizer(writer, folder, config["vocab_size"])
        gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"])
        for key, values in _tensors(weights):
            if name := names.get_name(key, try_suffixes=(".weight", ".bias")):
                writer.add_tensor(name, _as_ggml(name, values, config))
            elif ".layers." in key and not key.endswith("inv_freq"):
                raise NotModelledError(f"{folder} has a tensor {key} that {architecture} does not use. {_OTHERWISE}")
        cache.mkdir(parents=True, exist_ok=True)
    except TiletwinError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError, OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot convert {folder}: {error!r}") from None
    with replacing(target) as stream:
        writer.write_header_to_file(Path(stream.name))
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return target


def _tensors(paths: list[Path]) -> Iterator[tuple[str, Array]]:
    """Experts are stacked, and may lie in several files."""
    experts: dict[str, dict[int, Array]] = {}
    for path in paths:
        with safetensors.safe_open(path, "numpy") as tensors:
            for key in tensors.keys():  # noqa: SIM118  (it is no dict)
                if expert := _EXPERT.fullmatch(key):
                    experts.setdefault(expert[1] + expert[3], {})[int(expert[2])] = tensors.get_tensor(key)
                else:
                    yield key, tensors.get_tensor(key)
    for key in list(experts):
        stack = experts.pop(key)
        yield key, np.stack([stack[number] for number in range(len(stack))])


def _head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _add_shape(writer: Any, config: dict[str, Any]) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head_size(config))
    if config["model_type"] == "qwen3_moe":
        writer.add_expert_count(config.get("num_experts") or config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])


def _add_tokenizer(writer: Any, folder: Path, size: int) -> None:
    whole, settings = folder / "tokenizer.json", folder / "tokenizer_config.json"
    tokenizer = {} if (folder / "tokenizer.model").is_file() and not whole.exists() else _read_json(whole)
    try:
        add_tokenizer(writer, folder, tokenizer, _read_json(settings) if settings.exists() else {}, size)
    except NotModelledError as error:
        raise NotModelledError(f"{error} {_OTHERWISE}") from None


def _as_ggml(name: str, values: Array, config: dict[str, Any]) -> Array:
    # Hugging Face rotates a head's two halves. So does llama.cpp for Qwen, but for llama it rotates neighbours.
    if config["model_type"] == "llama" and (".attn_q." in name or ".attn_k." in name):
        values = values.reshape(-1, 2, _head_size(config) // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    is_narrowed = values.ndim > 1 and ".ffn_gate_inp." not in name  # llama.cpp's converter keeps a router in F32
    return values.astype(np.float32).astype(np.float16 if is_narrowed else np.float32)
