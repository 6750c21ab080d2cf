"""Matmuls into bf16, which the filter speeds up: over NumPy's float32, and on hostile data over the direct kernel."""

from functools import partial

import numpy as np
import pytest
from harness import arguments, ratio, report

import tiletwin as tw
from tiletwin._units.matrix.filter.decide import Filter

SIZE = 1024
LIMITS = {1024: 3, 4096: 4, 8192: None}
HOSTILE_LIMIT = 1.2


def device(chip):
    return f"{chip}:dtype=bf16,out_dtype=bf16"


def hostile(a, b):
    half = SIZE // 2
    twice, opposed = np.hstack([a[:, :half]] * 2), np.vstack([b[:half], -b[:half]])
    masked, late = a.copy(), a.copy()
    masked[::2, 0], late[np.arange(SIZE) % 256 >= 48] = -np.inf, twice[np.arange(SIZE) % 256 >= 48]
    yield "every sum cancels", twice, opposed
    yield "sums cancel after an easy start", late, opposed
    yield "two columns in three cancel", twice, np.where(np.arange(SIZE) % 3, opposed, b)
    yield "tiny values", a * 2.0**-45, b
    yield "-inf in every other row", masked, b
    yield "40 rows that cancel", twice[:40], opposed
    yield "one small tile that cancels", np.hstack([a[:64, :128]] * 2), np.vstack([b[:128, :512], -b[:128, :512]])


def directly(run):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Filter, "suits", lambda *_: False)
        run()


def main():
    options = arguments(__doc__)
    rng = np.random.default_rng(0)

    def measure(name, run, baseline, limit):
        if options.only in name:
            report(name, ratio(run, baseline, options.repeats), limit)

    for depth, limit in LIMITS.items():
        a, b = rng.standard_normal((SIZE, depth), np.float32), rng.standard_normal((depth, SIZE), np.float32)
        for chip in ("h100", "a100"):
            run = partial(tw.matmul, a, b, device=device(chip), threads=options.threads)
            measure(f"{chip} bf16 into bf16, K = {depth}", run, partial(np.matmul, a, b), limit)
    a, b = rng.standard_normal((2, SIZE, SIZE), np.float32)
    for name, run in {
        "with a bias": partial(tw.linear, a, b.T, b[0], device=device("h100")),
        "split_k=4": partial(tw.matmul, a, b, device=device("h100") + ",split_k=4"),
    }.items():
        measure(f"h100 bf16 into bf16, {name}", partial(run, threads=options.threads), partial(np.matmul, a, b), 3)
    for name, left, right in hostile(a, b):
        run = partial(tw.matmul, left, right, device=device("h100"), threads=options.threads)
        measure(f"over the direct kernel: {name}", run, partial(directly, run), HOSTILE_LIMIT)


if __name__ == "__main__":
    main()
