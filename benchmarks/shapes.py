"""The shapes of real models against NumPy's float32 matmul, what a second thread gains, and large runs."""

import tracemalloc
from functools import partial
from itertools import product

import ml_dtypes
import numpy as np
from harness import arguments, ratio, report, seconds

import tiletwin as tw

DEVICES = ("h100:dtype=bf16", "n150:dtype=bf16,math_fidelity=HiFi4")
# The operands' shapes, and whether b is a weight, which is prepared once.
SHAPES = {
    "one row": ((1, 4096), (4096, 4096), True),
    "32 rows": ((32, 4096), (4096, 4096), True),
    "attention scores": ((32, 512, 64), (32, 64, 512), False),
    "attention values": ((32, 512, 512), (32, 512, 64), False),
    "K = 256,000": ((32, 256_000), (256_000, 64), False),
}
WEIGHT_DEVICES = (*DEVICES, "a100:dtype=bf16", "mi300x:dtype=bf16", "h100:dtype=fp16", "h100:dtype=e4m3")
UNPREPARED = {
    "float32": lambda w: w,
    "float32 .T": lambda w: w.T,
    "bf16 .T": lambda w: w.astype(ml_dtypes.bfloat16).T,
}


def weights(options, normal):
    row, w = normal((1, 4096)), normal((4096, 4096))
    for device, (form, make) in product(WEIGHT_DEVICES, UNPREPARED.items()):
        if options.only in (name := f"{device}, one row, unprepared {form}"):
            run = partial(tw.matmul, row, make(w), device=device, threads=options.threads)
            report(name, ratio(run, partial(np.matmul, row, w), options.repeats), 8)


def main():
    options = arguments(__doc__)
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    predict = partial(tw.matmul, threads=options.threads)

    weights(options, normal)
    for device in DEVICES:
        for name, (a_shape, b_shape, is_weight) in SHAPES.items():
            if options.only in f"{device}, {name}":
                a, b = normal(a_shape), normal(b_shape)
                run = partial(predict, a, tw.prepare(b, device) if is_weight else b, device=device)
                report(f"{device}, {name}", ratio(run, partial(np.matmul, a, b), options.repeats))
        if options.only in f"{device}, two threads":
            one, two = (partial(tw.matmul, *normal((2, 1024, 1024)), device=device, threads=n) for n in (1, 2))
            report(f"{device}, speed-up from two threads", ratio(one, two, options.repeats), beside="at least 1.8")

    if options.only in "diagnose":
        a, b = normal((2, 4096, 4096))
        run = partial(predict, a, b, device=DEVICES[0])
        dump = run()
        dump[100, 200] += 50
        diagnose = partial(tw.diagnose, "matmul", a, b, observed=dump, device=DEVICES[0], threads=options.threads)
        report("diagnose a faulty 4096-cubed dump, over one prediction", ratio(diagnose, run, 1), 3)

    if options.only in "8192":
        a, b = normal((2, 8192, 8192))
        small = min(seconds(partial(predict, a[:2048, :2048], b[:2048, :2048], device=DEVICES[0])) for _ in range(3))
        tracemalloc.start()
        large = seconds(partial(predict, a, b, device=DEVICES[0]))
        peak = tracemalloc.get_traced_memory()[1] + a.nbytes + b.nbytes
        report("8192 cubed, time for each product over 2048 cubed's", large / small / 64)
        report("8192 cubed, peak memory over inputs and output", peak / (3 * a.nbytes), 3)


if __name__ == "__main__":
    main()
