"""Times a function against a baseline in the same run."""

import argparse
import os
import platform
import time

import numpy as np
from threadpoolctl import threadpool_limits

_SHORT = 0.25


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="for both sides")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    options = parser.parse_args()
    threadpool_limits(options.threads)
    np.seterr(invalid="ignore")  # some baselines are given infinities
    print(f"{platform.machine()}, {options.threads} thread(s), best of {options.repeats}")
    return options


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def best_times(function, baseline, repeats):
    """The two take turns, so that both meet the same noise."""
    function()
    ours, theirs = [], []
    for _ in range(repeats):
        theirs.append(min(seconds(baseline) for _ in range(3)))
        time.sleep(0.15)  # BLAS threads spin for a while after a call, and would take our cores
        ours.append(seconds(function))
        if ours[-1] < _SHORT:  # the first run after the pause is cold, as the baseline's first is
            ours += [seconds(function) for _ in range(2)]
    return min(ours), min(theirs)


def ratio(function, baseline, repeats):
    ours, theirs = best_times(function, baseline, repeats)
    return ours / theirs


def report(name, measured, limit=None, beside=""):
    verdict = "" if limit is None else f"at most {limit}" + (" MISSED" if measured > limit else "")
    print(f"{name:<64}{measured:>8.2f}  {verdict:<18}{beside}".rstrip(), flush=True)
