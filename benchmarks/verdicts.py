"""Counts `diagnose`'s false verdicts, on sound dumps and on planted bugs."""

import argparse
import collections
import time

from planted_bugs import case, kind_of
from threadpoolctl import threadpool_limits

import tiletwin as tw

HELD_OUT = 4_000_000
"""No seed from here on was used in choosing diagnose's thresholds."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=HELD_OUT, help="the first seed")
    parser.add_argument("--count", type=int, default=300, help="of sound dumps, and of planted bugs")
    parser.add_argument("--only", default="", help="run the kinds of op whose name holds this text")
    options = parser.parse_args()
    threadpool_limits(1)
    counts, start = collections.defaultdict(collections.Counter), time.process_time()
    for seed in range(options.first, options.first + options.count):
        for has_bug in (False, True) if options.only in kind_of(seed) else ():
            op, arguments, device, distribution, kernel, bug, dump = case(seed, has_bug)
            found = tw.diagnose(op, **arguments, observed=dump, device=device, threads=1)
            is_wrong = (found.verdict == "fault") != has_bug
            if is_wrong:
                print(f"seed {seed}: {op}, {device}, {distribution}, {kernel}, {bug}: {found.summary}", flush=True)
            for kind in (kind_of(seed), "all"):
                counts[kind].update({"bugs" if has_bug else "sound": 1, "missed" if has_bug else "accused": is_wrong})
                counts[kind]["named"] += bool(has_bug and found.fault and found.fault.pattern)
    columns = ("sound", "accused", "bugs", "missed", "named")
    print(f"{'':<16}" + "".join(f"{name:>9}" for name in columns))
    for kind in sorted(counts, key=lambda kind: kind == "all"):
        print(f"{kind:<16}" + "".join(f"{counts[kind][name]:>9}" for name in columns))
    print(f"{time.process_time() - start:.0f} s of CPU")


if __name__ == "__main__":
    main()
