"""Joins routes to airports: sshmr run examples/join.py --format csv -i airports.csv -i routes.csv

The 0 in its key puts the airport before its routes, so no route has to be held in memory.
"""

import sshmr


def tag(path, row):
    if "iata" in row:
        yield (row["iata"], 0), row["name"]
    else:
        yield (row["origin"], 1), (row["destination"], int(row["count"]))


def join(key, rows):
    name = None
    for row in rows:
        if isinstance(row, str):
            name = row
        else:
            yield key[0], (name, *row)


steps = [sshmr.Step(tag, join, key_fields=1)]
