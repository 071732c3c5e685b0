"""Jobs through sshmr's library, and their peers. Each checks its own answer."""

import os
import sys
import time
from operator import add
from pathlib import Path

import peers

MILLION = 1_000_000
POINTS, DIMENSIONS, CENTRES, CHUNKS, ITERATIONS = 1_250_000, 20, 10, 8, 5  # 200 MB


def connect():
    import sshmr

    return sshmr.connect(cluster=os.environ.get("CLUSTER"))


def squares(_, number):
    yield number % 1000, number * number


def total(key, values):
    yield key, sum(values)


def integers_sshmr():
    import sshmr

    pairs = sshmr.map_reduce(range(MILLION), squares, total, combiner=total)
    assert sum(dict(pairs).values()) == (MILLION - 1) * MILLION * (2 * MILLION - 1) // 6


def integers_dask():
    import dask.bag as db

    bag = db.from_sequence(range(MILLION), npartitions=8).map(lambda n: list(squares(n, n)))
    pairs = bag.flatten().foldby(0, lambda a, b: (a[0], a[1] + b[1])).pluck(1).compute()
    assert sum(dict(pairs).values()) == (MILLION - 1) * MILLION * (2 * MILLION - 1) // 6


def second_job(**options):
    with connect() as client:
        first = client.run(input="in", **options).pairs
        with peers.timed():
            second = client.run(input="in", **options).pairs
    assert first == second != []


def top_urls():
    second_job(mapper='cut -d" " -f7', aggregate="count", top=10)


def tiny():
    second_job(job=Path(__file__).with_name("functions") / "words.py")


def assign(points, centres):
    """For each centre, the sum of its points, with their number in the last column."""
    import numpy as np

    nearest = ((centres**2).sum(1) - 2 * points @ centres.T).argmin(1)
    members = np.eye(len(centres))[nearest]
    return np.column_stack([members.T @ points, members.sum(0)])


def k_means(prepare):
    """`prepare` takes the chunks, and returns a function from centres to their sums."""
    import numpy as np

    chunks = np.split(np.random.RandomState(1).rand(POINTS, DIMENSIONS), CHUNKS)
    step, centres = prepare(chunks), chunks[0][:CENTRES]
    step(centres)
    with peers.timed(ITERATIONS):
        for _ in range(ITERATIONS):
            sums, earlier = step(centres), centres
            centres = sums[:, :-1] / sums[:, -1:]
    assert np.allclose(sums, sum(assign(chunk, earlier) for chunk in chunks))


def k_means_sshmr():
    with connect() as client:

        def prepare(chunks):
            points = client.scatter(chunks)
            return lambda centres: client.map_reduce(
                points, lambda _, chunk: [(0, assign(chunk, centres))], total
            )[0][1]

        k_means(prepare)


def k_means_dask():
    from distributed import Client

    with Client(n_workers=peers.CORES, threads_per_worker=1, dashboard_address=None) as client:

        def prepare(chunks):
            points = client.scatter(chunks)
            return lambda centres: sum(
                client.gather(client.map(assign, points, centres=centres, pure=False))
            )

        k_means(prepare)


def k_means_spark():
    from pyspark import SparkConf, SparkContext

    settings = SparkConf().setMaster(f"local[{peers.CORES}]").set("spark.driver.memory", "4g")
    with SparkContext(conf=settings.set("spark.ui.enabled", "false")) as spark:

        def prepare(chunks):
            points = spark.parallelize(chunks, CHUNKS).cache()
            return lambda centres: points.map(lambda chunk: assign(chunk, centres)).reduce(add)

        k_means(prepare)


def sweep(waits):
    import sshmr

    def wait(seconds):
        time.sleep(seconds)
        return seconds

    assert list(sshmr.map(wait, waits, cluster=os.environ["CLUSTER"])) == waits


def short_items():
    sweep([0.01] * 2000)


def uneven_waits():
    return [1 + n * 37 % 200 / 50 for n in range(200)]


def uneven_items():
    sweep(uneven_waits())


def uneven_ideal():
    Path("seconds").write_text(str(sum(uneven_waits()) / 24))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
