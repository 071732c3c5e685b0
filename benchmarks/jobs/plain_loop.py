"""The sales job as one would write it without any framework."""

import csv
import json
import sys
from pathlib import Path

import peers

if __name__ == "__main__":
    totals = {}
    for path in Path(peers.INPUT).iterdir():
        with path.open(newline="") as file:
            for row in csv.DictReader(file) if "csv" in sys.argv[1] else map(json.loads, file):
                count, amount = totals.get(row["city"], (0, 0.0))
                totals[row["city"]] = count + 1, amount + float(row["amount"])
    Path(peers.OUTPUT).mkdir()
    Path(peers.OUTPUT, "part").write_text("".join(f"{peers.line(p)}\n" for p in totals.items()))
