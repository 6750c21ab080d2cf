"""Radeons, TPUs, Trainium, x86, Arm, Apple and integers against NumPy's float32 matmul, at 1024 cubed."""

from functools import partial

import numpy as np
from harness import arguments, ratio, report

import tiletwin as tw

SIZE = 1024
SIXTEEN_BITS = ("dtype=bf16", "dtype=fp16", "dtype=bf16,accumulate=bf16", "dtype=fp16,accumulate=fp16")
MODES = {
    "rdna3": (*SIXTEEN_BITS, "dtype=bf16,instruction=dot2", "dtype=int8,clamp=true"),
    "rdna4": (*SIXTEEN_BITS, "dtype=bf16,wave_size=32", "dtype=bf16,instruction=dot2", "dtype=e4m3", "dtype=int4"),
    "tpu-v5e": ("dtype=bf16",),
    "tpu-v6e": ("schedule=wide", "schedule=dual"),
    "trainium3": ("dtype=bf16",),
    "x86": ("dtype=bf16", "dtype=fp16", "instruction=vdpbf16ps"),
    "arm": ("dtype=bf16", "dtype=bf16,ebf16=true", "dtype=fp16"),
    "apple-amx": SIXTEEN_BITS[1:],
    "h100": ("dtype=int8", "dtype=int8,clamp=true"),
}


def main():
    options = arguments(__doc__)
    floats = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32)
    integers = np.rint(2 * floats).clip(-8, 7).astype(np.int8)
    for chip, modes in MODES.items():
        for device in (f"{chip}:{mode}" for mode in modes):
            if options.only in device:
                operands = integers if "int" in device else floats
                run = partial(tw.matmul, *operands, device=device, threads=options.threads)
                limit = 25 if chip.startswith(("rdna3", "tpu")) else 15
                report(device, ratio(run, partial(np.matmul, *floats), min(options.repeats, 3)), limit)


if __name__ == "__main__":
    main()
