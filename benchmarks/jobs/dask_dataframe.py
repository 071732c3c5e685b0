import sys

import dask.dataframe as dd
import peers

if __name__ == "__main__":
    files = f"{peers.INPUT}/*"
    if sys.argv[1] == "words":
        lines = dd.read_csv(files, header=None, sep="\t", na_filter=False)[0]
        totals = lines.str.split(" ").explode().value_counts()
    elif sys.argv[1] == "logs":
        totals = dd.read_csv(files, header=None, sep=" ", usecols=[5, 7])
        totals = totals.assign(url=totals[5].str.split(" ").str[1]).groupby("url")[7].sum()
    else:
        totals = dd.read_csv(files, usecols=["city", "amount"])
        totals = totals.groupby("city")["amount"].agg(["count", "sum"])
    totals.to_csv(f"{peers.OUTPUT}/*.txt", sep="\t", header=False)
