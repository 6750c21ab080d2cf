"""The special function unit and CUDA's maths, against cards' outputs and NVRTC's PTX."""

import csv

import numpy as np
import pytest
from cuda.ptx import interpret

from tiletwin._formats.catalogue import FP32
from tiletwin._units.cuda import maths, mufu
from tiletwin._units.cuda.plain import special

from support import FLAVOURS, assert_same_bits, assert_same_words, awkward, floats, run_lanes, shared

SPECIAL = ("ex2", "lg2", "rcp", "rsqrt", "sqrt", "sin", "cos")


def recorded(file, name):
    with shared(f"conformance/cuda/{file}.csv").open() as lines:
        rows = [[int(cell, 16) for cell in row[1:]] for row in csv.reader(lines) if row[0] == name]
    assert rows
    return np.array(rows, np.uint64).T


def inputs(seed, count):
    rng = np.random.default_rng(seed)
    edges = [0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 4, 0.25, -126, -127, 128, 3, -3, 0.5, 1e-40, 105615, -2e5]
    return np.concatenate([edges, *(awkward(rng, count, FP32, flavour) for flavour in FLAVOURS)], dtype=np.float32)


@pytest.mark.parametrize("function", SPECIAL)
def test_special_function_vectors(function):
    x, expected = (floats(*words) for words in recorded("mufu_vectors", function))
    assert_same_words(maths.evaluate(f"mufu.{function}", x), expected)


def check_special_function(function, x):
    expected = floats(*(special(function, word) for word in x.view(np.uint32).tolist()))
    assert_same_words(maths.evaluate(f"mufu.{function}", x), expected)


@pytest.mark.parametrize("function", SPECIAL)
def test_special_functions_equal_their_plain_model(function):
    check_special_function(function, inputs(0, 300))


def in_turns(word):
    return mufu.in_turns(word.view(np.float32)).bits


@pytest.mark.parametrize("function", SPECIAL)
def test_special_functions_of_an_a100(function):
    x, expected = (floats(*words) for words in recorded("mufu_a100", f"{function}.approx.ftz.f32"))
    angle = run_lanes(in_turns, x) if function in ("sin", "cos") else x
    assert_same_words(maths.evaluate(f"mufu.{function}", angle), expected)


def fnv(rows):
    state = np.full(rows.shape[1:], 0xCBF29CE484222325, np.uint64)
    for row in rows:
        state ^= row
        state *= np.uint64(0x100000001B3)
    return state


def hash_of(function, first):
    starts = first + 4096 * np.arange(2**14, dtype=np.uint32)

    class Outputs:
        shape = (4096, 2**14)

        def __iter__(self):
            for step in range(4096):
                yield maths.evaluate(f"mufu.{function}", (starts + step).view(np.float32)).view(np.uint32)

    return fnv(fnv(Outputs())[:, None])[0]


@pytest.mark.parametrize("function", SPECIAL)
@pytest.mark.parametrize("blocks", [slice(-1, None), pytest.param(slice(-1), marks=pytest.mark.slow)], ids=str)
def test_hashes_of_an_rtx_3060(function, blocks):
    for first, expected in recorded("mufu_hashes", function).T[blocks]:
        assert hash_of(function, int(first)) == expected


@pytest.mark.parametrize("function", ["exp", "exp2", "log", "rsqrt", "tanh", "erf"])
def test_maths_vectors(function):
    x, expected = (floats(*words) for words in recorded("libdevice_vectors", f"{function}f"))
    assert_same_words(maths.evaluate(function, x), expected)


@pytest.mark.parametrize("function", ["exp", "log", "log2", "tanh", "erf", "sin", "cos"])
def test_maths_equal_nvrtcs_code(function):
    x = inputs(1, 40)
    expected = floats(*(interpret(f"{function}f(x)", word) for word in x.view(np.uint32).tolist()))
    assert_same_bits(maths.evaluate(function, x), expected, lambda index: x[index])


def test_pow_equals_nvrtcs_code():
    rng = np.random.default_rng(2)
    edges = inputs(0, 0)
    x = np.concatenate([edges.repeat(len(edges)), inputs(2, 30), rng.uniform(0, 9, 200)], dtype=np.float32)
    y = np.concatenate([np.tile(edges, len(edges)), rng.normal(0, 1, 288), rng.normal(0, 40, 200)], dtype=np.float32)
    pairs = zip(x.view(np.uint32).tolist(), y.view(np.uint32).tolist(), strict=True)
    expected = floats(*(interpret("powf(x, y)", *pair) for pair in pairs))
    assert_same_bits(maths.evaluate("pow", x, y), expected, lambda index: (x[index], y[index]))


def test_activations_are_pytorchs_expressions():
    x = np.random.default_rng(3).normal(0, 3, 100).astype(np.float32)

    def cuda(expression, x):
        return floats(*(interpret(expression, word) for word in x.view(np.uint32).tolist()))

    denominator = cuda("1 + expf(-x)", x)
    assert_same_words(maths.evaluate("sigmoid", x), 1 / denominator)
    assert_same_words(maths.evaluate("silu", x), x / denominator)
    assert_same_words(maths.evaluate("gelu", x), cuda("x * 0.5f * (1 + erff(x * 0.70710678f))", x))
    inner = "0.79788456f * fmaf(x * x * x, 0.044715f, x)"
    assert_same_words(maths.evaluate("gelu_tanh", x), cuda(f"x * 0.5f * (1 + tanhf({inner}))", x))
