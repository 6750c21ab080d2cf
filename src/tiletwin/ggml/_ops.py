"""GGML's ops in terms of a device's, and the reasons for turning one down."""

import functools
from collections.abc import Callable

import numpy as np

from tiletwin._arrays import Array
from tiletwin._models import functions
from tiletwin._models.arithmetic import Arithmetic
from tiletwin._recording import as_one_step
from tiletwin.ggml._products import (
    NO_EXPERT,
    alibi_slopes,
    flash_attention,
    mul_mat,
    mul_mat_id,
    repeated,
    require_experts,
)
from tiletwin.ggml._tensors import FLOATS, INDICES, TILE_FORMATS, VIEWS, Node

Op = Callable[..., Array]
"""Called with the site's arithmetic, the node, and its sources' values."""

COPIES = ("CPY", "CONT", "DUP")
_GATES = {"REGLU": "relu", "GEGLU": "gelu", "SWIGLU": "silu", "GEGLU_ERF": "gelu_erf", "GEGLU_QUICK": "gelu_quick"}
_ROPE_NORMAL, _ROPE_NEOX = 0, 2
_INDEX_SOURCES = {"GET_ROWS": 1, "SET_ROWS": 1, "ROPE": 1, "MUL_MAT_ID": 2, "ADD_ID": 2}


def _binary(unit: Arithmetic, node: Node, a: Array, b: Array) -> Array:
    b = repeated(b, a.shape)
    return functions.divide(unit, a, b) if node.op == "DIV" else unit.run(node.op.lower(), a, b)


def _add_id(unit: Arithmetic, node: Node, x: Array, biases: Array, ids: Array) -> Array:
    require_experts(ids, biases.shape[2])
    return np.where(ids[0, ..., None] == NO_EXPERT, x, unit.add(x, biases[0, 0, ids[0]]))


def _scale(unit: Arithmetic, node: Node, x: Array) -> Array:
    scaled = unit.mul(x, node.real(0))
    return unit.add(scaled, node.real(1)) if node.real(1) else scaled


def _halves(node: Node, first: Array, second: Array | None) -> tuple[Array, Array]:
    """A GLU's gate and value come as two tensors, or side by side in either order."""
    if second is not None:
        return first, second
    width = node.shape[3]
    left, right = first[..., :width], first[..., width : 2 * width]
    return (right, left) if node.integer(1) else (left, right)


def _gated(unit: Arithmetic, node: Node, first: Array, second: Array | None = None) -> Array:
    gate, value = _halves(node, first, second)
    if node.op == "SWIGLU":
        return unit.run("silu_mul", gate, value)
    return unit.mul(functions.apply(unit, _GATES[node.op], gate), value)


def _swiglu_oai(unit: Arithmetic, node: Node, first: Array, second: Array | None = None) -> Array:
    gate, value = _halves(node, first, second)
    gate, value = np.minimum(gate, node.real(3)), np.clip(value, -node.real(3), node.real(3))
    return unit.mul(unit.mul(gate, unit.run("sigmoid", unit.mul(gate, node.real(2)))), unit.add(value, 1))


def _soft_max(unit: Arithmetic, node: Node, x: Array, mask: Array | None = None, sinks: Array | None = None) -> Array:
    x = unit.scaled(x, node.real(0))
    if mask is not None:
        mask = repeated(mask[:, :, : x.shape[2]], x.shape)
        x = unit.add(x, unit.mul(mask, alibi_slopes(x.shape[1], node.real(1))) if node.real(1) > 0 else mask)
    if sinks is not None:
        x = np.concatenate([x, np.broadcast_to(sinks.reshape(-1, 1, 1), (*x.shape[:3], 1))], -1)
    return unit.run("softmax", x)[..., : node.shape[3]]


