"""The record of a job far larger than a test can run, written through the journal's own classes."""

import heapq
import random

from sshmr.coordinator.output.manifest import build_manifest
from sshmr.inventory import Cluster, Host
from sshmr.job.options import make_job
from sshmr.job.plan import Plan, PlannedFile, Range
from sshmr.scheduler import messages as m
from sshmr.scheduler.ledger import Ledger
from sshmr.store.history import AttemptEvent, CopyEvent, HostEvent
from sshmr.store.record import FORMAT, JobRecord, JobRequest, Status

SLOTS = 4
FILE_BYTES = 96 << 20


def large_record(hosts=50, maps=10_000, reduces=200):
    """The eighth host is four times slower than the rest, and the third is down for a while."""
    chance = random.Random(1)
    names = [f"web{number:03}" for number in range(1, hosts + 1)]
    started = 1_800_000_000.0
    job = make_job(script="sessions.py", input="/var/log/nginx/*.gz")
    views = (
        {names[n % hosts]: {"path": path, "real_path": path, "size": FILE_BYTES, "compressed": 0}}
        for n in range(maps)
        for path in [f"/var/log/nginx/access.log.{n // hosts}.gz"]
    )
    plan = Plan(
        dict.fromkeys(names, SLOTS),
        list(map(PlannedFile, views)),
        [[Range(number, 0, FILE_BYTES)] for number in range(maps)],
        [m.ShuffleSpec(reduces)],
    )
    record = JobRecord.create()
    free = {name: [started + 3] * SLOTS for name in names}
    serials = iter(range(10**9))

    def attempt(task, stage, host, seconds, produced, consumed, report, earliest=0):
        name, start = f"{task}-1x{next(serials)}", max(earliest, heapq.heappop(free[host]))
        heapq.heappush(free[host], start + seconds + 0.05)
        times = {"start": start, "end": start + seconds, "outcome": "done"}
        record.remember(AttemptEvent(id=name, task=task, stage=stage, host=host, **times))
        usage = {"counters": {"bad lines": chance.randrange(3)}, "cpu": 0.9 * seconds}
        record.write(m.Won(task, name, host, produced, consumed, report | usage))
        return start + seconds

    with record.locked():
        cluster = Cluster(tuple(map(Host, names)))
        record.save("job", JobRequest(FORMAT, started, job, cluster, ""))
        record.save("plan", plan)
        record.remember(HostEvent(names[2], "down", started + 3, "timed out"))
        record.remember(HostEvent(names[2], "up", started + 40))
        free[names[2]] = [started + 40] * SLOTS
        mapped = 0
        for number in range(maps):
            host, target = names[number % hosts], chance.choice(names)
            seconds = chance.uniform(2, 4) * (4 if host == names[7] else 1)
            report = {"read": [(number, FILE_BYTES, 400_000)], "emitted": 400_000}
            report["heavy"] = {f"10.0.0.{rank}": 40_000 // rank**2 for rank in range(1, 6)}
            produced = m.Tally(9000, 1 << 20)
            end = attempt(f"m{number:05}", 0, host, seconds, produced, m.Tally(), report)
            mapped = max(mapped, end + 0.4)
            route = "local" if host == target else "relay" if host == names[-1] else "direct"
            copy = {"source": host, "host": target, "route": route, "bytes": 1 << 20}
            times = {"start": end, "end": end + 0.4, "outcome": "done"}
            record.remember(CopyEvent(id=f"t-1x{next(serials)}", **copy, **times))
        for number in range(reduces):
            weight = chance.uniform(0.8, 1.2) * (3 if number == 17 else 1)
            tallies = m.Tally(5000, 90_000), m.Tally(int(450_000 * weight), 50 << 20)
            attempt(f"r1-{number:05}", 1, names[number % hosts], 30 * weight, *tallies, {}, mapped)
        record.flush()
        ended = max(map(max, free.values())) + 1
        manifest = build_manifest(record, plan, Ledger(plan.work(), record.facts()), None)
        manifest["timings"]["seconds"] = ended - started
        record.save("manifest", manifest)
        record.save("status", Status("done", ended))
    return record
