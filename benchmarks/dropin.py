"""Microseconds for a small call through tiletwin.ttnn, and how many times the same op's direct call that is."""

from functools import partial

import numpy as np
from harness import arguments, ratio, report, seconds

import tiletwin as tw
import tiletwin.ttnn as ttnn

CALLS = 200


def repeated(function):
    return lambda: [function() for _ in range(CALLS)]


def main():
    options = arguments(__doc__)
    device = ttnn.open_device(chip="n150", threads=options.threads)
    put = partial(ttnn.from_torch, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
    values = np.random.default_rng(0).standard_normal((1, 1, 32, 32), np.float32)
    matrix, row = values[0, 0], values[0, 0, 0]
    x, weight = put(values), put(row)
    cases = {
        "add": (partial(ttnn.add, x, x), (values, values)),
        "mul": (partial(ttnn.multiply, x, 0.3), (values, 0.3)),
        "gelu": (partial(ttnn.gelu, x), (values,)),
        "sum": (partial(ttnn.sum, x, -1), (values,)),
        "softmax": (partial(ttnn.softmax, x), (values,)),
        "rms_norm": (partial(ttnn.rms_norm, x, weight=weight), (values, row)),
        "layer_norm": (partial(ttnn.layer_norm, x, weight=weight, bias=weight), (values, row, row)),
        "matmul": (partial(ttnn.matmul, x, x), (values, values)),
        "linear": (partial(ttnn.linear, x, x, bias=weight), (values, matrix, row)),
        "attention": (partial(ttnn.transformer.scaled_dot_product_attention, x, x, x), (values,) * 3),
    }
    for name, (call, operands) in cases.items():
        if options.only in name:
            direct = partial(
                getattr(tw, name), *operands, device="n150:preset=ttnn,dtype=bf16", threads=options.threads
            )
            times = ratio(repeated(call), repeated(direct), options.repeats)
            each = min(seconds(repeated(call)) for _ in range(options.repeats)) / CALLS
            report(f"{name} of one tile, microseconds", each * 1e6, 1000, f"{times:.2f} times tw.{name}")


if __name__ == "__main__":
    main()
