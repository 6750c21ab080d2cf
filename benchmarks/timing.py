"""The CPU time of one estimate and of one plan search, also as a ratio to a plain Python loop in the same run."""

import functools
import time
import timeit

import harness

import tiletwin as tw
from tiletwin._timing.calibration import shipped
from tiletwin._timing.planning.request import read_space
from tiletwin._timing.planning.search import PlanSearch

CALLS = 500
ESTIMATES = {
    "h100 matmul": ("matmul", "h100:dtype=bf16", {"m": 4096, "k": 4096, "n": 4096}),
    "a100 matmul, K split searched": ("matmul", "a100", {"m": 1, "k": 65536, "n": 128, "dtype": "bf16"}),
    "n150 matmul": (
        "matmul",
        "n150:dtype=bf16,math_fidelity=HiFi2",
        {"m": 512, "k": 1024, "n": 1024, "grid": (8, 8), "memory": ("L1", "DRAM", "L1"), "plan": "tuned"},
    ),
    "p150 matmul, blocks cut": ("matmul", "p150", {"m": 20480, "k": 26624, "n": 26624}),
    "ipu21 gelu": ("gelu", "ipu21", {"rows": 1, "cols": 2208}),
    "ipu21 gemm": ("gemm_packed_out", "ipu21", {"rows": 128, "cols": 64, "k": 64, "revision": "0913"}),
}


def baseline():
    return sum(number * number for number in range(1000))


def best(function, calls, repeats):
    return min(timeit.repeat(function, timer=time.process_time, number=calls, repeat=repeats)) / calls


def plan_siglip(dtype, batch):
    return PlanSearch(read_space("siglip", tw.device("ipu21", dtype=dtype), {"batch": batch}, shipped()), 5)


def main():
    options = harness.arguments(__doc__)
    cases = {
        f"estimate, microseconds: {name}": (
            functools.partial(tw.estimate, kernel, device=device, **keywords),
            CALLS,
            1e6,
            100,
        )
        for name, (kernel, device, keywords) in ESTIMATES.items()
    }
    for dtype in ("fp16", "fp8"):
        for batch in (1, 2, 4):
            cases[f"plan, seconds: SigLIP {dtype}, batch {batch}"] = (
                functools.partial(plan_siglip, dtype, batch),
                1,
                1,
                10,
            )
    for name, (function, calls, scale, limit) in cases.items():
        if options.only in name:
            taken, unit = best(function, calls, options.repeats), best(baseline, CALLS, options.repeats)
            harness.report(name, taken * scale, limit, f"{taken / unit:,.1f} loops of 1,000 squares")


if __name__ == "__main__":
    main()
