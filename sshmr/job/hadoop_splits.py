"""A map task for each file, cut only where Hadoop would cut it too.

Programs count on this when they skip a header, or make ids from their task's number.
"""

import math
from collections.abc import Sequence

from sshmr.job.plan import PlannedFile, Range
from sshmr.worker.spec import HadoopRules

MIN_SPLIT_BYTES = 4 << 20  # a program can tell where a split starts, so small files stay whole
BLOCK_BYTES = 128 << 20  # HDFS's
SLACK = 1.1  # a split may be this much too long, rather than leave a short one


def plan_splits(files: Sequence[PlannedFile], rules: HadoopRules) -> list[list[Range]]:
    share = sum(file.first["size"] for file in files) / rules["maps"]
    target = max(min(share, BLOCK_BYTES), rules["least_split"], MIN_SPLIT_BYTES)
    tasks = []
    for number, file in enumerate(files):
        size = file.first["size"]
        cuts = max(1, math.ceil(size / target - SLACK + 1)) if file.first["splittable"] else 1
        tasks += [[Range(number, size * n // cuts, size * (n + 1) // cuts)] for n in range(cuts)]
    return tasks
