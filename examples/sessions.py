"""Each client's visits and requests: sshmr run examples/sessions.py -i 'access.log*'

A secondary sort: the key's first element groups, and the rest puts the values in order.
"""

from datetime import datetime

import sshmr

PAUSE_SECONDS = 30 * 60


def requests(path, line):
    client, _, _, when, zone = line.split()[:5]
    time = datetime.strptime(when + zone, "[%d/%b/%Y:%H:%M:%S%z]").timestamp()
    yield (client, time), time


def visits(key, times):
    sessions = count = 0
    previous = float("-inf")
    for time in times:
        sessions += time - previous > PAUSE_SECONDS
        count += 1
        previous = time
    yield key[0], (sessions, count)


steps = [sshmr.Step(requests, visits, key_fields=1)]
