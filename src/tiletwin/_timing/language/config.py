"""Reads a Hugging Face `config.json` into the extents of a decoder."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tiletwin._errors import DeviceError, InputError, NotModelledError
from tiletwin._extras import import_extra
from tiletwin._timing.keywords import extent

_LARGEST_FILE = 2**22
_MOST_LAYERS = 10_000
_HUB_NAME = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?")
_NOT_MODELLED = {
    "latent attention": ("kv_lora_rank",),
    "an encoder": ("is_encoder_decoder", "cross_attention_layers"),
    "state-space or linear attention layers": ("state_size", "ssm_state_size", "mamba_d_state", "linear_key_head_dim"),
    "layers of several shapes": ("block_configs", "num_kv_shared_layers", "attention_chunk_size"),
}
_ENCODERS = re.compile(r"bert|^vit|^clip|^siglip|^electra|^mpnet")
# Where a file is silent, transformers ties these models' embeddings.
_TIED = ("gemma", "gpt2", "gpt_bigcode", "opt", "bloom", "falcon", "starcoder2", "cohere")


class Decoder(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    tied: bool
    windows: tuple[int | None, ...]
    """For each layer, the keys that a query may see."""
    gated: bool
    mlp: int
    expert_layers: int
    experts: int
    active_experts: int
    expert_mlp: int
    shared_mlp: int
    """Of the experts that every token takes."""
    quantised_by: str | None


def _fetched(name: str) -> Path:
    hub = import_extra("huggingface_hub", "ggml", "Fetching a model's config.json")
    try:
        return Path(hub.hf_hub_download(name, "config.json"))
    except Exception as error:  # the hub's errors and its HTTP client's have no common base
        raise InputError(f"{name} is not a file, and Hugging Face did not give its config.json: {error}") from None


def _loaded(source: Any) -> Any:
    if not isinstance(source, str | os.PathLike):
        config = getattr(source, "config", source)  # a model of transformers, or its configuration
        return config.to_dict() if hasattr(config, "to_dict") else config
    path = Path(source)
    named = isinstance(source, str) and _HUB_NAME.fullmatch(source) and path.suffix.lower() != ".json"
    path = _fetched(str(source)) if named and not os.path.exists(path) else path
    path = path / "config.json" if os.path.isdir(path) else path
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise InputError(f"{path} is too large for a config.json. The weights are not needed.")
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}.") from None


def _number(config: Mapping[str, Any], *names: str, default: int | None = None) -> int:
    for name in names:
        if config.get(name):
            try:
                return extent(config[name])
            except DeviceError as error:
                raise InputError(f"The configuration's {name}: {error}") from None
    if default is None:
        raise InputError(f"The configuration has no {names[0]}.")
    return default


def _windows(config: Mapping[str, Any], layers: int) -> tuple[int | None, ...]:
    window = _number(config, "sliding_window", default=0) if config.get("use_sliding_window", True) else 0
    if kinds := config.get("layer_types"):
        if not isinstance(kinds, list) or len(kinds) != layers:
            raise InputError(f"The configuration's layer_types must list its {layers} layers.")
        for kind in sorted(set(map(str, kinds)) - {"full_attention", "sliding_attention"}):
            raise NotModelledError(f"Layers of the type {kind} are not priced.")
        return tuple(window or None if kind == "sliding_attention" else None for kind in kinds)
    usual = {"gemma2": 2, "gemma3_text": 6}.get(str(config.get("model_type")), 0)
    full_every = _number(config, "sliding_window_pattern", default=usual)
    first = _number(config, "max_window_layers", default=0)
    sliding = (layer >= first and not (full_every and (layer + 1) % full_every == 0) for layer in range(layers))
    return tuple(window or None if slides else None for slides in sliding)


def _expert_layers(config: Mapping[str, Any], layers: int) -> int:
    step = _number(config, "decoder_sparse_step", default=1)
    first, dense = _number(config, "first_k_dense_replace", default=0), config.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise InputError("The configuration's mlp_only_layers must be a list.")
    return sum((layer + 1) % step == 0 and layer not in dense for layer in range(first, layers))


def read_decoder(source: object) -> Decoder:
    """Of a model that also sees or hears, only the text decoder is read."""
    outer = _loaded(source)
    config = (outer.get("text_config") or outer) if isinstance(outer, Mapping) else outer
    if not isinstance(config, Mapping):
        raise InputError(f"Expected a config.json, its contents or a model's name, not {type(config).__name__}.")
    kind = str(config.get("model_type", ""))
    for feature, names in _NOT_MODELLED.items():
        for name in filter(config.get, names):
            raise NotModelledError(f"The configuration has {name}. Models with {feature} are not priced.")
    if _ENCODERS.search(kind):
        raise NotModelledError(f"{kind} is an encoder. Only decoders are priced.")

    layers = _number(config, "num_hidden_layers", "n_layer", "num_layers")
    if layers > _MOST_LAYERS:
        raise InputError(f"A model may have at most {_MOST_LAYERS:,} layers, not {layers:,}.")
    hidden, heads = (
        _number(config, "hidden_size", "n_embd", "n_embed"),
        _number(config, "num_attention_heads", "n_head"),
    )
    one_kv_head = config.get("multi_query") and not config.get("new_decoder_architecture")
    mlp = _number(config, "intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size", default=0)
    activation = config.get("hidden_act") or config.get("activation_function") or config.get("activation")
    gated = kind.startswith("gemma") or (activation in ("silu", "swish", "swiglu") if activation else bool(mlp))
    experts = _number(config, "num_local_experts", "num_experts", "n_routed_experts", default=0)
    active = _number(config, "num_experts_per_tok", "experts_per_token") if experts else 0
    if active > experts:
        raise InputError(f"Each token takes {active} experts, but there are {experts}.")
    expert_layers = _expert_layers(config, layers) if experts else 0
    expert_mlp = _number(config, "moe_intermediate_size", default=mlp)
    if not (mlp or expert_layers == layers) and gated:
        raise InputError("The configuration has no intermediate_size.")
    shared = expert_mlp * _number(config, "n_shared_experts", "num_shared_experts", default=0)
    quantisation = outer.get("quantization_config")
    return Decoder(
        hidden=hidden,
        heads=heads,
        kv_heads=1 if one_kv_head else _number(config, "num_key_value_heads", "num_kv_heads", default=heads),
        head_dim=_number(config, "head_dim", default=hidden // heads),
        vocabulary=_number(config, "vocab_size"),
        tied=bool(config.get("tie_word_embeddings", outer.get("tie_word_embeddings", kind.startswith(_TIED)))),
        windows=_windows(config, layers),
        gated=gated or bool(experts and not activation),
        mlp=mlp or 4 * hidden,
        expert_layers=expert_layers,
        experts=experts,
        active_experts=active,
        expert_mlp=expert_mlp,
        shared_mlp=_number(config, "shared_expert_intermediate_size", "shared_intermediate_size", default=shared),
        quantised_by=str(quantisation.get("quant_method")) if isinstance(quantisation, Mapping) else None,
    )
