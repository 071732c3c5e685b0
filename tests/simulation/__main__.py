"""Plays many seeded schedules, or shows one in full."""

import argparse
import sys
import time
from collections import Counter

from tests.simulation.scenario import draw
from tests.simulation.world import World


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=2000, help="how many schedules")
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--trace", type=int, metavar="SEED", help="print this schedule's events")
    options = parser.parse_args()
    if options.trace is not None:
        print(scenario := draw(options.trace))
        World(scenario, trace=print).play()
        return 0
    seen, failures = Counter(), {}
    for seed in range(options.first, options.first + options.count):
        scenario = draw(seed)
        seen["recoverable"] += scenario.recoverable
        try:
            seen.update(World(scenario).play().seen)
        except Exception as error:
            failures.setdefault(repr(error), []).append(seed)
    for name, count in sorted(seen.items()):
        print(f"{count:12,} {name}")
    for error, seeds in failures.items():
        print(f"{error}: {len(seeds):,} schedules, such as --trace {seeds[0]}")
    passed = options.count - sum(map(len, failures.values()))
    print(f"{passed:,} of {options.count:,} passed in {time.process_time():.0f} CPU seconds")
    return 1 if failures else 0


sys.exit(main())
