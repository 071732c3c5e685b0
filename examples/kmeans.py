"""k-means with numpy, on points that stay on the hosts: python examples/kmeans.py [INVENTORY]"""

import sys

import numpy as np

import sshmr


def make_points(chunks=12, rows=2000):
    rng = np.random.default_rng(0)
    middles = rng.uniform(-10, 10, (4, 3))
    return [rng.normal(middles[rng.integers(4, size=rows)]) for _ in range(chunks)]


def nearest(points, centres):
    return ((centres**2).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)


def add(centre, parts):
    sums, counts = zip(*parts)
    yield centre, (sum(sums), sum(counts))


def kmeans(client, chunks, centres, iterations=10):
    points = client.scatter(chunks)  # sent once; each iteration sends only the centres
    centres = centres.copy()

    def assign(_, chunk):
        labels = nearest(chunk, centres)
        for centre in np.unique(labels):
            members = chunk[labels == centre]
            yield centre, (members.sum(axis=0), len(members))

    for _ in range(iterations):
        for centre, (total, count) in client.map_reduce(points, assign, add, combiner=add):
            centres[centre] = total / count
    return centres


if __name__ == "__main__":
    chunks = make_points()
    with sshmr.connect(cluster=(sys.argv[1:] or [None])[0], packages=["numpy"]) as client:
        for centre in kmeans(client, chunks, chunks[0][:4]):
            print(*centre, sep="\t")
