"""The simulated job's code, and a sequential run of it to compare results with.

A record is a key and an origin, which says what made the record and from what. The salt stands
for whatever a mapper or reducer does differently on each attempt: it changes keys and counts.
Only tuples of integers are hashed, so a seed means the same in every process.
"""

from collections import defaultdict

HOT_STRIDE = 12  # every partition count in use divides it, so its multiples go to partition 0


def _key(skewed, *seed):
    draw = hash(seed) >> 8
    return draw % 5 * HOT_STRIDE if skewed and draw % 7 > 1 else draw % 11


def map_records(index, files, salt, skewed):
    return [
        (_key(skewed, index, file, n, salt), (0, index, salt, (file, n)))
        for file in files
        for n in range(1 + hash((index, file, salt)) % 3)
    ]


def reduce_records(stage, records, salt_of, skewed):
    groups = defaultdict(list)
    for key, origin in sorted(records):
        groups[key].append(origin)
    return [
        (_key(skewed, stage, key, salt_of(key)), (stage, key, salt_of(key), tuple(origins)))
        for key, origins in groups.items()
    ]


def by_hash(records, partitions):
    pieces = [[] for _ in range(partitions)]
    for record in records:
        pieces[record[0] % partitions].append(record)
    return pieces


def by_range(records, ranges, salt):
    """Boundaries come from a sample, so they may differ between attempts too."""
    keys = sorted({key for key, _ in records})
    pieces = [[] for _ in range(ranges)]
    for record in sorted(records):
        rank = keys.index(record[0]) + salt % 2
        pieces[rank * ranges // (len(keys) + 1)].append(record)
    return pieces


def run_each_task_once(work, skipped, result, skewed):
    """The result of a sequential run, in which each task does what `result` says that it did."""
    salts = {}
    origins = [origin for _, origin in result]
    while origins:
        stage, name, salt, sources = origins.pop()
        salts[stage, name] = salt
        if stage:
            origins += sources
    records = []
    for index, spec in enumerate(work.maps):
        files = [file for file in spec.files if file not in skipped]
        records += map_records(index, files, salts.get((0, index), 0), skewed)
    for stage in range(1, len(work.shuffles) + 1):
        records = reduce_records(stage, records, lambda k, s=stage: salts.get((s, k), 0), skewed)
    return records
