"""Requests and bytes by HTTP status: sshmr run examples/log_report.py -i 'access.log*'"""

import re

import sshmr

RESPONSE = re.compile(r'" (\d{3}) (\d+|-)')


def mapper(path, line):
    match = RESPONSE.search(line)
    if match:
        status, size = match.groups()
        yield int(status), (1, 0 if size == "-" else int(size))
    else:
        sshmr.count("lines that are no request")


def reducer(status, totals):
    requests = sent = 0
    for count, size in totals:
        requests += count
        sent += size
    yield status, (requests, sent)


combiner = reducer
