"""Bitmap im2col: a convolution's A operand, cut straight from the encoded feature map."""

import math

import numpy as np

from tiletwin._arrays import Array, padded
from tiletwin._parallel import ceil_div
from tiletwin.sparse_core._bitmaps import Encoded, count_before, from_parts, pack_bits
from tiletwin.sparse_core._jit import compiled, popcount
from tiletwin.sparse_core._shapes import LANES, STEPS


def window_length(stride: int) -> int:
    """The most pixels whose inputs lie within one 32-bit window of a row."""
    return ceil_div(LANES, stride)


@compiled
def _cut(
    words: Array, starts: Array, values: Array, runs: Array, taps: Array, stride: int, bitmaps: Array, packed: Array
) -> int:
    """`runs[strip]` lists each window's first bit and length. Returns how many values were packed."""
    total = 0
    for strip in range(len(bitmaps)):
        for step, tap in enumerate(taps):
            lane = 0
            for run in range(runs.shape[1]):
                word, shift = divmod(runs[strip, run, 0] + tap, LANES)
                pair = np.int64(words[word]) | np.int64(words[word + 1]) << LANES
                window = pair >> shift & 0xFFFFFFFF
                offset = starts[word] + popcount(pair & ((1 << shift) - 1))
                for pixel in range(runs[strip, run, 1]):
                    bit = 1 << pixel * stride
                    if window & bit:
                        bitmaps[strip, step] |= 1 << lane
                        packed[total] = values[offset + popcount(window & (bit - 1))]
                        total += 1
                    lane += 1
    return total


def _runs(corners: Array, stride: int) -> Array:
    """Split each strip of 32 pixels into runs that lie in one window. Unused places have length 0."""
    pixel = np.arange(corners.size)
    column = pixel % corners.shape[-1]
    first = np.flatnonzero((pixel % LANES == 0) | (column % window_length(stride) == 0))
    strip = first // LANES
    place = np.arange(len(first)) - np.searchsorted(strip, strip)
    runs = np.zeros((strip[-1] + 1, place.max() + 1, 2), np.int64)
    runs[strip, place] = np.stack([corners.ravel()[first], np.diff(first, append=corners.size)], -1)
    return runs


def im2col(
    x: Array, groups: int, filter_shape: tuple[int, ...], strides: tuple[int, ...], dilations: tuple[int, ...]
) -> tuple[Encoded, int]:
    """Lower each group of padded float32 `x` (images, channels, ...) to pixels by (channel, place in the filter).

    Also returns the mean number of windows that make up a strip, rounded up.
    """
    mask = x.ravel() != 0
    words = np.append(pack_bits(padded(mask, 0, LANES)), np.uint32(0))  # a window always reads two words
    values = np.compress(mask, x)

    def offsets(places: list[range]) -> Array:
        return np.asarray(np.ravel_multi_index(np.ix_(*places), x.shape))

    channels, axes = x.shape[1] // groups, list(zip(x.shape[2:], filter_shape, strides, dilations, strict=True))
    corners = [range(0, length - (size - 1) * dilation, stride) for length, size, stride, dilation in axes]
    runs = _runs(offsets([range(len(x)), range(1), *corners]), strides[-1])
    within = [range(0, size * dilation, dilation) for _, size, _, dilation in axes]
    taps = offsets([range(1), range(channels), *within]).ravel()
    windows = ceil_div(int(np.count_nonzero(runs[..., 1])), len(runs))
    group_starts = np.arange(groups) * channels * math.prod(x.shape[2:])
    runs = np.concatenate([runs + np.array([start, 0]) for start in group_starts])

    bitmaps = np.zeros((len(runs), ceil_div(len(taps), STEPS) * STEPS), np.uint32)
    packed = np.empty(min(values.size * math.prod(filter_shape), bitmaps.size * LANES), np.float32)
    total = _cut(words, count_before(words[:, None]), values, runs, taps, strides[-1], bitmaps, packed)
    return from_parts(bitmaps.reshape(len(runs), -1, STEPS), packed[:total]), windows
