"""GGML's quantised blocks as the integers and scales that a kernel multiplies."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tiletwin._arrays import Array, padded

PANEL = 16
_IQ4_NL = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
_DOUBLED_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)


class IntegerBlocks(NamedTuple):
    """A value is `scale * sub_scale * code + offset * sub_offset`. What a type lacks is empty."""

    codes: Array
    scale: Array
    offset: Array = np.zeros((0, 0, 0), np.float32)
    sub_scales: Array = np.zeros((0, 0, 0), np.int8)
    sub_offsets: Array = np.zeros((0, 0, 0), np.int8)


def _half(raw: Array, start: int) -> Array:
    return np.ascontiguousarray(raw[..., start : start + 2]).view(np.float16).astype(np.float32)


def _fields(raw: Array, bits: int, run: int) -> Array:
    """Each `run` of bytes gives its lowest bits first, and then the next lowest."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Array = raw.reshape(*raw.shape[:2], -1, 1, run) >> shifts & 2**bits - 1
    return fields.reshape(*raw.shape[:2], -1).view(np.int8)


def _five_bits(raw: Array) -> Array:
    codes: Array = _fields(raw[..., 4:], 4, 16) | _fields(raw[..., :4], 1, 1) << 4
    return codes


def _q3_k(raw: Array) -> IntegerBlocks:
    codes = (_fields(raw[..., 32:96], 2, 32) | _fields(raw[..., :32], 1, 32) << 2) - 4
    sub_scales = (_fields(raw[..., 96:104], 4, 8) | _fields(raw[..., 104:108], 2, 4) << 4) - 32
    return IntegerBlocks(codes, _half(raw, 108), sub_scales=sub_scales)


def _with_minima(raw: Array, codes: Array) -> IntegerBlocks:
    """Q4_K and Q5_K pack eight scales and eight minima, of 6 bits each, into 12 bytes."""
    scales, minima, rest = np.split(raw[..., 4:16], 3, -1)
    unpacked = (
        np.concatenate([x & 63, low | x >> 6 << 4], -1) for x, low in ((scales, rest & 15), (minima, rest >> 4))
    )
    return IntegerBlocks(codes, _half(raw, 0), -_half(raw, 2), *(x.view(np.int8) for x in unpacked))


def _q6_k(raw: Array) -> IntegerBlocks:
    codes = (_fields(raw[..., :128], 4, 64) | _fields(raw[..., 128:192], 2, 32) << 4) - 32
    return IntegerBlocks(codes, _half(raw, 208), sub_scales=raw[..., 192:208].view(np.int8))


def _mxfp4(raw: Array) -> IntegerBlocks:
    exponent = raw[..., :1].astype(np.int32)
    halved = np.where(exponent == 255, np.float32("nan"), np.ldexp(np.float32(exponent > 1), exponent - 128))
    return IntegerBlocks(_DOUBLED_E2M1[_fields(raw[..., 1:], 4, 16)], halved)  # the card flushes the two least scales


DECODERS: dict[str, Callable[[Array], IntegerBlocks]] = {
    "Q8_0": lambda raw: IntegerBlocks(raw[..., 2:].view(np.int8), _half(raw, 0)),
    "Q4_0": lambda raw: IntegerBlocks(_fields(raw[..., 2:], 4, 16) - 8, _half(raw, 0)),
    "Q5_0": lambda raw: IntegerBlocks(_five_bits(raw[..., 2:]) - 16, _half(raw, 0)),
    "Q4_1": lambda raw: IntegerBlocks(_fields(raw[..., 4:], 4, 16), _half(raw, 0), _half(raw, 2)),
    "Q5_1": lambda raw: IntegerBlocks(_five_bits(raw[..., 4:]), _half(raw, 0), _half(raw, 2)),
    "IQ4_NL": lambda raw: IntegerBlocks(_IQ4_NL[_fields(raw[..., 2:], 4, 16)], _half(raw, 0)),
    "MXFP4": _mxfp4,
    "Q3_K": _q3_k,
    "Q4_K": lambda raw: _with_minima(raw, _fields(raw[..., 16:], 4, 32)),
    "Q5_K": lambda raw: _with_minima(raw, _fields(raw[..., 48:], 4, 32) | _fields(raw[..., 16:48], 1, 32) << 4),
    "Q6_K": _q6_k,
}
"""From the bytes of a matrix, as (row, block, byte), to arrays of (row, block, item)."""


def in_panels(x: Array) -> Array:
    """(row, ...) as (panel, item, row within the panel), with zeros for the last panel's missing rows."""
    if not x.size:
        return x
    x = padded(x, 0, PANEL)
    return np.ascontiguousarray(x.reshape(len(x) // PANEL, PANEL, -1).swapaxes(1, 2))


def decode(kind: str, raw: Array) -> IntegerBlocks:
    return IntegerBlocks(*map(in_panels, DECODERS[kind](raw)))
