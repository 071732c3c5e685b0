"""Ranks airports by their routes: sshmr run examples/pagerank.py --format csv -i routes.csv

An airport with no departures shares its rank among all. That needs two totals, which go to every
bucket under a key that sorts before the bucket's airports.
"""

from functools import reduce
from zlib import crc32

from sshmr import Step

ITERATIONS, DAMPING, BUCKETS = 10, 0.85, 8
totals = {}


def routes(path, row):
    yield row["origin"], row["destination"]
    yield row["destination"], None


def link(airport, destinations):
    yield airport, (1.0, tuple(set(destinations) - {None}), None)  # ranks average 1 until the end


def place(airport):
    return crc32(airport.encode()) % BUCKETS, airport


def spread(airport, state):
    rank, links, _ = state
    yield place(airport), (0.0, links)
    for destination in links:
        yield place(destination), (rank / len(links), ())
    for bucket in range(BUCKETS):
        yield (bucket, None), (0.0 if links else rank, 1)


def add(key, values):
    yield key, reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), values)


def gather(key, values):
    [(_, (rank, rest))] = add(key, values)
    if key[1] is None:
        totals.update(share=rank / rest, airports=rest)
    else:
        yield key[1], (1 - DAMPING + DAMPING * (rank + totals["share"]), rest, totals["airports"])


def report(airport, state):
    yield airport, round(state[0] / state[2], 9)


iteration = Step(spread, gather, combiner=add, partition_fields=1)
steps = [Step(routes, link), *[iteration] * ITERATIONS, Step(report)]