@functools.lru_cache(maxsize=4)
def _rope_tables(parameters: bytes, positions: bytes, factors: bytes) -> Array:
    """Cosines and signed sines for each position and column. The host makes them in float32, as ggml does."""
    _, width, mode, keeps_fractions, trained = np.frombuffer(parameters, np.int32, 5).tolist()
    base, scale, extrapolation, size, fast, slow = np.frombuffer(parameters, np.float32, 6, 20)
    position = np.frombuffer(positions, np.int32)
    steps = np.full((len(position), width // 2), base ** np.float32(-2 / width))
    steps[:, 0] = position
    unscaled = np.multiply.accumulate(steps, 1) / (np.frombuffer(factors, np.float32)[: width // 2] if factors else 1)
    angle = unscaled * scale
    if extrapolation:  # YaRN
        with np.errstate(divide="ignore"):
            low, high = width * np.log(trained / (2 * np.pi * np.array([fast, slow]))) / (2 * np.log(base))
        if not keeps_fractions:
            low, high = np.floor(low), np.ceil(high)
        low, high = max(low, 0), min(high, width - 1)
        mix = (1 - np.clip((np.arange(width // 2) - low) / max(0.001, high - low), 0, 1)) * extrapolation
        angle = (angle * (1 - mix) + unscaled * mix).astype(np.float32)
        size = size * (1 - 0.1 * np.log(scale))
    cos, sin = np.cos(angle) * size, np.sin(angle) * size
    pairs = np.stack([np.stack(pair, 1 if mode == _ROPE_NEOX else 2) for pair in ((cos, cos), (-sin, sin))])
    return pairs.reshape(2, 1, len(position), 1, width).astype(np.float32)


@as_one_step
def _rope_tables_for(parameters: bytes, positions: Array, factors: Array | None) -> Array:
    return _rope_tables(
        parameters, positions.tobytes(), b"" if factors is None else factors.astype(np.float32).tobytes()
    )


def _rope(unit: Arithmetic, node: Node, x: Array, positions: Array, factors: Array | None = None) -> Array:
    """`x * cos + partner * sin`, where the partner is the other column of a pair."""
    tables = _rope_tables_for(bytes(node.raw.op_params), positions, factors)
    width, first = node.integer(1), node.integer(15)
    turned = x[..., first : first + width]
    pairs = turned.reshape(-1, 2, width // 2) if node.integer(2) == _ROPE_NEOX else turned.reshape(-1, 2)
    turned = unit.add(*unit.mul(np.stack([turned, pairs[:, ::-1].reshape(turned.shape)]), tables))
    return turned if width == x.shape[3] else np.concatenate([x[..., :first], turned, x[..., first + width :]], -1)


def _wkv6(
    unit: Arithmetic, node: Node, k: Array, v: Array, r: Array, bonus: Array, decay: Array, state: Array
) -> Array:
    """For each token, `r @ (bonus * kv + state)` and then `state = decay * state + kv`, with kv an outer product."""
    heads, size = k.shape[2:]
    state, bonus = state.reshape(-1, heads, size, size), bonus.reshape(heads, size, 1)
    k, v, r, decay = (x.reshape(len(state), -1, heads, size) for x in (k, v, r, decay))
    outputs = []
    for token in range(k.shape[1]):
        kv = unit.mul(k[:, token, :, :, None], v[:, token, :, None])
        outputs.append(unit.matmul(r[:, token, :, None], unit.add(unit.mul(kv, bonus), state)))
        state = unit.add(unit.mul(state, decay[:, token, :, :, None]), kv)
    return np.concatenate([np.stack(outputs, 1).reshape(-1), state.reshape(-1)])


OPS: dict[str, Op] = {
    "MUL_MAT": mul_mat,
    "MUL_MAT_ID": mul_mat_id,
    "FLASH_ATTN_EXT": flash_attention,
    "ADD_ID": _add_id,
    "ARGSORT": lambda unit, node, x: np.argsort(-x if node.integer(0) else x, kind="stable").astype(np.int32),
    **dict.fromkeys(("ADD", "SUB", "MUL", "DIV"), _binary),
    "SCALE": _scale,
    "FILL": lambda unit, node, x: np.full(node.shape, node.real(0), np.float32),
    "CLAMP": lambda unit, node, x: np.clip(x, node.real(0), node.real(1)),
    "RMS_NORM": lambda unit, node, x: unit.run("rms_norm", x, eps=node.real(0)),
    "NORM": lambda unit, node, x: unit.run("layer_norm", x, eps=node.real(0)),
    "SUM_ROWS": lambda unit, node, x: unit.run("row_sum", x),
    "SOFT_MAX": _soft_max,
    "ROPE": _rope,
    "RWKV_WKV6": _wkv6,
    **dict.fromkeys(_GATES, _gated),
    "SWIGLU_OAI": _swiglu_oai,
    **{name.upper(): lambda unit, node, x: functions.apply(unit, node.op.lower(), x) for name in functions.FUNCTIONS},
    **dict.fromkeys(COPIES, lambda unit, node, x: x),
    "CONCAT": lambda unit, node, a, b: np.concatenate([a, b], 3 - node.integer(0)),
    "REPEAT": lambda unit, node, x: np.broadcast_to(repeated(x, node.shape), node.shape),
}
ROW_OPS = ("GET_ROWS", "SET_ROWS")
"""These only address memory, so the graph's runner does them."""


def moves_blocks(node: Node) -> bool:
    """Such a copy keeps the bytes. Quantising their values again would not give them back."""
    return node.op in COPIES and node.type.block > 1 and node.source(0).type.name == node.type.name


def refusal(node: Node) -> str | None:
    """Why the device cannot run a node. Its data may not exist yet."""
    if node.op in VIEWS:
        return None
    if node.op not in OPS and node.op not in ROW_OPS:
        return "the op is not modelled"
    moves_only = node.op in (*COPIES, *ROW_OPS, "CONCAT", "REPEAT")
    gives_integers = node.type.name == "I32" and (moves_only or node.op == "ARGSORT")
    quantises = node.op in (*COPIES, "SET_ROWS") and node.type.name in TILE_FORMATS and node.view.strides[3] == 1
    if not (node.type.name in FLOATS or gives_integers or quantises):
        return f"a result of type {node.type.name} is not modelled"
    if node.type.block > 1 and node.source(0).type.name != "F32" and not moves_blocks(node):
        return "only F32 is quantised"  # narrower values often tie, and GGML's backends break ties differently
    for position, source in enumerate(node.sources):
        if source is None or (position == _INDEX_SOURCES.get(node.op) and source.type.name in INDICES):
            continue
        if source.type.name not in TILE_FORMATS and not source.type.name == node.type.name == "I32":
            return f"{source.type.name} has no device format"
        if source.type.block > 1 and source.view.strides[3] != 1:
            return "the view cuts across quantised blocks"
    if node.op == "ROPE" and node.integer(2) not in (_ROPE_NORMAL, _ROPE_NEOX):
        return "multimodal rotation is not modelled"
    if node.op == "FLASH_ATTN_EXT" and node.real(2):
        return "a cap on the scores is not modelled"
    if node.op == "FLASH_ATTN_EXT" and node.source(1).shape[1] != node.source(2).shape[1]:
        return "keys and values with different heads are not modelled"
    return None
