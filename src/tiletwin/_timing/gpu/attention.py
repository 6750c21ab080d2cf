"""Fused attention on a GPU. A parameter is in cycles, unless its name says otherwise."""

from typing import NamedTuple

import numpy as np

from tiletwin._timing.model import CostModel, Parameters, Parts, formula, overlapped_pair

_QUERY_TILE = 128
_KEY_TILE = 64


class AttentionShape(NamedTuple):
    batch: float
    heads: float
    kv_heads: float
    head_dim: float
    queries: float
    keys: float
    """That the last query sees."""
    mean_keys: float
    """That a tile of queries works through."""
    cache_bytes: float
    sms: float
    fma_per_sm: float
    dram_per_cycle: float
    l2_bytes: float

    @property
    def moved(self) -> float:
        """Bytes: the queries, the result, and each key and value once."""
        per_column = 2 * self.heads * self.queries * 2 + 2 * self.kv_heads * self.keys * self.cache_bytes
        return self.batch * self.head_dim * per_column


def mean_keys(queries: int, keys: int, causal: bool, window: int | None) -> float:
    """Whole tiles, of which a causal mask skips those above the diagonal and a window those before it."""
    last = -(-keys // _KEY_TILE) * _KEY_TILE
    first = last - (queries - 1) // _QUERY_TILE * _QUERY_TILE * causal
    reach = min(last, window + _QUERY_TILE) if window else last
    if first >= reach:
        return reach
    return reach - (reach - first) ** 2 / (2 * (last - first))


def _no_quicker_than_dram(s: AttentionShape, parts: Parts) -> Parts:
    return parts | {"dram": parts["dram"] + np.maximum(0, s.moved / s.dram_per_cycle - sum(parts.values()))}


def _prefill(s: AttentionShape, p: Parameters) -> Parts:
    """A block takes one head's tile of queries through its keys. A pass before it applies RoPE and writes the cache."""
    load = s.batch * s.heads * np.ceil(s.queries / _QUERY_TILE) / s.sms
    multiply = _QUERY_TILE * 2 * s.head_dim / s.fma_per_sm * (1 + p["multiply_loss"])
    softmax = _QUERY_TILE * p["score"]
    setup = p["block_setup"] + p["block_column"] * s.head_dim**2 / _QUERY_TILE
    busy = load * (setup + s.mean_keys * (multiply + softmax))
    # With few blocks, the call lasts as long as the one that sees most keys.
    longest = np.minimum(s.keys + _KEY_TILE, 2 * s.mean_keys) * (multiply + softmax) * p["longest_share"]
    shown, waiting = overlapped_pair(busy, longest, p["overlap"])
    vectors = s.batch * s.queries * (s.heads + p["kv_weight"] * s.kv_heads)
    rate = s.dram_per_cycle + (s.moved <= s.l2_bytes) * s.sms * p["l2_bytes_per_sm"]
    parts = {
        "launch": p["launch"],
        "multiply": shown / busy * load * s.mean_keys * multiply,
        "softmax": shown / busy * load * s.mean_keys * softmax,
        "block set-up": shown / busy * load * setup + s.batch * p["sequence"],
        "longest block": waiting,
        "dram": vectors * (2 * s.head_dim * p["passes"] / rate + p["vector"] / s.sms),
    }
    return _no_quicker_than_dram(s, parts)


def _decode(s: AttentionShape, p: Parameters, group: float) -> Parts:
    """A block streams the cache for `group` heads. Where that leaves SMs idle, the keys are split and then merged."""
    blocks = s.batch * s.heads / group
    wanted = np.minimum(s.sms * p["wanted_waves"] / blocks, s.keys / p["split_keys"])
    splits = np.maximum(1, np.minimum(wanted, p["most_splits"]))
    setup = p["block_setup"] + (p["block_column"] + group * p["head_column"]) * s.head_dim
    streaming = np.maximum(s.keys / splits, p["tile_keys"]) * s.head_dim * s.cache_bytes / 2 * p["key_column"]
    busy = np.maximum(1, blocks * splits / (s.sms * p["blocks_per_sm"])) * (setup + streaming)
    shown, dram = overlapped_pair(busy, s.moved / s.dram_per_cycle * (1 + p["dram_loss"]), p["overlap"])
    return {
        "launch": p["launch"],
        "block set-up": shown * setup / (setup + streaming),
        "streaming": shown * streaming / (setup + streaming),
        "dram": dram,
        "merge": (1 - 1 / splits) * p["merge"],
    }


PREFILL = formula(
    "attention_prefill",
    _prefill,
    AttentionShape,
    {
        **{"launch": 18000, "multiply_loss": 0.3, "score": 0.03, "block_setup": 1000, "block_column": 2},
        **{"sequence": 30, "longest_share": 0.8, "overlap": 2, "passes": 2, "kv_weight": 2, "vector": 10},
        "l2_bytes_per_sm": 1,
    },
)
_DECODE_START = {
    **{"launch": 12000, "block_setup": 3000, "block_column": 5, "head_column": 1, "key_column": 0.1},
    **{"tile_keys": 64, "blocks_per_sm": 1, "most_splits": 40, "merge": 5000, "dram_loss": 0.1, "overlap": 3},
}
GROUPED_DECODE = formula(
    "attention_decode",
    lambda s, p: _decode(s, p, s.heads / s.kv_heads),
    AttentionShape,
    _DECODE_START | {"wanted_waves": 4, "split_keys": 128},
)
PER_HEAD_DECODE = formula(
    "attention_decode_per_head",
    lambda s, p: _decode(s, p, 1),
    AttentionShape,
    _DECODE_START | {"wanted_waves": 0.7, "split_keys": 512},
)


def kernel_for(library_card: str, s: AttentionShape) -> CostModel:
    """The choice that the library timed on this card makes: vLLM on the A100, and TensorRT-LLM on the others."""
    group = s.heads / s.kv_heads
    if library_card == "a100":
        return PREFILL if s.queries > 1 else PER_HEAD_DECODE if group == 1 else GROUPED_DECODE
    if s.queries > 1 or s.keys == 1:
        return PREFILL
    # Before Blackwell, the grouped kernel (XQA) must also fill a quarter of the SMs, at 128 keys a block.
    too_few = group == 1 or 4 * s.batch * s.kv_heads * max(1, s.keys // 128) < s.sms
    return PER_HEAD_DECODE if group > 32 or (too_few and library_card != "b200") else GROUPED_DECODE
