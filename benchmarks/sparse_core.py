"""The sparse core's speed, and its error against the paper, a TITAN V and its own full runs.

`--against FOLDER` also times the checkout of another release there, in turns with this one.
"""

import argparse
import inspect
import os
import subprocess
import sys
import time
from functools import partial

import numpy as np
from harness import arguments, report, seconds

from tiletwin import sparse_core
from tiletwin.sparse_core import Point, run_point

# Times for a 4096 cube, by the densities of A and B. Sparseloop's authors read them from Figure 21 of Wang et al.
PAPER = {
    (1.0, 1.0): 4600,
    (1.0, 0.4): 2500,
    (0.9, 1.0): 4160,
    (0.9, 0.4): 2300,
    (0.7, 1.0): 3300,
    (0.7, 0.4): 1820,
    (0.5, 1.0): 2690,
    (0.5, 0.4): 1480,
    (0.3, 1.0): 1930,
    (0.3, 0.4): 1100,
}
# Latency and FMAs a cycle of a TITAN V, from Accel-Sim's microbenchmarks.
WMMA = {"f32": (35.3523, 478.728), "f16": (33.0029, 509.426)}
VARIANTS = (
    "buffer_map=blocked",
    "omma_latency=1",
    "omma_latency=16",
    "bomma_steps=1",
    "skipped_issue=true",
    "policy=lrr",
)


def operands(m, k, n, density):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) * (rng.random(shape) < density) for shape in ((m, k), (k, n))]


def paper_errors(shape, config="", threads=1):
    points = [Point(*shape, *densities, config=config) for densities in PAPER]
    cycles = np.array([result.cycles for result in sparse_core.sweep(points, threads=threads)])
    ratios, wanted = cycles[1:] / cycles[0], np.array([*PAPER.values()])[1:] / PAPER[1.0, 1.0]
    return ratios, wanted, 100 * np.abs(ratios / wanted - 1).mean()


def speed(options):
    def cost(a, b, stepper, repeats):
        """Microseconds of CPU time for each instruction, with encoding, checking and both baselines included."""
        times = []
        for _ in range(repeats):
            start = time.process_time()
            instructions = sparse_core.simulate(a, b, stepper=stepper, threads=1).instructions
            times.append(time.process_time() - start)
        return 1e6 * min(times) / instructions

    for density in (1, 0.5, 0.1):
        compiled = cost(*operands(512, 2048, 512, density), "compiled", options.repeats + 1)
        plain = cost(*operands(128, 128, 128, density), "plain", 1)
        beside = f"{1 / compiled:.1f} million a second, {plain / compiled:.0f} times the plain stepper"
        report(f"ns a warp instruction, density {density}", 1000 * compiled, 500, beside)


def against(options):
    """Each side is a process of its own, which makes one whole call for each density that it is sent."""
    if not options.against:
        return
    script = f"""
import sys, time, numpy as np
from tiletwin.sparse_core import simulate
{inspect.getsource(operands)}
for line in sys.stdin:
    a, b = operands(512, 2048, 512, float(line))
    start = time.process_time()
    instructions = simulate(a, b, threads=1).instructions
    print(instructions / (time.process_time() - start), flush=True)
"""

    def start(**settings):
        env = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | settings
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen([sys.executable, "-c", script], env=env, text=True, **pipes)

    def rate(side, density):
        print(density, file=side.stdin, flush=True)
        return float(side.stdout.readline()) / 1e6

    path = os.pathsep.join([os.path.join(options.against, "src"), os.environ.get("PYTHONPATH", "")])
    with start() as this, start(PYTHONPATH=path) as other:
        for density in (1, 0.5, 0.1):
            ours, theirs = np.max([(rate(this, density), rate(other, density)) for _ in range(options.repeats + 1)], 0)
            beside = f"{ours / theirs:.2f} times as fast: {ours:.1f} million a second for {theirs:.1f}"
            report(f"% of the other release's time, density {density}", 100 * theirs / ours, 50, beside)


def large(options):
    for density in (1, 0.5):
        a, b = operands(4096, 4096, 4096, density)
        start = time.perf_counter()
        run = sparse_core.simulate(a, b, threads=options.threads)
        report(f"seconds for 4096 cubed, density {density}", time.perf_counter() - start, 30, f"{run.interval}")
        report("  and for all of its result", seconds(partial(getattr, run, "result")))


def sampling(options):
    errors, covered = [], []
    for densities in PAPER:
        for seed in range(4):
            full, part = (run_point(Point(512, 512, 512, *densities, seed, sample=sample)) for sample in ("all", 4))
            errors.append(100 * abs(part.cycles / full.cycles - 1))
            covered.append(part.interval[0] <= full.cycles <= part.interval[1])
    beside = f"{sum(covered)} of {len(covered)} intervals hold the full run"
    report("worst % error of 4 blocks in 16, at 512 cubed", max(errors), 1, beside)


def wmma(options):
    for sums, measured in WMMA.items():
        kernel = f"loop; next %r0; exit %r0; mma.dense.{sums} %r8, %r2, %r3"
        one, all_warps = (sparse_core.simulate(*operands(n, 4096, n, 1), kernel=kernel).cycles / 256 for n in (32, 128))
        for name, ours, theirs in zip(("latency", "throughput"), (one, 16 * 4096 / all_warps), measured, strict=True):
            report(f"% error of wmma {name}, {sums}", 100 * abs(ours / theirs - 1), 10, f"{ours:.1f} for {theirs:.1f}")


def paper(options):
    ratios, wanted, error = paper_errors((4096, 4096, 4096), threads=options.threads)
    for densities, ours, theirs in zip([*PAPER][1:], ratios, wanted, strict=True):
        print(f"  densities {densities}: {ours:.3f} for {theirs:.3f}")
    report("mean % error against the paper", error, 5)


def sensitivity(options):
    grid = [
        f"buffer_banks={banks},buffer_queue={depth}" for banks in (4, 5, 6, 7, 8) for depth in (2, 4, 8, 16, 32, 64)
    ]
    for config in (*grid, *VARIANTS):
        report(f"mean % error with {config}", paper_errors((128, 4096, 256), config, options.threads)[2])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--against")
    own, sys.argv[1:] = parser.parse_known_args()
    options = argparse.Namespace(**vars(arguments(__doc__)), **vars(own))
    for case in (speed, against, large, sampling, wmma, paper, sensitivity):
        if options.only in case.__name__:
            case(options)
