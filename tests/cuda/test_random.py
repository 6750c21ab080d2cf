"""PyTorch's random numbers on CUDA, against cards' values and a thread-by-thread Philox."""

import csv
import itertools

import numpy as np
import pytest

import tiletwin as tw
from tiletwin._files.sources import load_all
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import BF16, FP32
from tiletwin._units.cuda.philox import PhiloxStream

from support import assert_same_words, floats, shared


def test_vectors():
    with shared("conformance/cuda/random_vectors.csv").open() as lines:
        rows = list(csv.reader(lines))[1:]
    assert len(rows) > 400
    for (_, op, seed, offset, count, blocks), group in itertools.groupby(rows, lambda row: row[:6]):
        indices, words = zip(*((int(row[6]), int(row[7], 16)) for row in group), strict=True)
        stream = PhiloxStream(int(seed), 256 * int(blocks or 864), int(offset))
        drawn = (stream.uniform if op == "rand" else stream.normal)(int(count))
        assert_same_words(drawn[list(indices)], floats(*words))


def philox(seed, counter):
    key, words = [seed % 2**32, seed >> 32], [counter >> shift & 2**32 - 1 for shift in (0, 32, 64, 96)]
    for _ in range(10):
        (p_high, p), (q_high, q) = divmod(0xD2511F53 * words[0], 2**32), divmod(0xCD9E8D57 * words[2], 2**32)
        words = [q_high ^ words[1] ^ key[0], q, p_high ^ words[3] ^ key[1], p]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return words


def test_the_tests_philox_gives_random123s_known_answer():
    assert philox(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def thread_draws(seed, offset, thread, used=4):
    for draw in itertools.count(offset // 4):
        for word in philox(seed, thread << 64 | draw)[:used]:
            yield np.float32(float(np.float32(word)) * 2.0**-32 + 2.0**-33)


@pytest.mark.parametrize(
    ("fmt", "count", "vector"), [(FP32, 2501, 1), (FP32, 2502, 2), (FP32, 2504, 4), (BF16, 5000, 8)]
)
def test_dropout(fmt, count, vector):
    seed, offset, threads = 2**63 + 5, 2**34 - 4, 512
    kept = np.empty(count, bool)
    for thread in range(threads):
        draws = thread_draws(seed, offset, thread, 2 if vector == 2 else 4)
        for start in range(thread * vector, count, threads * vector):
            kept[start : start + vector] = [next(draws) < np.float32(0.7) for _ in range(vector)]
    x = cast(np.random.default_rng(0).normal(size=count), fmt)
    stream = PhiloxStream(seed, threads, offset)
    result, mask = stream.dropout(x, 0.3, fmt)
    assert (mask == kept).all()
    assert_same_words(result, cast(x * kept * (1 / np.float32(0.7)), fmt))
    assert stream.offset == offset + 4 * -(-count // 2048)


def test_a_draw_that_rounds_to_one_becomes_zero():
    wide, narrow = (PhiloxStream(0, 2048).uniform(5000, fmt) for fmt in (FP32, BF16))
    assert (cast(wide, BF16) == 1).any()
    assert_same_words(narrow, cast(wide, BF16) % 1)


def test_an_empty_draw_leaves_the_offset():
    stream = PhiloxStream(0, 2048)
    assert stream.normal(0).shape == stream.uniform(0).shape == (0,)
    assert stream.offset == 0


def test_the_generator_draws_as_torchs_calls_in_turn():
    draws = tw.testing.cuda_generator(0, device="a100")
    first, second = draws.randn(512, 512), draws.rand((2, 4), dtype="bf16")
    assert_same_words(first[0, :3], floats(0xBF6CB6AD, 0xBED9C6B8, 0xC02934C5))  # a card's
    assert_same_words(first.ravel(), PhiloxStream(0, 108 * 2048).normal(512**2))
    assert_same_words(second.ravel(), PhiloxStream(0, 108 * 2048, 4).uniform(8, BF16))
    assert draws.offset == 8
    assert (tw.testing.cuda_generator(0, "v100").randn(512, 512) != first).any()


def test_the_generator_refuses_what_it_cannot_draw():
    for call in (
        lambda: tw.testing.cuda_generator(0, "mi300x"),
        lambda: tw.testing.cuda_generator(0.5),
        lambda: tw.testing.cuda_generator(0).rand(-1),
        lambda: tw.testing.cuda_generator(0).rand(2**40),
        lambda: tw.testing.cuda_generator(0).rand(4, dtype="fp64"),
        lambda: setattr(tw.testing.cuda_generator(0), "offset", 2),
    ):
        with pytest.raises(tw.TiletwinError):
            call()


def test_recipes_give_the_v100s_product_of_triton_issue_2377():
    recipe = "torch.randn:shape=512x512,format=fp16,device=cuda"
    a, b = load_all(f"{recipe},seed=0", recipe, device=tw.device("v100"))
    corner = tw.matmul(a[:2], b[:, :3], device="v100:out_dtype=fp16")
    assert (corner == np.float16([[1.1045, -36.9688, 31.4688], [6.3555, -19.6094, 34.0938]])).all()
    assert (tw.load("torch.randn:shape=512x512,format=fp16,device=v100,seed=0") == a).all()


def test_a_large_recipe_needs_its_card():
    assert_same_words(tw.load("torch.randn:shape=1,seed=0,device=cuda"), floats(0xBF6CB6AD))
    with pytest.raises(tw.InputError, match="depend on the card"):
        tw.load("torch.randn:shape=512x512,seed=0,device=cuda")
