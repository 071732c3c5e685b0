import os
import sys
from operator import add, itemgetter

import dask
import dask.bag as db


def words(lines: db.Bag) -> db.Bag:
    return lines.map(str.split).flatten().frequencies()


def logs(lines: db.Bag) -> db.Bag:
    def add_size(total: int, fields: list[str]) -> int:
        return total + int(fields[9])

    # foldby rather than groupby, which would shuffle every record.
    return lines.map(str.split).foldby(itemgetter(6), add_size, 0, add, 0)


if __name__ == "__main__":
    job = {"words": words, "logs": logs}[sys.argv[1]]
    # By default a process takes six tasks at a time, which with eight files leaves cores idle.
    dask.config.set({"num_workers": int(os.environ["CORES"]), "chunksize": 1})
    totals = job(db.read_text(f"{os.environ['INPUT']}/*"))
    totals.map(lambda pair: f"{pair[0]}\t{pair[1]}").to_textfiles(
        f"{os.environ['OUTPUT']}/*.txt",
        last_endline=True,
    )
