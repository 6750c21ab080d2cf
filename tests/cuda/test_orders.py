"""The orders of ATen's sums, against models that run the kernels' loops thread by thread."""

import numpy as np
import pytest

from tiletwin._units.cuda import orders
from tiletwin._units.cuda.folds import fold

from support import assert_same_words

ZERO = np.float32(0)


def rows(count, length):
    return np.random.default_rng(length).normal(1, 2, (count, length)).astype(np.float32)


def shuffled_down(values, add=np.add):
    values = list(values)
    while len(values) > 1:
        half = len(values) // 2
        values = [add(values[lane], values[lane + half]) for lane in range(half)]
    return values[0]


def block_reduced(values, add=np.add):
    return shuffled_down([shuffled_down(values[first : first + 32], add) for first in range(0, len(values), 32)], add)


def softmax_thread(row, thread, vector, shift):
    total = ZERO
    if shift:
        total += row[thread - shift] if thread >= shift else 0
        row = row[1024 - shift :]
    whole = len(row) - len(row) % (vector * 1024)
    for start in range(thread * vector, whole, 1024 * vector):
        total = sum(row[start : start + vector], total)
    return sum(row[whole + thread :: 1024], total)


@pytest.mark.parametrize(("length", "vector", "shift"), [(9217, 4, 0), (13001, 4, 3), (25001, 8, 5), (9300, 8, 1)])
def test_long_softmax(length, vector, shift):
    x = rows(3, length)
    expected = [block_reduced([softmax_thread(row, thread, vector, shift) for thread in range(1024)]) for row in x]
    assert_same_words(fold("sum", x, orders.long_softmax(length, vector, shift))[0, 0], np.array(expected))


def reduction_thread(row, thread, threads, width, vector, shift):
    if vector == 1:
        return sum(sum(row[thread + place * threads :: 4 * threads], ZERO) for place in range(4))
    totals = [ZERO] * vector
    if shift:
        totals[0] += row[thread - shift] if shift <= thread < vector else 0
        row = row[vector - shift :]
    whole = len(row) - len(row) % vector
    for start in range(thread * vector, whole, threads * vector):
        totals = [total + x for total, x in zip(totals, row[start:], strict=False)]
    if thread < width and whole + thread < len(row):
        totals[0] += row[whole + thread]
    return sum(totals)


@pytest.mark.parametrize(
    "launch",
    [
        (100, 1, 0, 32, 1, 1),
        (5, 1, 0, 4, 1, 1),
        (576, 4, 0, 128, 1, 1),
        (1031, 8, 3, 32, 1, 1),
        (9001, 4, 1, 32, 16, 1),
        (30011, 4, 2, 32, 4, 5),
        (3000, 1, 0, 1, 4, 11),
    ],
    ids=str,
)
def test_reduction(launch):
    length, vector, shift, width, height, blocks = launch
    x, size = rows(9, length), width * height

    def total(row):
        own = [reduction_thread(row, t, size * blocks, width, vector, shift) for t in range(size * blocks)]
        sums = [shuffled_down(map(shuffled_down, block)) for block in np.reshape(own, (blocks, height, width))]
        dealt = np.reshape([sum(sums[thread::size], ZERO) for thread in range(size)], (height, width))
        return shuffled_down(shuffled_down(dealt))

    assert_same_words(fold("sum", x, orders.reduction(*launch))[0, 0], np.array([total(row) for row in x]))


def fma(a, b, c):
    """float64 holds the product, and rounding twice changes one sum in 2^29."""
    return np.float32(float(a) * float(b) + float(c))


@pytest.mark.parametrize("length", [1, 7, 130, 1501])
def test_moments_of_a_row_that_is_not_whole_vectors(length):
    def thread(items):
        mean = spread = ZERO
        for count, x in enumerate(items, 1):
            distance = x - mean
            mean += distance / count
            spread = fma(distance, x - mean, spread)
        return mean, spread, np.float32(len(items))

    def combine(a, b):
        if not (a[2] and b[2]):
            return a if a[2] else b
        distance, share = b[0] - a[0], b[2] / (a[2] + b[2])
        return fma(distance, share, a[0]), fma(distance * distance * a[2], share, a[1] + b[1]), a[2] + b[2]

    x = rows(3, length)
    expected = [block_reduced([thread(row[t::512]) for t in range(512)], combine) for row in x]
    assert_same_words(fold("divided_moments", x, orders.by_warps(length, 512))[0], np.array(expected).T)
