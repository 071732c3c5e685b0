"""A parameter sweep that continues where it stopped: python examples/sweep.py [INVENTORY]"""

import itertools
import random
import sys

import sshmr


def simulate(setting):
    """The mean wait in a queue, where each server takes one unit of time for a customer."""
    load, servers = setting
    rng = random.Random(str(setting))
    now, waited, free_at = 0.0, 0.0, [0.0] * servers
    for _ in range(customers := 20_000):
        now += rng.expovariate(load * servers)
        start = max(now, min(free_at))
        free_at[free_at.index(min(free_at))] = start + 1
        waited += start - now
    return waited / customers


if __name__ == "__main__":
    settings = list(itertools.product([0.3, 0.5, 0.7, 0.9], [1, 2, 4]))
    inventory = (sys.argv[1:] or [None])[0]
    waits = sshmr.map(simulate, settings, cluster=inventory, checkpoint="waits", progress=True)
    for (load, servers), wait in zip(settings, waits):
        print(f"{load}\t{servers}\t{wait:.3f}")
