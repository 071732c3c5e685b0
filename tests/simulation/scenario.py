"""A small job and the faults that will befall it, drawn from a seed."""

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import accumulate

from sshmr.scheduler import messages as m
from tests.simulation.faults import LASTING, PASSING

HOST_TIMEOUT = 12.0
# One of these must not fail a job whose input other hosts can read too.
SURVIVABLE = ("lose_host", "fill_disk", "fill_disk_to_the_brim", "spoil_disk")

RAM = 3  # of each host


@dataclass
class Scenario:
    seed: int
    work: m.Work
    rules: m.Policy
    faults: list[tuple[int, str, str]]  # after how many events, which fault, and on which host
    crashes: tuple[int, ...] = ()  # the coordinator dies after this many journal writes
    repeatable: bool = False
    skewed: bool = False
    record_bytes: int = 10
    slow_host: str | None = None
    noisy: bool = False  # events are delayed, reordered and repeated
    # For open work.
    offers: tuple[tuple[float, m.MapSpec], ...] = ()  # each map, and when it is first offered
    joins: dict[str, float] = field(default_factory=dict)  # when each late host is set up
    absent: tuple[str, ...] = ()  # those for which that fails
    late_slots: dict[str, int] = field(default_factory=dict)
    shunnings: dict[int, m.HostShunned] = field(default_factory=dict)  # before which offer
    cancelled_at: float | None = None
    # For a detached sweep.
    sleeps: tuple[float, ...] = ()  # when its caller does
    runners_end: float = 0

    @property
    def slots(self):
        return self.work.slots | self.late_slots

    @property
    def recoverable(self):
        """Whether the job has to succeed, and in full, with no help from its user."""
        kinds = Counter(kind for _, kind, _ in self.faults)
        lasting = [(kind, host) for _, kind, host in self.faults if kind in LASTING]
        if self.joins.keys() == self.slots.keys() or (self.joins and lasting):
            return False  # a passing fault may keep a host from joining
        if lasting:
            (kind, host), *more = lasting
            holders = [spec.hosts for spec in self.work.maps] + [tuple(self.work.slots)]
            if more or kind not in SURVIVABLE or (host,) in holders:
                return False
        return (
            kinds["fail_task"] <= self.rules.retries
            and kinds["fail_copy"] + kinds["garble_copy"] <= self.rules.retries + 2
            and kinds["wipe"] <= 3
        )


def draw_jobs(seed):
    """A client's jobs: for half of the seeds one closed job, and else up to three of any kind."""
    rng, first = random.Random(f"client {seed}"), draw(seed)
    if rng.random() < 0.5:
        return [first]
    others = (draw(rng.getrandbits(40), len(first.slots)) for _ in range(rng.choice((0, 1, 1, 2))))
    return [_opened(rng, job) if rng.random() < 0.6 else job for job in (first, *others)]


def draw_absence(seed):
    """A detached sweep whose caller keeps falling asleep, beside another job of its client."""
    rng, job = random.Random(f"absence {seed}"), draw(seed)
    runners = [name for name, count in job.slots.items() for _ in range(count)]
    sleeps = tuple(accumulate(rng.uniform(6, 9) for _ in range(rng.randint(1, 16))))
    sweep = Scenario(
        seed,
        m.Work(job.slots, is_open=True),
        m.Policy(host_timeout=HOST_TIMEOUT, detached=True),
        [],
        noisy=job.noisy,
        offers=tuple((0, m.MapSpec((0,), (name,), 0)) for name in runners),
        sleeps=sleeps,
        runners_end=sleeps[-1] + rng.uniform(-5, 5),
    )
    return [sweep, replace(job, faults=[], crashes=())][: rng.randint(1, 2)]


