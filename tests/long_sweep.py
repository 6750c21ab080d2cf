"""Holds the kernels against the plain models on over 100 million awkward cases, and prints the counts.

It is the suite's own checks, with more seeds and longer arrays. A mismatch stops it.
"""

import argparse
import functools
import time

import numpy as np
import pytest
from cuda import test_maths as maths
from gpu import test_integers as integers, test_plain_model as matrix
from tensix import test_plain_model as tensix

import tiletwin as tw
from tiletwin._families.matrix.device import mode_of
from tiletwin._formats.catalogue import find_format
from tiletwin._units.cuda import plain
from tiletwin._units.matrix.filter.decide import Filter
from tiletwin._units.matrix.plain import Product

from support import FLAVOURS, assert_same_words, awkward

UNITS = [*matrix.BUILT_IN, *matrix.CUSTOM, "tpu-v5e:dtype=bf16", "tpu-v6e:dtype=bf16,schedule=wide"]
INTEGERS = ["h100:dtype=int8", "x86:dtype=uint8", "rdna3:dtype=int8,clamp=true", "rdna4:dtype=int4,clamp=true"]
FILTERED = [
    f"{chip}:dtype={dtype},out_dtype=bf16{more}"
    for chip, dtype in (("h100", "bf16"), ("a100", "bf16"), ("h100", "fp16"))
    for more in ("", ",c_after_sum=true", ",split_k=2", ",split_k=2,split_merge=running,partial_dtype=bf16")
]


def two_flavours(seed):
    return FLAVOURS[seed % len(FLAVOURS)], FLAVOURS[seed // len(FLAVOURS) % len(FLAVOURS)]


def dot_products(text, seed):
    matrix.check_dot_products(text, seed, two_flavours(seed), 1 + (seed % 7 == 0), seed % 2, 96)
    return 96


def integer_dot_products(text, seed):
    device = tw.device(text)
    mode = mode_of(device)
    a, b, c = integers.operands(device.dtype, mode.k, seed)
    unit = mode.unit(mode.pairs[0])
    for row, starts, results in zip(a.tolist(), c.tolist(), tw.matmul(a, b, c, device).tolist(), strict=True):
        lines = (list(map(Product, row, column)) for column in b.T.tolist())
        assert results == [unit.plain(line, start) for line, start in zip(lines, starts, strict=True)]
    return c.size


def tensix_dot_products(text, seed):
    tensix.check_mvmul(text, seed, *two_flavours(seed), 1, 96)
    return 96


def tensix_elementwise(text, seed):
    tensix.check_eltwise(text, seed, *two_flavours(seed), 2000)
    return 3 * 2000


def sfpmad(is_wormhole, seed):
    tensix.check_sfpmad(is_wormhole, seed, *two_flavours(seed), seed % 2, 10_000)
    return 10_000


def special_functions(function, seed):
    any_words = np.random.default_rng(seed).integers(0, 2**32, 20_000, np.uint32).view(np.float32)
    x = np.concatenate([maths.inputs(seed, 5000), any_words])
    maths.check_special_function(function, x)
    return len(x)


def filtered(text, seed):
    rng, fmt = np.random.default_rng(seed), find_format(tw.device(text).dtype)
    depth, (flavour, of_c) = 128 + 16 * int(rng.integers(24)), two_flavours(seed)
    a, b = rng.standard_normal((256, depth), np.float32), rng.standard_normal((depth, 512), np.float32)
    a[3::4], b[:, -64:] = awkward(rng, (64, depth), fmt, flavour), awkward(rng, (depth, 64), fmt, flavour)
    c = np.zeros((256, 512), np.float32)
    c[::16, ::8] = awkward(rng, (16, 64), find_format("fp32"), of_c)
    run = functools.partial(tw.matmul, a, b, c, text, threads=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Filter, "suits", lambda *_: False)
        direct = run()
    assert_same_words(run(), direct, (text, seed))
    return c.size


KINDS = {
    "dot products of the floating-point units": (dot_products, UNITS, 2_000_000),
    "dot products of the integer units": (integer_dot_products, INTEGERS, 500_000),
    "dot products of Tensix": (tensix_dot_products, tensix.DEVICES, 500_000),
    "Tensix's add, sub and mul": (tensix_elementwise, tensix.DEVICES, 5_000_000),
    "SFPMAD": (sfpmad, [True, False], 22_000_000),
    "NVIDIA's special functions": (special_functions, maths.SPECIAL, 70_000_000),
    "filtered dot products, against the direct kernel": (filtered, FILTERED, 100_000_000),
}


def sweep(part, only=""):
    """The count of each kind. Every case of a kind runs at least once."""
    for name, (check, cases, wanted) in KINDS.items():
        if only in name:
            count = seed = 0
            while count < wanted * part:
                count += sum(check(case, seed) for case in cases)
                seed += 1
            yield name, count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", type=float, default=1, help="of the full count")
    parser.add_argument("--only", default="", help="run the kinds whose name holds this text")
    options = parser.parse_args()
    plain._square = functools.cache(plain._square)  # it has 2^17 inputs, and is most of a function's time
    for name, count in sweep(options.part, options.only):
        print(f"{name:<52}{count:>12,}  no mismatch  {time.process_time():.0f} s so far", flush=True)
