"""The CPU time of an estimate, a whole model and a plan search, also as a ratio to a Python loop in the same run."""

import functools
import time
import timeit

import harness

import tiletwin as tw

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
    "h100 attention": ("attention", "h100", {"heads": 32, "kv_heads": 8, "head_dim": 128, "queries": 1, "keys": 2048}),
    "ipu21 gelu": ("gelu", "ipu21", {"rows": 1, "cols": 2208}),
    "ipu21 gemm": ("gemm_packed_out", "ipu21", {"rows": 128, "cols": 64, "k": 64, "revision": "0913"}),
}
MIXTRAL = {
    **{"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 32000},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2},
}


def baseline():
    return sum(number * number for number in range(1000))


def best(function, calls, repeats):
    return min(timeit.repeat(function, timer=time.process_time, number=calls, repeat=repeats)) / calls


def plan_siglip(dtype, batch):
    return tw.plan("siglip", batch=batch, dtype=dtype, device="ipu21")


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
    cases["model, seconds: Mixtral on h200"] = (lambda: tw.estimate_model(MIXTRAL, batch=8, device="h200"), 1, 1, 1)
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