def _opened(rng, job):
    names, offers, time = list(job.slots), [], 0.0
    late = [name for name in names if rng.random() < 0.4]
    for number in range(rng.choice((0, 1, 3, 8, 20))):
        time += rng.choice((0, 0, 0, 0.7, 5))
        is_bound = rng.random() < 0.3
        offers.append((time, m.MapSpec((number,) * is_bound, (rng.choice(names),) * is_bound, 0)))
    needs = m.Needs()
    if rng.random() < 0.5:
        needs = m.Needs(min(job.slots.values()), rng.choice((0, 1, 2)), rng.choice((0, 1, RAM)))
    slots = {name: 0 if name in late else job.slots[name] for name in names}
    gpus = {name: tuple(rng.sample("012", 2)) for name in names}
    shunnings = [m.HostShunned(rng.choice(names), rng.random() < 0.7) for _ in range(3)]
    return replace(
        job,
        work=m.Work(slots, is_open=True, needs=needs, gpus=gpus),
        shunnings={rng.randrange(20): event for event in shunnings if rng.random() < 0.2},
        offers=tuple(offers),
        joins={name: rng.choice((0, 0.3, 3, 2 * HOST_TIMEOUT)) for name in late},
        absent=tuple(name for name in late if rng.random() < 0.2),
        late_slots={name: job.slots[name] for name in late},
        cancelled_at=rng.uniform(0, 10) if rng.random() < 0.2 else None,
        crashes=(),
    )


def draw(seed, hosts=None):
    rng = random.Random(seed)
    names = [f"h{n}" for n in range(hosts or rng.choice((1, 2, 2, 3, 3, 3, 4)))]
    slots = {name: rng.choice((1, 1, 2)) for name in names}
    work = m.Work(slots, _draw_maps(rng, names), _draw_shuffles(rng))
    rules = m.Policy(
        retries=rng.choice((0, 1, 2, 2, 2)),
        host_timeout=HOST_TIMEOUT,
        allow_partial=rng.random() < 0.25,
        speculate=rng.random() < 0.4,
        shuffle=rng.choice(("auto", "auto", "auto", "direct", "relay")),
    )
    length = len(names) + 3 * len(work.maps) + sum(5 * s.partitions for s in work.shuffles)
    kinds = list(PASSING) if rng.random() < 0.4 else [*PASSING, *LASTING, *["lose_host"] * 4]
    faults = [
        (rng.randrange(length), rng.choice(kinds), rng.choice(names))
        for _ in range(rng.choice((0, 1, 2, 2, 3, 3, 4, 4, 5, 6)))
    ]
    return Scenario(
        seed,
        work,
        rules,
        sorted(faults),
        crashes=tuple(rng.randint(1, length) for _ in range(rng.choice((0, 0, 0, 1, 1, 2)))),
        repeatable=rng.random() < 0.2,
        skewed=rng.random() < 0.4,
        record_bytes=rng.choice((10, 10, 1 << 20, 100 << 20)),  # gathered, or in several batches
        slow_host=rng.choice(names) if rng.random() < (0.8 if rules.speculate else 0.1) else None,
        noisy=rng.random() < 0.7,
    )


def _draw_maps(rng, names):
    places = rng.choice((["own"], ["shared"], ["uploaded"], ["own", "shared", "uploaded"]))
    sticky = rng.random() < 0.15
    maps, file, hosts = [], -1, ()
    for _ in range(rng.choice((1, 2, 3, 3, 4, 5)) if rng.random() < 0.99 else 0):
        if not maps or rng.random() < 0.7:  # or else this task goes on with the last one's file
            file += 1
            count = {"own": 1, "shared": rng.randint(min(2, len(names)), len(names)), "uploaded": 0}
            hosts = tuple(sorted(rng.sample(names, count[rng.choice(places)])))
        files = tuple(range(file, file + rng.choice((1, 1, 2))))
        file = files[-1]
        preferred = rng.choice(hosts or names) if sticky else None
        maps.append(m.MapSpec(files, hosts, rng.randint(90, 110), preferred))
    return tuple(maps)


def _draw_shuffles(rng):
    return tuple(
        m.ShuffleSpec(1, ranges=rng.randint(2, 3))
        if stage and rng.random() < 0.25
        else m.ShuffleSpec(
            rng.choice((1, 2, 2, 3, 3, 4)),
            may_split=rng.random() < 0.5,
            reducer=rng.choice(("command", "function", "built-in")),
            adaptive=rng.random() < 0.6,
        )
        for stage in range(rng.choice((0, 1, 1, 1, 1, 1, 2, 2, 2, 3)))
    )
