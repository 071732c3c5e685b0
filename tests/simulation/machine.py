"""A host's disk, and what its worker does with a command. It trusts the scheduler in nothing."""

from dataclasses import dataclass

from sshmr.scheduler import messages as m
from tests.simulation import records

RECORD_WEIGHT = 400  # each record counts as this many, so that a small job can be skewed


class Trouble(Exception):
    def __init__(self, machine, kind, **culprit):
        self.problem = m.Problem(machine.name, kind, kind, **culprit)


@dataclass
class Link:
    """One connection. A deaf host gets no commands, and a mute one's replies are lost."""

    session: int = 0
    state: str = "dead"


class Machine:
    def __init__(self, name, scenario):
        self.name = name
        self.scenario = scenario
        self.link = Link()
        self.boots = self.disk = 0
        self.outputs = {}  # by attempt: a list of records for each partition
        self.shards = {}  # by shard: records by partition, task and version
        self.mend()

    def mend(self):
        self.away_until = 0.0
        self.full = self.brimful = self.spoils = False
        self.failure = self.after_connecting = self.after_a_task = None
        self.blocked = set()  # peers that it cannot send to, though they may send to it
        self.bad_files = set()

    def run_map(self, order, salt):
        self._check_health()
        for file in self.bad_files.intersection(order.files):
            raise Trouble(self, "bad-input", file=file)
        output = records.map_records(order.index, order.files, salt, self.scenario.skewed)
        return m.TaskFinished(order.attempt, self._store(order, self._partition(0, output)))

    def run_reduce(self, order, salt):
        shard = self.shards.get(order.shard, {})
        pieces, (producers, digest, changed) = [], order.producers
        for partition in order.partitions:
            latest = {
                task: (int(version, 16), piece)
                for (p, task, version), piece in shard.items()
                if p == partition and changed.get(task, version) == version
            }
            total = sum(version for version, _ in latest.values()) % 2**256
            if (len(latest), total) != (producers, int(digest, 16)):
                raise Trouble(self, "damaged")
            pieces += ((partition, latest[task][1]) for task in sorted(latest))
        self._check_health()
        read = [record for _, piece in pieces for record in piece]
        if order.ranges:
            output = records.by_range(read, order.ranges, salt)
        else:
            reduced = records.reduce_records(
                order.stage, read, lambda key: salt, self.scenario.skewed
            )
            output = self._partition(order.stage, reduced)
        consumed = self._tally(pieces)
        return m.TaskFinished(order.attempt, self._store(order, output), consumed)

    def pack(self, order):
        if self.brimful:
            raise Trouble(self, "disk-full")
        bundle = {}
        for output in order.outputs:
            if output.attempt not in self.outputs:
                raise Trouble(self, "damaged", attempt=output.attempt)
            pieces = self.outputs[output.attempt]
            for partition in order.partitions:
                bundle[partition, output.task, output.version] = pieces[partition]
        if order.destination in self.blocked and order.destination != self.name:
            raise Trouble(self, "error")
        return bundle

    def accept(self, order, bundle):
        if self.full:
            raise Trouble(self, "disk-full")
        earlier = self.shards.get(order.shard, {})
        self.shards[order.shard] = {k: v for k, v in earlier.items() if k not in bundle} | bundle
        counts = dict.fromkeys(order.partitions, 0)
        for (partition, _, _), piece in bundle.items():
            counts[partition] += len(piece) * RECORD_WEIGHT
        return m.Shipped(order.transfer, counts)

    def read_part(self, order):
        if order.attempt not in self.outputs:
            raise Trouble(self, "damaged")
        return self.outputs[order.attempt][0]

    def _check_health(self):
        if self.full or self.failure:
            raise Trouble(self, self.failure or "disk-full")

    def _partition(self, stage, output):
        shuffles = self.scenario.work.shuffles
        if stage == len(shuffles):
            return [output]
        return records.by_hash(output, shuffles[stage].partitions)

    def _store(self, order, pieces):
        if not self.spoils:
            self.outputs[order.attempt] = pieces
        return self._tally(enumerate(pieces))

    def _tally(self, pieces):
        count = digest = 0
        for partition, piece in pieces:
            count += len(piece)
            digest += hash((partition, *piece)) if piece else 0
        size = count * self.scenario.record_bytes
        return m.Tally(count * RECORD_WEIGHT, size, f"{digest % 2**256:064x}")
