import sys
from operator import itemgetter

import dask
import dask.bag as db
import peers

if __name__ == "__main__":
    workload, *variant = sys.argv[1:]
    # By default a process takes six tasks at a time, which with eight files leaves cores idle.
    dask.config.set({"num_workers": peers.CORES, "chunksize": 1})
    lines = db.read_text(f"{peers.INPUT}/*", blocksize="32MiB" if "sales" in workload else None)
    if variant:
        totals = lines.map(str.split).flatten().frequencies()
    else:
        merge = peers.merging(workload)
        # foldby rather than groupby, which would shuffle every record.
        folded = lines.map_partitions(peers.mapping(workload)).foldby(
            itemgetter(0), lambda a, b: (a[0], merge(a[1], b[1]))
        )
        totals = folded.pluck(1)
    totals.map(peers.line).to_textfiles(f"{peers.OUTPUT}/*.txt", last_endline=True)
