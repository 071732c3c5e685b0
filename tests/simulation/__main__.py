"""Plays many seeded schedules, or shows one in full."""

import argparse
import sys
import time
from collections import Counter
from functools import partial

from tests.simulation.scenario import draw_jobs
from tests.simulation.world import World, play_together


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=2000, help="how many schedules")
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--trace", type=int, metavar="SEED", help="print this schedule's events")
    options = parser.parse_args()
    if options.trace is not None:
        print(*(jobs := draw_jobs(options.trace)), sep="\n")
        play_together([World(job, trace=partial(print, f"job{n}")) for n, job in enumerate(jobs)])
        return 0
    seen, failures = Counter(), {}
    for seed in range(options.first, options.first + options.count):
        try:
            for world in play_together(list(map(World, draw_jobs(seed)))):
                seen.update(world.seen, recoverable=world.scenario.recoverable)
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
